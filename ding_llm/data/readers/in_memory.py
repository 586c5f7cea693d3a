"""Reads the rows of a list, a pandas DataFrame, a `datasets.Dataset` or a `DatasetDict`."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ding_llm.errors import InputError, one_of

from .arrow import BATCH_ROWS, arrow_rows
from .limits import check_row


@dataclass(frozen=True)
class DatasetRows:
    """The rows of a `datasets.Dataset`, of which only a slice is ever converted."""

    dataset: Any

    def __len__(self) -> int:
        return int(self.dataset.num_rows)

    def __getitem__(self, span: slice) -> list[tuple[str, Any]]:
        indices = range(len(self))[span]
        if not indices:
            return []
        # Through Arrow, which is faster and decodes no media.
        tables = self.dataset.select(indices).with_format("arrow", self.dataset.format["columns"])
        return list(arrow_rows(tables.iter(BATCH_ROWS), "The dataset", indices.start))


def read_in_memory(source: Any, split: str, default_split: str) -> Iterable[tuple[str, Any]] | DatasetRows:
    """The rows of the split. Libraries' types are told by their methods, as importing them takes seconds."""
    if isinstance(source, Mapping):  # A DatasetDict.
        source = source[one_of("split", split or default_split, list(map(str, source)))]
    elif split not in ("", "train"):
        raise InputError(f"The dataset is one table, and has no split {split!r}. Unset it, or take a slice: [-100:].")
    if hasattr(source, "iterrows"):  # A DataFrame.
        source = _without_numpy(source.astype(object).where(source.notna(), None).to_dict("records"))
    elif hasattr(source, "with_format") and hasattr(source, "num_rows"):  # A Dataset.
        if source.format["type"] != "custom":  # A user's transform must run.
            return DatasetRows(source)
    elif not isinstance(source, Iterable):
        raise InputError(f"A dataset is a path, a list of dicts or a datasets.Dataset, not {type(source).__name__}.")
    return _numbered(source)


def _without_numpy(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: _without_numpy(item) for key, item in value.items()}
    return [_without_numpy(item) for item in value] if isinstance(value, list) else value


def _numbered(rows: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    for index, row in enumerate(rows):
        where = f"dataset[{index}]"
        check_row(row, where)
        yield where, row
