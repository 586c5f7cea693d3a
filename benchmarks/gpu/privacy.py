"""Takes out of a text whatever would identify its machine or user, or give away a secret."""

import getpass
import os
import re
import socket
from contextlib import suppress
from pathlib import Path

from .children import ROOT

_SECRET_NAME = re.compile(r"TOKEN|KEY|SECRET|PASS|CREDENTIAL|AUTH", re.IGNORECASE)
# Shorter values, such as 1 or true, turn up in any text.
_SHORTEST_SECRET, _SHORTEST_VALUE = 6, 8
_PATTERNS = [
    (r"environ\(\{.*", "<environment>"),
    (r"\b[a-zA-Z][\w+.-]*://[^\s'\"]+", "<url>"),
    # A path is kept from the installed package on. One in quotes may have spaces.
    (r"(?<=['\"])/[^'\"\n]*/(?:site|dist)-packages/", ""),
    (r"[^\s'\"(]*/(?:site|dist)-packages/", ""),
    (r"(?<=['\"])(?:~|\.\.)?/[^'\"\n]+(?=['\"])", "<path>"),
    (r"(?:(?<![\w/.>)\]])|(?<=-[IL]))(?:~|\.\.)?/[\w.@+-][^\s'\",;)]*", "<path>"),
    (r"\b[\w.+-]+@[\w-]+(?:\.[\w-]+)+", "<address>"),
    (r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?!\w|\.\d)", "<address>"),
    (r"\b(?:hf_|gh[pousr]_|github_pat_|sk-|AKIA)[A-Za-z0-9][\w-]{15,}|\bBearer \S+", "<secret>"),
    (r"\b(?:GPU|MIG)-[0-9a-f-]{36}", "<gpu>"),
]


def scrub(text: str) -> str:
    for value in _environment_values():
        text = text.replace(value, "<env>")
    text = re.sub(rf"(?<![\w/]){re.escape(str(ROOT))}/", "", text)
    home = str(Path.home())
    if len(home) > 1:  # It may have spaces, at which a pattern would stop.
        text = re.sub(rf"(?<![\w/]){re.escape(home)}\b", "/home", text)
    for pattern, replacement in _PATTERNS:
        text = re.sub(pattern, replacement, text)
    for name, replacement in _names():
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])", replacement, text)
    return text


def _environment_values() -> list[str]:
    """The values to hide, the longest first, as one may hold another. Paths are left to the patterns."""
    values = []
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name):
            private = len(value) >= _SHORTEST_SECRET
        else:
            private = len(value) >= _SHORTEST_VALUE and not value.startswith("/")
        if private:
            values.append(value)
    return sorted(values, key=len, reverse=True)


def _names() -> list[tuple[str, str]]:
    host = socket.gethostname()
    names = [(host, "<host>"), (host.partition(".")[0], "<host>")]
    with suppress(KeyError, OSError):  # In a container, the user may have no name.
        names.append((getpass.getuser(), "<user>"))
    return [(name, replacement) for name, replacement in names if name]
