"""What a subcommand declares, and the parts of its help."""

import json
import textwrap
from argparse import ArgumentParser
from collections.abc import Callable
from typing import Any, NamedTuple


class Command(NamedTuple):
    run: Callable[..., int]
    """Gets `words` and the options as keyword arguments, and returns the exit status."""
    purpose: str
    usage: str
    details: str
    examples: list[str]
    set_up: Callable[[ArgumentParser], None]
    """Adds the command's options, or the end of its help."""
    takes_settings: bool = True


def list_keys(parser: ArgumentParser) -> None:
    """End the help with every config key."""
    from ding_llm.config.schema import all_keys

    lines = [
        textwrap.fill(f"  {key + _default_suffix(field):<38} {field.description}", 120, subsequent_indent=" " * 41)
        for key, field in all_keys().items()
    ]
    parser.epilog = "\n".join(["keys, with their defaults:", *lines])


def point_to_keys(parser: ArgumentParser) -> None:
    parser.epilog = "`ding-llm train --help` lists the keys."


def _default_suffix(field: Any) -> str:
    if field.default_factory or field.default is None:
        return ""
    return "=" + (field.default if isinstance(field.default, str) else json.dumps(field.default))
