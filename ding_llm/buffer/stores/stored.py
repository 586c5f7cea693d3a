"""Rollouts that an earlier run stored, for training on them later."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ding_llm._core.text_file import open_text
from ding_llm.buffer.config import ExperienceBufferConfig
from ding_llm.data import Experience
from ding_llm.data.readers.json_files import json_lines
from ding_llm.data.records import from_record
from ding_llm.errors import InputError

from .file import FileStorage
from .sql_rollouts import SQLRolloutStorage
from .store import Demand


class StoredRollouts(Sequence[list[Experience]]):
    """The groups of a run folder, a JSONL file or a table, used or not. Reading them changes nothing there."""

    def __init__(self, source: str, table: str = "experiences") -> None:
        self._storage: SQLRolloutStorage | None = None
        self._groups: list[Any]
        if "://" not in source:
            path = Path(source).expanduser()
            if path.suffix in (".db", ".sqlite"):
                raise InputError(f"Name a database by its URL: sqlite:///{source}")
            self._groups = _file_groups(str(path / "rollouts.jsonl" if path.is_dir() else source))
        else:
            self._storage = SQLRolloutStorage(ExperienceBufferConfig(name=table, storage_type="sql", path=source))
            self._groups = self._storage.connect(create=False).group_keys()
        if not self._groups:
            raise InputError(
                f"{self._storage.name if self._storage else source} holds no rollouts. Check the path, and buffer.name."
            )

    def __len__(self) -> int:
        return len(self._groups)

    def __getitem__(self, index: Any) -> Any:
        group = self._groups[index]
        return self._storage.peek([group])[0] if self._storage else [each.copy() for each in group]


def _file_groups(path: str) -> list[list[Experience]]:
    with open_text(path, "rollouts file") as file:
        if file.read(10) == '{"version"':
            return [item.data for item in FileStorage({"path": path}).take(Demand(2**62, partial=True))]
        file.seek(0)
        groups: dict[Any, list[Experience]] = {}
        for where, record in json_lines(file, path):
            experience = from_record(record, where)
            groups.setdefault((record.get("step"), str(experience.group)), []).append(experience)
    return list(groups.values())
