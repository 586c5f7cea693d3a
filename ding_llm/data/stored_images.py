"""Keeps each image once, apart from the JSON that refers to it."""

import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias
from uuid import uuid4

from ding_llm._core.image_refs import FOLDER, KEY, digest_of

from .image_values import to_image
from .images import Image, is_image

FindImage: TypeAlias = Callable[[str], Image]
"""The name in a reference -> its image"""


class NamedImages(dict[str, Image]):
    """The images that some JSON refers to, by name. Whoever stores the JSON stores these first."""

    takes = staticmethod(is_image)

    def reference(self, value: Any) -> dict[str, str]:
        """What stands in the JSON for an `Image` or a PIL image."""
        image = to_image(value, "An image that is to be stored")
        name = f"{FOLDER}/{image.file_name}"
        self[name] = image
        return {KEY: name}

    def write(self, folder: Path) -> None:
        """Put those that are not there yet beside the JSON files in `folder`."""
        for name, image in self.items():
            path = folder / name
            if not path.exists():
                _write_whole(path, image.data)


def in_folder(folder: Path, where: str) -> FindImage:
    """Finds the images that the JSON files in `folder` refer to."""

    @cache
    def find(name: str) -> Image:
        image = Image.at(folder / name, f"{where}: a stored image", digest_of(name))
        image.check_file()
        return image

    return find


def _write_whole(path: Path, data: bytes) -> None:
    """A file under its final name is whole, also after a crash, as nobody writes it again."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
