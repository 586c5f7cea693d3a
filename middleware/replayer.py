"""Middleware that takes stored rollouts in place of sampling."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ding_llm.buffer.stores.stored import StoredRollouts
from ding_llm.config import ConfigLike
from ding_llm.data import Experience, Problem
from ding_llm.data.chat.reasoning import decode_reply, split_reasoning
from ding_llm.errors import InputError
from ding_llm.framework import OnlineRLContext, Role
from ding_llm.model.source import has_source, model_source
from ding_llm.rollout.metrics import reward_metrics

from .fetchers import Cursor, EpochFetcher, tokenizer_id_of
from .held_out import without_held_out

_GROUPS_TO_CHECK = 20


class rollout_replayer(EpochFetcher):
    """Puts `rollout.prompts_per_step` stored groups in `ctx.trajectories`, with their rewards but no advantages.

    `source` is a run folder, a JSONL file or a database URL; by default, `data.rollouts_path`.
    """

    roles = (Role.COLLECTOR,)
    writes = ("trajectories", "trajectories.reward")

    def __init__(self, cfg: ConfigLike, source: str | os.PathLike[str] | None = None) -> None:
        super().__init__(cfg)
        source = source or self._cfg.data.rollouts_path
        if source is None:
            raise InputError("There are no rollouts to train on. Set data.rollouts_path.")
        self._groups = StoredRollouts(os.fspath(source), self._cfg.buffer.name)
        self._problems = self._problems_by_group() if self._cfg.evaluates else {}
        kept = set(map(id, without_held_out(self._cfg, list(self._problems.values()))))
        held_out = {index for index, problem in self._problems.items() if id(problem) not in kept}
        self._indices = [index for index in range(len(self._groups)) if index not in held_out]
        self._cursor = Cursor(self._cfg, len(self._indices))
        self.per_step = self._cfg.rollout.prompts_per_step
        self._shapes_again = any(operator.name == "reward_shaping_mapper" for operator in self._cfg.buffer.operators)
        self._were_scored = any(row.scored for group in self._groups for row in group)
        self.tokenizer_id = tokenizer_id_of(self._cfg)
        if has_source(self._cfg):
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

    def __call__(self, ctx: OnlineRLContext) -> None:
        first = self._cursor.position
        trajectories = []
        for number in range(first, first + self._next_count()):
            for row in self._groups[self._indices[self._cursor.take()]]:
                self._reset_for_this_run(row, number)
                trajectories.append(row)
        ctx.trajectories = trajectories
        ctx.env_step += len(trajectories)
        if self._were_scored:  # Distillation needs no reward, and would lose all that is counted as unscored.
            ctx.info_for_logging |= reward_metrics(trajectories)
        ctx.info_for_logging["epoch"] = self._cursor.position / len(self._indices)
        if held_out := len(self._groups) - len(self._indices):
            ctx.info_for_logging["held_out_rows"] = held_out

    def _reset_for_this_run(self, row: Experience, group: int) -> None:
        """Drop what only held in the run that sampled it: its versions, advantages, reference and hinted teacher."""
        row.group = group
        row.versions = row.advantages = None
        row.info = {key: value for key, value in row.info.items() if key not in ("model_version", "use_count")}
        row.extras.pop("ref_logprob", None)
        if row.info.pop("hinted", False):
            row.extras.pop("teacher_logprobs", None)
        if row.problem:  # Stored data must not choose the reward's code.
            row.problem = replace(row.problem, settings=None)
        if self._shapes_again:
            row.reward = row.info.get("unshaped_reward", row.reward)


def _check_tokens(experience: Experience, tokenizer: Any) -> None:
    """Refuse a tokenizer that does not decode the last reply's tokens to its stored text."""
    start = experience.turns[-2]["end"] if len(experience.turns) > 1 else 0
    ids = experience.tokens[start:][experience.action_mask[start:]].tolist()
    if forced := (experience.turns[-1] if experience.turns else experience.info).get("forced_tokens"):
        ids = experience.tokens[-len(ids) - forced :].tolist()  # They are in the text, though they are no actions.
    texts = [tokenizer.decode(shown, skip_special_tokens=True) for shown in (ids, ids[:-1])]
    texts += [decode_reply(tokenizer, shown) for shown in (ids, ids[:-1])]
    # The completion may begin with a mark that the prompt wrote.
    texts += ["<think>" + text for text in texts]
    texts += [text[: len(experience.completion)] for text in texts]  # A stop string may end within a token.
    if experience.completion and split_reasoning(experience.completion) not in map(split_reasoning, texts):
        raise InputError(
            f"The stored tokens of {experience.completion!r:.40} mean other text to this model's tokenizer. "
            "Set model.path to a model of the family that sampled them."
        )
