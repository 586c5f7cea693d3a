"""Experiences as JSON records and as bytes. Both lay out their `stored_fields`, and neither holds code."""

import base64
import json
import struct
import zlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ding_llm._core.image_refs import digest_of, resolved
from ding_llm.errors import InputError

from .experience import ARRAYS, Experience, stored_fields
from .images import Image, ImageSpan, is_image
from .stored_images import FindImage, NamedImages

_MAGIC = b"DLX%d"
_LENGTH = struct.Struct("<I")
_SCALARS = ("group", "episode", "step", "reward", "finish_reason", "completion", "temperature", "info", "extras")
_EPISODE = ("turns", "continued", "messages")
# These mostly hold one value for the prompt and one for the reply, and would be over half of the bytes.
_RUN_LENGTH_ENCODED = ("action_mask", "versions", "advantages")
_MIN_MEAN_RUN_LENGTH = 16
_DTYPES = {name: np.dtype(dtype).newbyteorder("<") for name, dtype in ARRAYS.items() if name != "kept_counts"}


def _json_default(images: NamedImages, value: Any) -> Any:
    if is_image(value):
        return images.reference(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise InputError(
        f"A {type(value).__name__} cannot be stored. Keep rows, `info` and `extras` to JSON's types and arrays."
    )


def to_text(value: Any, images: NamedImages) -> str:
    """JSON, with references to the value's images, which are added to `images`."""
    return json.dumps(value, default=partial(_json_default, images), separators=(",", ":"))


def format_version(experiences: Sequence[Experience]) -> int:
    """2 with images or kept sets, which earlier releases would leave out in silence; else 1."""
    return 2 if any(row.images or row.kept_ids is not None for row in experiences) else 1


def _header(experience: Experience) -> dict[str, Any]:
    """All fields but the per-token arrays."""
    values = stored_fields(experience)
    problem = stored_fields(experience.problem) if experience.problem else None
    return {name: values[name] for name in _SCALARS} | {"problem": problem} | optional_fields(experience)


def optional_fields(experience: Experience) -> dict[str, Any]:
    """Those of an episode's fields, the images and the kept sets that are filled."""
    values = {name: value for name in _EPISODE if (value := getattr(experience, name))}
    if experience.images:
        values["images"] = [span._asdict() for span in experience.images]
    experience.check_kept()
    if experience.kept_counts is not None and experience.kept_ids is not None:
        # As a list of numbers, the sets would be most of a record.
        numbers = np.concatenate([experience.kept_counts, experience.kept_ids]).astype("<i4")
        values["kept"] = base64.b64encode(zlib.compress(numbers.tobytes(), 1)).decode()
    return values


def _experience(header: Mapping[str, Any], arrays: Mapping[str, Any]) -> Experience:
    values = {name: header[name] for name in (*_SCALARS, *_EPISODE, "problem") if name in header}
    values["images"] = [ImageSpan(**span) for span in header.get("images", ())]
    if not all(isinstance(span.image, Image) for span in values["images"]):
        raise ValueError("one of its images is no reference to a stored one")
    if "kept" in header:
        numbers = np.frombuffer(zlib.decompress(base64.b64decode(header["kept"])), "<i4").copy()
        values["kept_counts"], values["kept_ids"] = np.split(numbers, [len(arrays["tokens"])])
    return Experience.from_state_dict({**values, **arrays})


def to_bytes(experiences: Sequence[Experience], images: NamedImages | None = None) -> bytes:
    """`DLX` and the version, the length of a JSON list of headers, that list, and then each experience's arrays.

    Its images are added to `images`. Without that, they follow the arrays, each after its length.
    """
    headers, arrays = [], []
    for experience in experiences:
        header: dict[str, Any] = _header(experience) | {"length": len(experience.tokens), "arrays": [], "runs": {}}
        for name, dtype in _DTYPES.items():
            if getattr(experience, name) is None:
                continue
            values = experience.per_token(name).astype(dtype, copy=False)
            if name in _RUN_LENGTH_ENCODED and (runs := _runs(values)):
                header["runs"][name] = runs
            else:
                header["arrays"].append(name)
                arrays.append(values.tobytes())
        headers.append(header)
    own_images = NamedImages()
    text = to_text(headers, own_images).encode()
    if images is None:
        files = [image.data for image in own_images.values()]
        arrays += [_LENGTH.pack(len(data)) + data for data in files]
    else:
        images.update(own_images)
    version = 2 if own_images else format_version(experiences)
    return b"".join([_MAGIC % version, _LENGTH.pack(len(text)), text, *arrays])


def _runs(values: np.ndarray) -> list[tuple[Any, int]]:
    """The value and the end of each run of equal values; empty if the runs are too short to save space."""
    changes = (values[1:] != values[:-1]).nonzero()[0]
    if _MIN_MEAN_RUN_LENGTH * (len(changes) + 1) > len(values):
        return []
    return [(values.item(last), last + 1) for last in (*changes.tolist(), len(values) - 1)]


def _from_runs(runs: list[list[Any]], length: int, dtype: np.dtype) -> np.ndarray:
    values = np.empty(length, dtype)
    start = 0
    for value, end in runs:
        values[start:end] = value
        start = end
    return values


def from_bytes(blob: bytes, find: FindImage | None = None) -> list[Experience]:
    """`find` gives the images that the blob does not hold itself."""
    if blob[:4] not in (_MAGIC % 1, _MAGIC % 2):
        raise InputError("This row was not written by ding_llm, or by a later release. Pickles are never read.")
    writable = bytearray(blob)
    parts = []
    try:
        offset = 8 + _LENGTH.unpack_from(blob, 4)[0]
        for header in json.loads(blob[8:offset]):
            length = header["length"]
            arrays = {name: _from_runs(runs, length, _DTYPES[name]) for name, runs in header["runs"].items()}
            for name in header["arrays"]:
                arrays[name] = np.frombuffer(writable, _DTYPES[name], length, offset)
                offset += arrays[name].nbytes
            parts.append((header, arrays))
        if blob[:4] == _MAGIC % 2:
            find = _own_images_or(find, blob, offset)
            parts = [(resolved(header, find), arrays) for header, arrays in parts]
        return [_experience(header, arrays) for header, arrays in parts]
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, struct.error, zlib.error) as error:
        raise InputError(f"A stored experience is damaged ({error}). Delete its group's rows.") from None


def _own_images_or(find: FindImage | None, blob: bytes, offset: int) -> FindImage:
    """Finds the images that the blob has from `offset` on, if it has any."""
    images = {}
    while offset < len(blob):
        start = offset + _LENGTH.size
        offset = start + _LENGTH.unpack_from(blob, offset)[0]
        image = Image.of(bytes(blob[start:offset]), "A stored image")
        images[image.digest] = image
    if not images:
        return find or _needs_table
    return lambda name: images[digest_of(name)]


def _needs_table(name: str) -> Image:
    raise InputError("This row's images are in a table of their own. Read it through its store, or in a session.")


def to_record(experience: Experience) -> dict[str, Any]:
    """A superset of a line of `rollouts.jsonl`, in which `step` is the run's; the episode's step is `turn`."""
    mask = experience.action_mask
    prompt_length = int(mask.argmax()) if mask.any() else len(mask)
    record = _header(experience)
    record["turn"] = record.pop("step")
    record["prompt"] = experience.prompt
    record["prompt_length"] = prompt_length
    record["response_length"] = len(mask) - prompt_length
    record |= {name: getattr(experience, name) for name in _DTYPES}
    record["action_mask"] = mask.astype(int)
    return record


def from_record(record: Any, where: str, find: FindImage) -> Experience:
    """The experience of a `to_record`, or of a line of `rollouts.jsonl`, which has a prompt but no problem."""
    try:
        record = resolved(record, find)
        header = {**record, "step": record.get("turn", 0)}
        if "problem" not in record and record.get("prompt"):
            header["problem"] = {"prompt": record["prompt"], "where": where}
        arrays = {name: record[name] for name in _DTYPES if name in ("tokens", "action_mask") or name in record}
        return _experience(header, arrays)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, zlib.error) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"{where} is not a stored experience: {cause}. Name a rollouts.jsonl or a buffer's file."
        ) from None
