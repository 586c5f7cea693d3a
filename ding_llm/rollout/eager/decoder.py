"""What the eager engine asks of the part that runs the model and holds its cache."""

from collections.abc import Mapping
from typing import Protocol

from torch import Tensor


class Decoder(Protocol):
    """`SharedDecoder` serves a model that shares prefixes, and `PlainDecoder` any other."""

    keeps_sessions: bool
    """Whether `keep` holds on to anything."""
    runs_in_c: bool

    def advance(self, sequences: Mapping[int, list[int]]) -> tuple[list[int], Tensor]:
        """The request ids in the order of the rows, and each row's logits for its next token.

        `sequences` has the tokens of every running request. A known one has grown by one token since the last call.
        """

    def keep(self, request_id: int, tokens: list[int], session: int) -> None:
        """Hold on to a finished sequence, in place of the session's last, so that a prompt can begin with it."""

    def release(self, session: int) -> None:
        """Let go of what was kept for a session."""

    def reset(self) -> None:
        """Drop all that was computed or copied from the weights. Sequences that go on are read again."""
