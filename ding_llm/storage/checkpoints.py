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

from . import loop_format, state
from .publish import publishing, recover
from .state import load_state, save_state

START = ".start"
"""The loop before its first step, without the policy. It stands in until there is a checkpoint."""
_TEMPORARY_KEPT = 2
_SUMS = "SHA256SUMS"
_POLICY = state.FILES
_LOOP = {loop_format.TREE, loop_format.BYTES}
# The file names that a checkpoint may have: with or without a policy, its shards, and the loop.
_LAYOUTS = [
    policy | loop for policy in (_POLICY, _POLICY | {"shards"}, set()) for loop in (_LOOP | {_SUMS}, set[str]())
]


class Checkpoint(NamedTuple):
    folder: Path
    loop: Any
    policy: Any


class _Damaged(Exception):
    pass


class Checkpoints:
    """Saves, prunes and finds the checkpoints in one folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def save(self, name: str, policy: Any, loop: loop_format.Encoded | None) -> None:
        """Write a checkpoint. One without the loop's state never replaces one that can be resumed."""
        if loop is None and _is_resumable(self._folder / name):
            if name != "final":  # It holds the same training iteration, and the loop too.
                return
            self._keep_final()
        with saving(self._folder / name), publishing(self._folder / name, _LAYOUTS) as partial:
            if name != START:
                save_state(policy, partial)
            if loop:
                loop.write(partial)
                _write_sums(partial)

    def save_copy(self, name: str, source: Path, loop: loop_format.Encoded) -> None:
        """Write a checkpoint that has the policy of the checkpoint `source`, and another state of the loop."""
        with saving(self._folder / name), publishing(self._folder / name, _LAYOUTS) as partial:
            for file in [*(source / name for name in _POLICY), *source.glob("shards/*.safetensors")]:
                copy = partial / file.relative_to(source)
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(file, copy)
            loop.write(partial)
            _write_sums(partial)

    def prune(self, keep: int | None, temporary: Collection[str]) -> None:
        """Leave the newest two of the `temporary` ones, and `keep` of the others. The last resumable one stays too."""
        names = [name for _, name in self._iterations()]
        old = [name for name in names if name in temporary][_TEMPORARY_KEPT:]
        if keep:
            old += [name for name in names if name not in temporary][keep:]
        last_resumable = next((name for name in names if _is_resumable(self._folder / name)), None)
        for name in old:
            if name != last_resumable:
                self.remove(name)

    def holds(self, name: str) -> bool:
        return (self._folder / name).exists()

    def newest(self) -> Path | None:
        """The newest that has a policy, with or without the loop. It is not verified."""
        return next((folder for folder in self._newest_first() if folder.name != START), None)

    def remove(self, name: str) -> None:
        folder = self._folder / name
        if folder.exists():
            # Renamed first, so that what a kill leaves of it cannot pass for a checkpoint.
            hidden = self._folder / f".{name}.partial"
            shutil.rmtree(hidden, ignore_errors=True)
            shutil.rmtree(folder.rename(hidden))

    def latest(self, lazy: bool = False) -> Checkpoint | None:
        """The newest that is whole. Damaged ones are reported, and set aside once an older one has been found."""
        recover(self._folder)
        damaged: list[Path] = []
        policy_only: list[Path] = []
        for folder in self._newest_first():
            if not _is_resumable(folder):
                policy_only.append(folder)
                continue
            try:
                _verify(folder)
            except _Damaged as error:
                logger.warning("The checkpoint %s is damaged: %s.", folder, error)
                damaged.append(folder)
                continue
            for newer in damaged:
                set_aside(newer, "damaged")
            for newer in policy_only:
                logger.warning("%s holds only the policy, so an earlier checkpoint is used.", newer)
            policy = None if folder.name == START else load_state(folder, lazy=lazy)
            return Checkpoint(folder, loop_format.read(folder), policy)
        if damaged:
            raise InputError(f"{self._folder} holds no whole checkpoint. Restore one, or choose another `out`.")
        if policy_only:
            raise InputError(
                f"{policy_only[0]} holds the policy but not the loop, so the run cannot resume. "
                "Begin a new run from its model, or load it with policy.load_state_dict."
            )
        return None

    def newest_resumable(self) -> Path | None:
        """The newest that has both the policy and the loop. Unlike `latest`, this changes nothing."""
        folders = (folder for folder in self._newest_first() if folder.name != START)
        return next(filter(_is_resumable, folders), None)

    def _keep_final(self) -> None:
        """Rename `final` after its iteration, to make way for a `final` that cannot be resumed."""
        name = f"iteration_{loop_format.read(self._folder / 'final')['train_iter']}"
        self.remove(name)
        (self._folder / "final").rename(self._folder / name)

    def _iterations(self) -> list[tuple[float, str]]:
        """The number and name of each `iteration_<n>`, the newest first."""
        matches = (re.fullmatch(r"iteration_(\d+)", path.name) for path in self._folder.glob("iteration_*"))
        return sorted(((int(match[1]), match[0]) for match in matches if match), reverse=True)

    def _newest_first(self) -> list[Path]:
        places = [*self._iterations(), (-1, START)]
        try:  # A finished run may have been taken further.
            places.append((loop_format.read(self._folder / "final")["train_iter"] + 0.5, "final"))
        except Exception:  # Absent, or damaged in any way, which is reported in its turn.
            places.append((float("inf"), "final"))
        folders = [self._folder / name for _, name in sorted(places, reverse=True)]
        return [folder for folder in folders if folder.is_dir()]


def verified_digest(folder: Path) -> str:
    """A hash of all that a checkpoint holds. One that is damaged, or cannot be resumed, is refused."""
    if not _is_resumable(folder):
        raise InputError(f"{folder} is no checkpoint that a run can go on from. Name a `final` or an `iteration_<n>`.")
    check_whole(folder)
    return _digests(folder, [_SUMS])[0]


@contextmanager
def saving(folder: Path) -> Iterator[None]:
    """Turn a failure of the disk into a `SaveError` that says how to go on."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise SaveError(
            f"Could not save {folder}: {first_line(error)}. Earlier checkpoints are whole. "
            "Make room or mend the disk, and go on with resume=true."
        ) from error


def set_aside(folder: Path, why: str) -> None:
    """Rename a folder to `<name>.<why>`, with a number if that is taken."""
    names = (folder.with_name(f"{folder.name}.{why}{number or ''}") for number in itertools.count())
    kept = folder.rename(next(name for name in names if not name.exists()))
    logger.warning("The earlier %s is kept as %s.", folder.name, kept)


def check_whole(folder: Path) -> None:
    """Refuse a checkpoint that fails its checksums. One without the loop has none."""
    try:
        if _is_resumable(folder):
            _verify(folder)
    except _Damaged as error:
        raise InputError(f"The checkpoint {folder} is damaged: {error}. Name another.") from None


def _is_resumable(folder: Path) -> bool:
    """Whether it was saved with the loop's state. It may have been damaged since."""
    return any((folder / name).exists() for name in (*_LOOP, _SUMS))


def _write_sums(folder: Path) -> None:
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.*"))
    sums = zip(_digests(folder, names), names, strict=True)
    (folder / _SUMS).write_text("".join(f"{digest}  {name}\n" for digest, name in sums))


def _verify(folder: Path) -> None:
    try:
        sums = {line[66:]: line[:64] for line in (folder / _SUMS).read_text().splitlines()}
        needed = _LOOP | (set() if folder.name == START else _POLICY)
        needed |= {path.relative_to(folder).as_posix() for path in folder.glob("shards/*.safetensors")}
        if unlisted := needed - sums.keys():
            raise _Damaged(f"{_SUMS} does not list {min(unlisted)}")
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
