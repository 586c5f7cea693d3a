"""The evaluator that a config asks for, and `ding-llm eval`, which runs it once."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch

from ding_llm._core.log import logger
from ding_llm._core.waits import waiting_for
from ding_llm.config import Config, ConfigLike, load_config
from ding_llm.config.checks import enforce, evaluation_findings
from ding_llm.config.schema import DistributedConfig, RewardEntry, TasksetEntry
from ding_llm.errors import InputError, RunError
from ding_llm.framework import OfflineRLContext, OnlineRLContext, task
from ding_llm.middleware.held_out import training_data
from ding_llm.model.config_source import ConfigSource
from ding_llm.model.memory import Parameters, free_bytes
from ding_llm.model.probe import pick_device
from ding_llm.model.shapes import Shapes
from ding_llm.model.source import named_path
from ding_llm.policies import LLMPolicy
from ding_llm.policies.learner.sizes import follows_memory
from ding_llm.policies.presets import preset_of
from ding_llm.rollout.engines import engine_dtype
from ding_llm.rollout.vllm.memory import splits

from . import middleware as mw

# Of one GPU's free memory. The rest is for the cache, or for a pass.
_MOST_WEIGHTS_SHARE = 2 / 3


def evaluate(cfg: ConfigLike, run: ConfigLike = None) -> dict[str, Any]:
    """Score the model once on what `eval.*` names, or else on `data.*`, and return the evaluation's output.

    `run` is the config that the model was trained with. Its `model.path` is the reference, for a loss that has one.
    """
    if load_config(cfg).resume:
        raise InputError("An evaluation has nothing to resume. Unset resume.")
    cfg = mw.ding_init(cfg)
    run = load_config(run)
    online = preset_of(cfg).data == "problems"
    enforce(evaluation_findings(cfg, run, online))
    trained_on = training_data(run if run.model.path else cfg)
    cfg = _for_evaluation_alone(cfg)
    ctx = OnlineRLContext() if online else OfflineRLContext()
    with ExitStack() as policies, task.start(ctx=ctx):
        policy = policies.enter_context(closing(_policy_that_never_trains(cfg)))
        evaluator = build_evaluator(cfg, policy, reference=None if online else _reference_policy(policy, run, policies))
        evaluator.compare_with(trained_on)
        task.use(evaluator)
        task.use(mw.jsonl_logger(eval_replies=True))
        with waiting_for("the evaluation"):
            evaluator(ctx)
    if online and ctx.eval_output["reward"] is None:
        raise RunError("The reward gave no score to any reply of a set, so there is no result. Check what it returns.")
    return dict(ctx.eval_output)


def build_evaluator(
    cfg: Config, policy: LLMPolicy, reference: LLMPolicy | None = None
) -> mw.interaction_evaluator | mw.offline_evaluator:
    """The middleware that scores `eval.*`: offline by the loss, online by the rewards of sampled replies.

    Without a `reward`, held-out problems are scored as the task sets are, unless they bring their own way.
    """
    if preset_of(cfg).data != "problems":
        return mw.offline_evaluator(cfg, policy, reference=reference)
    cfg, reward = with_held_out_rewards(cfg)
    return mw.interaction_evaluator(cfg, policy, reward=reward)


def with_held_out_rewards(cfg: Config) -> tuple[Config, str | list[RewardEntry] | None]:
    """The config in which each of `eval.sets` has its reward, and the reward of a lone held-out set."""
    if not cfg.eval.sets:
        return cfg, cfg.reward or _tasksets_reward(cfg)
    return cfg.replace({"eval.sets": [_with_reward(cfg, entry) for entry in cfg.eval.sets]}), None


def _for_evaluation_alone(cfg: Config) -> Config:
    changes: dict[str, Any] = {
        "distributed": DistributedConfig(),  # A training run's roles have nothing to do here.
        **_spread_over_gpus(cfg),
        "train.steps": cfg.train.steps or 1,  # A reward may divide by its trainer_state.max_steps.
    }
    if not cfg.evaluates:
        changes |= {
            "eval.path": cfg.data.path,
            "eval.split": cfg.data.split if cfg.data.path else None,
            "eval.subset": cfg.data.subset,
            "eval.sets": cfg.data.tasksets,
        }
    return cfg.replace(changes)


def _spread_over_gpus(cfg: Config) -> dict[str, Any]:
    """The keys that put a model which is too large for one GPU on as many as its ranks had, if they are here."""
    device = pick_device(cfg.model)
    if cfg.distributed.learners == 1 or not follows_memory(device):
        return {}
    source = ConfigSource(named_path(cfg))
    gpus = min(cfg.distributed.learners, torch.cuda.device_count() - (device.index or 0))
    weights = engine_dtype(cfg, device).itemsize * Parameters.of(source.config).total
    if weights <= _MOST_WEIGHTS_SHARE * free_bytes(device):
        return {}
    if preset_of(cfg).data != "problems":
        return {"distributed.learners": gpus}
    if cfg.vllm.tensor_parallel_size > 1 or cfg.rollout.engine == "torch":
        return {}
    return {"vllm.tensor_parallel_size": splits(Shapes.of(source.config), gpus)[-1]}


def _policy_that_never_trains(cfg: Config) -> LLMPolicy:
    policy = LLMPolicy(cfg)
    policy.models.engine_dtype = engine_dtype(cfg, policy.device)
    return policy


def _reference_policy(policy: LLMPolicy, run: Config, to_close: ExitStack) -> LLMPolicy | None:
    """The model that `run` started from, if the loss compares with one."""
    if "ref_logprob" not in policy.inputs:
        return None
    if run.model.path is None:
        logger.warning(
            "The model is its own reference, so its loss cannot show what it has learned. "
            "Name the run that trained it: ding-llm eval RUN_FOLDER."
        )
        return None
    if Path(run.out, "tokenizer").expanduser().exists():
        raise InputError(
            "A script gave this run its model or tokenizer, so model.path may not hold the reference that its loss "
            "needs. Evaluate it with offline_evaluator in that script."
        )
    reference = _policy_that_never_trains(policy.cfg.replace({"model.path": run.model.path}))
    if policy.cfg.distributed.learners > 1:  # A whole one is freed as soon as it has scored, so nothing may keep it.
        to_close.callback(reference.close)
    return reference


def _with_reward(cfg: Config, entry: TasksetEntry) -> TasksetEntry:
    """The held-out set, with the task sets' reward if nothing else would score it."""
    may_score_itself = entry.env or entry.agent or entry.workflow not in (None, "single_turn", "tools")
    if cfg.reward or entry.reward or may_score_itself or entry in cfg.data.tasksets:
        return entry
    return entry.model_copy(update={"reward": _tasksets_reward(cfg)})


def _tasksets_reward(cfg: Config) -> str | list[RewardEntry] | None:
    """The reward that the task sets share. That of a set with an `env` only adds to its return, and is left out."""
    rewards = [taskset.reward for taskset in cfg.data.tasksets if not taskset.env]
    if any(reward != rewards[0] for reward in rewards):
        raise InputError("The task sets have different rewards. Set reward to the one for evaluation, or eval.sets.")
    return rewards[0] if rewards else None
