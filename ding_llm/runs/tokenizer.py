"""Finds the tokenizer of a run on this machine, without transformers, which would import torch."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any


def find_tokenizer(folder: Path, model: str | None) -> Any:
    """The tokenizer that the run saved, or else that of its `model`, or of the base under that adapter; or None."""
    from tokenizers import Tokenizer

    for file in _candidates(folder, model):
        with suppress(Exception):  # tokenizers raises nothing narrower.
            return Tokenizer.from_file(str(file))
    return None


def _candidates(folder: Path, model: str | None) -> Iterator[Path]:
    yield from (folder / saved / "tokenizer.json" for saved in ("model", "checkpoints/eval", "tokenizer"))
    if model:
        yield from _files(folder, model, "tokenizer.json")
        for adapter in _files(folder, model, "adapter_config.json"):
            with suppress(OSError, ValueError, KeyError, TypeError):
                yield from _files(folder, json.loads(adapter.read_bytes())["base_model_name_or_path"], "tokenizer.json")


def _files(folder: Path, model: str, name: str) -> Iterator[Path]:
    """The places where a file of the model may lie."""
    # A relative path is from where the run was started, which is mostly above its folder.
    for start in (*folder.parents, Path.cwd()):
        yield start / Path(model).expanduser() / name
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError, OSError):
        if isinstance(cached := try_to_load_from_cache(model, name), str):
            yield Path(cached)
