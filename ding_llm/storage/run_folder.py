"""The folder that a run writes to."""

import hashlib
import json
import math
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from filelock import BaseFileLock, FileLock, Timeout

from ding_llm._core.log import logger
from ding_llm._core.log_files import rewind, synced_size
from ding_llm._core.yaml_text import as_yaml
from ding_llm.config import Config
from ding_llm.config.environment import dumped
from ding_llm.config.places import STARTED_IN
from ding_llm.errors import InputError

if TYPE_CHECKING:
    from ding_llm.data.stored_images import NamedImages

_RESUME = "With resume=true, a chain that has a CkptSaver continues it."
NO_CHECKPOINT = "It has no checkpoint to resume from."
LOCK = ".lock"
_OUTPUTS = (
    "config.yaml",
    "metrics.jsonl",
    "rollouts.jsonl",
    "evals.jsonl",
    "eval_rollouts.jsonl",
    "tensorboard",
    "checkpoints",
    "model",
    "buffer.db",
)


def check_unused(folder: Path, names: Iterable[str] = _OUTPUTS, hint: str = _RESUME) -> None:
    """Refuse a folder that cannot be written, or in which any of `names` holds something."""
    nearest = next(path for path in [folder, *folder.absolute().parents] if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write to {folder}: {nearest} is not a writable folder. Choose another `out`.")
    for name in names:
        path = folder / name
        if path.exists() and (not path.is_dir() or any(path.glob("[!.]*"))):
            raise InputError(
                f"{folder} already holds a run ({name} is there). Choose another `out`, or remove it. {hint}"
            )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock a folder against other users and machines too, as far as the folder's file system has locks."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            lock = FileLock(folder / LOCK, 0, thread_local=False, is_singleton=True)
            stack.enter_context(lock)
        except Timeout:
            raise InputError(f"Another run is using {folder}. Choose another `out`.") from None
        except (OSError, NotImplementedError) as error:
            logger.warning("%s cannot be locked (%s), so only this machine's runs are kept out.", folder, error)
        yield


def claim(folder: Path) -> BaseFileLock:
    """Keep this machine's other processes out of a folder for as long as the result lives."""
    # The locks lie elsewhere, so that the folder need not exist yet. Each user has their own.
    locks = Path(tempfile.gettempdir(), f"ding-llm-locks-{os.getuid()}")
    locks.mkdir(mode=0o700, exist_ok=True)
    name = hashlib.sha256(os.fsencode(f"{Path.home()}:{folder.resolve()}")).hexdigest()[:16]
    lock = FileLock(locks / f"ding-llm-{name}.lock", thread_local=False, is_singleton=True)
    # One process at a time, so that none locks a file that another has just removed.
    with FileLock(locks / "guard.lock"):
        _remove_free_locks(locks)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise InputError(f"Another run is using {folder}. Choose another `out`.") from None
    return lock


def _remove_free_locks(locks: Path) -> None:
    """Remove the files of the claims that have ended, also by a kill."""
    for path in locks.glob("ding-llm-*.lock"):
        with suppress(Timeout), FileLock(path, timeout=0):
            path.unlink()


class RunFolder:
    """A run's folder. Its first write creates it, so a run that fails at the start leaves nothing in the way."""

    def __init__(self, cfg: Config, path: Path | None = None) -> None:
        self.cfg = cfg
        self._path = path or Path(cfg.out).expanduser().absolute()
        self._created = False
        self._started_in = os.getcwd()
        self.last_step = 0
        """The last step that this process has logged."""
        self._claim = claim(self._path)
        self._unchecked: set[str] = set()
        """When resuming, the outputs that must be unused unless a checkpoint accounts for them."""
        dumped(cfg)  # `scrub` learns the secrets of a config that was made or changed in Python.
        if cfg.resume and "out" not in cfg.model_fields_set:
            raise InputError("resume=true needs the folder of the run. Set out.")
        self._has_checkpoints = cfg.resume and path is None and (self._path / "checkpoints").exists()
        check_unused(self._path, () if self._has_checkpoints else _OUTPUTS, NO_CHECKPOINT if cfg.resume else _RESUME)

    @property
    def location(self) -> Path:
        return self._path

    @property
    def is_written(self) -> bool:
        return self._created

    @property
    def is_intact(self) -> bool:
        """Whether it is still there. Someone may remove it while the run goes on."""
        return not self._created or (self._path / "config.yaml").exists()

    def move_to(self, other: Self) -> None:
        """Become another folder that is still unwritten, so that all who hold this object write there."""
        self.cfg = other.cfg
        self._path = other._path
        self._claim = other._claim
        self._started_in = other._started_in
        self._has_checkpoints = other._has_checkpoints
        self._created = False
        self._unchecked = set()
        self.last_step = 0

    @property
    def awaits_restore(self) -> bool:
        """Whether it holds logs that a checkpoint has yet to account for."""
        return self._has_checkpoints and any((self._path / name).exists() for name in self._unchecked)

    def check_unused(self, name: str) -> None:
        """Refuse an output that holds something. When resuming, that waits until the first write."""
        if self.cfg.resume:
            self._unchecked.add(name)
        else:
            check_unused(self._path, [name])

    def sizes(self, pattern: str) -> dict[str, int]:
        """The size of each file that matches, once it is on the disk."""
        return {file.name: synced_size(file) for file in sorted(self._path.glob(pattern))}

    def rewind(self, pattern: str, sizes: Mapping[str, int], keep_rest: bool = True) -> bool:
        """Cut the files back to their `sizes`. Returns whether any was longer."""
        self.last_step = 0
        self._unchecked.discard(pattern.partition("/")[0])
        folder = (self._path / pattern).parent
        names = {file.name for file in self._path.glob(pattern)} | {Path(name).name for name in sizes}
        were_longer = [rewind(folder / name, sizes.get(name, 0), keep_rest) for name in names]
        return any(were_longer)

    def path(self, name: str) -> Path:
        """Where to write `name`. The first call creates the folder."""
        if self._unchecked:
            check_unused(self._path, self._unchecked)
            self._unchecked.clear()
        if not self._created:
            self._create()
        return self._path / name

    def append(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        """Add lines of strict JSON to a file. The images that they refer to are kept once, beside it."""
        from ding_llm.data.stored_images import NamedImages  # A run folder is opened before torch is imported.

        images = NamedImages()
        lines = "".join(json.dumps(to_json(record, images)) + "\n" for record in records)
        images.write(self.path(name).parent)
        with self.path(name).open("a", encoding="utf-8") as file:
            file.write(lines)

    def _create(self) -> None:
        self._path.mkdir(parents=True, exist_ok=True)
        text = as_yaml(dumped(self.cfg))
        if not self.cfg.resume and (self._path / "config.yaml").exists():
            raise InputError(f"Another run has started in {self._path}. Choose another `out`.")
        (self._path / STARTED_IN).write_bytes(os.fsencode(self._started_in) + b"\n")
        partial = self._path / ".config.yaml.partial"
        partial.write_text(text, encoding="utf-8")
        partial.replace(self._path / "config.yaml")
        self._created = True


def to_json(value: Any, images: "NamedImages | None" = None) -> Any:
    """`value` in JSON's types. JSON has no NaN or infinity, so those become null. `images` gets its images."""
    if type(value) is int or type(value) is str:  # Most values are token ids.
        return value
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): to_json(item, images) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item, images) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    return images.reference(value) if images is not None and images.takes(value) else str(value)
