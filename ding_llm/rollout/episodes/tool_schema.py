"""Describes a typed function to the model, and checks the arguments that the model gives it."""

import inspect
import json
from collections.abc import Callable
from typing import Any, Literal, get_args, get_origin, get_type_hints

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from ding_llm.errors import InputError, first_line

_PLAIN_TYPES = (int, float, str, bool, type(None), list, tuple, dict, Any)


class Tool:
    """A function's `name`, its `schema` in OpenAI's form, and the types of its arguments."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.name = getattr(fn, "__name__", "")
        inner = inspect.unwrap(fn)
        if not inspect.isroutine(inner) or not self.name.isidentifier():
            raise InputError(f"A tool is a named function or method, unlike {fn!r:.60}. Define it with `def`.")
        self._signature = inspect.signature(fn)
        hints = get_type_hints(inner)
        if untyped := self._signature.parameters.keys() - hints.keys():
            raise InputError(f"The argument {min(untyped)!r} of the tool {self.name} has no type. Annotate it.")
        hints = {name: hints[name] for name in self._signature.parameters}
        try:
            self._types = {name: _validator(hint) for name, hint in hints.items()}
            self.schema = self._schema(fn, hints)
        except PydanticUserError as error:
            raise InputError(f"The tool {self.name} takes a type that JSON cannot hold: {first_line(error)}") from None

    def arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        """The model's arguments, converted to their types. A mistake in them raises."""
        self._signature.bind(**given)
        return {name: self._converted(name, value) for name, value in given.items()}

    def _converted(self, name: str, value: Any) -> Any:
        try:
            return self._types[name].validate_python([value])[0]
        except ValidationError as error:
            if isinstance(value, str) and value.lstrip().startswith(("[", "{")):  # Some formats have only text.
                return self._converted(name, json.loads(value))
            first = error.errors()[0]
            raise TypeError(f"{'.'.join(map(str, (name, *first['loc'][1:])))}: {first['msg']}") from None

    def _schema(self, fn: Callable[..., Any], hints: dict[str, Any]) -> dict[str, Any]:
        """transformers' schema, which models were trained on, with pydantic's account of what that leaves out."""
        from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

        try:
            schema: dict[str, Any] = get_json_schema(fn)
        except (DocstringParsingException, TypeHintParsingException):  # It insists on a description of each argument.
            parameters = {
                "type": "object",
                "properties": {name: _json_schema(hint) for name, hint in hints.items()},
                "required": [
                    name
                    for name, parameter in self._signature.parameters.items()
                    if parameter.default is parameter.empty
                ],
            }
            function = {"name": self.name, "description": inspect.getdoc(fn) or "", "parameters": parameters}
            return {"type": "function", "function": function}
        properties = schema["function"]["parameters"]["properties"]
        for name, hint in hints.items():
            if not _is_plain(hint):
                properties[name] = _json_schema(hint) | {"description": properties[name]["description"]}
        return schema


def _validator(hint: Any) -> TypeAdapter[Any]:
    """A validator for a tuple of one such value, as pydantic takes no settings for a bare model or dataclass."""
    return TypeAdapter(tuple[hint], config=ConfigDict(coerce_numbers_to_str=True))


def _is_plain(hint: Any) -> bool:
    """Whether transformers describes a type in full. It calls any other an object, and says no more."""
    if get_origin(hint) is None:
        return hint in _PLAIN_TYPES
    return get_origin(hint) is Literal or all(map(_is_plain, get_args(hint)))


def _json_schema(hint: Any) -> dict[str, Any]:
    return without_references(TypeAdapter(hint).json_schema())


def without_references(schema: dict[str, Any]) -> dict[str, Any]:
    """A JSON schema with its definitions written in place, as many templates show only an argument's own entry."""
    definitions = schema.get("definitions", {}) | schema.get("$defs", {})
    schema = {key: value for key, value in schema.items() if key not in ("definitions", "$defs", "$schema")}

    def inlined(value: Any, within: frozenset[str]) -> Any:
        if isinstance(value, list):
            return [inlined(item, within) for item in value]
        if not isinstance(value, dict):
            return value
        own = {key: inlined(item, within) for key, item in value.items() if key != "$ref"}
        name = str(value.get("$ref")).rpartition("/")[2]
        if name not in definitions:
            return own
        return ({"type": "object"} if name in within else inlined(definitions[name], within | {name})) | own

    described: dict[str, Any] = inlined(schema, frozenset())
    return described
