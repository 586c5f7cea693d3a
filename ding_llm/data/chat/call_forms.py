"""The forms in which model families write a tool call: where one stands in a reply, and what it says."""

# ruff: noqa: RUF001  DeepSeek's tokens have wide bars.

import ast
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

Call: TypeAlias = dict[str, Any]
"""A `name` and its `arguments`."""

_JSON_NAMES = {"true": True, "false": False, "null": None}
_PYTHON_STRING = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_KEY_AND_VALUE = re.compile(r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL)
_INVOKE = re.compile(r'<([^<>]*?)invoke name="([^"]+)">(.*?)</\1invoke>', re.DOTALL)
_INVOKE_PARAMETER = re.compile(r'<([^<>]*?)parameter name="([^"]+)"([^>]*)>(.*?)</\1parameter>', re.DOTALL)
_GEMMA_QUOTE = '<|"|>'
_GEMMA_KEY = re.compile(r"([{,])([^{}\[\],:]+):")


class Untyped(str):
    """An argument in a form that writes `7` and `"7"` alike."""


def literal(text: str) -> Any:
    """A value that is written in JSON or in Python. Anything else is a `ValueError`."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return _value_of(_parsed(text, "eval"))


def checked_call(value: Any) -> Call:
    """A call from an object that has a name and arguments, under any of their usual keys."""
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("the call has no name")
    arguments: Any = next((value[key] for key in ("arguments", "parameters", "args") if key in value), {})
    arguments = _json(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are not an object")
    call = {"name": value["name"], "arguments": arguments}
    # An escape may spell half of a surrogate pair, which no tokenizer takes.
    json.dumps(call, ensure_ascii=False).encode()
    return call


def read_json(body: str) -> list[Any]:
    """One object, a list of them, or several in a row."""
    values: list[Any] = []
    rest = body.strip()
    while rest or not values:
        try:
            value, end = json.JSONDecoder().raw_decode(rest)
        except (ValueError, RecursionError):
            raise ValueError("the call is not valid JSON") from None
        values += value if isinstance(value, list) else [value]
        rest = rest[end:].lstrip("; \n")
    return values


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError("the call is not valid JSON") from None


def _parsed(source: str, mode: str) -> Any:
    # Some templates write a line feed in a string as it is.
    source = _PYTHON_STRING.sub(lambda string: string[0].replace("\n", r"\n"), source.strip())
    try:
        return ast.parse(source, mode=mode)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ValueError("the call has a syntax error") from None


class _WithJsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_NAMES[node.id]) if node.id in _JSON_NAMES else node


def _value_of(node: ast.AST) -> Any:
    try:
        return json.loads(json.dumps(ast.literal_eval(_WithJsonNames().visit(node))))
    except (ValueError, TypeError, RecursionError):
        raise ValueError("an argument is not a plain value") from None


def _read_python(body: str) -> list[Any]:
    """`[f(x=1), g()]`, or one call in each line."""
    calls = []
    for statement in _parsed(body, "exec").body:
        value = statement.value if isinstance(statement, ast.Expr) else None
        for node in value.elts if isinstance(value, ast.List | ast.Tuple) else [value]:
            if not isinstance(node, ast.Call) or node.args or not all(keyword.arg for keyword in node.keywords):
                raise ValueError("a call is a tool's name with keyword arguments")
            arguments = {keyword.arg: _value_of(keyword.value) for keyword in node.keywords}
            calls.append({"name": ast.unparse(node.func), "arguments": arguments})
    return calls


def _all_of(pattern: re.Pattern[str], body: str) -> list[Any]:
    """The matches of which the body consists. Anything else in it would be an argument that is lost."""
    if pattern.sub("", body).strip():
        raise ValueError("the call has a tag that is unknown or not closed")
    return pattern.findall(body)


def _read_function(body: str) -> list[Any]:
    """What follows `<function=`: the name, and then `<parameter=>` tags or JSON."""
    name, _, rest = body.partition(">")
    if rest.lstrip().startswith("{"):
        return [{"name": name, "arguments": rest}]
    return [{"name": name, "arguments": {key: Untyped(value) for key, value in _all_of(_PARAMETER, rest)}}]


def _read_tagged(body: str) -> list[Any]:
    """The inside of `<tool_call>`: `<function=>` tags, a name with `<arg_key>` tags, or JSON."""
    if body.lstrip().startswith("<function="):
        functions = re.split(r"(?:\A|</function>)\s*<function=", body.strip().removesuffix("</function>"))
        return [call for function in functions[1:] for call in _read_function(function)]
    if name := re.match(r"\s*([\w.-]+)\s*(?=<arg_key>|\Z)", body):
        pairs = _all_of(_KEY_AND_VALUE, body[name.end() :])
        return [{"name": name[1], "arguments": {key.strip(): Untyped(value) for key, value in pairs}}]
    return read_json(body)


def _read_function_calls(body: str) -> list[Any]:
    """`<invoke>` tags, or Python."""
    if not body.lstrip().startswith("<"):
        return _read_python(body)
    calls = []
    for _, name, inside in _all_of(_INVOKE, body):
        parameters = _all_of(_INVOKE_PARAMETER, inside)
        arguments = {key: value if 'string="true"' in kind else Untyped(value) for _, key, kind, value in parameters}
        calls.append({"name": name, "arguments": arguments})
    return calls


def _read_python_or_json(body: str) -> list[Any]:
    return read_json(body) if re.match(r"[\s\[]*\{", body) else _read_python(body)


def _read_mistral(body: str) -> list[Any]:
    named = re.match(r"\s*([\w.-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\]|(?=\{))", body)
    return [{"name": named[1], "arguments": body[named.end() :]}] if named else read_json(body)


def _read_harmony(body: str) -> list[Any]:
    header, _, arguments = body.partition("<|message|>")
    return [{"name": re.split(r"[\s<]", header)[0].removeprefix("functions."), "arguments": arguments}]


def _read_gemma(body: str) -> list[Any]:
    """`call:name{key:value}`, with a token for the quotes of a string and none around a key."""
    name, brace, rest = body.strip().removeprefix("call:").partition("{")
    pieces = (brace + rest).split(_GEMMA_QUOTE)
    pieces[::2] = [_GEMMA_KEY.sub(lambda key: f"{key[1]}{json.dumps(key[2].strip())}:", piece) for piece in pieces[::2]]
    pieces[1::2] = map(json.dumps, pieces[1::2])
    return [{"name": name, "arguments": literal("".join(pieces))}]


def _read_deepseek(body: str) -> list[Any]:
    calls = []
    for call in body.split("<｜tool▁call▁begin｜>")[1:]:
        name, _, arguments = call.partition("<｜tool▁call▁end｜>")[0].partition("<｜tool▁sep｜>")
        if fenced := re.fullmatch(r"([\w.-]+)\s*```json(.*)```\s*", arguments, re.DOTALL):
            name, arguments = fenced.groups()
        calls.append({"name": name, "arguments": arguments})
    return calls


class _Form(NamedTuple):
    opening: str
    closing: str
    """A call that lacks it goes on to the reply's end."""
    read: Callable[[str], list[Any]]


_FORMS = (
    # Hermes, Qwen, Nemotron, GLM and Laguna
    _Form("<tool_call>", "</tool_call>", _read_tagged),
    _Form("<function=", "</function>", _read_function),
    # Muse, DeepSeek V4 and OLMo
    _Form(r"(?: ?to=[\w.-]+<\|message\|>)?<\w+:function_calls>", r"</\w+:function_calls>", _read_function_calls),
    _Form(r"<｜DSML｜ ?\w*calls>", r"</｜DSML｜ ?\w*calls>", _read_function_calls),
    _Form("<function_calls>", "</function_calls>", _read_function_calls),
    # LFM and Llama
    _Form(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", _read_python_or_json),
    _Form(r"<\|python_tag\|>", r"<\|eom_id\|>", _read_python_or_json),
    _Form(r"\[TOOL_CALLS\]", r"(?=\[TOOL_CALLS\])", _read_mistral),
    _Form(r"<\|tool_call>", r"<tool_call\|>", _read_gemma),
    _Form("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>", _read_deepseek),
    # Inkling
    _Form(r"[\w.-]{0,64}<\|content_invoke_tool_json\|>", r"<\|end_message\|>", read_json),
    # gpt-oss names the recipient before or after the channel.
    _Form(
        r"(?:<\|channel\|>\w+)? ?to=(?!(?:user|self|commentary)<)(?=[\w.-]+ ?\w*<\|(?:channel|constrain|message)\|>)",
        r"<\|call\|>|(?=<\|end\|>)",
        _read_harmony,
    ),
)
_OPENING = re.compile("|".join(f"({form.opening})" for form in _FORMS))


class WrittenCall(NamedTuple):
    """One call, or a block of them, as it stands in a reply."""

    before: str
    """The text since the last call."""
    text: str
    body: str
    form: _Form

    def read(self) -> list[Call]:
        """What it calls. A malformed call is a `ValueError`."""
        calls = [checked_call(value) for value in self.form.read(self.body)]
        if not calls:
            raise ValueError("the call is empty")
        return calls


def split_calls(text: str, open_marks: Callable[[str], str], opener: str = "") -> tuple[list[WrittenCall], str]:
    """The calls in a reply, and the text after the last. One in the reasoning is none.

    `open_marks` gives the marks of the reasoning that a text leaves open. `opener` is the prompt's.
    """
    calls: list[WrittenCall] = []
    start = position = 0
    while opening := _OPENING.search(text, position):
        opener = open_marks(opener + text[position : opening.start()])
        position = opening.end()
        if opener:
            continue
        before = text[start : opening.start()]
        form = _FORMS[(opening.lastindex or 0) - 1]
        closing = re.compile(rf"{form.closing}|\Z").search(text, position)
        assert closing
        calls.append(WrittenCall(before, text[opening.start() : closing.end()], text[position : closing.start()], form))
        start = position = closing.end()
    return calls, text[start:]
