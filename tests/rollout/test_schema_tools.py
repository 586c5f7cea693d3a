"""Tools from JSON schemas."""

import json

import pytest
from playing import play, shown
from serving import call, results

from ding_llm import InputError
from ding_llm.data import Problem
from ding_llm.rollout import SchemaTool, Workflows

PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer", "minimum": 1},
        "at": {"$ref": "#/$defs/Place"},
        "scale": {"type": "number"},
    },
    "required": ["city"],
    "$defs": {"Place": {"type": "array", "items": {"type": "number"}}},
}
BARE = {"name": "get-weather", "description": "Forecasts.", "parameters": PARAMETERS}


def echo(**arguments):
    return json.dumps(arguments)


@pytest.mark.parametrize(
    "schema",
    [
        BARE,
        {"type": "function", "function": BARE},
        {"name": "get-weather", "description": "Forecasts.", "input_schema": PARAMETERS},
        {"name": "get-weather", "description": "Forecasts.", "inputSchema": PARAMETERS},
    ],
)
def test_schema_is_shown_and_its_handler_called(schema, scripted):
    policy = scripted([call("get-weather", city="Oslo"), call("get-weather", days=2), "Rain."], template=("qwen2_5",))
    (row,) = play(policy, [Problem("Q")], tools=[SchemaTool(schema, echo)])
    assert results(row) == ['{"city": "Oslo"}', "TypeError: 'city' is a required property"]
    text = shown(policy.tokenizer, row)
    assert "Forecasts." in text and '"at": {"type": "array"' in text and "$" not in text


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"city": 7, "days": "3"}, '{"city": "7", "days": 3}'),
        ({"city": "7", "days": 3.0}, '{"city": "7", "days": 3}'),
        ({"city": "[1]", "at": "[1, 2]"}, '{"city": "[1]", "at": [1, 2]}'),
    ],
)
def test_arguments_are_converted(given, expected):
    assert json.dumps(SchemaTool(BARE, echo).arguments(given)) == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"days": 0}, "days: 0 is less than the minimum"),
        ({"days": "many"}, "days: 'many' is not of type 'integer'"),
        ({"at": [1, "x"]}, "at.1: 'x' is not of type"),
        ({"dayz": 1}, "'dayz' was unexpected"),
        ({"scale": "NaN"}, "not JSON compliant"),
        ({"city": "\ud800"}, "surrogates"),
    ],
)
def test_wrong_arguments_are_refused(given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        SchemaTool(BARE, echo).arguments({"city": "Oslo"} | given)


def test_config_gives_a_schema_in_place_or_in_a_file(scripted, tmp_path):
    (tmp_path / "tools.py").write_text("async def ping():\n    return 'pong'\ndef echo(**given):\n    return given")
    (tmp_path / "tools.json").write_text(json.dumps([BARE, {"type": "function", "function": {"name": "ping"}}]))
    tools = [
        {"schema": BARE, "handler": f"{tmp_path}/tools.py:echo"},
        {"schema_path": str(tmp_path / "tools.json"), "handler": f"{tmp_path}/tools.py:ping"},
    ]
    policy = scripted([call("ping") + call("get-weather", city="A"), "."], f"tools={json.dumps(tools)}")
    assert results(policy.rollout([Problem("Q")])[0]) == ["pong", "{'city': 'A'}"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (BARE, "For a JSON schema, write"),
        ({"schema": PARAMETERS, "handler": echo}, "has a `name`"),
        ({"schema": PARAMETERS | {"name": "a"}, "handler": echo}, "under `parameters`"),
        ({"schema": BARE, "handler": lambda city: 0}, "must take its parameters as keywords"),
        ({"schema": {"name": "a", "parameters": {"properties": {"b": {"type": "int"}}}}, "handler": echo}, "no valid"),
        ({"schema": {"name": "a", "parameters": {"$ref": "other.json"}}, "handler": echo}, "lies outside"),
        ({"schema_path": "missing.json", "handler": echo}, "Cannot read"),
    ],
)
def test_bad_entry_is_refused_before_any_episode(entry, message):
    with pytest.raises(InputError, match=message):
        Workflows({}, tools=[entry])
