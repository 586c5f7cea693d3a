"""The steps that a user chains with `task.use`."""

from ding_llm.buffer.factory import experience_buffer

from .advantage import advantage_estimator
from .buffers import data_pusher, offpolicy_data_fetcher
from .checkpoint import CkptSaver
from .collector import StepCollector, rollout_collector
from .evaluator import interaction_evaluator, offline_evaluator
from .exchangers import Barrier, ContextExchanger, ModelExchanger, PeriodicalModelExchanger
from .fetchers import offline_data_fetcher, problem_fetcher
from .loggers import ding_init, jsonl_logger, offline_logger, online_logger
from .offline import expert_mixer, offline_dataset
from .operators import experience_operators, selector_feedback
from .progress import progress_bar
from .refill import group_refiller
from .replayer import rollout_replayer
from .result import final_ctx_saver
from .rewards import greedy_baseline, reward_mapper
from .teacher import hinted_teacher
from .termination import ddp_termination_checker, termination_checker
from .timers import StepTimer, epoch_timer
from .trainers import OffPolicyLearner, multistep_trainer, trainer
from .wandb_logging import wandb_logger

__all__ = [
    "Barrier",
    "CkptSaver",
    "ContextExchanger",
    "ModelExchanger",
    "OffPolicyLearner",
    "PeriodicalModelExchanger",
    "StepCollector",
    "StepTimer",
    "advantage_estimator",
    "data_pusher",
    "ddp_termination_checker",
    "ding_init",
    "epoch_timer",
    "experience_buffer",
    "experience_operators",
    "expert_mixer",
    "final_ctx_saver",
    "greedy_baseline",
    "group_refiller",
    "hinted_teacher",
    "interaction_evaluator",
    "jsonl_logger",
    "multistep_trainer",
    "offline_data_fetcher",
    "offline_dataset",
    "offline_evaluator",
    "offline_logger",
    "offpolicy_data_fetcher",
    "online_logger",
    "problem_fetcher",
    "progress_bar",
    "reward_mapper",
    "rollout_collector",
    "rollout_replayer",
    "selector_feedback",
    "termination_checker",
    "trainer",
    "wandb_logger",
]
