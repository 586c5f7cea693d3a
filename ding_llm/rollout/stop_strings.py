"""Finds where a reply's text first holds one of some strings, from its token ids."""

from collections.abc import Sequence
from typing import Any

_INVALID = "\N{REPLACEMENT CHARACTER}"
_LONGEST_CHARACTER_BYTES = 4


class StopStrings:
    """Strings that end a reply. They match its text with special tokens, wherever the tokens' borders lie."""

    def __init__(self, tokenizer: Any, strings: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._strings = tuple(strings)
        # A token has at least one byte. One more token takes the loss of the space that some decoders strip.
        self._window = max(len(string.encode()) for string in strings) + 1
        self._may_complete: dict[int, bool] = {}

    def end(self, tokens: Sequence[int], checked: int = 0) -> int | None:
        """The fewest tokens whose text holds a string, or None. The first `checked` are not looked at again."""
        for index in range(checked, len(tokens)):
            if self._can_complete(tokens[index]) and self.overshoot(tokens, index + 1) is not None:
                return index + 1
        return None

    def overshoot(self, tokens: Sequence[int], length: int) -> str | None:
        """If the last of the first `length` tokens completes a string: what it has beyond that. Otherwise None."""
        start = max(length - self._window, 0)
        # Decoders spoil a run of byte tokens that begins in the middle of a character.
        for first in range(start, max(start - _LONGEST_CHARACTER_BYTES, -1), -1):
            text = self._decode(tokens[first:length])
            if not text.startswith(_INVALID):
                break
        known = len(self._decode(tokens[first : length - 1]).rstrip(_INVALID))
        starts = {string: text.find(string, max(known - len(string) + 1, 0)) for string in self._strings}
        ends = [start + len(string) for string, start in starts.items() if start >= 0]
        return text[min(ends) :] if ends else None

    def _can_complete(self, token: int) -> bool:
        """Whether a token may hold a string's last character. Few do, and only those need any decoding."""
        if token not in self._may_complete:
            text = self._decode([token, token])  # The second keeps its leading space.
            self._may_complete[token] = _INVALID in text or any(string[-1] in text for string in self._strings)
        return self._may_complete[token]

    def _decode(self, tokens: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)
        return text
