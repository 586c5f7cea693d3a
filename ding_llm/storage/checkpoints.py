"""A run's `checkpoints` folder: what is published there is whole, and nothing older goes before that."""

import hashlib
import itertools
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError

from ding_llm._core.log import logger
from ding_llm.errors import InputError, SaveError, first_line

from . import loop_format
from .state import load_state, publishing, recover, save_state

START = ".start"
"""The loop before its first step, without the policy. It stands in until there is a checkpoint."""
_TEMPORARY_KEPT = 2
_SUMS = "SHA256SUMS"
_POLICY, _LOOP = {"state.json", "tensors.safetensors"}, {loop_format.TREE, loop_format.BYTES}
_LAYOUTS = [
    set().union(*parts)
    for parts in itertools.product([_POLICY, _POLICY | {"shards"}, set()], [_LOOP | {_SUMS}, set[str]()])
]


class Checkpoint(NamedTuple):
    folder: Path
    loop: Any
    policy: Any


class _Damaged(Exception):
    pass


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def save(self, name: str, policy: Any, loop: loop_format.Encoded | None) -> None:
        if loop is None and _is_resumable(self._folder / name):
            if name != "final":  # It holds the same training iteration, and the loop too.
                return
            self._keep_final()
        with saving(self._folder / name), publishing(self._folder / name, _LAYOUTS) as partial:
            if name != START:
                save_state(policy, partial)
            if loop:
                loop.write(partial)
                names = sorted(each.relative_to(partial).as_posix() for each in partial.rglob("*.*"))
                sums = zip(_digests(partial, names), names, strict=True)
                (partial / _SUMS).write_text("".join(f"{digest}  {file}\n" for digest, file in sums))

    def prune(self, keep: int | None, temporary: Collection[str]) -> None:
        """Leave the newest two of the `temporary` ones, and `keep` of the others. The last resumable one stays too."""
        names = [name for _, name in self._iterations()]
        old = [name for name in names if name in temporary][_TEMPORARY_KEPT:]
        old += [name for name in names if name not in temporary][keep:] if keep else []
        last_resumable = next((name for name in names if _is_resumable(self._folder / name)), None)
        for name in old:
            if name != last_resumable:
                self.remove(name)

    def holds(self, name: str) -> bool:
        return (self._folder / name).exists()

    def remove(self, name: str) -> None:
        if (folder := self._folder / name).exists():
            # Renamed first, so that what a kill leaves of it cannot pass for a checkpoint.
            shutil.rmtree(doomed := self._folder / f".{name}.partial", ignore_errors=True)
            shutil.rmtree(folder.rename(doomed))

    def latest(self) -> Checkpoint | None:
        """The newest that is whole. Damaged ones are reported, and set aside once an older one has been found."""
        recover(self._folder)
        damaged: list[Path] = []
        loopless: list[Path] = []
        for folder in self._newest_first():
            if not _is_resumable(folder):
                loopless.append(folder)
                continue
            try:
                _verify(folder)
            except _Damaged as error:
                logger.warning("The checkpoint %s is damaged: %s.", folder, error)
                damaged.append(folder)
                continue
            for each in damaged:
                set_aside(each, "damaged")
            for each in loopless:
                logger.warning("%s holds only the policy, so an earlier checkpoint is used.", each)
            return Checkpoint(folder, loop_format.read(folder), None if folder.name == START else load_state(folder))
        if damaged:
            raise InputError(f"{self._folder} holds no whole checkpoint. Restore one, or choose another `out`.")
        if loopless:
            raise InputError(
                f"{loopless[0]} holds the policy but not the loop, so the run cannot resume. "
                "Begin a new run from its model, or load it with policy.load_state_dict."
            )
        return None

    def _keep_final(self) -> None:
        """Move it out of the way of a `final` that cannot be resumed."""
        name = f"iteration_{loop_format.read(self._folder / 'final')['train_iter']}"
        self.remove(name)
        (self._folder / "final").rename(self._folder / name)

    def _iterations(self) -> list[tuple[float, str]]:
        matches = (re.fullmatch(r"iteration_(\d+)", each.name) for each in self._folder.glob("iteration_*"))
        return sorted(((int(each[1]), each[0]) for each in matches if each), reverse=True)

    def _newest_first(self) -> list[Path]:
        places = [*self._iterations(), (-1, START)]
        try:  # A finished run may have been taken further.
            places.append((loop_format.read(self._folder / "final")["train_iter"] + 0.5, "final"))
        except Exception:  # Absent, or damaged in any way, which is reported in its turn.
            places.append((float("inf"), "final"))
        return [folder for _, name in sorted(places, reverse=True) if (folder := self._folder / name).is_dir()]


@contextmanager
def saving(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise SaveError(
            f"Could not save {folder}: {first_line(error)}. Earlier checkpoints are whole. "
            "Make room or mend the disk, and go on with resume=true."
        ) from error


def set_aside(folder: Path, why: str) -> None:
    names = (folder.with_name(f"{folder.name}.{why}{number or ''}") for number in itertools.count())
    kept = folder.rename(next(name for name in names if not name.exists()))
    logger.warning("The earlier %s is kept as %s.", folder.name, kept)


def _is_resumable(folder: Path) -> bool:
    """Whether it was saved with the loop's state. It may have been damaged since."""
    return any((folder / name).exists() for name in (*_LOOP, _SUMS))


def _verify(folder: Path) -> None:
    try:
        sums = {line[66:]: line[:64] for line in (folder / _SUMS).read_text().splitlines()}
        needed = _LOOP | (set() if folder.name == START else _POLICY)
        needed |= {each.relative_to(folder).as_posix() for each in folder.glob("shards/*.safetensors")}
        for name in needed - sums.keys():
            raise _Damaged(f"{_SUMS} does not list {name}")
        for (name, expected), digest in zip(sums.items(), _digests(folder, sums), strict=True):
            if digest != expected:
                raise _Damaged(f"{name} does not match its checksum")
    except (PermissionError, TimeoutError):
        raise
    except (OSError, ValueError) as error:
        raise _Damaged(first_line(error)) from None


def _digests(folder: Path, names: Iterable[str]) -> list[str]:
    def digest(name: str) -> str:
        with (folder / name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor(8) as threads:
        return list(threads.map(digest, names))
