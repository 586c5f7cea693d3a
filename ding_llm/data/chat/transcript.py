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
    tokens: list[int] = field(default_factory=list)
    mask: list[bool] = field(default_factory=list)

    def extend(self, context: list[int], reply: list[int]) -> None:
        """`context` is all that comes before the reply, this transcript included."""
        self.mask += [False] * (len(context) - len(self.tokens)) + [True] * len(reply)
        self.tokens = context + reply


@dataclass
class Transcriber:
    encoder: PromptEncoder
    stop_ids: Collection[int]

    def __call__(self, sample: Sample, reply: Turns) -> list[Transcript]:
        """One transcript; or several, where the template shows a turn differently once it is in the past."""
        problem, prompt = sample.problem, sample.problem.prompt
        if isinstance(reply, str) and not reply.strip():
            raise Unusable("the reply is empty")
        if isinstance(reply, str) and (sample.plain or (isinstance(prompt, str) and not self.encoder.uses_template)):
            return [self._plain(sample, reply)]
        messages, opening = sample.messages(reply), 1 if isinstance(prompt, str) else len(prompt)
        turns = [at for at in range(max(opening, 1), len(messages)) if messages[at]["role"] == "assistant"]
        if not turns:
            raise Unusable("there is no assistant turn after a prompt")
        transcripts = [Transcript()]
        for at in turns[-1:] if self.encoder.data.train_on == "last_reply" else turns:
            context, own = self._turn(messages[: at + 1], problem)
            if context[: len(transcripts[-1].tokens)] != transcripts[-1].tokens:
                transcripts.append(Transcript())
            transcripts[-1].extend(context, own)
        return transcripts

    def _plain(self, sample: Sample, reply: str) -> Transcript:
        problem, transcript, eos = sample.problem, Transcript(), self._eos()
        prompt, system = problem.prompt or "", problem.system_prompt or self.encoder.data.system_prompt
        prompt = f"{system}\n\n{prompt}" if system and not sample.plain else prompt
        whole = self.encoder.tokenize(f"{prompt}{reply}", problem, plain=True)
        context = self.encoder.tokenize(str(prompt), problem, plain=True) if prompt else whole[:1]
        own = self._after(context, whole, reply, problem)
        transcript.extend(context, own if own[-1:] == [eos] else [*own, eos])
        return transcript

    def _turn(self, messages: list[dict[str, Any]], problem: Problem) -> tuple[list[int], list[int]]:
        """The ids that the model would be given before the last message, and those that it should then write."""
        encoder, content = self.encoder, messages[-1].get("content")
        if not messages[-1].get("tool_calls") and not (content.strip() if isinstance(content, str) else content):
            raise Unusable("a reply is empty")
        before, after = (
            encoder.render(messages[:-1], problem, add_generation_prompt=True),
            encoder.render(messages, problem),
        )
        context, whole = (encoder.tokenize(text, problem, plain=False) for text in (before, after))
        if after.startswith(before):
            own = self._after(context, whole, after[len(before) :], problem)
        elif after.startswith(encoder.render(messages[:-1], problem)):
            # The generation prompt opens something that a finished turn does not show, such as a thinking block.
            context = context[: shared_length(context, whole)]
            own = whole[len(context) :]
        else:
            own = []
        # What follows the turn's stop token is never sampled. The reply's text may spell some of its own.
        spelled = (
            encoder.tokenizer.encode(content, add_special_tokens=False, verbose=False)
            if isinstance(content, str)
            else []
        )
        stops = [at for at, token in enumerate(own) if token in self.stop_ids][
            sum(t in self.stop_ids for t in spelled) :
        ]
        own = own[: stops[0] + 1] if stops else own
        if all(token in self.stop_ids for token in own):
            raise Unusable("the chat template marks no assistant span")
        if isinstance(content, str) and not messages[-1].get("tool_calls") and squeezed(content) not in squeezed(after):
            # The template shows only a part, such as what follows the thinking. The model is to write it all.
            opened = max(size for size in range(17) if before.endswith(content[:size]) and (size > 1 or not size))
            context = encoder.tokenize(before, problem, plain=False)
            own = encoder.tokenize(content[opened:], problem, plain=False) + own[-1:] * bool(stops)
        # Some templates end a turn on no token that would stop the model.
        return context, own if stops else [*own, self._eos()]

    def _eos(self) -> int:
        if self.encoder.tokenizer.eos_token_id is None:
            raise InputError("The tokenizer has no EOS token to end a reply with. Set its eos_token.")
        return int(self.encoder.tokenizer.eos_token_id)

    def _after(self, context: list[int], whole: list[int], text: str, problem: Problem) -> list[int]:
        if whole[: len(context)] == context:
            return whole[len(context) :]
        # A token spans the border. The model is given the prompt alone, so the reply must start a new one.
        return self.encoder.tokenize(text, problem, plain=False)


def squeezed(text: str) -> str:
    return "".join(text.split())
