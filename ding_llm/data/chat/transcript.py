"""Tokenises given replies as if the model had sampled them."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from ding_llm.data.layouts.examples import Sample, Turns, shared_length
from ding_llm.data.problems import Problem
from ding_llm.errors import InputError

from .encoder import PromptEncoder


class Unusable(Exception):
    """A row that has nothing to train on. The message says why, to follow "because"."""


@dataclass
class Transcript:
    """Token ids, and which of them are the model's own."""

    tokens: list[int] = field(default_factory=list)
    mask: list[bool] = field(default_factory=list)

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
        if isinstance(reply, str) and (sample.plain or (isinstance(prompt, str) and not self.encoder.uses_template)):
            return [self._plain(sample, reply)]
        messages = sample.messages(reply)
        first = 1 if isinstance(prompt, str) else max(len(prompt), 1)
        turns = [index for index in range(first, len(messages)) if messages[index]["role"] == "assistant"]
        if not turns:
            raise Unusable("there is no assistant turn after a prompt")
        if self.encoder.data.train_on == "last_reply":
            turns = turns[-1:]
        transcripts = [Transcript()]
        for index in turns:
            context, own = self._turn(messages[: index + 1], problem)
            if context[: len(transcripts[-1].tokens)] != transcripts[-1].tokens:
                transcripts.append(Transcript())
            transcripts[-1].extend(context, own)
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
        own = self._after(context, whole, reply, problem)
        transcript = Transcript()
        transcript.extend(context, own if own[-1:] == [eos] else [*own, eos])
        return transcript

    def _turn(self, messages: list[dict[str, Any]], problem: Problem) -> tuple[list[int], list[int]]:
        """The ids that the model would be given before the last message, and those that it should then write."""
        encoder = self.encoder
        content = messages[-1].get("content")
        has_calls = bool(messages[-1].get("tool_calls"))
        has_content = content.strip() if isinstance(content, str) else content
        if not (has_calls or has_content):
            raise Unusable("a reply is empty")

        before = encoder.render(messages[:-1], problem, add_generation_prompt=True)
        after = encoder.render(messages, problem)
        context = encoder.tokenize(before, problem, plain=False)
        whole = encoder.tokenize(after, problem, plain=False)
        if after.startswith(before):
            own = self._after(context, whole, after[len(before) :], problem)
        elif after.startswith(encoder.render(messages[:-1], problem)):
            # The generation prompt opens something that a finished turn does not show, such as a thinking block.
            context = context[: shared_length(context, whole)]
            own = whole[len(context) :]
        else:
            own = []

        stop = self._stop_index(own, content)
        if stop is not None:
            own = own[: stop + 1]  # What follows is never sampled.
        if all(token in self.stop_ids for token in own):
            raise Unusable("the chat template marks no assistant span")
        if isinstance(content, str) and not has_calls and squeezed(content) not in squeezed(after):
            # The template shows only a part, such as what follows the thinking. The model is to write it all.
            ending = [] if stop is None else [own[stop]]
            context = encoder.tokenize(before, problem, plain=False)
            own = encoder.tokenize(content[_already_written(before, content) :], problem, plain=False) + ending
        if stop is None:  # Some templates end a turn on no token that would stop the model.
            own = [*own, self._eos()]
        return context, own

    def _stop_index(self, ids: list[int], content: Any) -> int | None:
        """Where the template's stop token is among a turn's ids, after any that the turn's own text spells."""
        spelled = 0
        if isinstance(content, str):
            content_ids = self.encoder.tokenizer.encode(content, add_special_tokens=False, verbose=False)
            spelled = sum(token in self.stop_ids for token in content_ids)
        stops = [index for index, token in enumerate(ids) if token in self.stop_ids]
        return stops[spelled] if len(stops) > spelled else None

    def _eos(self) -> int:
        if self.encoder.tokenizer.eos_token_id is None:
            raise InputError("The tokenizer has no EOS token to end a reply with. Set its eos_token.")
        return int(self.encoder.tokenizer.eos_token_id)

    def _after(self, context: list[int], whole: list[int], text: str, problem: Problem) -> list[int]:
        """The ids of `text`, which is what `whole` has after `context`."""
        if whole[: len(context)] == context:
            return whole[len(context) :]
        # A token spans the border. The model is given the prompt alone, so the reply must start a new one.
        return self.encoder.tokenize(text, problem, plain=False)


def _already_written(prompt: str, reply: str) -> int:
    """How many of the reply's first characters, such as `<think>`, the prompt ends on. One alone is a coincidence."""
    return max((size for size in range(2, 17) if prompt.endswith(reply[:size])), default=0)


def squeezed(text: str) -> str:
    """The text without any white space, for comparing what a template may have respaced."""
    return "".join(text.split())
