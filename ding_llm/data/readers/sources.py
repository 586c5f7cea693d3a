"""Tells what kind of source a dataset is, and takes the slice of its rows that is asked for."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

from ding_llm.config.schema import DataConfig
from ding_llm.data.columns import IMAGE_KEYS, USUAL_NAMES, normal
from ding_llm.errors import InputError
from ding_llm.scrub import hide_forms

from .files import FileOptions, file_kind, read_file
from .folders import is_folder_or_hub_id, read_folder_or_hub
from .image_cells import with_images
from .in_memory import DatasetRows, read_in_memory

Rows: TypeAlias = list[tuple[str, Any]]
"""Each row's place in words, such as "train.jsonl, line 7", and its value."""

_BOUND = r"(-?\d+(?:(?:\.\d+)?%)?)?"
_SPLIT = re.compile(rf"([^\[\]]*)(?:\[{_BOUND}:{_BOUND}\])?")


@dataclass(frozen=True)
class Part:
    """Which rows of a source. `split` is a name, a slice or both, as in `train[:100]` or `[-10%:]`."""

    split: str | None = None
    subset: str | None = None
    default_split: str = "train"


def read_rows(
    source: Any, part: Part | None = None, columns: Iterable[str | None] = (), data: DataConfig | None = None
) -> tuple[str, Rows]:
    """The name and the rows of a file, a folder, a Hub id, a dataset in memory, or a `range` of seeds.

    A `source` of None means `data.path`, and only then do `data.split` and `data.subset` count. The `columns`, and
    those that `data` names, help to find a table's header.
    """
    if isinstance(source, range):
        return _seed_rows(source)
    data = data or DataConfig()
    if source is None:
        source = data.path
        part = part or Part(data.split, data.subset)
    if source is None:
        raise InputError("There is no data to train on. Set data.path to a file, a folder or a Hub id.")
    part = part or Part()
    split, start, stop = _parse_split(part.split)
    limit = int(stop) if stop and stop.isdigit() and (start or "0").isdigit() else None
    named = *columns, data.prompt_key, data.answer_key, data.chosen_key, data.rejected_key, *data.feature_keys
    known = USUAL_NAMES | {normal(column) for column in named if column}
    options = FileOptions(known, data.encoding, limit, [normal(data.image_key)] if data.image_key else IMAGE_KEYS)

    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        found = _read_path(name, split, part, options)
    else:
        name = "The dataset"
        found = read_in_memory(source, split, part.default_split)
    table = found if isinstance(found, DatasetRows) else list(islice(found, limit))
    rows = table[_position(start, len(table)) : _position(stop, len(table))]
    if not rows:
        raise InputError(f"{name} has no rows{f' in {part.split}' if part.split else ''}. Give it at least one.")
    if isinstance(found, DatasetRows) or not isinstance(source, str | os.PathLike):  # A file's rows have theirs.
        folder = Path(name).expanduser() if isinstance(source, str | os.PathLike) else Path()
        rows = [(where, with_images(row, where, options.image_keys, folder)) for where, row in rows]
    return name, rows


def _seed_rows(seeds: range) -> tuple[str, Rows]:
    if not seeds:
        raise InputError("The range of seeds is empty. Give at least one.")
    return "The seeds", [(f"seed {seed}", {"seed": seed}) for seed in seeds]


def _read_path(name: str, split: str, part: Part, options: FileOptions) -> Iterable[tuple[str, Any]] | DatasetRows:
    if "://" in name:
        raise InputError(f"Cannot read {hide_forms(name)} here. Name a file, a folder or a Hub id.")
    if is_folder_or_hub_id(name):
        return read_folder_or_hub(name, split, part.default_split, part.subset, options)
    if split not in ("", "train"):
        raise InputError(f"{name} is one file, and has no split {split!r}. Unset it.")
    if part.subset and file_kind(name) != "workbook":
        raise InputError(f"{name} is one file, and has no subset {part.subset!r}. Unset it.")
    return read_file(name, name, options, sheet=part.subset)


def _parse_split(split: str | None) -> tuple[str, str | None, str | None]:
    """The name, and the bounds of the slice: `train[:10%]` gives "train", None and "10%"."""
    match = _SPLIT.fullmatch(split or "")
    if not match:
        raise InputError(
            f"Cannot read the split {split!r}. Write a name, with or without a slice: train[:100], train[-10%:]."
        )
    return match[1], match[2], match[3]


def _position(bound: str | None, count: int) -> int | None:
    """A slice's bound as an index. A percentage is rounded as `datasets` does it, so that two slices can meet."""
    if bound is None:
        return None
    if not bound.endswith("%"):
        return int(bound)
    percent = float(bound[:-1])
    if abs(percent) > 100:
        raise InputError(f"A slice cannot reach to {bound}. Give a percentage from -100% to 100%.")
    rows = round(percent * count / 100)
    return count + rows if percent < 0 else rows
