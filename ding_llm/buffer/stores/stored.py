"""Rollouts that an earlier run stored, for training on them later."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ding_llm._core.dry_run import stop_if_dry_run
from ding_llm._core.text_file import open_text
from ding_llm.config.schema import BufferConfig
from ding_llm.data import Experience
from ding_llm.data.readers.json_files import json_lines
from ding_llm.data.records import from_record
from ding_llm.data.stored_images import in_folder
from ding_llm.errors import InputError

from .jsonl import LINE_START, JsonlStore
from .sql_rollouts import SQLRolloutStore
from .store import EVERYTHING


class StoredRollouts(Sequence[list[Experience]]):
    """The groups of a run folder, a JSONL file or a table, used or not. Reading them changes nothing there."""

    def __init__(self, source: str, table: str = "experiences") -> None:
        self._table: SQLRolloutStore | None = None
        self._groups: list[Any]
        """A file's groups, or a table's keys."""
        if "://" in source:
            self._table = SQLRolloutStore(BufferConfig(name=table, path=source)).connect(create=False)
            self._groups = self._table.group_keys()
        else:
            path = Path(source).expanduser()
            if path.suffix in (".db", ".sqlite"):
                raise InputError(f"Name a database by its URL: sqlite:///{source}")
            stop_if_dry_run()
            self._groups = _file_groups(str(path / "rollouts.jsonl" if path.is_dir() else source))
        if not self._groups:
            name = self._table.name if self._table else source
            raise InputError(f"{name} holds no rollouts. Check the path, and buffer.name.")

    def __len__(self) -> int:
        return len(self._groups)

    def __getitem__(self, index: Any) -> Any:
        if self._table:
            return self._table.peek([self._groups[index]])[0]
        return [row.copy() for row in self._groups[index]]


def _file_groups(path: str) -> list[list[Experience]]:
    """The groups of a store's file, or of a `rollouts.jsonl`, in which a step and a group id make a group."""
    with open_text(path, "rollouts file") as file:
        if file.read(len(LINE_START)) == LINE_START:
            return [item.data for item in JsonlStore(path).take(EVERYTHING)]
        file.seek(0)
        groups: dict[Any, list[Experience]] = {}
        find_image = in_folder(Path(path).expanduser().parent, path)
        for where, record in json_lines(file, path):
            experience = from_record(record, where, find_image)
            groups.setdefault((record.get("step"), str(experience.group)), []).append(experience)
    return list(groups.values())
