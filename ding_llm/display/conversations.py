"""An episode as the conversations that the model saw, and which of their messages it wrote."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

Record: TypeAlias = Mapping[str, Any]


class Conversation(NamedTuple):
    messages: Sequence[Record]
    turns: dict[int, Record] | None
    """The model's turns, by their place among the messages. None if the log does not tell which those are."""

    @property
    def first_reply(self) -> int:
        """The place of the first message that is, or may be, the model's; with none, the number of messages."""
        return min(self.replies, default=len(self.messages))

    @property
    def replies(self) -> list[int]:
        """The places of the messages that are, or may be, the model's."""
        return _assistant_places(self.messages) if self.turns is None else list(self.turns)


def conversations(rows: Sequence[Record]) -> list[Conversation]:
    """The episode's conversation, and another one for each time that it was edited or branched. A reply has none."""
    has_places = any("message" in turn for row in rows for turn in row.get("turns") or [])
    found = []
    for messages, turns, is_one_row in _with_turns(rows):
        assistant = _assistant_places(messages)
        places: list[Any] = [turn.get("message") for turn in turns] if has_places else assistant
        # Without places, only counting can tell, and a history that was rewritten between rows may have lost replies.
        is_known = len(places) == len(turns) and all(place in assistant for place in places)
        is_known = is_known and (has_places or is_one_row)
        found.append(Conversation(messages, dict(zip(places, turns, strict=True)) if is_known else None))
    return found


def _with_turns(rows: Sequence[Record]) -> Iterator[tuple[Sequence[Record], list[Record], bool]]:
    """Each stored list of messages, with the turns since the last such list, and whether one row holds those."""
    turns: list[Record] = []
    for row in rows:
        is_one_row = not turns
        for turn in row.get("turns") or []:
            turns.append(turn)
            if turn.get("messages"):
                yield turn["messages"], turns, is_one_row
                turns = []
        if row.get("messages"):
            yield row["messages"], turns, is_one_row
            turns = []


def _assistant_places(messages: Sequence[Record]) -> list[int]:
    return [place for place, message in enumerate(messages) if message.get("role") == "assistant"]
