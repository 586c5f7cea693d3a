"""Turns prompts into token ids."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from math import inf
from typing import Any

from ding_llm._core.log import logger
from ding_llm.config.schema import DataConfig
from ding_llm.data.images import ImageSpan
from ding_llm.data.problems import Problem
from ding_llm.errors import InputError, first_line, suggest

from .control_tokens import as_text, escaped, leading_ids, token_ids
from .image_tokens import IMAGE, ImageFormat, find_spans, with_image_tokens, without_digests
from .messages import images_in
from .template import ChatTemplate, Messages
from .template_probe import Endings, TemplateProbe, probe_of
from .tool_text import with_calls_as_text, with_tools_described
from .turns import TurnWriter, Unusable, with_reasoning_in_field

IMAGES_NEED_TEMPLATE = "images need a chat template. Use an instruct model, with data.use_chat_template=true."


def _no_images() -> ImageFormat:
    raise InputError("There are images, but only a tokenizer to encode them with. Remove them.")


@dataclass
class PromptEncoder:
    """Renders prompts with the chat template and the config's system prompt, and tokenises them."""

    tokenizer: Any
    data: DataConfig
    context_tokens: int | None
    image_format: Callable[[], ImageFormat] = _no_images
    """Called once an image is met. It raises for a model that takes none."""
    tools_as_text: bool = False
    """Whether to describe tools in text, also where the template has a form for them."""

    def __post_init__(self) -> None:
        if not self.data.chat_template_kwargs:
            return
        if not self.tokenizer.chat_template:
            raise InputError("data.chat_template_kwargs is set, but the tokenizer has no chat template. Unset it.")
        known = ChatTemplate.of(self.tokenizer, self.data.chat_template_kwargs).variables()
        if unread := self.data.chat_template_kwargs.keys() - known:
            name = min(unread)
            advice = suggest(name, sorted(known)) if known else "Unset it."
            raise InputError(f"The chat template never reads {name!r}, which data.chat_template_kwargs sets. {advice}")

    @property
    def uses_template(self) -> bool:
        """Whether a string prompt becomes a user turn."""
        return bool(self.data.use_chat_template and self.tokenizer.chat_template)

    def is_plain(self, problem: Problem) -> bool:
        """Whether the problem's prompts get no chat template."""
        return isinstance(problem.prompt, str) and not self.uses_template

    def encode(self, problem: Problem) -> list[int]:
        """The ids from which the model is to go on. It continues a last message that is the assistant's."""
        prompt = problem.prompt
        if self.is_plain(problem):
            system = problem.system_prompt or self.data.system_prompt
            return self.tokenize(f"{system}\n\n{prompt}" if system else str(prompt), problem, plain=True)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return self.tokenize(self.prompt_text(messages, problem), problem, plain=False)

    def image_spans(self, ids: list[int], messages: str | Messages, replies: Iterable[slice] = ()) -> list[ImageSpan]:
        """Where the images of a prompt or conversation stand among its ids. The model wrote those in `replies`."""
        images = [] if isinstance(messages, str) else images_in(messages)
        if not images:
            return []
        image_format = self.image_format()
        token = self.tokenizer.convert_ids_to_tokens(image_format.token_id)
        counts = [image_format.expansion(image).count(token) for image in images]
        return find_spans(ids, images, counts, image_format.token_id, replies)

    def endings(self, problem: Problem, stop_ids: frozenset[int]) -> Endings:
        """The tokens on which the template ends a turn, for a model that declares these stop tokens."""
        if self.is_plain(problem) or not self.tokenizer.chat_template:
            return Endings(None, None)
        return self.probe(problem).endings(stop_ids)

    def stop_ids(self, problem: Problem, declared: frozenset[int]) -> frozenset[int]:
        """The tokens that end a reply: those that the model declares, and those on which its template ends a turn."""
        return declared | {token for token in self.endings(problem, declared) if token is not None}

    def fitting(self, problems: list[Problem]) -> list[Problem]:
        """The problems within `data.max_prompt_tokens`. Any other that leaves no room for a reply is an error."""
        limit = self.data.max_prompt_tokens
        kept = []
        room = min(filter(None, (limit, self.context_tokens)), default=inf)
        overheads: dict[Any, int] = {}
        for problem in problems:
            if not problem.prompt:  # An environment will give one.
                kept.append(problem)
                continue
            # A text has no more tokens than bytes, so most prompts need not be tokenised to know that they fit.
            shape, text_bytes = _shape(problem)
            size = overheads.get(shape, 0) + text_bytes
            if shape not in overheads or size >= room:
                size = len(self.encode(problem))
                if shape is not None:
                    overheads.setdefault(shape, size)
            if limit is not None and size > limit:
                continue
            if self.context_tokens is not None and size >= self.context_tokens:
                raise InputError(
                    f"{problem.where}: the prompt has {size} tokens, which leaves no room for a reply in the model's "
                    f"context of {self.context_tokens}. Shorten it, or set data.max_prompt_tokens below "
                    f"{self.context_tokens} to drop such prompts."
                )
            kept.append(problem)
        if not kept:
            raise InputError(f"Every prompt is longer than data.max_prompt_tokens={limit}. Raise it.")
        if dropped := len(problems) - len(kept):
            logger.warning("Dropped %d of %d prompts for having over %d tokens.", dropped, len(problems), limit)
        return kept

    def prompt_text(self, messages: Messages, problem: Problem) -> str:
        """The text that asks for the next reply, or for the rest of a last message that is the assistant's."""
        if messages[-1]["role"] != "assistant":
            return self.render(messages, problem, add_generation_prompt=True)
        try:
            return self.turn_writer(problem, messages).prefilled(messages)
        except Unusable as reason:
            raise InputError(f"{problem.where}: the last message cannot be continued, because {reason}.") from None

    def turn_writer(self, problem: Problem, messages: Messages) -> TurnWriter:
        return TurnWriter(partial(self.render, problem=problem), self.probe(problem, messages).reasoning)

    def probe(self, problem: Problem, messages: Messages | None = None) -> TemplateProbe:
        """What the template does under the problem's variables, with or without a system message and tools."""
        if not self.tokenizer.chat_template:
            raise InputError(
                f"{problem.where}: the row is a list of messages, but the tokenizer has no chat template. "
                "Use an instruct model, or string prompts."
            )
        own_options = _column(problem, "chat_template_kwargs", dict)
        template = ChatTemplate.of(self.tokenizer, self.data.chat_template_kwargs | own_options)
        for name in own_options:
            _warn_if_unread(ChatTemplate.of(self.tokenizer), name)
        opening = messages or problem.prompt
        has_system = isinstance(opening, list) and bool(opening) and opening[0]["role"] == "system"
        has_system = has_system or bool(problem.system_prompt or self.data.system_prompt)
        return probe_of(template, has_system, bool(_column(problem, "tools", list)))

    def render(self, messages: Messages, problem: Problem, **ending: bool) -> str:
        """The conversation as text for `tokenize`. Only the template and the assistant can write control tokens."""
        images = images_in(messages)
        image_format = self.image_format() if images else None
        if images and problem.text_prompt is not None and not self.uses_template:
            raise InputError(f"{problem.where}: {IMAGES_NEED_TEMPLATE}")
        probe = self.probe(problem, messages)
        try:
            text = self._render(messages, problem, probe, ending, image_format, parse_arguments=True)
        except InputError:
            if not any(message.get("tool_calls") for message in messages):
                raise
            text = self._render(messages, problem, probe, ending, image_format, parse_arguments=False)
        return with_image_tokens(text, images, image_format, problem.where) if image_format else text

    def _render(
        self,
        messages: Messages,
        problem: Problem,
        probe: TemplateProbe,
        ending: dict[str, bool],
        image_format: ImageFormat | None,
        parse_arguments: bool,
    ) -> str:
        messages = [_for_templates(message, parse_arguments) for message in messages]
        system = problem.system_prompt or self.data.system_prompt
        if system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        messages = [
            message if message["role"] == "assistant" else escaped(self.tokenizer, message) for message in messages
        ]
        if image_format:  # Not even the assistant's text may pass for an image.
            for token in {image_format.placeholder, self.tokenizer.convert_ids_to_tokens(image_format.token_id)}:
                messages = as_text(messages, token)
        try:
            tools = escaped(self.tokenizer, _column(problem, "tools", list)) or None
            if tools or any(message["role"] == "tool" or message.get("tool_calls") for message in messages):
                messages, tools = self._with_supported_tools(messages, tools, probe)
            messages = [_with_supported_reasoning(message, probe) for message in messages]
            return probe.template.apply(messages, tools, **ending)
        except Exception as error:  # A template is a program, and raises whatever it likes.
            raise InputError(f"{problem.where}: the chat template refuses this row: {first_line(error)}") from error

    def _with_supported_tools(self, messages: Messages, tools: Any, probe: TemplateProbe) -> tuple[Messages, Any]:
        """The messages and tools, with what the template would refuse, or leave out without a word, as text."""
        if tools and (self.tools_as_text or not probe.shows_tools):
            # The calls too, so that they have the form which the model is told.
            return with_calls_as_text(with_tools_described(messages, tools)), None
        if tools and not probe.written_call:  # The template lists the tools, and has no form for a call.
            messages = with_tools_described(messages, [])
        returns_image = any(message["role"] == "tool" and IMAGE in str(message.get("content")) for message in messages)
        if returns_image and not probe.shows_images_in_results:
            return with_calls_as_text(messages), tools
        return with_calls_as_text(messages, keep=probe.shows_calls), tools

    def tokenize(self, text: str, problem: Problem, plain: bool) -> list[int]:
        """The ids of a text from `render`; or, if `plain`, of one that no template made."""
        text = without_digests(text)
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError(f"{problem.where}: the text holds half of a surrogate pair. Remove it.") from None
        ids = token_ids(self.tokenizer, text)
        if not ids:
            raise InputError(f"{problem.where}: the tokenizer makes no tokens of the prompt. Check both.")
        if not plain:  # A template writes its own special tokens.
            return ids
        # Take what the tokenizer puts before a text (BOS), but only once, and not what it puts after (EOS).
        lead = leading_ids(self.tokenizer, text)
        return ids if ids[: len(lead)] == lead else lead + ids

    def ids_after(self, context: list[int], whole: list[int], text: str, problem: Problem) -> list[int]:
        """The ids of `text`, which is what `whole` has after `context`."""
        if whole[: len(context)] == context:
            return whole[len(context) :]
        # A token spans the border. The model is given the prompt alone, so the reply must start a new one.
        return self.tokenize(text, problem, plain=False)


def _shape(problem: Problem) -> tuple[Any, int]:
    """What decides the tokens that a template adds, and the bytes of the text. None: only encoding it tells."""
    prompt = problem.prompt
    messages = [{"role": "", "content": prompt}] if isinstance(prompt, str) else prompt
    has_more_fields = any(len(message) != 2 for message in messages)
    if has_more_fields or problem.row.get("tools") or problem.row.get("chat_template_kwargs"):
        return None, 0
    try:
        size = sum(len(message["content"].encode()) + 2 for message in messages)
        size += len((problem.system_prompt or "").encode())
    except (AttributeError, KeyError, UnicodeEncodeError):
        return None, 0
    return (bool(problem.system_prompt), *(message["role"] for message in messages)), size


def _column(problem: Problem, name: str, kind: type) -> Any:
    """A list or object that the row gives the template, perhaps as JSON. It is empty if the row has none."""
    value = problem.row.get(name) or None
    with suppress(ValueError):
        value = json.loads(value) if isinstance(value, str) else _without_nulls(value)
    if not isinstance(value, kind | tuple | None):
        raise InputError(
            f"{problem.where}: the chat template refuses this row, as {name!r} is {value!r:.60}. "
            f"Give a {kind.__name__}, or its JSON."
        )
    return value or kind()


@cache
def _warn_if_unread(template: ChatTemplate, name: str) -> None:
    """No error, as a dataset may have variables for the templates of other models."""
    if name not in template.variables():
        logger.warning("The chat template never reads %r, which a row's chat_template_kwargs sets.", name)


def _with_supported_reasoning(message: dict[str, Any], probe: TemplateProbe) -> dict[str, Any]:
    """The message with its reasoning where the template looks, which would else drop it or add a second block."""
    if message["role"] != "assistant" or not (probe.reasoning and probe.reasoning.field):
        return message
    has_no_room = bool(message.get("tool_calls")) and not probe.has_room_for_content
    return with_reasoning_in_field(message, probe.reasoning, content_too=has_no_room)


def _without_nulls(value: Any) -> Any:
    """The value without its null entries. Arrow gives each object the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _for_templates(message: dict[str, Any], parse_arguments: bool) -> dict[str, Any]:
    """A copy of the message in the form that templates take.

    Most encode a call's arguments as JSON, and would encode a string of it twice. Some need the string.
    """
    null_content = {"content": None} if "content" in message else {}
    message = null_content | _without_nulls(dict(message))
    if isinstance(message.get("content"), list):
        parts = message["content"]
        message["content"] = "".join(IMAGE if part.get("type") == "image" else part["text"] for part in parts)
    if isinstance(message.get("tool_calls"), list):
        for call in message["tool_calls"]:
            with suppress(KeyError, TypeError, ValueError):
                function = call["function"]
                is_text = isinstance(function["arguments"], str)
                if parse_arguments and is_text:
                    function["arguments"] = json.loads(function["arguments"])
                elif not parse_arguments and not is_text:
                    function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return message
