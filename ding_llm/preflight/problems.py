"""Checks where the rows come from, and how problems are drawn, played and scored.

A set of seeds needs no data, so its real problems are checked. In place of a file's, there is one that lacks nothing.
"""

import os
from collections.abc import Iterator
from typing import NamedTuple

from ding_llm._core.text_file import checked_encoding
from ding_llm.buffer.curriculum.scheduler import Taskset, selector_config
from ding_llm.buffer.curriculum.selectors import SELECTORS, SelectorConfig
from ding_llm.buffer.curriculum.task_pipeline import check_priority_weights, curated_rows
from ding_llm.buffer.data_juicer import DataJuicer
from ding_llm.buffer.stores.stored import StoredRollouts
from ding_llm.checks import check_problems
from ding_llm.config import Config
from ding_llm.config.checks import Finding, data_source_findings, eval_source_findings
from ding_llm.config.schema import CurationConfig, DataConfig, DistributedConfig, TasksetEntry
from ding_llm.data import Problem
from ding_llm.data.loading import entry_data, to_problems
from ding_llm.data.readers import read_rows
from ding_llm.data.readers.files import is_file_name
from ding_llm.envs.making import EnvMaker
from ding_llm.evaluation import build_evaluator, with_held_out_rewards
from ding_llm.middleware import offline_dataset
from ding_llm.middleware.held_out import held_out_rows, held_out_sets
from ding_llm.policies.presets import preset_of
from ding_llm.rewards import REWARD_FN, Scorer
from ding_llm.rollout import Workflows
from ding_llm.rollout.episodes.toolbox import Toolbox

from .algorithm import is_online, is_rewarded, samples, unloaded_policy
from .attempts import refusal
from .stand_ins import entries_of, is_own_code


class _Set(NamedTuple):
    """A set of problems: an entry of `data.tasksets` or `eval.sets`, or else the one that `data` or `eval` names."""

    prefix: str
    """What goes before the names of its keys."""
    path: str | None
    entry: TasksetEntry | None = None

    def data(self, cfg: Config) -> DataConfig:
        return entry_data(cfg, self.entry) if self.entry else cfg.data

    def problems(self, cfg: Config) -> list[Problem]:
        data = self.data(cfg)
        if not self.path:
            return to_problems(cfg, *read_rows(range(1)), self.entry)
        row = dict.fromkeys(data.feature_keys, 0.5)
        return to_problems(cfg, self.path, [(self.path, Problem("1 + 1?", "2", row, where=self.path))], self.entry)

    @property
    def may_be_elsewhere(self) -> bool:
        """Whether it may name a folder of another machine, which here passes for a file."""
        if not self.path or "://" in self.path or is_file_name(self.path):
            return False
        return not os.path.exists(os.path.expanduser(self.path))


def _training_sets(cfg: Config) -> list[_Set]:
    if not samples(cfg):
        return []
    if cfg.data.tasksets:
        return [_Set(f"data.tasksets.{index}.", entry.path, entry) for index, entry in enumerate(cfg.data.tasksets)]
    return [_Set("data.", cfg.data.path)] if cfg.data.path or cfg.env else []


def _evaluation_sets(cfg: Config) -> list[_Set]:
    if cfg.eval.sets:
        return [_Set(f"eval.sets.{index}.", entry.path, entry) for index, entry in enumerate(cfg.eval.sets)]
    return [_Set("eval.", cfg.eval.path or (cfg.data.path if cfg.eval.split else None))]


def source_findings(cfg: Config) -> Iterator[Finding]:
    """The names, splits and URLs of what the run trains on, and `data.pipeline`."""
    data = cfg.data
    if not (data.path or data.tasksets or data.rollouts_path or cfg.env):
        text = f"There is no data to train on. Set data.path to a file, folder or Hub id of {preset_of(cfg).data}."
        yield Finding(text, "data.path")
    elif not is_online(cfg):
        yield from refusal("data.path", offline_dataset, cfg, of_machine=_Set("data.", data.path).may_be_elsewhere)
    elif data.rollouts_path:
        yield from refusal("data.rollouts_path", StoredRollouts, data.rollouts_path, cfg.buffer.name)
    yield from data_source_findings(cfg)
    for one in _training_sets(cfg):
        yield from refusal(f"{one.prefix}path", _check_source, cfg, one, of_machine=one.may_be_elsewhere)
    if data.expert_path:
        yield from refusal("data.expert_path", lambda: read_rows(data.expert_path, data=data))
    for prefix, entry in [("data.", data), *entries_of(cfg)]:
        if isinstance(entry, DataConfig | TasksetEntry) and entry.encoding:
            yield from refusal(f"{prefix}encoding", checked_encoding, entry.encoding)
    yield from _pipeline_findings(data.pipeline)


def _check_source(cfg: Config, one: _Set) -> None:
    curated_rows(one.data(cfg), None if one.path else range(1))


def _pipeline_findings(pipeline: CurationConfig) -> Iterator[Finding]:
    yield from refusal("data.pipeline.priority_weights", check_priority_weights, pipeline)
    if pipeline.top_k == 0:
        yield Finding("data.pipeline.top_k=0 would keep no row. Raise it, or set -1 to keep all.")
    if pipeline.operators or pipeline.config_path:
        key = "data.pipeline.config_path" if pipeline.config_path else "data.pipeline.operators"
        operators = [{operator.name: operator.args} for operator in pipeline.operators]
        yield from refusal(key, DataJuicer, operators, pipeline.config_path, pipeline.num_process, True)


def reward_findings(cfg: Config) -> Iterator[Finding]:
    """Each part of each reward, by itself."""
    if not is_online(cfg):
        return
    for prefix, entry in entries_of(cfg):
        reward = entry.reward if isinstance(entry, Config | TasksetEntry) else None
        if isinstance(reward, str):
            yield from refusal(f"{prefix}reward", Scorer, Config(), reward)
            continue
        for index, part in enumerate(reward or []):
            yield from refusal(f"{prefix}reward.{index}.name", REWARD_FN.get, part.name)
            yield from refusal(f"{prefix}reward.{index}.args", Scorer, Config(), [part])
    yield from refusal("reward_workers", Scorer, cfg, "numeric")


def episode_findings(cfg: Config) -> Iterator[Finding]:
    """The environments, tools, agents and workflows, and whether the training problems can be played and scored."""
    if not is_online(cfg):
        return
    for prefix, entry in entries_of(cfg):
        if entry.env:
            key = "env_args" if entry.env_args else "env"
            yield from refusal(prefix + key, EnvMaker, entry.env, entry.env_args)
        yield from refusal(f"{prefix}tools", Toolbox, entry.tools)
        if settings := entry.workflow_settings():
            key = next((name for name in ("workflow", "agent", "agent_command") if name in settings), min(settings))
            alone = cfg.replace({"data.tasksets": [], "workflows": {"only": settings} if prefix else {}})
            yield from refusal(prefix + key, Workflows, alone)
    for one in _training_sets(cfg):
        yield from refusal(None, _check_training_problems, cfg, one)


def _check_training_problems(cfg: Config, one: _Set) -> None:
    problems = one.problems(cfg)
    if not one.path:
        check_problems(cfg, [Taskset("", problems, SelectorConfig())], is_rewarded(cfg))
    elif is_rewarded(cfg):
        Scorer(cfg).check(problems, Workflows(cfg).check(problems))


def selector_findings(cfg: Config) -> Iterator[Finding]:
    for one in _training_sets(cfg):
        yield from refusal(f"{one.prefix}selector", _check_selector, cfg, one)


def _check_selector(cfg: Config, one: _Set) -> None:
    data = one.data(cfg)
    settings = selector_config(data, cfg.seed)
    if is_own_code(settings.selector_type):
        return
    selector = SELECTORS.get(settings.selector_type)(Taskset("", one.problems(cfg), settings), settings)
    if not one.path and len(cfg.data.tasksets) <= 1:
        selector.dataset_size = data.seeds
        selector.require_enough(cfg.rollout.prompts_per_step)


def evaluator_findings(cfg: Config) -> Iterator[Finding]:
    if not cfg.evaluates:
        return
    yield from eval_source_findings(cfg)
    for one in _evaluation_sets(cfg):
        key = "eval.split" if cfg.eval.split and not cfg.eval.path else f"{one.prefix}path"
        yield from refusal(key if one.path else None, _check_held_out, cfg, one, of_machine=one.may_be_elsewhere)
    if is_online(cfg):
        yield from refusal(None, _build_evaluator, cfg)
        yield from refusal(None, _check_held_out_problems, cfg)


def _check_held_out(cfg: Config, one: _Set) -> None:
    if is_online(cfg):
        held_out_sets(_with_one_seed(cfg, [one.entry] if one.entry else []), {}, has_env=bool(cfg.env))
    else:
        held_out_rows(cfg, None)


def _build_evaluator(cfg: Config) -> None:
    here = _with_one_seed(cfg, cfg.eval.sets).replace({"model.path": None, "distributed": DistributedConfig()})
    build_evaluator(here, unloaded_policy(cfg)).close()


def _check_held_out_problems(cfg: Config) -> None:
    cfg, reward = with_held_out_rewards(cfg)
    for one in _evaluation_sets(cfg):
        if one.path and not cfg.data.workflow_key:  # Otherwise, the rows say which bring their own rewards.
            problems = one.problems(cfg)
            Scorer(cfg, reward).check(problems, Workflows(cfg).check(problems), evaluating=True)


def _with_one_seed(cfg: Config, sets: list[TasksetEntry]) -> Config:
    """A copy that evaluates on these sets, and makes no more problems of seeds than the check needs."""
    sets = [entry.model_copy(update={"seeds": 1}) for entry in sets]
    return cfg.replace({"eval.sets": sets, "eval.seeds": cfg.eval.seeds and 1})
