"""Files that only grow, and are cut back to a checkpoint's moment when a run resumes."""

import os
import shutil
from pathlib import Path

from .log import logger


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    if path.is_file():
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    elif os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError:  # Some network file systems cannot.
            pass
        finally:
            os.close(descriptor)


def synced_size(path: Path) -> int:
    if not path.exists():
        return 0
    sync(path)
    return path.stat().st_size


def rewind(path: Path, size: int, keep_rest: bool = True) -> bool:
    """What was written since goes to `<name>.abandoned`. Returns whether there was any."""
    found = path.stat().st_size if path.exists() else 0
    if found < size:
        logger.warning("%s is shorter than it was at the checkpoint, so some of its steps are missing.", path)
    elif found > size:
        with path.open("rb+") as file:
            if keep_rest:
                with path.with_name(f"{path.name}.abandoned").open("ab") as rest:
                    file.seek(size)
                    shutil.copyfileobj(file, rest)
                    file.seek(-1, os.SEEK_END)
                    rest.write(b"" if file.read() == b"\n" else b"\n")
            file.truncate(size)
    if not size:
        path.unlink(missing_ok=True)
    return found > size
