"""A hash of a dataset's content and order, which is the same in every process and wherever the files lie."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Set
from dataclasses import fields, is_dataclass
from datetime import date, time, timedelta
from numbers import Number
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np
import torch

from .experience import Experience
from .images import Image
from .problems import Problem


def fingerprint(rows: Iterable[Any]) -> str:
    """A SHA-256 of the rows, by which a resumed run tells that its data is unchanged."""
    digest = hashlib.sha256()
    for row in rows:
        digest.update(json.dumps(_content(row)).encode())
    return digest.hexdigest()


def _content(value: Any) -> Any:
    """`value` in JSON's types. Of an unknown object only the type counts, as its `repr` may hold its address."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): _content(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, list | tuple):
        return [_content(item) for item in value]
    if isinstance(value, Problem):
        return _content([value.prompt, value.answer, value.system_prompt, value.row])
    if isinstance(value, Experience):
        if value.problem and value.problem.row and not value.scored:  # An example, whose tokens follow from its row.
            return _content(value.problem)
        return _content([value.tokens, value.action_mask, value.reward, *value.images])
    if isinstance(value, Image):
        return value.digest
    if isinstance(value, torch.Tensor):
        return _content(value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy())
    if hasattr(value, "__array_interface__"):  # Also a PIL image.
        array = np.asarray(value)
        return _content(array.tolist() if array.dtype.hasobject else array.tobytes())
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, Set):
        return sorted(json.dumps(_content(item)) for item in value)
    if is_dataclass(value):
        return [_content(getattr(value, field.name)) for field in fields(value)]
    return str(value) if isinstance(value, Number | date | time | timedelta | PurePath | UUID) else type(value).__name__
