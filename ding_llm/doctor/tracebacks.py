"""Finds the user's own line in a traceback, also in one that came as text from another process."""

import re
import sysconfig
import traceback
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ding_llm import middleware, policies
from ding_llm._core.failures import describe
from ding_llm.rewards.workers import WorkerError

_FRAME = re.compile(r'^[ |]*File "(.+)", line (\d+),? in (.+)(?:\n[ |]{4,}(?!File ")(\S.*))?', re.MULTILINE)
_NOT_THE_USERS = (
    *(f"{Path(file).parent}/" for file in (Path(__file__).parent, str(middleware.__file__), str(policies.__file__))),
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    "<frozen",
)
_KINDS = 3


def explain(errors: Sequence[BaseException]) -> str:
    """The commonest errors, each with where it was raised."""
    places = [(_headline(error), _where(error)) for error in errors]
    kinds = Counter((headline.partition(":")[0], where) for headline, where in places)
    lines = []
    for (kind, where), _ in kinds.most_common(_KINDS):
        headline = next(text for text, place in places if place == where and text.startswith(kind))
        lines += [headline[:400], *where]
    if len(kinds) > _KINDS:
        lines.append(f"and {len(kinds) - _KINDS} more kinds")
    return "\n".join(lines)


def _headline(error: BaseException) -> str:
    return str(error) if isinstance(error, WorkerError) and ": " in str(error) else describe(error)


def _where(error: BaseException) -> tuple[str, ...]:
    """The innermost frame of the user's own code, or else of any, as lines of the report."""
    text = "".join(traceback.format_exception(error))
    frames = _FRAME.findall(text)
    own = [frame for frame in frames if not frame[0].startswith(_NOT_THE_USERS)]
    if "most recent call first" in text:  # The dump of a worker that hung.
        own.reverse()
    if not frames:
        return ()
    file, line, function, code = (own or frames)[-1]
    path = Path(file)
    shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    place = f"  at {shown}:{line}, in {function}"
    return (place, f"    {code}") if code else (place,)
