"""Finds out how a chat template writes tools, reasoning and the end of a turn, by rendering small conversations.

Its source does not tell: templates mention tools and then ignore them, drop calls, or refuse results.
"""

import json
import os
import re
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

from .image_tokens import IMAGE
from .reasoning import closing_of, is_reasoning, marks_in, split_leading_marks, split_trailing_marks
from .template import ChatTemplate

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_QUESTION, _THOUGHT, _ANSWER, _RESULT = "probed_question", "probed_thought", "probed_answer", "probed_result"
_NAME, _VALUE = "probed_tool", "probed value"
_FUNCTION = {
    "name": _NAME,
    "description": "Probes.",
    "parameters": {
        "type": "object",
        "properties": {"n": {"type": "integer", "description": "Any."}, "x": {"type": "string", "description": "Any."}},
        "required": ["n", "x"],
    },
}
TOOL = {"type": "function", "function": _FUNCTION, **_FUNCTION}  # Templates read either form.
CALL = {"name": _NAME, "arguments": {"n": 7, "x": _VALUE}}


class ReasoningForm(NamedTuple):
    """How a template writes reasoning. The marks have its spacing."""

    opening: str
    closing: str
    field: str | None = None
    """The key of a message under which it looks for the reasoning."""
    reads_content: bool = False
    """Whether it also finds reasoning that stands, with its marks, in the content."""


class Endings(NamedTuple):
    """The tokens on which the model ends an answer and a tool call. None: the template shows no such token."""

    answer: int | None
    call: int | None


class TemplateProbe:
    """Asks one template what it shows, in a conversation with or without a system message and tools."""

    def __init__(self, template: ChatTemplate, has_system: bool, has_tools: bool) -> None:
        self.template = template
        self._has_system = has_system
        self._has_tools = has_tools
        self._shows_calls = cache(self._find_whether_it_shows_calls)
        self.endings = cache(self._find_endings)
        """The `Endings` of a model that has these stop tokens."""

    @cached_property
    def shows_tools(self) -> bool:
        return _NAME in self._render()

    @cached_property
    def shows_images_in_results(self) -> bool:
        call, result = self._call(""), self._result()
        with_images = (self._render(call, result | {"content": _RESULT + count * IMAGE}) for count in (1, 2))
        return len(set(with_images)) == 2

    def shows_calls(self, message: dict[str, Any]) -> bool:
        """Whether it shows the calls of an assistant's turn that is shaped like this one, and their results."""
        content = message.get("content")
        return self._shows_calls(_ANSWER if content else content, 2 if len(message.get("tool_calls") or ()) > 1 else 1)

    @cached_property
    def has_room_for_content(self) -> bool:
        """Whether a turn with reasoning and calls may have content too. Gemma's would stand after the results."""
        text = self._after_question(self._call(_ANSWER) | dict.fromkeys(REASONING_FIELDS, _THOUGHT), self._result())
        return text.find(_ANSWER) < text.find(_RESULT)

    @cached_property
    def reasoning(self) -> ReasoningForm | None:
        """None if the template knows no reasoning."""
        for reply in self._answer(), self._call(""):  # Some show it only before a call.
            for field in REASONING_FIELDS:
                text = self._after_question(reply | {field: _THOUGHT})
                before, found, after = text.partition(_THOUGHT)
                openings, closings = marks_in(before)[0], marks_in(after)[1]
                if found and openings and closings:
                    opening = before[before.rindex(openings[-1]) :]
                    closing = after[: len(after) - len(after.partition(closings[0])[2].lstrip())]
                    inline = reply | {"content": opening + _THOUGHT + closing + reply["content"]}
                    reads_content = squeezed(self._after_question(inline)) == squeezed(text)
                    return ReasoningForm(opening, closing, field, reads_content)
        marks = split_trailing_marks(self._render(for_reply=True))[1]
        if is_reasoning(marks):
            return ReasoningForm(marks, closing_of(marks_in(marks)[0][-1]))
        return ReasoningForm("<think>", "</think>") if "</think>" in self.template.source else None

    @cached_property
    def written_call(self) -> tuple[str, str] | None:
        """The prompt before `CALL`, and its turn as the template writes it. None if it writes no calls."""
        prompt, text = self._render(for_reply=True), self._render(self._call(""))
        asked, turn = prompt.partition(_QUESTION)[2], text.partition(_QUESTION)[2]
        if _VALUE not in turn:
            return None
        turn = turn[len(shared_start(asked, turn)) :]
        return text.removesuffix(turn), turn

    @cached_property
    def around_name(self) -> tuple[str, str] | None:
        """What a call has before the tool's name that an answer has not, and the character after the name."""
        call, answer = self._after_question(self._call("")), self._after_question(self._answer())
        before, found, after = call.partition(_NAME)
        before = split_leading_marks(before[len(shared_start(before, answer)) :])[1]
        return (before.strip(), after[:1].strip()) if found else None

    def _find_whether_it_shows_calls(self, content: str | None, count: int) -> bool:
        ids = [f"call{number:05}" for number in range(count)]
        results = [self._result(key) for key in ids]
        for form in (dict, json.dumps):  # Some templates need the arguments as a string.
            functions = {key: {"name": _NAME, "arguments": form({"x": f"gave_{key}"})} for key in ids}
            calls = [{"id": key, "type": "function", "function": function} for key, function in functions.items()]
            text = self._render({"role": "assistant", "content": content, "tool_calls": calls}, *results)
            if all(f"gave_{key}" in text and f"{_RESULT}_{key}" in text for key in ids):
                return True
        return False

    def _find_endings(self, stop_ids: frozenset[int]) -> Endings:
        tokens = {token.content: index for index, token in self.template.tokenizer.added_tokens_decoder.items()}

        def ending(text: str) -> str | None:
            """The first stop token in the text, or else the token on which it ends."""
            stops = [token for token, index in tokens.items() if index in stop_ids and token in text]
            last = max((token for token in tokens if text.rstrip().endswith(token)), key=len, default=None)
            return min(stops, key=text.index, default=last)

        def first_token(text: str) -> str | None:
            return max((token for token in tokens if text.lstrip().startswith(token)), key=len, default=None)

        answer, call = self._answer() | dict.fromkeys(REASONING_FIELDS, _THOUGHT), self._call("")
        turn, found, after_answer = self._after_question(answer).partition(_ANSWER)
        if not found:
            return Endings(None, None)
        before_user = self._after_question(answer, {"role": "user", "content": "Go."}).partition(_ANSWER)[2]
        after_call = self._after_question(call).partition(_VALUE)[2]
        asking = self._render(for_reply=True).partition(_QUESTION)[2]
        if after_answer.strip() and after_answer == asking:  # The template always asks for another reply.
            of_answer = of_call = first_token(after_answer)
        elif after_answer.strip():
            # A conversation's last turn may have more after it than the others, or end on another token.
            of_answer = ending(shared_start(after_answer, before_user)) or ending(after_answer)
            of_call = of_answer if of_answer and of_answer in after_call else ending(after_call)
        else:  # As in GLM, the model ends its turn by opening the next.
            before_result = self._after_question(call, self._result()).partition(_VALUE)[2]
            of_answer, of_call = first_token(before_user), first_token(before_result.removeprefix(after_call))
        after_thought = turn.partition(_THOUGHT)[2]  # A token that also ends the reasoning must not stop the model.
        return Endings(
            *(tokens[token] if token and token not in after_thought else None for token in (of_answer, of_call))
        )

    def _answer(self) -> dict[str, Any]:
        return {"role": "assistant", "content": _ANSWER}

    def _call(self, content: str) -> dict[str, Any]:
        """A turn that makes `CALL`, with the arguments as a string if the template needs that."""

        def turn(arguments: Any) -> dict[str, Any]:
            call = {"id": "call00000", "type": "function", "function": {"name": _NAME, "arguments": arguments}}
            return {"role": "assistant", "content": content, "tool_calls": [call]}

        arguments = CALL["arguments"]
        return turn(arguments if self._render(turn(arguments)) else json.dumps(arguments))

    def _result(self, key: str = "call00000") -> dict[str, Any]:
        return {"role": "tool", "tool_call_id": key, "name": _NAME, "content": f"{_RESULT}_{key}"}

    def _after_question(self, *later: dict[str, Any]) -> str:
        return self._render(*later).partition(_QUESTION)[2]

    def _render(self, *later: dict[str, Any], for_reply: bool = False) -> str:
        """A small conversation that ends on the `later` messages; empty if the template refuses it."""
        opening = [{"role": "user", "content": _QUESTION}]
        if self._has_system:
            opening.insert(0, {"role": "system", "content": "Help."})
        offered = [TOOL] if self._has_tools else None
        try:
            return self.template.apply([*opening, *later], offered, add_generation_prompt=for_reply)
        except Exception:  # A template is a program, and raises whatever it likes.
            return ""


@lru_cache(256)
def probe_of(template: ChatTemplate, has_system: bool = False, has_tools: bool = False) -> TemplateProbe:
    """The one probe for these, which keeps its answers."""
    return TemplateProbe(template, has_system, has_tools)


def shared_start(first: str, second: str) -> str:
    """The text with which both begin, without the first half of a tag."""
    return re.sub(r"<[^<>]*\Z|\[[A-Z_/]*\Z", "", os.path.commonprefix([first, second]))  # noqa: RUF071


def squeezed(text: str) -> str:
    """The text without any white space, for comparing what a template may have respaced."""
    return "".join(text.split())
