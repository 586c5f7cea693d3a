"""The replies that an agent has received, each under the earlier one that its call continued."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, overload

from ding_llm.data.chat.messages import text_of
from ding_llm.data.chat.reasoning import leading_reasoning
from ding_llm.data.chat.template import Messages
from ding_llm.data.chat.turns import reasoning_in
from ding_llm.rollout.episodes.rows import Turn


class Prefix(Sequence[int]):
    """The first ids of a list that may grow. With these, a conversation's tokens are held once and not in each turn."""

    def __init__(self, ids: list[int], length: int) -> None:
        self.ids = ids
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        return islice(self.ids, self._length)

    @overload
    def __getitem__(self, index: int) -> int: ...

    @overload
    def __getitem__(self, index: slice) -> list[int]: ...

    def __getitem__(self, index: int | slice) -> int | list[int]:
        return self.ids[: self._length][index]


@dataclass(eq=False)
class Node:
    """One reply."""

    parent: "Node | None"
    index: int
    """Its place among the messages."""
    tokens: Prefix
    """The prompt's ids, and the reply's."""
    turn: Turn
    is_trained: bool
    reasoning: dict[int, str]
    """By place, that of each assistant message since the parent's."""
    call_ids: list[str]
    is_continued: bool = False

    def lineage(self) -> Iterator["Node"]:
        """This reply, and those that it follows."""
        node: Node | None = self
        while node:
            yield node
            node = node.parent


@dataclass
class Fingerprint:
    """Tells conversations apart, whatever a client does to the spelling of the model's replies."""

    digests: list[bytes]
    """One for what comes before the messages, and then one for each message with all before it."""
    reasoning: dict[int, str] = field(default_factory=dict)
    """By place, that of each assistant message. The digests leave it out, as clients drop it."""

    @classmethod
    def of(cls, setting: Any, messages: Messages) -> "Fingerprint":
        """`setting` is whatever else the prompt shows, such as tools."""
        fingerprint = cls([_digest(b"", setting)])
        for message in messages:
            fingerprint.append(message)
        return fingerprint

    def append(self, message: dict[str, Any]) -> None:
        text = text_of(message["content"], with_digests=True)
        essence: Any = [message["role"], text]
        if message["role"] == "assistant":
            reasoning, text = leading_reasoning(text, "<think>") or (reasoning_in(message), text)
            self.reasoning[len(self.digests) - 1] = reasoning.strip()
            calls = [json.dumps(call["function"]) for call in message.get("tool_calls", ())]
            essence = [list(map(_json_value, calls)), _json_value(text.strip())]
        self.digests.append(_digest(self.digests[-1], essence))

    def first(self, count: int) -> "Fingerprint":
        """That of the first so many messages."""
        return Fingerprint(self.digests[: count + 1], {at: text for at, text in self.reasoning.items() if at < count})


class CallTree:
    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._by_digest: defaultdict[bytes, list[Node]] = defaultdict(list)
        self._exchanges: set[bytes] = set()

    def parent_of(self, messages: Messages, fingerprint: Fingerprint) -> Node | None:
        """The latest reply that stands among the messages as it was given, after the very messages that it answered."""
        for index in reversed(fingerprint.reasoning):
            alike = self._by_digest.get(fingerprint.digests[index + 1], [])
            fitting = [node for node in reversed(alike) if _keeps_reasoning(fingerprint, node)]
            if fitting:
                call_ids = _call_ids(messages[index])
                return max(fitting, key=lambda node: (node.call_ids == call_ids, not node.is_continued))
        return None

    def first_reply_in(self, messages: Messages) -> int:
        """The place of the first message that the model wrote, on whichever branch. The messages must hold one."""
        places = (index for index, message in enumerate(messages) if message["role"] == "assistant")
        return next(index for index in places if _exchange(messages, index) in self._exchanges)

    def lies_within(self, digests: set[bytes]) -> bool:
        """Whether each reply stands in one of the conversations whose fingerprints have these digests."""
        return self._by_digest.keys() <= digests

    def add(self, parent: Node | None, turn: Turn, fingerprint: Fingerprint, is_trained: bool) -> None:
        """Add a reply. The turn's messages and the fingerprint end with it."""
        assert turn.completion and turn.messages
        prompt = list(turn.request.prompt)
        ids: list[int] = []
        if parent and prompt[: len(parent.tokens)] == parent.tokens.ids:
            ids = parent.tokens.ids
            if is_trained:  # Its messages hold the parent's, and it ends the row in the parent's place.
                parent.turn.messages = None
        ids += prompt[len(ids) :] + turn.completion.tokens
        turn.request = replace(turn.request, prompt=Prefix(ids, len(prompt)))
        since = parent.index if parent else -1
        reasoning = {at: text for at, text in fingerprint.reasoning.items() if at > since}
        index, call_ids = len(turn.messages) - 1, _call_ids(turn.messages[-1])
        node = Node(parent, index, Prefix(ids, len(ids)), turn, is_trained, reasoning, call_ids)
        self._nodes.append(node)
        self._by_digest[fingerprint.digests[-1]].append(node)
        self._exchanges.add(_exchange(turn.messages, index))

    def trained_turns(self) -> list[Turn]:
        """Path after path, so that each becomes one row. A reply lies on the last path that goes through it."""
        taken: set[Node] = set()
        backwards = []
        for leaf in reversed(self._nodes):
            if not leaf.is_trained:
                continue
            for node in leaf.lineage():
                if node in taken:
                    break
                taken.add(node)
                backwards.append(node)
        return [node.turn for node in reversed(backwards) if node.is_trained]


def _keeps_reasoning(fingerprint: Fingerprint, node: Node) -> bool:
    """Whether the client has sent back or dropped, but not edited, all reasoning up to this reply."""
    return all(
        fingerprint.reasoning.get(index, "") in ("", text)
        for earlier in node.lineage()
        for index, text in earlier.reasoning.items()
    )


def _exchange(messages: Messages, index: int) -> bytes:
    """The digest of a reply with the message before it, by which it is told from an example that reads the same."""
    return Fingerprint.of(None, messages[max(index - 1, 0) : index + 1]).digests[-1]


def _call_ids(message: dict[str, Any]) -> list[str]:
    return [call["id"] for call in message.get("tool_calls", ())]


def _json_value(text: str) -> Any:
    """The object or list that a text spells, or else the text."""
    if text.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(text, parse_float=_number)
    return text


def _number(text: str) -> float:
    """JavaScript writes 2.0 as 2."""
    value = float(text)
    return int(value) if value.is_integer() else value


def _digest(before: bytes, value: Any) -> bytes:
    return hashlib.blake2b(before + json.dumps(value, sort_keys=True).encode(), digest_size=16).digest()
