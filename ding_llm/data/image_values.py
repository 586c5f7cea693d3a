"""Makes an `Image` of each form in which datasets and programs give one. No file is read, and nothing is fetched."""

import base64
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from ding_llm._core.image_refs import KEY
from ding_llm._core.pixels import is_pil
from ding_llm.errors import InputError

from .images import Image

IMAGE_FIELDS = (KEY, "bytes", "image", "image_url", "url", "path")
"""Where a dict may hold its image, in order of preference."""
_URL = re.compile(r"([A-Za-z][\w+.-]+)://")


def to_image(value: Any, where: str, folder: Path = Path()) -> Image:
    """`where` names the image, as in "a.jsonl, line 3: an image". Relative paths start from `folder`."""
    if isinstance(value, Image):
        return value
    if isinstance(value, str | os.PathLike):
        return _named(str(value).strip(), where, folder)
    if isinstance(value, bytes | bytearray):
        return Image.of(bytes(value), where)
    if isinstance(value, Mapping) and (held := image_field(value)) is not None:
        return to_image(held, where, folder)
    if is_pixel_array(value):
        import PIL.Image

        value = PIL.Image.fromarray(value)
    if is_pil(value):
        return Image.of_pil(value, where)
    raise InputError(f"{where} is {value!r:.40}. Give a path, the bytes of a file, or a PIL image.")


def image_field(mapping: Mapping[str, Any]) -> Any:
    """What a message's part or a `datasets.Image` holds; None if it only marks a place."""
    values = (mapping.get(field) for field in IMAGE_FIELDS)
    return next((value for value in values if not is_blank(value)), None)


def is_pixel_array(value: Any) -> bool:
    """Whether it is bytes by row and column, in grey, RGB or RGBA."""
    if not isinstance(value, np.ndarray) or value.dtype != np.uint8:
        return False
    return value.ndim == 2 or value.shape[2:] in ((3,), (4,))


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and value != value)


def _named(name: str, where: str, folder: Path) -> Image:
    if name.startswith("data:"):
        header, _, content = name.partition(",")
        try:
            data = base64.b64decode("".join(content.split()), validate=True) if header.endswith(";base64") else b""
        except ValueError:
            data = b""
        if not data:
            raise InputError(f"{where} is a damaged data URL. Write data:image/png;base64, and then the whole file.")
        return Image.of(data, where)
    if url := _URL.match(name):
        if url[1].lower() != "file":
            raise InputError(f"{where} is a URL ({url[0]}), and nothing is fetched. Download it, and give its path.")
        name = unquote(re.sub("^localhost/", "/", name[url.end() :]))
    path = os.path.join(folder, os.path.expanduser(name)).removeprefix("./")
    if "\\" in name and not os.path.exists(path):  # It was written on Windows.
        path = path.replace("\\", "/")
    return Image.at(path, where)
