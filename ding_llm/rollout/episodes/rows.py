"""Turns sampled replies into experiences."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ding_llm.config import Config
from ding_llm.data import Experience, Problem
from ding_llm.data.chat.reasoning import decode_reply, reasoning_opener
from ding_llm.data.episodes import own_return, reward_after_truncation
from ding_llm.data.images import ImageSpan
from ding_llm.errors import InputError
from ding_llm.rollout.engine import Completion, Request


@dataclass
class Turn:
    """One reply of an episode."""

    request: Request
    state: str = ""
    """What the model saw, by which GiGPO groups turns."""
    completion: Completion | None = None
    """None until the engine has answered."""
    reward: float | None = None
    messages: list[dict[str, Any]] | None = None
    """The conversation that ends with it, if it is the last of one of an agent's branches."""
    place: int | None = None
    """Its index among the messages of its conversation."""
    conversation: list[dict[str, Any]] | None = None
    """A copy of the conversation that ends with it, as a workflow may edit the messages later."""

    def remember(self, messages: Sequence[dict[str, Any]]) -> None:
        self.conversation = [dict(message) for message in messages]
        self.place = len(messages) - 1


def shown_ids(completion: Completion) -> list[int]:
    """A reply without its stop token, which is trained but not shown, also if the tokenizer has it as plain text."""
    has_stop_token = completion.finish_reason == "stop" and completion.past_stop is None
    return completion.tokens[:-1] if has_stop_token else completion.tokens


def shown_text(tokenizer: Any, request: Request, completion: Completion, messages: Any = None) -> str:
    """The reply for rewards, environments and people, with its reasoning marked. `messages` are those it follows.

    After a stop string, it ends with that string.
    """
    text = decode_reply(tokenizer, shown_ids(completion), reasoning_opener(tokenizer, request.prompt, messages))
    return text.removesuffix(completion.past_stop or "")


def to_row(tokenizer: Any, problem: Problem, sample: int, replies: Sequence[tuple[Request, Completion]]) -> Experience:
    """One sequence, from replies of which each has the one before it in its prompt."""
    row = Experience(np.empty(0), np.empty(0), group=f"{problem.draw}/{problem.index}", episode=sample, problem=problem)
    if replies:
        request, last = replies[-1]
        row.tokens = np.array([*request.prompt, *last.tokens], np.int32)
        row.temperature = request.temperature or 1.0
        row.images = list(request.images)
        row.finish_reason = last.finish_reason
        row.completion = shown_text(tokenizer, request, last, problem.prompt if len(replies) == 1 else None)
    row.logprobs = np.zeros(len(row.tokens), np.float32)
    row.versions = np.full(len(row.tokens), -1, np.int32)
    row.action_mask = np.zeros(len(row.tokens), bool)
    for request, completion in replies:
        span = slice(len(request.prompt), len(request.prompt) + len(completion.tokens))
        row.action_mask[span] = True
        row.logprobs[span] = completion.logprobs
        row.versions[span] = completion.versions
        if completion.forced:
            row.action_mask[span][completion.forced] = False
            row.info["forced_tokens"] = row.info.get("forced_tokens", 0) + len(completion.forced)
        if request.needs_kept and request.cuts_tokens_off:
            _add_kept_sets(row, span, completion)
    return row


def _add_kept_sets(row: Experience, span: slice, completion: Completion) -> None:
    """Add the sets of a reply, which lies in this span of the row and after those that have theirs."""
    is_sampled = row.action_mask[span]
    if len(completion.kept_counts) != is_sampled.sum():
        raise InputError(
            "The engine does not tell which tokens top_p, top_k or min_p kept, and the learner has to score those. "
            "Have it fill in each completion's kept_counts and kept_ids, or unset those keys."
        )
    if row.kept_counts is None or row.kept_ids is None:
        row.kept_counts, row.kept_ids = np.zeros(len(row.tokens), np.int32), np.zeros(0, np.int32)
    row.kept_counts[span][is_sampled] = completion.kept_counts
    row.kept_ids = np.concatenate([row.kept_ids, np.asarray(completion.kept_ids, np.int32)])


def to_rows(
    cfg: Config,
    tokenizer: Any,
    problem: Problem,
    sample: int,
    turns: Sequence[Turn],
    finish_reason: str | None,
    info: dict[str, Any],
) -> list[Experience]:
    """An episode's rows: a new one begins wherever a request does not continue the last reply. Never none."""
    runs: list[list[tuple[Request, Completion]]] = [[]]
    conversations: list[Any] = [None]
    records: list[list[dict[str, Any]]] = [[]]
    so_far: list[int] = []
    images: list[ImageSpan] = []
    for turn in turns:
        completion = turn.completion
        if completion is None:
            continue
        # Another image of the same size has the same tokens.
        earlier_images = [span for span in turn.request.images if span.start < len(so_far)]
        same_temperature = not runs[-1] or runs[-1][0][0].temperature == turn.request.temperature
        if turn.request.prompt[: len(so_far)] != so_far or earlier_images != images or not same_temperature:
            runs.append([])
            records.append([])
            conversations.append(None)
        conversations[-1] = turn.messages
        so_far = [*turn.request.prompt, *completion.tokens]
        images = list(turn.request.images)
        state = hashlib.blake2b(turn.state.encode(), digest_size=8).hexdigest()
        runs[-1].append((turn.request, completion))
        records[-1].append(
            {"end": len(so_far), "finish_reason": completion.finish_reason, "reward": turn.reward, "state": state}
        )
        if completion.forced:
            records[-1][-1]["forced_tokens"] = len(completion.forced)
    rows = [to_row(tokenizer, problem, sample, run) for run in runs]
    finish_reason = finish_reason or rows[-1].finish_reason
    step = 0
    for row, row_records, messages in zip(rows, records, conversations, strict=True):
        row.messages = messages
        row.turns = row_records
        row.step = step
        row.continued = row is not rows[-1]
        row.finish_reason = finish_reason
        row.info = info | row.info
        step += len(row_records)
    reward = own_return(rows)
    if reward is not None and not rows[-1].failed:
        for row in rows:
            row.reward = reward_after_truncation(cfg, row, reward)
    return rows


def place_turns(rows: Sequence[Experience], turns: Sequence[Turn]) -> None:
    """Note which message each turn is. One whose conversation the next stored one does not continue stores its own."""
    answered = [turn for turn in turns if turn.completion]
    following: list[dict[str, Any]] = []
    for row in reversed(rows):
        following = row.messages or following
        for record in reversed(row.turns):
            turn = answered.pop()
            record["message"] = turn.place
            conversation = turn.conversation or turn.messages
            if conversation and following[: len(conversation)] != conversation:
                record["messages"] = following = conversation
