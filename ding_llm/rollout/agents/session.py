"""One episode's side of the endpoint: its limits, its sampling, and the record of its calls."""

import asyncio
import json
from collections import Counter
from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple

from ding_llm.data.chat.messages import text_of
from ding_llm.errors import InputError
from ding_llm.rollout.engine import Completion, Request
from ding_llm.rollout.episodes.episode import Episode
from ding_llm.rollout.episodes.rows import Turn
from ding_llm.rollout.options import Sampling, checked_options

from .call_tree import CallTree, Fingerprint, Node
from .chat import UNTRAINED_SUFFIX, ChatReply, ChatRequest, ContextFull, HistoryMissing, Refusal, assistant_message
from .prompts import PromptWriter
from .replies import read_reply

COUNTS = ("replies", "untrained_replies", "undelivered_replies", "malformed_calls", "refused_calls")
"""The keys of `info["agent_calls"]` that become metrics."""
# No text has this many to a token, so a longer one is refused before it is tokenised.
_MOST_CHARACTERS_PER_TOKEN = 32


class Prompt(NamedTuple):
    ids: list[int]
    forced: list[int]
    """The start of a tool call, on which `ids` end."""
    parent: Node | None
    fingerprint: Fingerprint
    writer: PromptWriter


@dataclass
class Call:
    """A call that has been accepted."""

    chat: ChatRequest
    prompt: Prompt
    requests: list[Request]
    """One for each reply."""


class Sampled(NamedTuple):
    request: Request
    completion: Completion
    reply: ChatReply


class AgentSession:
    """Runs on the episodes' event loop. A call is `accept`ed, then `sample`d, and `record`ed once it has been sent."""

    def __init__(self, episode: Episode) -> None:
        self._episode = episode
        self._runner = episode.runner
        self._tree = CallTree()
        self._counts = dict.fromkeys(COUNTS, 0)
        self._started = 0
        self._times_asked: Counter[bytes] = Counter()
        self._cached_tokens: dict[int, int] = {}
        """By branch, with the one that has waited longest first."""
        self._sampling: set[asyncio.Future[list[Completion]]] = set()
        self._too_long: set[bytes] = set()
        """The digests of the messages in all calls that filled the context."""
        self._first_reply = 0
        self._is_cut = False
        self._is_closed = False
        self.has_called = asyncio.Event()
        self.met_limit: str | None = None
        """The finish reason for a limit at which a call was refused. It stays, as later calls may be parallel."""
        self.last_refusal: Refusal | None = None

    @property
    def has_only_untrained_replies(self) -> bool:
        """After `close`."""
        return bool(self._counts["replies"]) and not self._runner.turns

    def prompt(self, chat: ChatRequest) -> Prompt:
        runner = self._runner
        if chat.continues and not chat.messages[-1]["content"].strip() and len(chat.messages) > 1:
            chat.messages.pop()
            chat.continues = False
        writer = PromptWriter(runner.history.encoder, runner.source.stop_ids, runner.problem, chat)
        fingerprint = Fingerprint.of([chat.tools, writer.variables], chat.messages)
        if (fewest_tokens := _fewest_tokens(chat)) > runner.context_tokens:
            raise self._context_full(fewest_tokens, fingerprint)
        parent = self._tree.parent_of(chat.messages, fingerprint)
        if chat.continues and parent and parent.index == len(chat.messages) - 1 and not _was_cut(parent.turn):
            parent = self._tree.parent_of(chat.messages, fingerprint.first(parent.index))
        ids = writer.extending(parent) if parent else None
        if ids and runner.settings.agent_history == "template" and not writer.is_as_template_shows(ids):
            ids = None
        if ids is None:
            parent, ids = None, writer.template_ids
        forced = writer.forced_call()
        return Prompt(ids + forced, forced, parent, fingerprint, writer)

    def accept(self, chat: ChatRequest) -> Call:
        """Check a call against the episode's limits, and make its requests."""
        runner = self._runner
        self._refuse_if_closed()
        if self._started + chat.n > runner.settings.max_turns:
            runner.end("max_turns")
        if runner.end_reason:
            self.met_limit = runner.end_reason
            why = "A reply was cut at its limit"
            if runner.end_reason == "max_turns":
                why = f"It may have only rollout.max_turns={runner.settings.max_turns} replies"
            raise Refusal(f"This episode is over. {why}.", code="episode_over")
        prompt = self.prompt(chat)
        room = runner.context_tokens - len(prompt.ids)
        if room < 1:
            raise self._context_full(len(prompt.ids), prompt.fingerprint)

        replies = [slice(len(node.turn.request.prompt), len(node.tokens)) for node in _lineage(prompt.parent)]
        images = prompt.writer.encoder.image_spans(prompt.ids, chat.messages, replies)
        prefilled = chat.messages if chat.continues else None
        first = self._sampling_of(chat).request(runner.source, prompt.ids, prefilled, prompt.writer.stop_ids, images)
        first = replace(first, max_new_tokens=int(min(first.max_new_tokens, room)))
        requests = [replace(first, seed=self._seed(prompt), session=self._branch(prompt)) for _ in range(chat.n)]
        self._started += chat.n
        return Call(chat, prompt, requests)

    async def sample(self, call: Call) -> list[Sampled]:
        """Cancelling this drops the requests."""
        self._refuse_if_closed()
        sampling = asyncio.gather(*map(self._runner.complete, call.requests))
        self._sampling.add(sampling)
        try:
            completions = await sampling
        except asyncio.CancelledError:
            self._refuse_if_closed()
            raise
        finally:
            self._sampling.discard(sampling)
        writer, forced = call.prompt.writer, call.prompt.forced
        return [
            Sampled(request, completion, read_reply(writer, call.chat, request, completion, forced))
            for request, completion in zip(call.requests, completions, strict=True)
        ]

    def record(self, call: Call, samples: list[Sampled]) -> None:
        """Add replies that the agent has received."""
        if self._is_closed:
            return
        runner, chat = self._runner, call.chat
        earlier = chat.messages[:-1] if chat.continues else chat.messages
        prefill = chat.messages[-1] if chat.continues else {}
        state = text_of(chat.messages[-1]["content"], with_digests=True)
        for request, completion, reply in samples:
            reasoning = reply.reasoning or prefill.get("reasoning_content", "")
            messages = [*earlier, assistant_message(prefill.get("content", "") + reply.content, reasoning, reply.calls)]
            fingerprint = call.prompt.fingerprint.first(len(earlier))
            fingerprint.append(messages[-1])
            # A greedy reply is no sample of any distribution that the learner could score.
            is_greedy_by_request = runner.sampling.temperature > 0 and request.temperature == 0
            is_trained = chat.trained and not (is_greedy_by_request and runner.sampling.for_training)
            turn = Turn(request, repr(state), completion, messages=messages, place=len(messages) - 1)
            self._tree.add(call.prompt.parent, turn, fingerprint, is_trained)
            self._counts["replies"] += 1
            self._counts["untrained_replies"] += not is_trained
            self._counts["malformed_calls"] += reply.has_malformed_call
            if not chat.trained:
                continue
            self._episode.messages = messages
            runner.completion = reply.completion
            self._first_reply = self._tree.first_reply_in(messages)
            self._is_cut = completion.finish_reason == "length" and len(completion.tokens) != self._own_limit(chat)
            if self._is_cut and runner.settings.on_truncation != "score":
                runner.end("length")  # Its outcome is settled, so further turns would be wasted.

    def count_refusal(self, refusal: Refusal) -> None:
        if self._is_closed or isinstance(refusal, HistoryMissing):
            return
        self._counts["refused_calls"] += 1
        self.last_refusal = refusal
        if not isinstance(refusal, ContextFull) and refusal.code != "episode_over":  # The agent may hide it.
            self._episode.info["refused_call"] = str(refusal)

    def fail(self, error: Exception) -> None:
        """Leave the episode unscored for a fault that is not the agent's."""
        self._runner.error = self._runner.error or error

    def close(self) -> None:
        """Drop the calls under way, and give the episode its turns."""
        self._is_closed = True
        for sampling in self._sampling:
            sampling.cancel()
        self._counts["undelivered_replies"] = self._started - self._counts["replies"]
        self._episode.info["agent_calls"] = self._counts | {"first_reply": self._first_reply}
        self._runner.turns = self._tree.trained_turns()

    def finish(self) -> None:
        """After `close`: end the episode of an agent that has returned."""
        runner = self._runner
        if runner.turns:
            has_given_up = self._tree.lies_within(self._too_long)  # No reply came of a shorter history.
            runner.end("length" if has_given_up or self._is_cut else "stop")
        elif self.has_only_untrained_replies:
            raise InputError(
                f"The agent got no reply that can be trained. Each was marked with {UNTRAINED_SUFFIX} or X-Train, or "
                "asked for at temperature 0 under rollout.agent_sampling. Leave at least one call without those."
            )
        elif self.last_refusal:
            raise InputError(f"The agent got no reply. Its last call was refused: {self.last_refusal}")
        else:
            raise InputError(
                "The agent got no reply. Build its client from the base URL and the key that it is given, anew in "
                "each episode and not in a global, and let the client wait long enough."
            )

    def _sampling_of(self, chat: ChatRequest) -> Sampling:
        run = self._runner.sampling
        options = {
            "max_new_tokens": min(run.max_new_tokens, chat.max_tokens or inf),
            "stop": [*run.stop, *filter(None, chat.stop)],
        }
        if self._runner.settings.agent_sampling and run.temperature:  # A greedy evaluation stays greedy.
            options |= chat.sampling
        return run.model_copy(update=checked_options(options, "the request"))

    def _own_limit(self, chat: ChatRequest) -> int | None:
        """The agent's limit on a reply, if it lies below the run's. A reply that meets it is as it was asked for."""
        return chat.max_tokens if (chat.max_tokens or inf) < self._runner.sampling.max_new_tokens else None

    def _seed(self, prompt: Prompt) -> int:
        """A seed that follows from what is asked, and not from the order in which parallel calls arrive."""
        digest = prompt.fingerprint.digests[-1]
        self._times_asked[digest] += 1
        return self._runner.derived_seed(self._runner.sample_index, int.from_bytes(digest), self._times_asked[digest])

    def _branch(self, prompt: Prompt) -> int:
        """The branch whose KV cache a reply is to take over. An episode's branches hold about one full context."""
        parent, cached = prompt.parent, self._cached_tokens
        if parent and not parent.is_continued:
            parent.is_continued = True
            branch = parent.turn.request.session or 0
        elif cached and sum(cached.values()) + len(prompt.ids) > self._runner.context_tokens:
            branch = next(iter(cached))
        else:
            branch = len(cached)
        cached.pop(branch, None)
        cached[branch] = len(prompt.ids)
        return branch

    def _context_full(self, tokens: int, fingerprint: Fingerprint) -> ContextFull:
        """Note that a call fills the context, and return its refusal."""
        self.met_limit = "length"
        self._too_long.update(fingerprint.digests)
        return ContextFull(tokens, int(self._runner.context_tokens))

    def _refuse_if_closed(self) -> None:
        if self._is_closed:
            raise finished_key()


def finished_key() -> Refusal:
    message = "This key's episode has finished. Build the client anew in each episode, from the key that it is given."
    return Refusal(message, 401, "invalid_api_key")


def _fewest_tokens(chat: ChatRequest) -> int:
    characters = len(json.dumps(chat.tools)) + sum(len(text_of(message["content"])) for message in chat.messages)
    characters += len(json.dumps([message.get("tool_calls") for message in chat.messages]))
    return characters // _MOST_CHARACTERS_PER_TOKEN + len(chat.messages)


def _lineage(node: Node | None) -> list[Node]:
    return list(node.lineage()) if node else []


def _was_cut(turn: Turn) -> bool:
    return turn.completion is not None and turn.completion.finish_reason == "length"
