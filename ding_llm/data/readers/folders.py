"""Reads the rows of a dataset's folder, on this machine or on the Hugging Face Hub."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ding_llm._core.dry_run import stop_if_dry_run
from ding_llm.errors import InputError, one_of

from .files import FileOptions, file_kind, is_file_name, read_file
from .in_memory import DatasetRows, read_in_memory


def is_folder_or_hub_id(name: str) -> bool:
    path = os.path.expanduser(name)
    if os.path.exists(path):  # Unlike pathlib's, these take any text.
        return os.path.isdir(path)
    return not is_file_name(name) and bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name))


def read_folder_or_hub(
    name: str, split: str, default_split: str, subset: str | None, options: FileOptions
) -> Iterable[tuple[str, Any]] | DatasetRows:
    """The rows of a split. `datasets` finds its files, but we read them, as its readers would make 7 of "007"."""
    stop_if_dry_run()
    import datasets

    folder = Path(name).expanduser()
    try:
        if any((folder / (subset or "") / marker).is_file() for marker in ("dataset_dict.json", "state.json")):
            return read_in_memory(datasets.load_from_disk(str(folder / (subset or ""))), split, default_split)
        if subset and (folder / subset).is_dir() and not (folder / "README.md").exists():
            folder, subset = folder / subset, None
        builder = datasets.load_dataset_builder(str(folder.resolve()) if folder.exists() else name, subset)
        if builder.config.data_files is None:  # Offline, from what an earlier run has cached.
            builder.download_and_prepare()
            return read_in_memory(builder.as_dataset(), split, default_split)
        if subset and builder.config.name == subset and subset not in builder.builder_configs:
            raise InputError(f"{name} has no subset {subset!r}. Choose from: {', '.join(builder.builder_configs)}.")
        splits = {str(key): files for key, files in builder.config.data_files.items()}
        files = list(splits[one_of(f"split of {name}:", split or default_split, splits)])
        if builder.name == "imagefolder" and folder.exists():  # Its metadata files name the images.
            files = [file for file in files if file_kind(file)] or files
        kinds = {file_kind(file) for file in files}
        # Its reader changes no value of a parquet file, and what it prepares can be read offline.
        if None in kinds or (kinds <= {"parquet", "arrow"} and not folder.exists()):
            builder.download_and_prepare()
            return read_in_memory(builder.as_dataset(), split, default_split)
        paths = files if folder.exists() else datasets.DownloadManager().download(files)
    except InputError:
        raise
    except Exception as error:  # The Hub client, fsspec and datasets each raise their own kinds.
        what = "folder" if folder.exists() else "folder, nor can it be loaded from the Hub"
        raise InputError(
            f"{name} is no data {what}: {' '.join(str(error).split())[:300]}\nCheck the path, split and subset."
        ) from error
    return (row for path, file in zip(paths, files, strict=True) for row in read_file(path, file, options))
