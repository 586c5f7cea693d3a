"""Keeps secrets out of whatever is stored, sent or printed. It knows them by their name or by their form."""

import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "<hidden-secret>"
REFERENCE = re.compile(r"\$\{env:([A-Za-z_]\w*)\}")

_SECRET_NAME = re.compile(
    r"(^|_)(auth|authorization|bearer|cookies?|creds|headers|pwd|sig|webhook)(_|$)"
    r"|secret|passw|passphrase|credential|(api|access|private|license|subscription)_?(key|token)|(^|_)(pass|pat)$"
)
# Such a name tells of a secret and holds none: `api_key_env`, `credentials_file`, a game's `secret_word`.
_ABOUT_A_SECRET = re.compile(r"(^|_)(path|file|dir|env|var|name|type|mode|length|number|word|accept|agent)$")
_SPECIAL_TOKEN = re.compile(r"(^|_)(bos|eos|pad|unk|sep|mask|start|stop|end|special|answer)_token$")
_COLUMN = re.compile(r"(^|_)(prompt|answer|response|chosen|rejected|workflow|feature|image|text|reward)_keys?$")
# In each, the group `secret` is what goes.
_FORMS = [
    re.compile(r"://[^:/@\s]*:(?!\d+/)(?P<secret>\S+)@"),
    re.compile(r"https?://(?P<secret>[^:/@\s]+)@"),
    re.compile(r"\b(Bearer|Basic) (?P<secret>(?![A-Za-z][a-z]*\b(?![-_]))[\w.~+/=-]{6,})"),
    re.compile(r"\b(?P<secret>(sk-|hf_|gh[pousr]_|github_pat_|xox[abps]-|AKIA|AIza|eyJ)(?=[\w.-]*\d)[\w.-]{16,})"),
]
_ASSIGNMENT = re.compile(r"""(?<![\w.-])(?P<name>[\w.-]+=|--[\w-]+ )(?=(?P<secret>[^\s&;,'"`]+)(?<!\.))""")
_known: set[str] = set()


def is_secret(name: str, value: Any) -> bool:
    """Whether the value of an argument of this name is a secret."""
    name = _snake_case(name)
    if _ABOUT_A_SECRET.search(name):
        return False
    if _SECRET_NAME.search(name):
        return True
    if not isinstance(value, str) or _SPECIAL_TOKEN.search(name) or _COLUMN.search(name):
        return False
    if name.endswith("token"):
        return re.fullmatch(r"[\w.:~+/=-]+", value) is not None
    # A key that is a plain word names a column or a field.
    return name.endswith(("key", "keys")) and re.fullmatch(r"[A-Z]?[a-z_/ ]{0,19}", value) is None


def remember(secret: str) -> None:
    """Have `scrub` hide this wherever it appears. A short word or number is left, as any text may hold it."""
    if len(secret) >= (10 if secret.isalpha() or secret.isdigit() else 6) and HIDDEN not in secret:
        _known.add(secret)


def scrub(text: str) -> str:
    """The text without the secrets of the configs that this process has seen, and without what has a secret's form."""
    text = hide_forms(text)
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, HIDDEN).replace(repr(secret)[1:-1], HIDDEN)
    return text


def hide_forms(text: str, learn: bool = False) -> str:
    """Hides a URL's password, `Bearer ...`, `api_key=...` and the keys of well-known services."""
    matches = [match for form in _FORMS for match in form.finditer(text)]
    matches += [match for match in _ASSIGNMENT.finditer(text) if _assigns_secret(match)]
    parts, done = [], 0
    for start, end in sorted(match.span("secret") for match in matches):
        if start >= done and _is_literal(text[start:end]):
            if learn:
                remember(text[start:end])
            parts += [text[done:start], HIDDEN]
            done = end
    return "".join(parts) + text[done:]


def scrubbed(tree: Any) -> Any:
    """A config or a problem's settings, as plain containers without secrets. `scrub` knows those from then on."""
    return _without_known(_walk(tree, "", in_args=False, hides=False), in_args=False)


def holds_args(name: Any) -> bool:
    """Whether a config key holds free-form arguments, such as `env_args`."""
    return isinstance(name, str) and (name == "args" or name.endswith("_args"))


def _walk(value: Any, name: str, in_args: bool, hides: bool) -> Any:
    """`hides` is set within a secret container, such as `headers`."""
    hides = in_args and (is_secret(name, value) or (hides and not _ABOUT_A_SECRET.search(_snake_case(name))))
    if isinstance(value, Mapping):
        return {key: _walk(item, str(key), in_args or holds_args(name), hides) for key, item in value.items()}
    if isinstance(value, list | tuple):
        # In a command line, an option names the item after it.
        names = [item if isinstance(item, str) and item.startswith("--") else name for item in ["", *value]]
        return [_walk(item, own, in_args, hides) for item, own in zip(value, names, strict=False)]
    is_pin = type(value) is int and value >= 1000
    if hides and (is_pin or (isinstance(value, str) and _is_literal(value))):
        hide_forms(str(value), learn=True)
        remember(str(value))
        return HIDDEN
    return hide_forms(value, learn=True) if isinstance(value, str) else value


def _without_known(value: Any, in_args: bool) -> Any:
    """A secret may stand a second time, under a harmless name."""
    if isinstance(value, dict):
        return {key: _without_known(item, in_args or holds_args(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_known(item, in_args) for item in value]
    return scrub(value) if in_args and isinstance(value, str) and not REFERENCE.search(value) else value


def _assigns_secret(match: re.Match[str]) -> bool:
    name, value = match["name"].strip("=- ").rpartition(".")[2], match["secret"]
    if value.startswith(("{", "[")) or re.fullmatch(r"-?\d{1,3}(\.\d*)?", value):
        return False
    # In a URL's query, any name may stand for a key.
    in_query = match.string.endswith(("?", "&"), 0, match.start()) and not re.search("version|model", name)
    looks_random = re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[\w%+/=-]{6,}", value) is not None
    return is_secret(name, value) or (in_query and looks_random)


def _is_literal(text: str) -> bool:
    """False for what only stands for a secret: `HIDDEN`, `${env:NAME}` or `...`."""
    return bool(text.strip(". ")) and not text.startswith(HIDDEN) and not REFERENCE.search(text)


def _snake_case(name: str) -> str:
    return "_".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()
