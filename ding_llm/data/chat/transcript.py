"""Tokenises given replies as if the model had sampled them."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from ding_llm.data.images import ImageSpan
from ding_llm.data.layouts.examples import Sample, Turns
from ding_llm.errors import InputError

from .conversation import Conversation, Reply
from .encoder import PromptEncoder
from .reasoning import decode_reply
from .template import Messages
from .turns import Unusable, text_in, with_prefill


@dataclass
class Transcript:
    """Token ids, and which of them are the model's own."""

    tokens: list[int] = field(default_factory=list)
    mask: list[bool] = field(default_factory=list)
    images: list[ImageSpan] = field(default_factory=list)

    def extend(self, context: list[int], reply: list[int]) -> None:
        """Add a reply. `context` is all that comes before it, this transcript included."""
        self.mask += [False] * (len(context) - len(self.tokens)) + [True] * len(reply)
        self.tokens = context + reply


@dataclass
class Transcriber:
    """Tokenises a sample turn by turn, so that each reply follows the ids that sampling would have given it."""

    encoder: PromptEncoder
    stop_ids: Collection[int]

    def __call__(self, sample: Sample, reply: Turns) -> list[Transcript]:
        """One transcript; or several, where the template shows a turn differently once it is in the past."""
        problem, prompt = sample.problem, sample.problem.prompt
        if isinstance(reply, str) and not reply.strip():
            raise Unusable("the reply is empty")
        if isinstance(reply, str) and (sample.plain or self.encoder.is_plain(problem)):
            return [self._plain(sample, reply)]
        messages = sample.messages(reply)
        first = 1 if isinstance(prompt, str) else max(len(prompt), 1)
        prefill = ""
        if 1 < first < len(messages) and _continues(messages[first - 1], messages[first]):
            first -= 1
            prefill = text_in(messages.pop(first))
            messages[first] = messages[first] | {"content": with_prefill(prefill, text_in(messages[first]))}
        turns = [index for index in range(first, len(messages)) if messages[index]["role"] == "assistant"]
        if not turns:
            raise Unusable("there is no assistant turn after a prompt")
        if self.encoder.data.train_on == "last_reply":
            turns = turns[-1:]
        conversation = Conversation(self.encoder, self.stop_ids, problem)
        transcripts = [Transcript()]
        for index in turns:
            context, own = self._turn(conversation, messages[: index + 1], prefill if index == first else "")
            if context[: len(transcripts[-1].tokens)] != transcripts[-1].tokens:
                transcripts.append(Transcript())
            transcripts[-1].extend(context, own)
            transcripts[-1].images = conversation.image_spans(context, messages[: index + 1])
        return transcripts

    def _plain(self, sample: Sample, reply: str) -> Transcript:
        """The prompt and the reply end to end, without a chat template."""
        problem = sample.problem
        eos = self._eos()
        prompt = problem.prompt or ""
        system = problem.system_prompt or self.encoder.data.system_prompt
        if system and not sample.plain:
            prompt = f"{system}\n\n{prompt}"
        whole = self.encoder.tokenize(f"{prompt}{reply}", problem, plain=True)
        context = self.encoder.tokenize(str(prompt), problem, plain=True) if prompt else whole[:1]
        own = self.encoder.ids_after(context, whole, reply, problem)
        transcript = Transcript()
        transcript.extend(context, own if own[-1:] == [eos] else [*own, eos])
        return transcript

    def _turn(self, conversation: Conversation, messages: Messages, prefill: str) -> tuple[list[int], list[int]]:
        """The ids that the model would be given before the last message, and those that it should then write."""
        message, problem = messages[-1], conversation.problem
        if not (text_in(message)[len(prefill) :].strip() or message.get("tool_calls")):
            raise Unusable("a reply is empty")
        writer = self.encoder.turn_writer(problem, messages)
        turn = writer.rest_of(messages, prefill) if prefill else writer.turn(messages)
        own = conversation.ids_of(turn, message) if turn.reply else []
        stop_ids = conversation.stop_ids
        if all(token in stop_ids for token in own):
            raise Unusable("the chat template marks no assistant span")
        if own[-1] not in stop_ids:  # The token is the next turn's first, or the template has none.
            endings = self.encoder.endings(problem, frozenset(self.stop_ids))
            ending = endings.call if message.get("tool_calls") else endings.answer
            own.append(self._eos() if ending is None else ending)
        context = conversation.tokens_of(turn.prompt, messages[:-1])
        text = decode_reply(self.encoder.tokenizer, own[:-1])
        index, content = len(messages) - 1, message.get("content")
        conversation.replies.append(
            Reply(turn.prompt, context + own, len(context), prefill, text, index, message, content)
        )
        return context, own

    def _eos(self) -> int:
        if self.encoder.tokenizer.eos_token_id is None:
            raise InputError("The tokenizer has no EOS token to end a reply with. Set its eos_token.")
        return int(self.encoder.tokenizer.eos_token_id)


def _continues(earlier: dict[str, Any], message: dict[str, Any]) -> bool:
    """Whether a prompt's last message is a prefill, which sampling would continue with the next."""
    return earlier["role"] == message["role"] == "assistant" and not earlier.get("tool_calls")
