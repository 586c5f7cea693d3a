"""Finds what a config names: an entry of a registry, or an object in the user's own code."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ConfigDict, TypeAdapter, ValidationError

from ding_llm.errors import InputError, first_line, suggest

from .dry_run import stop_if_dry_run
from .shipping import PLUGIN_PREFIX

_T = TypeVar("_T")
_sources: dict[str, bytes] = {}
_importing = threading.RLock()


class Registry:
    """The things of one kind that a config file can name. Python callers pass the object itself."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._entries: dict[str, Any] = {}

    def register_module(self, name: str, force: bool = False) -> Callable[[_T], _T]:
        """A decorator that registers its class or function under `name`."""

        def register(entry: _T) -> _T:
            if name in self._entries and not force:
                raise KeyError(f"There is already a {self._what} named {name!r}. Pass force=True to replace it.")
            self._entries[name] = entry
            return entry

        return register

    def get(self, name: str) -> Any:
        """The entry for a registered name, a `file.py:name` or a dotted `package.module.name`."""
        if name in self._entries:
            if not _is_ours(getattr(self._entries[name], "__module__", None) or ""):
                stop_if_dry_run()
            return self._entries[name]
        if ":" in name or "." in name:
            return _import_object(name, self._what)
        raise InputError(f"Unknown {self._what} {name!r}. {suggest(name, self)} For your own, write file.py:name.")

    def build(self, name: str, args: Mapping[str, Any]) -> Any:
        """The named class built with `args` over its `default_args()`, or the named function with `args` bound."""
        found = self.get(name)
        known = inspect.signature(found).parameters
        unknown = [key for key in args if key not in known]
        if unknown and not _takes_any_keyword(known):
            raise InputError(f"The {self._what} {name!r} has no argument {unknown[0]!r}. {suggest(unknown[0], known)}")
        try:
            typed = {key: _converted(known.get(key), value) for key, value in args.items()}
            if isinstance(found, type):
                defaults = found.default_args() if hasattr(found, "default_args") else {}
                return found(**{**defaults, **typed})
            if not typed:
                return found
            bound = partial(found, **typed)
            # Not `update_wrapper`, which would give it the signature of the function before binding.
            bound.__dict__.update(found.__dict__, __name__=name.rpartition(":")[2])
            return bound
        except (TypeError, ValueError) as error:
            raise InputError(f"Bad arguments {dict(args)} for the {self._what} {name!r}: {error}") from error

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)


def constructor_defaults(cls: type, *, without: str | None = None) -> dict[str, Any]:
    """The default of each argument of the constructor that has one."""
    return {
        name: parameter.default
        for name, parameter in inspect.signature(cls).parameters.items()
        if parameter.default is not parameter.empty and name != without
    }


def accepted(fn: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the keyword arguments that a function takes."""
    parameters = inspect.signature(fn).parameters
    if _takes_any_keyword(parameters):
        return dict(arguments)
    return {key: value for key, value in arguments.items() if key in parameters}


def _takes_any_keyword(parameters: Mapping[str, inspect.Parameter]) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


def _converted(parameter: inspect.Parameter | None, value: Any) -> Any:
    """Check a config's value against the annotation now, rather than fail at its first use."""
    if parameter is None or parameter.annotation is parameter.empty or isinstance(parameter.annotation, str):
        return value
    settings = ConfigDict(arbitrary_types_allowed=True)
    try:
        return TypeAdapter(tuple[parameter.annotation], config=settings).validate_python([value])[0]  # type: ignore[name-defined]
    except ValidationError as error:
        raise ValueError(f"{parameter.name}: {error.errors()[0]['msg']}.") from None


def _is_ours(source: str) -> bool:
    """Whether this names a module of the package, other than the one that runs the command."""
    return source.startswith("ding_llm.") and not source.endswith((".py", "__main__"))


def _import_object(path: str, what: str) -> Any:
    """What a `file.py:name`, `module:name` or `module.name` names."""
    if path.endswith(".py"):
        raise InputError(f"Say which {what} in {path} to use: {path}:name.")
    source, _, name = path.rpartition(":" if ":" in path else ".")
    if not _is_ours(source):
        stop_if_dry_run()
    try:
        module = import_file(source, what) if source.endswith(".py") else importlib.import_module(source)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        line = f", line {frames[0].lineno}" if frames else ""
        raise InputError(
            f"Cannot load the {what} from {source}{line}: {type(error).__name__}: {first_line(error)}"
        ) from error
    found = getattr(module, name, None)
    if not callable(found):
        public = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise InputError(f"{source} defines no {what} {name!r}. {suggest(name, public) if public else ''}".strip())
    return found


def import_file(source: str, what: str) -> Any:
    """The file as a module. It runs once, so that its functions share their state, and again only if it is edited."""
    file = Path(source).expanduser().resolve()
    if not file.is_file():
        raise InputError(f"The {what} file {source} does not exist. Check the path; it starts from {Path.cwd()}.")
    # The file may import its neighbours, but a name such as math.py must not replace a real module.
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    # By the path alone, so that every process of a run gives it the same name.
    name = PLUGIN_PREFIX + hashlib.sha256(bytes(file)).hexdigest()[:16]
    with _importing:
        text = file.read_bytes()
        if name not in sys.modules or _sources.get(name) != text:
            spec = importlib.util.spec_from_file_location(name, file)
            assert spec
            sys.modules[name] = importlib.util.module_from_spec(spec)
            _sources[name] = text
            try:
                # Not by the loader, whose cached bytecode misses an edit within the same second.
                exec(compile(text, file, "exec", dont_inherit=True), vars(sys.modules[name]))
            except BaseException:
                del sys.modules[name]
                raise
        return sys.modules[name]
