"""Reads the rows of one file, with the reader that its name or its content calls for."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from ding_llm._core.dry_run import stop_if_dry_run
from ding_llm._core.text_file import DATA_FILE, open_text
from ding_llm.errors import InputError

from .arrow import arrow_batches, arrow_rows
from .delimited import read_delimited
from .image_cells import as_image_folder, with_images
from .json_files import read_json
from .sheets import read_sheet

_KINDS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "delimited"),
    **dict.fromkeys([".xlsx", ".xlsm"], "workbook"),
    ".parquet": "parquet",
    ".arrow": "arrow",
}
_UNREADABLE = {".xls", ".ods", ".zip", ".pkl", ".pickle", ".zst", ".bz2", ".xz"}


@dataclass(frozen=True)
class FileOptions:
    known: Collection[str]
    """Names of columns, which give a table's header away."""
    encoding: str | None
    limit: int | None
    """No more rows than this are needed."""
    image_keys: Collection[str]
    """Names of the columns whose text names images."""


def file_kind(name: str) -> str | None:
    """The format that the name's suffix stands for, if it is one that can be read."""
    return _KINDS.get(_suffix(name))


def is_file_name(name: str) -> bool:
    """Whether the name ends like that of a data file, readable or not."""
    return _suffix(name) in {*_KINDS, *_UNREADABLE, ".txt"}


def read_file(path: str, name: str, options: FileOptions, sheet: str | None = None) -> Iterator[tuple[str, Any]]:
    """Each row's place in words, and its value. `name` is what the user calls the file that lies at `path`."""
    folder = Path(path).expanduser().parent
    is_metadata = Path(name).name.partition(".")[0] == "metadata"
    for where, row in _read_rows(path, name, options, sheet):
        yield where, with_images(as_image_folder(row) if is_metadata else row, where, options.image_keys, folder)


def _read_rows(path: str, name: str, options: FileOptions, sheet: str | None) -> Iterator[tuple[str, Any]]:
    if _suffix(name) in _UNREADABLE:
        raise InputError(f"Cannot read {name}. Save it as JSONL, JSON, CSV, TSV, xlsx or parquet.")
    stop_if_dry_run()
    kind = file_kind(name)
    if kind == "workbook":
        with _open_binary(path, name) as raw:
            yield from read_sheet(raw, name, sheet, options.known, options.limit)
    elif kind in ("parquet", "arrow"):
        with _open_binary(path, name) as raw:
            yield from arrow_rows(arrow_batches(raw, name, kind), name)
    else:
        with open_text(path, DATA_FILE, options.encoding) as file:
            if kind is None:
                kind = "json" if file.read(4096).lstrip()[:1] in "{[" else "delimited"
                file.seek(0)
            if kind == "json":
                yield from read_json(file, name)
            else:
                yield from read_delimited(file, name, options.known, options.limit)


def _suffix(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def _open_binary(path: str, name: str) -> IO[bytes]:
    try:
        return Path(path).expanduser().open("rb")
    except FileNotFoundError:
        raise InputError(f"The data file {name} does not exist. Check the path; it starts from {Path.cwd()}.") from None
    except OSError as error:
        raise InputError(f"Cannot read the data file {name}: {error.strerror}. Name a readable file.") from None
