"""Sends users' functions and objects to another process of the same run. Nothing here is ever stored."""

import io
import marshal
import os
import pickle
import sys
from types import CodeType
from typing import Any, NamedTuple

import cloudpickle

from ding_llm.errors import InputError, first_line

PLUGIN_PREFIX = "_ding_llm_plugin_"


class Pickler(cloudpickle.Pickler):
    """cloudpickle, but a function keeps the name of its file."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle's own way blanks the file name, which a traceback needs.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


class Parcel(NamedTuple):
    """A value, and what the other process needs to find the code that it refers to."""

    data: bytes
    folder: str
    path: list[str]
    files: dict[str, str]
    """Those of the plug-ins, by module name."""

    def open(self) -> Any:
        """Take on the sender's working folder and import path, and return the value."""
        if os.path.isdir(self.folder):
            os.chdir(self.folder)
        sys.path[:] = dict.fromkeys([*self.path, *sys.path])
        return _Unpickler(self).load()


def pack(value: Any, what: str, fix: str, pickler: type[Pickler] = Pickler) -> Parcel:
    """Pickle a value. If that fails, the error calls it `what`, and ends with `fix`."""
    data = io.BytesIO()
    try:
        pickler(data).dump(value)
    except Exception as error:  # Each object refuses in its own way.
        raise InputError(f"{what} cannot be sent to a worker process: {first_line(error)}. {fix}") from error
    modules = list(sys.modules.items())
    files = {name: str(module.__file__) for name, module in modules if name.startswith(PLUGIN_PREFIX)}
    return Parcel(data.getvalue(), os.getcwd(), list(sys.path), files)


class _Unpickler(pickle.Unpickler):
    def __init__(self, parcel: Parcel) -> None:
        super().__init__(io.BytesIO(parcel.data))
        self._files = parcel.files

    def find_class(self, module: str, name: str) -> Any:
        if module in self._files and module not in sys.modules:
            from .plugins import import_file  # Imports pydantic, which most workers never need.

            sys.modules[module] = import_file(self._files[module], "plug-in")
        return super().find_class(module, name)
