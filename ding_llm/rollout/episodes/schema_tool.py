"""A tool that a JSON schema describes, and the check of the model's arguments against that schema."""

import inspect
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry

from ding_llm.errors import InputError

from .tool_schema import without_references

_PARAMETER_KEYS = ("parameters", "input_schema", "inputSchema")
_MAY_ADD_PROPERTIES = {"additionalProperties", "unevaluatedProperties", "allOf", "anyOf", "oneOf", "$ref", "if"}


class SchemaTool:
    """A tool from its schema, in OpenAI's, Anthropic's or MCP's form, and the function that does its work.

    `handler` is sync or async, and gets the model's arguments as keywords.
    """

    def __init__(self, schema: Mapping[str, Any], handler: Callable[..., Any]) -> None:
        described = schema.get("function", schema) if isinstance(schema, Mapping) else None
        if not isinstance(described, Mapping) or not described.get("name") or not isinstance(described["name"], str):
            raise InputError(f"A tool's schema has a `name`, a `description` and `parameters`, unlike {schema!r:.60}.")
        self.name = self.__name__ = described["name"]
        if not callable(handler):
            raise InputError(f"The handler of the tool {self.name} is {handler!r:.60}. Give a function.")
        if "properties" in described:
            raise InputError(f"The schema of the tool {self.name} has `properties`. Put them under `parameters`.")
        self.handler = handler
        parameters: Any = next((described[key] for key in _PARAMETER_KEYS if described.get(key)), {"properties": {}})
        try:
            self._parameters_json = json.dumps(parameters)
            _validator(self._parameters_json)
        except (SchemaError, TypeError, ValueError) as error:
            reason = getattr(error, "message", error)
            raise InputError(f"The parameters of the tool {self.name} are no valid JSON schema: {reason}.") from None
        _check_handler(self.name, handler, parameters)
        # Chat templates expect each of these keys.
        shown = {"type": "object", "properties": {}} | without_references(json.loads(self._parameters_json))
        function = {"name": self.name, "description": described.get("description") or "", "parameters": shown}
        self.schema: dict[str, Any] = {"type": "function", "function": function}
        """In OpenAI's form."""

    def __call__(self, /, **arguments: Any) -> Any:
        return self.handler(**arguments)

    def arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        """The model's arguments, converted to their types. A mistake in them raises."""
        validator = _validator(self._parameters_json)
        properties = validator.schema.get("properties", {})
        arguments = dict(given)
        for name in given.keys() & properties.keys():
            fits = validator.evolve(schema=properties[name]).is_valid
            arguments[name] = next(filter(fits, _readings(given[name], properties[name])), given[name])
        if error := best_match(validator.iter_errors(arguments)):
            place = ".".join(map(str, error.absolute_path))
            raise TypeError(f"{place}: {error.message}" if place else error.message)
        # NaN or half a surrogate pair would break a connection to a server, and not just this call.
        json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()
        return arguments


def _check_handler(name: str, handler: Callable[..., Any], parameters: Mapping[str, Any]) -> None:
    """Refuse a handler that would fail on a correct call, which the model would take for its own mistake."""
    try:
        signature = inspect.signature(handler)
    except ValueError:  # Some built-in functions have none.
        return
    try:
        signature.bind(**dict.fromkeys([*parameters.get("properties", {}), *parameters.get("required", [])]))
    except TypeError as error:
        raise InputError(f"The handler of the tool {name} must take its parameters as keywords: {error}.") from None


def _readings(value: Any, schema: Any) -> Iterator[Any]:
    """What a value may stand for, the likeliest first. Some forms of call have only text."""
    if isinstance(value, float) and value.is_integer() and isinstance(schema, dict) and schema.get("type") == "integer":
        yield int(value)
    yield value
    if isinstance(value, str):
        with suppress(ValueError):
            yield from _readings(json.loads(value), schema)
    elif type(value) in (int, float):
        yield str(value)


@lru_cache(maxsize=1024)
def _validator(schema_json: str) -> Any:
    """The validator of a tool's arguments. It is cached, as servers list their tools again for each episode."""
    schema = json.loads(schema_json, object_hook=_refuse_outside_reference)
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise ValueError("their type must be `object`")
    kind = validator_for(schema, default=Draft202012Validator)
    kind.check_schema(schema)
    if "properties" in schema and not schema.keys() & _MAY_ADD_PROPERTIES:
        schema["additionalProperties"] = False  # Or a misspelt optional argument would be dropped without a word.
    return kind(schema, registry=Registry())  # The default registry downloads what a schema refers to.


def _refuse_outside_reference(part: dict[str, Any]) -> dict[str, Any]:
    reference = part.get("$ref")
    if isinstance(reference, str) and not reference.startswith("#"):
        raise ValueError(f"{reference} lies outside it, and belongs under `$defs`")
    return part
