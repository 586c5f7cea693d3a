"""Middleware that takes stored rollouts in place of sampling."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ding_llm.buffer.stores.stored import StoredRollouts
from ding_llm.config import ConfigLike, load_config
from ding_llm.data import Experience, Problem
from ding_llm.data.chat.reasoning import decode_reply, split_reasoning
from ding_llm.errors import InputError
from ding_llm.framework import Role
from ding_llm.model.source import model_source

from .fetchers import Cursor, Fetcher
from .held_out import without_held_out
from .rewards import reward_metrics

_GROUPS_TO_CHECK = 20


class rollout_replayer(Fetcher):
    """Puts `rollout.prompts_per_step` stored groups in `ctx.trajectories`, with their rewards but no advantages.

    `source` is a run folder, a JSONL file or a database URL; by default, `data.rollouts_path`.
    """

    roles = (Role.COLLECTOR,)
    writes = ("trajectories", "trajectories.reward")

    def __init__(self, cfg: ConfigLike, source: str | os.PathLike[str] | None = None) -> None:
        self._cfg = load_config(cfg)
        if (source := source or self._cfg.data.rollouts_path) is None:
            raise InputError("There are no rollouts to train on. Set data.rollouts_path.")
        self._groups = StoredRollouts(os.fspath(source), self._cfg.buffer.name)
        self._problems = self._problems_by_group() if self._cfg.evaluates else {}
        kept = set(map(id, without_held_out(self._cfg, list(self._problems.values()))))
        held_out = {index for index, problem in self._problems.items() if id(problem) not in kept}
        self._indices = [index for index in range(len(self._groups)) if index not in held_out]
        self._cursor = Cursor(self._cfg, len(self._indices))
        self._size, self._per_step = len(self._indices), self._cfg.rollout.prompts_per_step
        self._shapes_again = any(each.name == "reward_shaping_mapper" for each in self._cfg.buffer.operators)
        if self._cfg.model.path:
            tokenizer = model_source(self._cfg).tokenizer
            for index in range(min(len(self._groups), _GROUPS_TO_CHECK)):
                _check_tokens(self._groups[index][0], tokenizer)

    def _rows(self) -> Iterable[Any]:
        return (self._groups[index] for index in self._indices)

    def _problems_by_group(self) -> dict[int, Problem]:
        return {index: problem for index, group in enumerate(self._groups) if (problem := group[0].problem)}

    def on_held_out(self, evaluator: Any) -> None:
        problems = self._problems or self._problems_by_group()
        evaluator.compare_with([problems[index] for index in self._indices if index in problems])

    def __call__(self, ctx: Any) -> None:
        ctx.trajectories = []
        for number in range(self._cursor.position, self._cursor.position + self._next_count(self._cursor.position)):
            for each in self._groups[self._indices[self._cursor.take()]]:
                # Another run's versions say nothing of these weights, and its reference was another model.
                each.group, each.versions, each.advantages = number, None, None
                each.info = {
                    key: value for key, value in each.info.items() if key not in ("model_version", "use_count")
                }
                each.extras.pop("ref_logprob", None)
                if each.problem:  # Stored data must not choose the reward's code.
                    each.problem = replace(each.problem, settings=None)
                if self._shapes_again:
                    each.reward = each.info.get("unshaped_reward", each.reward)
                ctx.trajectories.append(each)
        ctx.env_step += len(ctx.trajectories)
        ctx.info_for_logging |= reward_metrics(ctx.trajectories) | {"epoch": self._cursor.position / self._size}
        if held_out := len(self._groups) - self._size:
            ctx.info_for_logging["held_out_rows"] = held_out


def _check_tokens(experience: Experience, tokenizer: Any) -> None:
    start = experience.turns[-2]["end"] if len(experience.turns) > 1 else 0
    ids = experience.tokens[start:][experience.action_mask[start:]].tolist()
    texts = [tokenizer.decode(shown, skip_special_tokens=True) for shown in (ids, ids[:-1])]
    texts += [decode_reply(tokenizer, shown) for shown in (ids, ids[:-1])]
    # The completion may begin with a mark that the prompt wrote.
    texts += ["<think>" + text for text in texts]
    if experience.completion and split_reasoning(experience.completion) not in map(split_reasoning, texts):
        raise InputError(
            f"The stored tokens of {experience.completion!r:.40} mean other text to this model's tokenizer. "
            "Set model.path to a model of the family that sampled them."
        )
