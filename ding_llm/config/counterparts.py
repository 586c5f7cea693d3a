"""Finds a key that is not ours among those of TRL and verl, and says what to write in its place."""

import difflib
import re
from typing import NamedTuple

from .foreign_keys import TRL, VERL, Row
from .schema import all_keys

_WORKERS = "actor_rollout_ref"


class Counterpart(NamedTuple):
    library: str
    name: str
    """That library's key, or the section of it that has this counterpart."""
    ours: list[str]
    note: str

    def advice(self) -> str:
        if self.ours:
            opening = f"That is {self.library}'s name. Did you mean {' or '.join(map(repr, self.ours))}?"
        else:
            opening = f"That is {self.library}'s name, and it has no counterpart, so remove it."
        note = re.sub(r"\[([^\]]*)\]\([^)]*\)", r"\1", self.note)  # Of a link, its text.
        return f"{opening} {note[0].upper()}{note[1:]}." if note else opening


def _by_name(library: str, rows: list[Row]) -> dict[str, Counterpart]:
    found = {}
    for theirs, ours, note in rows:
        for index, name in enumerate(theirs):
            found[name] = Counterpart(library, name, [ours[index]] if len(ours) == len(theirs) else ours, note)
    return found


_TRL = _by_name("TRL", TRL)
_VERL = _by_name("verl", VERL)


def counterpart_of(key: str) -> Counterpart | None:
    """What stands for a dotted key. That may lack its first sections, or have been put into one of ours."""
    key = key.lstrip("+")  # Hydra's way to add a key.
    parts = key.split(".")
    for length in range(len(parts), 0, -1):
        name = ".".join(parts[:length])
        if found := _VERL.get(name) or _VERL.get(f"{_WORKERS}.{name}"):
            return found
    found = next((_TRL[part] for part in parts if part in _TRL), None)
    if found is None and "_" in parts[-1]:  # A single word could be anyone's.
        found = next((row for name, row in _VERL.items() if name.endswith(f".{parts[-1]}")), None)
    if found is None or len(found.ours) != 1 or len(parts) == 1:
        return found
    # `critic.learning_rate` is the critic's rate, not the policy's, and `evaluation.top_p` is not that of training.
    ending = "." + found.ours[0].rpartition(".")[2]
    sections = [known.removesuffix(ending) for known in all_keys() if known.endswith(ending)]
    meant = [section + ending for section in difflib.get_close_matches(parts[0], sections, n=1, cutoff=0.55)]
    return found._replace(ours=meant, note="") if meant and meant != found.ours else found
