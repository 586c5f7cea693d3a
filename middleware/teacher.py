"""Middleware for self-distillation."""

from collections.abc import Sequence

import numpy as np

from ding_llm._core.log import Reminder
from ding_llm._core.signals import interruptible
from ding_llm.config import ConfigLike, load_config
from ding_llm.data import Experience, group_experiences
from ding_llm.data.episodes import split_episodes
from ding_llm.data.hints import HintTemplate, HintWriter
from ding_llm.errors import InputError
from ding_llm.framework import Middleware, OnlineRLContext, Role
from ding_llm.policies import LLMPolicy


class hinted_teacher(Middleware):
    """Gives `ctx.trajectories` the `teacher_logprobs` of a model that has `algorithm.teacher_hint` in its prompt.

    That model is the policy as it is now, or else `algorithm.teacher_path`. An episode leaves, and is counted, if its
    problem has no hint, or if the hint takes it beyond the teacher's context.
    """

    roles = (Role.COLLECTOR,)
    reads = ("trajectories",)
    writes = ("trajectories.teacher_logprobs",)

    def __init__(self, cfg: ConfigLike, policy: LLMPolicy) -> None:
        self._cfg = load_config(cfg)
        if self._cfg.algorithm.teacher_hint is None:
            raise InputError("hinted_teacher has no hint. Set algorithm.teacher_hint to a column or a template.")
        self.policy = policy
        self._template = HintTemplate(self._cfg.algorithm.teacher_hint)
        self._reminder = Reminder()

    def __call__(self, ctx: OnlineRLContext) -> None:
        collected = ctx.trajectories or []
        if not collected:
            return
        if not self._cfg.data.tasksets:  # Of several sets, some may lack the column.
            self._template.check([row.problem for row in collected if row.problem])
        context_tokens = self.policy.models.teacher_source.context_tokens
        kept: list[Experience] = []
        pairs: list[tuple[Experience, Experience]] = []  # Each row that has actions, and how the teacher reads it.
        without_hint = too_long = 0
        for group in group_experiences(collected):
            writer = self._writer(group[0])
            episodes = split_episodes(group)
            if writer is None:
                without_hint += len(episodes)
                continue
            for rows in episodes:
                own_pairs = [(row, writer.hinted(row)) for row in rows if row.action_mask.any()]
                if context_tokens and any(len(hinted.tokens) > context_tokens for _, hinted in own_pairs):
                    too_long += 1
                else:
                    kept += rows
                    pairs += own_pairs

        for row in kept:
            row.extras["teacher_logprobs"] = np.zeros(len(row.tokens), np.float32)
            row.info["hinted"] = True
        self._score(pairs)
        ctx.trajectories = kept
        ctx.info_for_logging |= {"hint/missing": without_hint, "hint/too_long": too_long}
        if without_hint or too_long:
            self._reminder.warn(
                "%d replies have no hint and %d do not fit the teacher's context with it. They are not trained on.",
                without_hint,
                too_long,
            )

    def _writer(self, row: Experience) -> HintWriter | None:
        hint = self._template(row.problem) if row.problem else None
        if row.problem is None or hint is None:
            return None
        return HintWriter(self.policy.models.source.encoder(self._cfg), row.problem, hint)

    def _score(self, pairs: Sequence[tuple[Experience, Experience]]) -> None:
        if not pairs:
            return
        with interruptible():
            logprobs = self.policy.teacher_logprobs([hinted for _, hinted in pairs])
        for (row, hinted), values in zip(pairs, logprobs, strict=True):
            row.extras["teacher_logprobs"][row.action_mask] = values[hinted.action_mask]
