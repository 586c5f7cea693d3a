"""Keeps text that spells a control token, such as `<|im_end|>`, from becoming that token.

`escaped` puts a mark inside each such spelling before a chat template renders it. `token_ids` tokenises the text on
each side of a mark by itself, so the template's own tokens are the only ones that can form.
"""

import re
from collections import defaultdict
from functools import lru_cache
from typing import Any

_MARK = "\ufdd0\ufdef"  # Unicode keeps these two for a program's own use.
# The model writes these tags itself, and a prompt that asks for them means the tokens.
_REPLY_TAGS = frozenset({"<think>", "</think>", "<tool_call>", "</tool_call>"})


def escaped(tokenizer: Any, value: Any) -> Any:
    """A text, or a message or other JSON value, with each control token in it marked as text."""
    pattern = _pattern(tokenizer, str(tokenizer.chat_template), tuple(tokenizer.all_special_tokens))
    return _marked(value, pattern)


def as_text(value: Any, token: str) -> Any:
    """The same for this one token, of whatever kind it is."""
    return _marked(value, re.compile(f"{re.escape(token[0])}(?={re.escape(token[1:])})"))


def _marked(value: Any, pattern: re.Pattern[str]) -> Any:
    if isinstance(value, dict):
        return {_marked(key, pattern): _marked(item, pattern) for key, item in value.items()}
    if isinstance(value, list):
        return [_marked(item, pattern) for item in value]
    return pattern.sub(rf"\g<0>{_MARK}", value) if isinstance(value, str) else value


def continuing_ids(tokenizer: Any, text: str) -> list[int]:
    """The ids of a text that follows other text."""
    return token_ids(tokenizer, _MARK + text)


def token_ids(tokenizer: Any, text: str) -> list[int]:
    """The ids of a text that may hold marks, with no BOS or EOS added."""
    first, *others = text.split(_MARK)
    ids = _encode(tokenizer, first)
    for piece in others:
        # After a line feed, as SentencePiece would put a space before the start of a text.
        newline = _encode(tokenizer, "\n")
        after_newline = _encode(tokenizer, "\n" + piece)
        if after_newline[: len(newline)] == newline:
            ids += after_newline[len(newline) :]
        else:
            ids += _encode(tokenizer, piece)
    return ids


def _encode(tokenizer: Any, text: str) -> list[int]:
    ids: list[int] = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    return ids


def leading_ids(tokenizer: Any, text: str) -> list[int]:
    """What the tokenizer puts before a text, such as a BOS."""
    first = text.partition(_MARK)[0]
    ids = token_ids(tokenizer, first)
    wrapped = tokenizer.encode(first, verbose=False)
    for start in range(len(wrapped)):
        if wrapped[start : start + len(ids)] == ids:
            return list(wrapped[:start])
    return []


@lru_cache(32)
def _pattern(tokenizer: Any, template: str, special: tuple[str, ...]) -> re.Pattern[str]:
    """Matches the first character of each control token."""
    controls = set(special)
    for token in tokenizer.added_tokens_decoder.values():
        # Some templates, such as DeepSeek's, open turns with tokens that are not flagged as special.
        in_template = token.content.startswith(("<", "[")) and token.content in template
        if token.special or (in_template and token.content not in _REPLY_TAGS):
            controls.add(token.content)
    rests = defaultdict(list)
    for control in sorted(controls):
        if len(control) > 1 and control.strip():
            rests[control[0]].append(re.escape(control[1:]))
    return re.compile("|".join(f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in rests.items()) or "(?!)")
