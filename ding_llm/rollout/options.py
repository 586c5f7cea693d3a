"""How replies are sampled: the config's keys, with a caller's own values over them."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, Self

from pydantic import ValidationError

from ding_llm.config import Config
from ding_llm.config.mistakes import explain_options
from ding_llm.config.schema import (
    Count,
    MinP,
    RolloutConfig,
    SamplingSection,
    Stop,
    ThinkingTokens,
    TopK,
    TopP,
    Weight,
    Whole,
)
from ding_llm.data.chat.reasoning import reasoning_opener
from ding_llm.data.images import ImageSpan
from ding_llm.errors import InputError
from ding_llm.model.source import ModelSource

from .engine import Request
from .stop_strings import StopStrings
from .thinking import ReasoningMarks, ThinkingBudget

CONTROLS = ("top_p", "top_k", "min_p", "stop", "thinking_tokens")
"""The keys of `rollout` that one reply of an episode may have other values for, beside its length."""

_stop_strings = lru_cache(16)(StopStrings)
_reasoning_marks = lru_cache(4)(lambda tokenizer, template: ReasoningMarks(tokenizer))


class Sampling(SamplingSection):
    """The options of `policy.rollout`. But for the last two, they are the keys of `rollout`."""

    samples_per_prompt: Whole = 1
    max_new_tokens: Count = 1
    temperature: Weight = 1.0
    """0 is greedy."""
    top_p: TopP = 1.0
    top_k: TopK = 0
    min_p: MinP = 0.0
    stop: Stop = []  # noqa: RUF012  # pydantic copies it.
    thinking_tokens: ThinkingTokens = None
    seed: Whole = 0
    for_training: bool = True
    """False records no kept sets."""

    @classmethod
    def of(cls, cfg: Config, options: Mapping[str, Any], where: str) -> Self:
        """The config's values, with the `options` that were given in `where` over them."""
        values = cfg.rollout.model_dump(include=set(cls.model_fields))
        return cls.model_validate(values | {"seed": cfg.seed} | checked_options(options, where))

    def for_reply(self, options: Mapping[str, Any], where: str) -> Self:
        """With the options of one reply of an episode. The others are the same for all its rows."""
        options = checked_options(options, where)
        for name in options.keys() - {"max_new_tokens", *CONTROLS}:
            if options[name] != getattr(self, name):
                raise InputError(f"In {where}, {name} differs from that of the whole episode. Leave it out.")
        return self.model_copy(update=options) if options else self

    def check(self, source: ModelSource) -> None:
        """Refuse what this model does not allow."""
        if self.thinking_tokens is not None:
            _marks_of(source)

    def request(
        self,
        source: ModelSource,
        prompt: Sequence[int],
        messages: Any,
        stop_ids: frozenset[int],
        images: Sequence[ImageSpan],
    ) -> Request:
        """The request for a reply, but for its seed. `messages` and `images` are those that the prompt shows."""
        thinking = None
        if self.thinking_tokens is not None:
            is_open = bool(reasoning_opener(source.tokenizer, prompt, messages))
            thinking = ThinkingBudget(self.thinking_tokens, _marks_of(source), is_open)
        keeps_all = not self.top_k or self.top_k >= source.config.get_text_config().vocab_size
        return Request(
            prompt,
            self.max_new_tokens,
            self.temperature,
            stop_ids=stop_ids,
            images=tuple(images),
            min_p=self.min_p,
            top_k=0 if keeps_all else self.top_k,
            top_p=self.top_p,
            needs_kept=self.for_training,
            stop=_stop_strings(source.tokenizer, tuple(self.stop)) if self.stop else None,
            thinking=thinking,
        )


def checked_options(options: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Sampling options in the config's form. Those that are None, or foreign and without effect, are left out."""
    given = {name: value for name, value in options.items() if value is not None}
    if not given:
        return {}
    try:
        return Sampling.model_validate(given).model_dump(exclude_unset=True)
    except ValidationError as error:
        raise InputError(explain_options(error, where, Sampling.model_fields)) from None


def controls_for(policy: Any, wanted: Mapping[str, Any]) -> dict[str, Any]:
    """Those `CONTROLS` that `policy.rollout` has to be told. A user's own policy may not take the others."""
    cfg = getattr(policy, "cfg", None)
    own = cfg.rollout if isinstance(cfg, Config) else RolloutConfig()
    differing = {name: wanted[name] for name in CONTROLS if wanted[name] != getattr(own, name)}
    # As an argument, None would stand for the policy's own budget.
    return {name: -1 if value is None else value for name, value in differing.items()}


def _marks_of(source: ModelSource) -> ReasoningMarks:
    return _reasoning_marks(source.tokenizer, str(source.tokenizer.chat_template))
