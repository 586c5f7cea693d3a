"""A conversation with a saved model, whose prompts are made by the code that made those of its training."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from ding_llm.config import load_config
from ding_llm.config.schema import WorkflowEntry, covers
from ding_llm.data import Problem
from ding_llm.data.chat.reasoning import decode_reply, reasoning_opener
from ding_llm.errors import InputError, is_out_of_memory
from ding_llm.policies import LLMPolicy
from ding_llm.rollout import Completion, Request, generate
from ding_llm.rollout.engines import engine_dtype
from ding_llm.rollout.episodes.history import History, Messages
from ding_llm.rollout.episodes.rows import shown_text
from ding_llm.rollout.options import Sampling
from ding_llm.rollout.sampler import sample_seed

from .saved import CHAT_KEYS, SavedModel

_MODEL_KEYS = ("model.device", "model.autocast", "model.fast_path", "model.kernels", "model.frozen_dtype")
_TEMPERATURE = "rollout.temperature="
_SESSION = 0


class Answer(NamedTuple):
    text: str
    """With its reasoning, as a reward would get it."""
    prompt: list[int]
    tokens: list[int]
    notes: list[str]
    """What the user should know of it, such as that a limit has cut it."""


@dataclass(frozen=True)
class _WatchedRequest(Request):
    """Passes on the tokens so far each time that the engine asks whether they end the reply."""

    watch: Callable[[list[int]], None] = field(kw_only=True)
    may_end_early = True

    def early_end(self, tokens: Sequence[int], checked: int = 0) -> int | None:
        end = super().early_end(tokens, checked)
        if tokens and end is None and self.stop_ids.isdisjoint(tokens[checked:]):
            self.watch([*self.prompt, *tokens])
        return end


class Chat:
    """Without a chat template there are no turns, so each message is a prompt of its own."""

    def __init__(self, saved: SavedModel, overrides: Sequence[str] = ()) -> None:
        # Training refuses a temperature of 0, which here is greedy.
        temperatures = [word.removeprefix(_TEMPERATURE) for word in overrides if word.startswith(_TEMPERATURE)]
        overrides = [word for word in overrides if not word.startswith(_TEMPERATURE)]
        _check_overrides(overrides)
        settings = saved.chat_settings() | {"rollout.engine": "torch", "model.compile": False}
        settings |= {"rollout.max_concurrent_samples": 1, "model.frozen_dtype": _frozen_dtype(saved)}
        with tempfile.TemporaryDirectory(prefix="ding-llm-chat-") as scratch:
            cfg = saved.config(Path(scratch), settings, overrides)
            options = {"temperature": temperatures[-1] if temperatures else None, "for_training": False}
            self.sampling = Sampling.of(cfg, options, "the settings of the chat")
            self.policy = LLMPolicy(cfg, tokenizer=saved.given_tokenizer())
            self._source = self.policy.models.source
            self._encoder = self._source.encoder(cfg)
            self.sampling.check(self._source)
            _load(saved, self.policy)  # While its files are there.
        self.notes = _differences_from_training(saved, overrides)
        """What the run had and the chat has not."""
        if not self._encoder.uses_template:
            self.notes.append("There is no chat template in use, so the model continues each message by itself.")
        self._messages: Messages = []
        self._history = self._new_history()
        self._answers = 0

    def reset(self) -> None:
        """Begin a new conversation."""
        self._messages = []
        self._history = self._new_history()

    def answer(self, message: str, show: Callable[[str], None] = lambda text: None) -> Answer:
        """Sample the reply, and have `show` see its text as it grows. After an error, the message is forgotten."""
        if not self._encoder.uses_template:
            self.reset()
        history, messages, context, prompt = self._fitting([*self._messages, {"role": "user", "content": message}])
        tokenizer = self._source.tokenizer
        opener = reasoning_opener(tokenizer, prompt, messages)
        request = _WatchedRequest(
            **vars(self.sampling.request(self._source, prompt, messages, history.stop_ids, ())),
            watch=lambda tokens: show(decode_reply(tokenizer, tokens[len(prompt) :], opener)),
        )
        request = replace(request, seed=sample_seed(self.sampling.seed, 0, self._answers, 0), session=_SESSION)
        completion = self._sample(request)
        text = shown_text(tokenizer, request, completion, messages)

        notes = []
        if forgotten := (len(self._messages) + 1 - len(messages)) // 2:
            notes.append(f"The context is full, so the model no longer sees the oldest {forgotten} of the turns.")
        if completion.finish_reason == "length":
            notes.append(f"The reply was cut by {self._limit_after(prompt)}.")
        self._messages = history.record(messages, context, prompt + completion.tokens, text)
        self._history = history
        self._answers += 1
        return Answer(text, prompt, completion.tokens, notes)

    def _new_history(self) -> History:
        return History(self._encoder, self._source.stop_ids, Problem("", where="Your message"))

    def _fitting(self, messages: Messages) -> tuple[History, Messages, str, list[int]]:
        """The latest turns that leave room for a reply, with their text and ids."""
        history = self._history
        text, prompt = history.context(messages)
        limit = self._source.context_tokens
        if limit is None:
            return history, messages, text, prompt
        room = min(self.sampling.max_new_tokens, limit // 2)
        while len(prompt) + room > limit and len(messages) > 1:
            history, messages = self._new_history(), messages[2:]
            text, prompt = history.context(messages)
        if len(prompt) >= limit:
            raise InputError(f"Your message makes {len(prompt)} tokens, and the context holds {limit}. Shorten it.")
        return history, messages, text, prompt

    def _sample(self, request: Request) -> Completion:
        try:
            return generate(self.policy.engine, [request])[0]
        except KeyboardInterrupt:
            self.policy.close()  # Its cache may be half written. It starts again with the next request.
            raise

    def _limit_after(self, prompt: list[int]) -> str:
        limit = self._source.context_tokens
        if limit is not None and limit - len(prompt) < self.sampling.max_new_tokens:
            return f"the model's context of {limit} tokens"
        return f"rollout.max_new_tokens={self.sampling.max_new_tokens}"


def _load(saved: SavedModel, policy: LLMPolicy) -> None:
    policy.models.engine_dtype = engine_dtype(policy.cfg, policy.device)
    try:
        saved.restore(policy.cfg, policy.models)
        policy.models.current_policy()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        smaller = "Set model.frozen_dtype=nf4, or serve" if saved.has_adapter else "Serve"
        raise InputError(
            f"A chat holds the whole model on one device, and {policy.device} has no room for it. "
            f"{smaller} what `ding-llm export` writes with a program that splits it, such as vLLM."
        ) from error


def _check_overrides(overrides: Sequence[str]) -> None:
    load_config(None, overrides)
    keys = (*CHAT_KEYS, *_MODEL_KEYS)
    for key in (override.partition("=")[0].strip() for override in overrides):
        if not covers(keys, key):
            raise InputError(f"{key} has no effect on a chat. Remove it. These have: {', '.join(keys)}.")


def _frozen_dtype(saved: SavedModel) -> str:
    """How the run held the base of its adapter."""
    return str(saved.setting("model.frozen_dtype") or "auto") if saved.has_adapter else "auto"


def _differences_from_training(saved: SavedModel, overrides: Sequence[str]) -> list[str]:
    notes = []
    has_own_prompts = saved.setting("data.system_prompt_key") or len(saved.system_prompts()) > 1
    if has_own_prompts and not any(override.startswith("data.system_prompt=") for override in overrides):
        notes.append("The run's data had several system prompts. Give one with data.system_prompt=...")
    if saved.has_lost_its_nf4_base:
        notes.append("The adapter was trained on an nf4 base, but is merged into the original weights here.")
    entries = [saved.settings, *(saved.setting("data.tasksets") or []), *(saved.setting("workflows") or {}).values()]
    if any(entry.get(key) for entry in entries for key in WorkflowEntry.model_fields):
        notes.append("The run had tools, an environment or an agent. The chat runs none, and shows the model none.")
    return notes
