"""Reads YAML 1.2, and writes YAML that readers of 1.1 and of 1.2 take alike."""

import re
import warnings
from typing import Any

import yaml
from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from ding_llm.errors import first_line


class InvalidYaml(ValueError):
    """Text that is not valid YAML. The message quotes no value, as that may be a secret."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line


class _Constructor(SafeConstructor):
    """A subclass, so that what is added below does not change the library's own."""


# The library keeps these two types of YAML 1.1. In 1.2, a date and `=` are text.
for _tag in ("timestamp", "value"):
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_tag}", SafeConstructor.construct_yaml_str)


class _Dumper(yaml.SafeDumper):
    """A subclass, so that what is added below does not change the library's own."""


# PyYAML writes 1.1, and would leave text such as 089 or 1e5 without the quotes that it needs in 1.2.
_Dumper.add_implicit_resolver("!number", re.compile(r"[-+]?([\d._]+([eE][-+]?\d+)?|0[box][\da-fA-F_]+)$"), None)


def read_yaml(text: str) -> Any:
    reader = YAML(typ="safe", pure=True)
    reader.Constructor = _Constructor
    try:
        with warnings.catch_warnings(action="ignore"):  # Its warnings quote the line, which may hold a secret.
            return reader.load(text)
    except MarkedYAMLError as error:
        cause = str(error.problem)
        if isinstance(error, DuplicateKeyError):
            key = cause.split('"')[1]
            cause = f"{key!r} is given twice"
        elif "\\t" in cause:
            cause += ". Indent with spaces, not tabs"
        elif "${env:" in text and "'{'" in cause:
            cause += ". Within [...] or {...}, put ${env:NAME} in quotes"
        raise InvalidYaml(cause, error.problem_mark and error.problem_mark.line + 1) from None
    except (YAMLError, RecursionError, ValueError, TypeError, KeyError, AssertionError) as error:
        raise InvalidYaml(first_line(error)) from None


def read_run_config(text: str) -> Any:
    """A run's `config.yaml`. Release 0.1.0, whose configs have no `log` section, wrote it in YAML 1.1."""
    tree = read_yaml(text)
    if isinstance(tree, dict) and "log" not in tree:
        try:
            return yaml.safe_load(text)
        except (yaml.YAMLError, ValueError) as error:
            raise InvalidYaml(first_line(error)) from None
    return tree


def as_yaml(value: Any, one_line: bool = False) -> str:
    # Escapes keep what no editor shows, and what only one of the two versions takes for a line break.
    is_plain = not re.search(r"\\x85|\\u202[89]", ascii(value))
    return str(
        yaml.dump(
            value, Dumper=_Dumper, sort_keys=False, allow_unicode=is_plain, default_flow_style=one_line, width=1e6
        )
    )
