"""Turns a growing conversation into token ids, without tokenising again what the model sampled."""

from dataclasses import dataclass, replace
from typing import Any

from ding_llm.data import Problem
from ding_llm.data.chat.control_tokens import escaped
from ding_llm.data.chat.encoder import PromptEncoder
from ding_llm.data.chat.tool_text import with_calls_as_text, with_tools_described
from ding_llm.data.chat.transcript import squeezed

Messages = list[dict[str, Any]]


@dataclass
class _Said:
    before: str
    """The rendered context of the reply."""
    tokens: list[int]
    """That context's ids, and the reply's."""
    text: str
    place: int
    message: dict[str, Any]
    content: str
    """The message's, as it first stood."""


class History:
    def __init__(self, encoder: PromptEncoder, stop_ids: frozenset[int], problem: Problem) -> None:
        self._encoder, self._stop_ids, self._problem = encoder, stop_ids, problem
        self._plain = isinstance(problem.prompt, str) and not encoder.uses_template
        self._said: list[_Said] = []

    def offer(self, schemas: list[dict[str, Any]]) -> None:
        self._problem = replace(self._problem, row=self._problem.row | {"tools": schemas})

    def context(self, messages: Messages) -> tuple[str, list[int]]:
        """The text and ids that ask for the next reply. Where the template has rewritten history, the ids are new."""
        text = self._render(messages, ask=True)
        for said in reversed(self._said):
            if (rest := self._after(said, text, messages)) is not None:
                # With the template's end of turn, so that no tokenizer takes the rest for the start of a text.
                ids = self._encoder.tokenize(rest, self._problem, plain=False) if rest else []
                doubled = said.tokens[-1] in self._stop_ids and (not ids or ids[0] == said.tokens[-1])
                return text, (said.tokens[:-1] if doubled else said.tokens) + ids
        return text, self._encoder.tokenize(text, self._problem, plain=self._plain)

    def record(self, messages: Messages, before: str, tokens: list[int], text: str) -> Messages:
        """The messages with the reply: as a new one, or as the rest of a final assistant message."""
        begun = messages[-1]["role"] == "assistant"
        place, content = len(messages) - begun, (messages[-1].get("content") or "" if begun else "") + text
        message = {"role": "assistant", "content": content}
        self._said.append(_Said(before, tokens, text, place, message, content))
        return [*messages[:place], message]

    def _after(self, said: _Said, text: str, messages: Messages) -> str | None:
        """What follows an earlier reply in the text; None unless both it and its context are shown as they were."""
        if said.place >= len(messages) or not text.startswith(said.before):
            return None
        message, rest = messages[said.place], text[len(said.before) :]
        if message is said.message and message.get("tool_calls"):
            # The template spells the calls in its own way, up to its end of turn.
            shown = self._render(messages[: said.place + 1], ask=False)[len(said.before) :]
            ends = (shown.rfind(each) for each in self._encoder.tokenizer.convert_ids_to_tokens(list(self._stop_ids)))
            shown = shown[: max((at for at in ends if at >= 0), default=len(shown.rstrip()))]
            forms = [shown] if squeezed(message["content"] or "") in squeezed(shown) else []
        else:
            forms = [said.text] if message.get("content") == said.content else []
        for form in forms:
            if rest.startswith(form):
                return rest[len(form) :]
            if form.strip() and rest.lstrip().startswith(form.strip()):  # Other spaces around it are no rewriting.
                return rest.lstrip()[len(form.strip()) :]
        return None

    def _render(self, messages: Messages, ask: bool) -> str:
        begun = ask and messages[-1]["role"] == "assistant"
        if not self._plain:
            return self._encoder.render(
                messages, self._problem, add_generation_prompt=ask and not begun, continue_final_message=begun
            )
        # What opens the episode is a prompt as the user rendered it. Later observations and results are text.
        opening = next((at for at, message in enumerate(messages) if message["role"] == "assistant"), len(messages))
        messages = [
            message if at < opening or message["role"] == "assistant" else escaped(self._encoder.tokenizer, message)
            for at, message in enumerate(messages)
        ]
        if system := self._problem.system_prompt or self._encoder.data.system_prompt:
            messages = [{"role": "system", "content": system}, *messages]
        if isinstance(tools := self._problem.row.get("tools"), list):
            messages = with_tools_described(messages, tools)
        text, previous = "", ""
        for each in with_calls_as_text(messages):
            gap = "" if not previous or each["role"] == "assistant" else "\n" if previous == "assistant" else "\n\n"
            text, previous = text + gap + each["content"], each["role"]
        return text
