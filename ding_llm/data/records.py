"""Experiences as data that holds no code: as JSON records, and as bytes."""

import json
import struct
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from ding_llm.errors import InputError
from ding_llm.scrub import scrubbed

from .experience import ARRAYS, Experience
from .problems import Problem

_MAGIC = b"DLX1"
_LENGTH = struct.Struct("<I")
_SCALARS = ("group", "episode", "step", "reward", "finish_reason", "completion", "temperature", "info", "extras")
_EPISODE = ("turns", "continued", "messages")
# These mostly hold one value for the prompt and one for the reply, and would be over half of the bytes.
_STEADY = ("action_mask", "versions", "advantages")
_PROBLEM = [each.name for each in fields(Problem)]
_DTYPES = {name: np.dtype(dtype).newbyteorder("<") for name, dtype in ARRAYS.items()}


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise InputError(
        f"A {type(value).__name__} cannot be stored. Keep rows, `info` and `extras` to JSON's types and arrays."
    )


to_text = json.JSONEncoder(default=_plain, separators=(",", ":")).encode


def _header(experience: Experience) -> dict[str, Any]:
    problem: Any = experience.problem and {name: getattr(experience.problem, name) for name in _PROBLEM}
    if problem and problem["settings"]:  # They hold the arguments of rewards and environments.
        problem["settings"] = scrubbed(problem["settings"])
    return {name: getattr(experience, name) for name in _SCALARS} | {"problem": problem} | episode_fields(experience)


def episode_fields(experience: Experience) -> dict[str, Any]:
    """Those that it has; a single reply has none."""
    return {name: value for name in _EPISODE if (value := getattr(experience, name))}


def _experience(header: Mapping[str, Any], arrays: Mapping[str, Any]) -> Experience:
    problem = header.get("problem")
    scalars = {name: header[name] for name in (*_SCALARS, *_EPISODE) if name in header}
    return Experience(**scalars, **arrays, problem=Problem(**problem) if problem else None)


def to_bytes(experiences: Sequence[Experience]) -> bytes:
    """`DLX1`, the length of a JSON list of headers, that list, and then each experience's arrays."""
    headers, arrays = [], []
    for each in experiences:
        header: dict[str, Any] = _header(each) | {"length": len(each.tokens), "arrays": [], "runs": {}}
        for name, dtype in _DTYPES.items():
            if getattr(each, name) is not None:
                values = each.per_token(name).astype(dtype, copy=False)
                if name in _STEADY and (runs := _runs(values)):
                    header["runs"][name] = runs
                else:
                    header["arrays"].append(name)
                    arrays.append(values.tobytes())
        headers.append(header)
    text = to_text(headers).encode()
    return b"".join([_MAGIC, _LENGTH.pack(len(text)), text, *arrays])


def _runs(values: np.ndarray) -> list[tuple[Any, int]]:
    """Each run's value and end, if there are few."""
    changes = (values[1:] != values[:-1]).nonzero()[0]
    if 16 * (len(changes) + 1) > len(values):
        return []
    return [(values.item(last), last + 1) for last in (*changes.tolist(), len(values) - 1)]


def from_bytes(blob: bytes) -> list[Experience]:
    if blob[:4] != _MAGIC:
        raise InputError("This row was not written by ding_llm, or by a later release. Pickles are never read.")
    writable, experiences = bytearray(blob), []
    try:
        offset = 8 + _LENGTH.unpack_from(blob, 4)[0]
        for header in json.loads(blob[8:offset]):
            arrays = {}
            for name, runs in header["runs"].items():
                arrays[name], start = np.empty(header["length"], _DTYPES[name]), 0
                for value, end in runs:
                    arrays[name][start:end], start = value, end
            for name in header["arrays"]:
                arrays[name] = np.frombuffer(writable, _DTYPES[name], header["length"], offset)
                offset += arrays[name].nbytes
            experiences.append(_experience(header, arrays))
    except (ValueError, KeyError, TypeError, struct.error) as error:
        raise InputError(f"A stored experience is damaged ({error}). Delete its group's rows.") from None
    return experiences


def to_record(experience: Experience) -> dict[str, Any]:
    """A superset of a line of `rollouts.jsonl`, in which `step` is the run's; the episode's step is `turn`."""
    header, mask = _header(experience), experience.action_mask
    start = int(mask.argmax()) if mask.any() else len(mask)
    header |= {"turn": header.pop("step"), "prompt": experience.prompt}
    lengths = {"prompt_length": start, "response_length": len(mask) - start}
    return header | lengths | {name: getattr(experience, name) for name in ARRAYS} | {"action_mask": mask.astype(int)}


def from_record(record: Any, where: str) -> Experience:
    try:
        header = {"problem": record.get("prompt") and {"prompt": record["prompt"], "where": where}, **record}
        arrays = {name: record[name] for name in ARRAYS if name in ("tokens", "action_mask") or name in record}
        return _experience(header | {"step": record.get("turn", 0)}, arrays)
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"{where} is not a stored experience: {cause}. Name a rollouts.jsonl or a buffer's file."
        ) from None
