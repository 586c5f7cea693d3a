"""The rows of a dataset, wherever it is: in a file, in a folder, on the Hub or in memory."""

import datetime
import decimal
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from ..errors import InputError, first_line, one_of
from ..run_folder import without_password
from ..text_file import open_text
from .columns import USUAL_NAMES, normal
from .delimited import read_delimited
from .json_files import read_json
from .limits import check_row

Rows: TypeAlias = list[tuple[str, Any]]

_KINDS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "delimited"),
    ".parquet": "parquet",
    ".arrow": "arrow",
}
_UNREADABLE = {".xlsx", ".xls", ".ods", ".zip", ".pkl", ".pickle", ".zst", ".bz2", ".xz"}
_EXOTIC = "date|time|decimal|duration|arrow.json"
_AS_TEXT = datetime.date | datetime.time | datetime.timedelta | decimal.Decimal
_SPLIT = re.compile(r"([^\[\]]*)(?:\[(-?\d+)?:(-?\d+)?\])?")


@dataclass(frozen=True)
class Part:
    """Which rows of a source. `split` is a name, a slice or both, as in `train[:100]`."""

    split: str | None = None
    subset: str | None = None
    default_split: str = "train"


def read_rows(source: Any, part: Part | None = None, columns: Iterable[str | None] = ()) -> tuple[str, Rows]:
    """The dataset's name, and each row with its place in words. `columns` help to find a CSV file's header."""
    if source is None:
        raise InputError("There is no data to train on. Set data.path to a file, a folder or a Hub id.")
    part = part or Part()
    if not (match := _SPLIT.fullmatch(part.split or "")):
        raise InputError(f"Cannot read the split {part.split!r}. Write a name, with or without a slice: train[:100].")
    split, known = match[1], USUAL_NAMES | {normal(each) for each in columns if each}
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "The dataset"
    if "://" in name:
        raise InputError(f"Cannot read {without_password(name)} here. Name a file, a folder or a Hub id.")
    if not isinstance(source, str | os.PathLike):
        rows = _from_memory(source, split, part.default_split)
    elif _is_collection(name):
        rows = _from_collection(name, split, part.default_split, part.subset, known)
    elif part.subset or split not in ("", "train"):
        raise InputError(
            f"{name} is one file, and has no {'subset' if part.subset else 'split'} {part.subset or split!r}. Unset it."
        )
    else:
        rows = list(_from_file(name, name, known))
    rows = rows[int(match[2] or 0) : int(match[3] or len(rows))]
    if not rows:
        raise InputError(f"{name} has no rows{f' in {part.split}' if part.split else ''}. Give it at least one.")
    return name, rows


def _suffix(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def _is_collection(name: str) -> bool:
    path = Path(name).expanduser()
    if path.exists():
        return path.is_dir()
    like_a_file = _suffix(name) in _KINDS or _suffix(name) in {*_UNREADABLE, ".txt"}
    return not like_a_file and bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name))


def _from_file(path: str, name: str, known: Collection[str]) -> Iterable[tuple[str, Any]]:
    if _suffix(name) in _UNREADABLE:
        raise InputError(f"Cannot read {name}. Save it as JSONL, JSON, CSV, TSV or parquet.")
    kind = _KINDS.get(_suffix(name))
    if kind is None and Path(path).expanduser().is_file():
        with open_text(path, "data file") as file:
            kind = "json" if file.read(4096).lstrip()[:1] in "{[" else "delimited"
    if kind in ("parquet", "arrow"):
        return _from_arrow(_arrow_batches(path, name, kind), name)
    return read_delimited(path, name, known) if kind == "delimited" else read_json(path, name)


def _arrow_batches(path: str, name: str, kind: str) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    file = Path(path).expanduser()
    if not file.exists():
        raise InputError(f"The data file {name} does not exist. Check the path; it starts from {Path.cwd()}.")
    try:
        with file.open("rb") as raw:
            yield from (
                pyarrow.parquet.ParquetFile(raw).iter_batches(1024)
                if kind == "parquet"
                else pyarrow.ipc.open_stream(raw)
            )
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"Cannot read {name} as {kind}: {first_line(error)} Name a whole {kind} file.") from None


def _from_arrow(batches: Iterable[Any], name: str) -> Iterator[tuple[str, Any]]:
    number = 0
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


def _from_memory(source: Any, split: str, default_split: str) -> Rows:
    if isinstance(source, Mapping):  # A DatasetDict.
        source = source[one_of("split", split or default_split, list(map(str, source)))]
    elif split not in ("", "train"):
        raise InputError(f"The dataset is one table, and has no split {split!r}. Unset it, or take a slice: [-100:].")
    if hasattr(source, "iterrows"):
        source = _from_pandas(source.astype(object).where(source.notna(), None).to_dict("records"))
    elif hasattr(source, "with_format") and hasattr(source, "num_rows"):
        if source.format["type"] != "custom":  # A user's transform must run.
            # Through Arrow, which is faster and decodes no media.
            return list(_from_arrow(source.with_format("arrow", source.format["columns"]).iter(1024), "The dataset"))
    elif not isinstance(source, Iterable):
        raise InputError(f"A dataset is a path, a list of dicts or a datasets.Dataset, not {type(source).__name__}.")
    rows = [(f"dataset[{index}]", row) for index, row in enumerate(source)]
    for where, row in rows:
        check_row(row, where)
    return rows


def _from_collection(name: str, split: str, default_split: str, subset: str | None, known: Collection[str]) -> Rows:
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
    return [row for path, file in zip(paths, files, strict=True) for row in _from_file(path, file, known)]
