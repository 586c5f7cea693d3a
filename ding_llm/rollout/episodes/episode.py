"""The user's side of an episode: what a workflow is given."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ding_llm.data import Problem
from ding_llm.data.chat.messages import text_of
from ding_llm.data.images import as_pil
from ding_llm.errors import InputError

from .history import Messages
from .rows import Turn, shown_text
from .runner import EpisodeRunner


@dataclass(frozen=True)
class Reply:
    text: str
    """Without special tokens. `ding_llm.data.split_reasoning` tells its reasoning from its answer."""
    tokens: list[int]
    """With any that were forced, to close its reasoning."""
    finish_reason: str
    """`stop` or `length`."""
    message: dict[str, Any]
    """The reply as an assistant message."""


class Episode:
    """One attempt at a problem. Every reply that it asks for is recorded, and trained in the context that it had."""

    def __init__(self, runner: EpisodeRunner) -> None:
        self.runner = runner
        """The engine's side, for the built-in workflows. It is no part of the documented interface."""
        self.sample = runner.sample_index
        """Its place in its group."""
        self.tokenizer = runner.source.tokenizer
        self.messages = _as_messages(deepcopy(runner.problem.prompt))
        """The conversation, at first the problem's prompt. Add to it, or edit it."""
        self.info: dict[str, Any] = {}
        """Goes to the experience's `info`."""
        self.state: str | None = None
        """Names the state in which the next reply is made, for GiGPO. Unset: the last message does."""

    @cached_property
    def problem(self) -> Problem:
        """A copy, which the workflow may edit. The images in its row are PIL images."""
        problem = self.runner.problem
        return replace(problem, prompt=deepcopy(problem.prompt), row=as_pil(deepcopy(problem.row)))

    @property
    def seed(self) -> int:
        """The same for the whole group: the row's `seed`, or else one for this draw of the problem."""
        return self.runner.group_seed

    async def reply(
        self, messages: Messages | None = None, max_new_tokens: int | None = None, **controls: Any
    ) -> Reply:
        """Sample a reply to `self.messages` and add it to them; or to other `messages`, which stay as they are.

        `controls` are this reply's `stop`, `top_p`, `top_k`, `min_p` and `thinking_tokens`.
        """
        if isinstance(messages, str):
            raise InputError("reply() takes messages, not text. Pass [{'role': 'user', 'content': text}].")
        asked = list(self.messages if messages is None else messages)
        if not asked:
            raise InputError(f"{self.problem.where} has no prompt. Add a message to episode.messages before reply().")
        history = self.runner.history
        prompt_text, prompt = history.context(asked)
        options = {"max_new_tokens": max_new_tokens or None, **controls}
        state = self.state or text_of(asked[-1].get("content"), with_digests=True)
        turn = await self.runner.sample(prompt, options, state, asked)
        reply = self._reply_of(turn, asked)
        answered = history.record(asked, prompt_text, prompt + reply.tokens, reply.text)
        turn.remember(answered)
        if messages is None:
            # The reply is added, or takes the place of a final assistant message that it continues.
            self.messages[len(answered) - 1 : len(asked)] = answered[-1:]
            self.runner.side_conversation = None
        else:
            self.runner.side_conversation = answered
        return replace(reply, message=answered[-1])

    async def generate(self, tokens: Sequence[int], max_new_tokens: int | None = None, **controls: Any) -> Reply:
        """Sample a continuation of token ids, with no template. `controls` are those of `reply`."""
        options = {"max_new_tokens": max_new_tokens or None, **controls}
        turn = await self.runner.sample(list(map(int, tokens)), options, self.state or list(tokens))
        reply = self._reply_of(turn, None)
        self.runner.side_conversation = [*self.messages, reply.message]
        turn.remember(self.runner.side_conversation)
        return reply

    async def call(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function, sync or async, while other episodes and calls go on.

        It may take `rollout.step_timeout_s`, which starts anew with each reply that the episode gets meanwhile.
        """
        return await self.runner.call(fn, *args, **kwargs)

    def add_reward(self, reward: float) -> None:
        """Add to the reward of the latest reply. The episode's reward is the sum over its replies."""
        self.runner.add_reward(reward)

    def end(self, truncated: bool = False) -> None:
        """Say how the episode ended. Otherwise it is truncated if its last reply was."""
        self.runner.end("truncated" if truncated else "stop")

    def _reply_of(self, turn: Turn, messages: Messages | None) -> Reply:
        completion = turn.completion
        assert completion
        text = shown_text(self.tokenizer, turn.request, completion, messages)
        return Reply(text, list(completion.tokens), completion.finish_reason, {"role": "assistant", "content": text})


def _as_messages(prompt: Any) -> Messages:
    if isinstance(prompt, list):
        return list(prompt)
    return [{"role": "user", "content": prompt}] if prompt and isinstance(prompt, str) else []
