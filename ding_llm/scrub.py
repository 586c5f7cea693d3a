"""Keeps secrets out of whatever is stored, sent or printed. It knows them by their name or by their form.

`scrubbed` cleans a config, and remembers the secrets that it finds. `scrub` then cleans any text of them.
"""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

HIDDEN = "<hidden-secret>"
REFERENCE = re.compile(r"\$\{env:([A-Za-z_]\w*)\}")

# A strong name holds a secret whatever its value. A weak one does if the value looks random.
_PLAIN, _WEAK, _STRONG = 0, 1, 2
_STRONG_NAME = re.compile(
    r"passw(or)?d|passphrase|passcode|api_?key|^token$|^(db_?)?pass$"
    r"|(^|_)(auth|authorization|bearer|credentials?|creds|jwt|pwd?|secrets?)$"
    r"|(^|_)(access|api|auth|bearer|hf|license|private|refresh|secret|subscription)_?(key|token)s?$"
)
_WEAK_NAME = re.compile(
    r"(key|token|secret|pass|cookie|header|credential)s?(_|$)|(^|_)(auth|bearer|jwt|pat|sig|signature|webhook)(_|$)"
)
# Such a name tells of a secret and holds none: `api_key_env`, `credentials_file`.
_ABOUT_A_SECRET = re.compile(r"(^|_)(path|file|dir|env|var|name|type|mode|length|policy|agent|min|max)$")
_SERVICE = r"(sk-|[sr]k_(live|test)_|gsk_|xai-|nvapi-|gh[pousr]_|github_pat_|glpat-|xox[abps]-)"
# In each form, the group `secret` is what goes. The group `maybe` goes if it looks random.
_FORMS = [
    re.compile(r"://[^:/@\s]*:(?!\d+[/?])(?P<secret>\S+)@"),
    re.compile(r"(https?|rediss?)://(?P<secret>[^:/@\s]+)@"),
    re.compile(r"://(?P<maybe>[^:/@\s]+)@"),
    re.compile(r"://\S*?(hooks?\b\S*/|/bot\d+:)(?P<maybe>[\w-]{16,})"),
    re.compile(r"\bBearer (?P<secret>(?![A-Za-z][a-z]*\b(?![-_]))[\w.~+/=-]{6,})"),
    re.compile(rf"(?<![\w-])(?P<secret>{_SERVICE}(?=[\w-]*[A-Za-z0-9]{{20}})[\w-]+)"),
    re.compile(r"\b(?P<secret>hf_[A-Za-z0-9]{30,}|AKIA[A-Z0-9]{16}|AIza[\w-]{35}|eyJ[\w-]{8,}\.[\w.-]{8,})"),
    re.compile(r"(?s)(?P<secret>-----BEGIN [A-Z ]*PRIVATE KEY.*?(-----END [A-Z ]*-----|\Z))"),
]
# These could mistake a path or a prompt, so in a config they apply to `args` alone.
_FORMS_IN_ARGS = [
    re.compile(r"(?i)\b(bearer|basic) (?P<maybe>[\w.~+/=-]+)"),
    re.compile(rf"(?<![\w/-])(?P<maybe>{_SERVICE}[\w-]{{12,}})"),
    re.compile(r"""(?<![^\s"'=])[\w.-]+:(?P<secret>[^\s/]{1,256})@[\w.(-]+(:\d+\b|/)"""),
    re.compile(r"""(?<![^\s"'=])[\w.-]+:(?P<maybe>[^\s/]{1,256})@[\w.-]+(?![\w.:-])"""),
    re.compile(r"""\bcurl\b.*? (-u|--user)[ =]?["']?[^\s:]*:(?P<secret>[^\s"']+)"""),
]
_PATH = re.compile(r"[~.]*/[\w.-]*(/[\w.-]*)*$")
_URL = re.compile(r"""://[^\s"']+""")
_PARAMETER = re.compile(r"[?&;](?P<name>[\w.-]+)=(?P<value>[^&;#,`]+)(?<![.)])")
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])(?P<option>--)?(?P<name>[\w.-]+)(?P<sign>(\\?["'])? ?[=:] ?|(?(option) (?!-)|(?!)))"""
)
_VALUE = re.compile(
    r"""(\\?(?P<quote>["']))?(?P<scheme>(?i:bearer|basic|token|bot|api-?key) )?"""
    r"""(?P<value>(?(quote)(?!(?P=quote)).+?(?=\\?(?P=quote))|[^\s&;,'"`]+(?<!\.)))"""
)

_known: set[str] = set()
"""The secrets that this process has seen."""
_variables: set[str] = set()
"""Values that environment variables gave to `args`, which may be secrets."""
_set_by_variables: set[tuple[str, str]] = set()
"""The same, each with the name of its argument."""


def is_secret(name: str, value: Any) -> bool:
    """Whether the value of an argument of this name is a secret."""
    return _conceals(_strength(name), value)


def looks_random(text: str) -> bool:
    """Whether some stretch of letters and digits is more than words and numbers, as `gsm8k` and `rougeL` are."""
    if len(text) < 8:
        return False
    for stretch in re.findall(r"[A-Za-z0-9]{6,}", text):
        pieces = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", stretch)
        is_choppy = len(pieces) >= 4 and len(stretch) < 3.5 * len(pieces)
        if is_choppy or max(map(len, pieces)) >= 16 or (len(stretch) >= 12 and not stretch.isalpha()):
            return True
    return False


def remember(secret: str) -> None:
    """Have `scrub` hide this wherever it appears."""
    if _is_distinct(secret):
        _known.add(secret)


def holds_secret(place: tuple[Any, ...], typed: str, value: str) -> bool:
    """Whether text with `${env:NAME}` gave a secret, by the variable's name, its place in a config or the value."""
    in_args = any(map(holds_args, place))
    names = list(filter(_is_secret_variable, REFERENCE.findall(typed)))
    if in_args:
        names += map(str, place)
    return (
        any(is_secret(name, value) for name in names)
        or _without(_known, hide_forms(value, in_args=in_args)) != value
        or (in_args and looks_random(value) and not _PATH.match(value))
    )


def learn_variable(place: tuple[Any, ...], typed: str, value: str) -> None:
    """Note what `${env:NAME}` gave at this place in a config.

    Any variable in `args` may hold a secret. It is hidden in messages and under its own name, and nowhere else.
    """
    in_args = any(map(holds_args, place))
    hide_forms(value, learn=True, in_args=in_args)
    for name in REFERENCE.findall(typed):
        own = os.environ.get(name, "")
        if _is_secret_variable(name):
            remember(own)
        elif in_args and _is_distinct(own) and not _PATH.match(own):
            _variables.add(own)
    if in_args and _is_distinct(value) and not _PATH.match(value):
        _variables.add(value)
        _set_by_variables.add((next(key for key in reversed(place) if isinstance(key, str)), value))


def scrub(text: str) -> str:
    """The text without the secrets of the configs that this process has seen, and without what has a secret's form."""
    return _without(_known | _variables, hide_forms(text, in_args=True))


def hide_forms(text: str, learn: bool = False, in_args: bool = False) -> str:
    """Hides the secrets of a URL and the keys of well-known services. With `in_args`, also `api_key=...` and such."""
    parts = []
    done = 0
    for start, end in sorted(_spans(text, in_args), key=lambda span: (span[0], -span[1])):
        if end > done and _is_literal(text[start:end]):
            if learn:
                remember(text[start:end])
            if start >= done:  # Otherwise it only extends the secret before it.
                parts += [text[done:start], HIDDEN]
            done = end
    return "".join(parts) + text[done:]


def scrubbed(tree: Any) -> Any:
    """A config or a problem's settings, as plain containers without secrets. `scrub` knows those from then on."""
    return _without_known(_walk(tree, "", in_args=False, strength=_PLAIN), "", in_args=False)


def holds_args(name: Any) -> bool:
    """Whether a config key holds free-form arguments, such as `env_args` or the settings of an MCP server."""
    return isinstance(name, str) and (name in ("args", "mcp", "agent_command") or name.endswith("_args"))


def _is_secret_variable(name: str) -> bool:
    """Whether an environment variable holds a secret. The shell's `PWD` is only a folder."""
    return name != "PWD" and is_secret(name, os.environ.get(name, ""))


def _strength(name: str, inherited: int = _PLAIN) -> int:
    """How surely the name is that of a secret. What lies within `auth` or `headers` inherits their strength."""
    name = "_".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()
    if _ABOUT_A_SECRET.search(name):
        return _PLAIN
    if _STRONG_NAME.search(name):
        return _STRONG
    return max(inherited, _WEAK if _WEAK_NAME.search(name) else _PLAIN)


def _conceals(strength: int, value: Any) -> bool:
    """Whether a value is a secret, under a name of this strength."""
    if strength == _STRONG:
        return _is_literal(value) if isinstance(value, str) else type(value) in (int, float, bytes)
    if strength == _WEAK and isinstance(value, str):
        return _is_literal(value) and (looks_random(value) or re.match(_SERVICE, value) is not None)
    return False


def _walk(value: Any, name: str, in_args: bool, strength: int) -> Any:
    """A copy of the value, with the secrets that names and forms give away hidden and remembered."""
    strength = _strength(name, strength) if in_args else _PLAIN
    if isinstance(value, Mapping):
        # In `{name: API_KEY, value: ...}`, one entry names the other.
        names = {key: str(value.get("name", key) if key == "value" else key) for key in value}
        return {key: _walk(item, names[key], in_args or holds_args(name), strength) for key, item in value.items()}
    if isinstance(value, list | tuple):
        options = [_option_name(item, value) or name for item in ["", *value]]
        in_args = in_args or holds_args(name)
        return [_walk(item, option, in_args, strength) for item, option in zip(value, options, strict=False)]
    if _conceals(strength, value):
        hide_forms(str(value), learn=True, in_args=True)
        remember(str(value))
        return HIDDEN
    return hide_forms(value, learn=True, in_args=in_args) if isinstance(value, str) else value


def _option_name(item: Any, command: list[Any] | tuple[Any, ...]) -> str | None:
    """The name that an item of a command line gives to the item after it, if it is an option."""
    if not isinstance(item, str):
        return None
    if item in ("-u", "--user") and str(command[0]).endswith("curl"):
        return "password"
    return item if item.startswith("--") and "=" not in item else None


def _without_known(value: Any, name: str, in_args: bool) -> Any:
    """A copy of the value without the known secrets, which may stand a second time under a harmless name."""
    if isinstance(value, dict):
        return {key: _without_known(item, str(key), in_args or holds_args(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_known(item, name, in_args) for item in value]
    if not in_args or not isinstance(value, str) or REFERENCE.search(value):
        return value
    return HIDDEN if (name, value) in _set_by_variables else _without(_known, value)


def _without(secrets: set[str], text: str) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN).replace(repr(secret)[1:-1], HIDDEN)
    return text


def _spans(text: str, in_args: bool) -> Iterator[tuple[int, int]]:
    """Where the text has something of a secret's form. The spans may overlap."""
    forms = _FORMS + _FORMS_IN_ARGS if in_args else _FORMS
    for form in forms:
        for match in form.finditer(text):
            if "secret" in form.groupindex:
                yield match.span("secret")
            elif looks_random(match["maybe"]):
                yield match.span("maybe")
    for url in _URL.finditer(text):
        for match in _PARAMETER.finditer(text, *url.span()):
            # In a query, any name may stand for a key.
            inherited = _PLAIN if re.search("version|model|rev|commit", match["name"]) else _WEAK
            if _conceals(_strength(match["name"], inherited), match["value"]):
                yield match.span("value")
    if not in_args:
        return
    for start in _ASSIGNMENT.finditer(text):
        name = start["name"].rpartition(".")[2]
        assigned = _VALUE.match(text, start.end()) if _strength(name) != _PLAIN else None
        if assigned and not _is_ordinary(start, assigned) and is_secret(name, assigned["value"]):
            yield assigned.span("value")


def _is_ordinary(start: re.Match[str], match: re.Match[str]) -> bool:
    """Whether an assignment is harmless, such as `pass=1`, "Guess the secret: apple" or "api_key: Field required"."""
    if not match["quote"] and re.fullmatch(r"[{[].*|-?\d{1,3}(\.\d*)?|None", match["value"]):
        return True
    may_be_prose = (start["name"].isalpha() or "." in start["name"]) and start["sign"] in (":", ": ", " = ")
    return may_be_prose and not match["scheme"] and not _is_distinct(match["value"])


def _is_distinct(text: str) -> bool:
    """Whether the text can be hidden everywhere. Any text may hold a short word, a number or a tag like `<think>`."""
    shortest = 10 if text.isalpha() or text.isdigit() else 6
    return len(text) >= shortest and HIDDEN not in text and not re.fullmatch(r"<[\w|/]+>", text)


def _is_literal(text: str) -> bool:
    """Whether the text is a value, and does not only stand for one, as `HIDDEN`, `${env:NAME}` and `...` do."""
    if REFERENCE.search(text):
        return looks_random(REFERENCE.sub(" ", text))
    return bool(text.strip(". ")) and not text.startswith(HIDDEN)
