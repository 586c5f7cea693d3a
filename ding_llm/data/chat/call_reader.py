"""Reads the tool calls in a model's replies, once a call that its template wrote has been read back."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from ding_llm._core.log import logger

from .call_forms import Call, checked_call
from .reasoning import call_tokens, split_reasoning
from .template_probe import CALL, TOOL, TemplateProbe
from .tool_text import CALL_FORMAT, read_calls


class CallReader:
    """Reads by the tokenizer's `response_template`, if that reads the template's own call, and by the known forms."""

    def __init__(self, tokenizer: Any, probe: TemplateProbe | None, stop_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._probe = probe
        self._call_tokens = call_tokens(tokenizer)
        self._has_parser = bool(getattr(tokenizer, "response_template", None))
        self._call_ending: int | None = None
        """The stop token that ends calls and no answers."""
        self.needs_text_form = False
        """Whether the template's own calls cannot be read, so that the model has to be told `CALL_FORMAT`."""
        self.advice = f"Write {CALL_FORMAT}"
        """For a model whose call was malformed."""
        if probe and probe.written_call:
            self._read_back(probe, stop_ids)

    def read(self, prompt: Sequence[int], ids: Sequence[int], text: str, tools: Sequence[Any]) -> dict[str, Any] | None:
        """The fields of a message for a reply that makes calls, or None. A malformed call is a `ValueError`."""
        if self._has_parser and split_reasoning(text).answer and (message := self._parsed(list(prompt), list(ids))):
            return message
        content, calls = read_calls(text, tools)
        if calls:
            return {"content": content, "tool_calls": calls}
        if self._tries_to_call(split_reasoning(text).answer, tools) or ids[-1] == self._call_ending:
            raise ValueError("the call is not in a form that can be read")
        return None

    def _read_back(self, probe: TemplateProbe, stop_ids: frozenset[int]) -> None:
        assert probe.written_call
        prompt, turn = probe.written_call
        endings = probe.endings(stop_ids)
        ending = "" if endings.call is None else self._tokenizer.decode([endings.call])
        call = turn.partition(ending)[0] if ending else turn
        self._has_parser = self._has_parser and (self._parsed(prompt, call + ending) or {}).get("tool_calls") == [CALL]
        self._call_ending = endings.call if endings.answer not in (None, endings.call) else None
        is_known = False
        with suppress(ValueError):
            is_known = read_calls(call, [TOOL])[1] == [CALL]
        if not (is_known or self._has_parser):
            self.needs_text_form = True
            logger.warning(
                "The chat template writes a tool call as %r, which cannot be read. The model is told to write %s "
                "instead. To keep its own form, give its tokenizer a response_template.",
                call,
                CALL_FORMAT,
            )
        elif probe.shows_tools:
            self.advice = "Write the call again."

    def _parsed(self, prompt: str | list[int], reply: str | list[int]) -> dict[str, Any] | None:
        """The reply as transformers reads it, if that finds calls."""
        try:
            message: dict[str, Any] = self._tokenizer.parse_response(reply, prefix=prompt)
            calls: list[Call] = [checked_call(call.get("function", call)) for call in message.get("tool_calls") or []]
        except Exception:  # A response template raises many kinds on what it does not expect.
            return None
        return message | {"content": message.get("content") or "", "tool_calls": calls} if calls else None

    def _tries_to_call(self, answer: str, tools: Sequence[Any]) -> bool:
        """Whether an answer has a token that is made for calls, or begins one as the template does."""
        if any(token in answer for token in self._call_tokens):
            return True
        if not (self._probe and self._probe.around_name and tools):
            return False
        before, after = self._probe.around_name
        # The call's id may differ, and the spacing.
        pieces = [r"\s*".join(map(re.escape, piece.split())) for piece in before.split("call00000")]
        names = "|".join(re.escape(tool["function"]["name"]) for tool in tools)
        start = r"\S*".join(pieces) or r"\A"
        return bool(re.search(rf"{start}\s*(?:{names})\b{re.escape(after)}", answer))


def call_reader(tokenizer: Any, probe: TemplateProbe | None, stop_ids: frozenset[int]) -> CallReader:
    """The one reader for these. Without a probe, it is that of a model with no chat template."""
    return _call_reader(tokenizer, probe, stop_ids, json.dumps(getattr(tokenizer, "response_template", None)))


@lru_cache(256)
def _call_reader(tokenizer: Any, probe: TemplateProbe | None, stop_ids: frozenset[int], _: str) -> CallReader:
    return CallReader(tokenizer, probe, stop_ids)
