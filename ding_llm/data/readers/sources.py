"""The rows of a dataset, wherever it is: in a file, in a folder, on the Hub or in memory."""

import datetime
import decimal
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any, TypeAlias

from ding_llm._core.text_file import DATA_FILE, open_text
from ding_llm.data.columns import USUAL_NAMES, normal
from ding_llm.errors import InputError, first_line, one_of
from ding_llm.scrub import hide_forms

from .delimited import read_delimited
from .json_files import read_json
from .limits import check_row
from .sheets import read_sheet

Rows: TypeAlias = list[tuple[str, Any]]

_KINDS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "delimited"),
    **dict.fromkeys([".xlsx", ".xlsm"], "workbook"),
    ".parquet": "parquet",
    ".arrow": "arrow",
}
_UNREADABLE = {".xls", ".ods", ".zip", ".pkl", ".pickle", ".zst", ".bz2", ".xz"}
_EXOTIC = "date|time|decimal|duration|arrow.json"
_AS_TEXT = datetime.date | datetime.time | datetime.timedelta | decimal.Decimal
_SPLIT = re.compile(r"([^\[\]]*)(?:\[(-?\d+(?:(?:\.\d+)?%)?)?:(-?\d+(?:(?:\.\d+)?%)?)?\])?")


@dataclass(frozen=True)
class Part:
    """Which rows of a source. `split` is a name, a slice or both, as in `train[:100]` or `[-10%:]`."""

    split: str | None = None
    subset: str | None = None
    default_split: str = "train"


@dataclass(frozen=True)
class _Reading:
    """How files are read."""

    known: Collection[str]
    """Names of columns, which give a table's header away."""
    encoding: str | None
    limit: int | None
    """No more rows than this are needed."""


@dataclass(frozen=True)
class _DatasetRows:
    """The rows of a `datasets.Dataset`, of which only a slice is ever converted."""

    dataset: Any

    def __len__(self) -> int:
        return int(self.dataset.num_rows)

    def __getitem__(self, span: slice) -> Rows:
        if not (places := range(len(self))[span]):
            return []
        # Through Arrow, which is faster and decodes no media.
        tables = self.dataset.select(places).with_format("arrow", self.dataset.format["columns"])
        return list(_from_arrow(tables.iter(1024), "The dataset", places.start))


def read_rows(
    source: Any, part: Part | None = None, columns: Iterable[str | None] = (), encoding: str | None = None
) -> tuple[str, Rows]:
    """The dataset's name, and each row with its place in words. `columns` help to find a table's header."""
    if source is None:
        raise InputError("There is no data to train on. Set data.path to a file, a folder or a Hub id.")
    part = part or Part()
    if not (match := _SPLIT.fullmatch(part.split or "")):
        raise InputError(
            f"Cannot read the split {part.split!r}. Write a name, with or without a slice: train[:100], train[-10%:]."
        )
    split, start, stop = match.groups()
    limit = int(stop) if stop and stop.isdigit() and (start or "0").isdigit() else None
    reading = _Reading(USUAL_NAMES | {normal(column) for column in columns if column}, encoding, limit)
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "The dataset"
    if "://" in name:
        raise InputError(f"Cannot read {hide_forms(name)} here. Name a file, a folder or a Hub id.")
    if not isinstance(source, str | os.PathLike):
        found = _from_memory(source, split, part.default_split)
    elif _is_collection(name):
        found = _from_collection(name, split, part.default_split, part.subset, reading)
    elif split not in ("", "train"):
        raise InputError(f"{name} is one file, and has no split {split!r}. Unset it.")
    elif part.subset and _KINDS.get(_suffix(name)) != "workbook":
        raise InputError(f"{name} is one file, and has no subset {part.subset!r}. Unset it.")
    else:
        found = _from_file(name, name, reading, part.subset)
    table = found if isinstance(found, _DatasetRows) else list(islice(found, limit))
    rows = table[_position(start, len(table)) : _position(stop, len(table))]
    if not rows:
        raise InputError(f"{name} has no rows{f' in {part.split}' if part.split else ''}. Give it at least one.")
    return name, rows


def _position(bound: str | None, count: int) -> int | None:
    """A slice's bound as an index. A percentage is rounded as `datasets` does it, so that two slices can meet."""
    if bound is None or not bound.endswith("%"):
        return None if bound is None else int(bound)
    percent = float(bound[:-1])
    if abs(percent) > 100:
        raise InputError(f"A slice cannot reach to {bound}. Give a percentage from -100% to 100%.")
    rows = round(percent * count / 100)
    return count + rows if percent < 0 else rows


def _suffix(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def _is_collection(name: str) -> bool:
    path = Path(name).expanduser()
    if path.exists():
        return path.is_dir()
    like_a_file = _suffix(name) in _KINDS or _suffix(name) in {*_UNREADABLE, ".txt"}
    return not like_a_file and bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name))


def _from_file(path: str, name: str, reading: _Reading, sheet: str | None = None) -> Iterator[tuple[str, Any]]:
    if _suffix(name) in _UNREADABLE:
        raise InputError(f"Cannot read {name}. Save it as JSONL, JSON, CSV, TSV, xlsx or parquet.")
    kind = _KINDS.get(_suffix(name))
    if kind == "workbook":
        with _open_binary(path, name) as raw:
            yield from read_sheet(raw, name, sheet, reading.known, reading.limit)
    elif kind in ("parquet", "arrow"):
        with _open_binary(path, name) as raw:
            yield from _from_arrow(_arrow_batches(raw, name, kind), name)
    else:
        with open_text(path, DATA_FILE, reading.encoding) as file:
            if kind is None:
                kind = "json" if file.read(4096).lstrip()[:1] in "{[" else "delimited"
                file.seek(0)
            yield from (
                read_json(file, name) if kind == "json" else read_delimited(file, name, reading.known, reading.limit)
            )


def _open_binary(path: str, name: str) -> IO[bytes]:
    try:
        return Path(path).expanduser().open("rb")
    except FileNotFoundError:
        raise InputError(f"The data file {name} does not exist. Check the path; it starts from {Path.cwd()}.") from None
    except OSError as error:
        raise InputError(f"Cannot read the data file {name}: {error.strerror}. Name a readable file.") from None


def _arrow_batches(raw: IO[bytes], name: str, kind: str) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        yield from (
            pyarrow.parquet.ParquetFile(raw).iter_batches(1024) if kind == "parquet" else pyarrow.ipc.open_stream(raw)
        )
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"Cannot read {name} as {kind}: {first_line(error)} Name a whole {kind} file.") from None


def _from_arrow(batches: Iterable[Any], name: str, skipped: int = 0) -> Iterator[tuple[str, Any]]:
    number = skipped
    for batch in batches:
        exotic = {each.name: each.type for each in batch.schema if re.search(_EXOTIC, str(each.type))}
        for row in batch.to_pylist(maps_as_pydicts="lossy"):
            number += 1
            check_row(row, where := f"{name}, row {number}")
            try:
                row |= {column: _plain(row[column], kind) for column, kind in exotic.items()}
            except (ValueError, RecursionError):
                raise InputError(f"{where}: a JSON cell is not valid, or is nested too deeply. Correct it.") from None
            if exotic:
                check_row(row, where)
            yield where, row


def _plain(value: Any, kind: Any) -> Any:
    """Decodes Arrow's JSON type, and makes text of dates and decimals, which no store could hold."""
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    kind = getattr(kind, "storage_type", kind)
    if isinstance(value, dict):
        return {
            key: _plain(item, getattr(kind, "item_type", None) or kind.field(key).type) for key, item in value.items()
        }
    if isinstance(value, list):
        return [_plain(item, kind.value_type) for item in value]
    return str(value) if isinstance(value, _AS_TEXT) else value


def _from_pandas(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: _from_pandas(item) for key, item in value.items()}
    return [_from_pandas(item) for item in value] if isinstance(value, list) else value


def _from_memory(source: Any, split: str, default_split: str) -> Iterable[tuple[str, Any]] | _DatasetRows:
    if isinstance(source, Mapping):  # A DatasetDict.
        source = source[one_of("split", split or default_split, list(map(str, source)))]
    elif split not in ("", "train"):
        raise InputError(f"The dataset is one table, and has no split {split!r}. Unset it, or take a slice: [-100:].")
    if hasattr(source, "iterrows"):
        source = _from_pandas(source.astype(object).where(source.notna(), None).to_dict("records"))
    elif hasattr(source, "with_format") and hasattr(source, "num_rows"):
        if source.format["type"] != "custom":  # A user's transform must run.
            return _DatasetRows(source)
    elif not isinstance(source, Iterable):
        raise InputError(f"A dataset is a path, a list of dicts or a datasets.Dataset, not {type(source).__name__}.")
    return _numbered(source)


def _numbered(rows: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    for index, row in enumerate(rows):
        check_row(row, where := f"dataset[{index}]")
        yield where, row


def _from_collection(
    name: str, split: str, default_split: str, subset: str | None, reading: _Reading
) -> Iterable[tuple[str, Any]] | _DatasetRows:
    """`datasets` finds the files of a split. We read them, as its readers would make 7 of "007"."""
    import datasets

    folder = Path(name).expanduser()
    try:
        if any((folder / (subset or "") / each).is_file() for each in ("dataset_dict.json", "state.json")):
            return _from_memory(datasets.load_from_disk(str(folder / (subset or ""))), split, default_split)
        if subset and (folder / subset).is_dir() and not (folder / "README.md").exists():
            folder, subset = folder / subset, None
        builder = datasets.load_dataset_builder(str(folder.resolve()) if folder.exists() else name, subset)
        if builder.config.data_files is None:  # Offline, from what an earlier run has cached.
            builder.download_and_prepare()
            return _from_memory(builder.as_dataset(), split, default_split)
        if subset and builder.config.name == subset and subset not in builder.builder_configs:
            raise InputError(f"{name} has no subset {subset!r}. Choose from: {', '.join(builder.builder_configs)}.")
        splits = {str(key): files for key, files in builder.config.data_files.items()}
        files = list(splits[one_of(f"split of {name}:", split or default_split, splits)])
        kinds = {_KINDS.get(_suffix(each)) for each in files}
        # Its reader changes no value of a parquet file, and what it prepares can be read offline.
        if None in kinds or (kinds <= {"parquet", "arrow"} and not folder.exists()):
            builder.download_and_prepare()
            return _from_memory(builder.as_dataset(), split, default_split)
        paths = files if folder.exists() else datasets.DownloadManager().download(files)
    except InputError:
        raise
    except Exception as error:  # The Hub client, fsspec and datasets each raise their own kinds.
        what = "folder" if folder.exists() else "folder, nor can it be loaded from the Hub"
        raise InputError(
            f"{name} is no data {what}: {' '.join(str(error).split())[:300]}\nCheck the path, split and subset."
        ) from error
    return (row for path, file in zip(paths, files, strict=True) for row in _from_file(path, file, reading))
