"""The `ding-llm` command."""

import argparse
import json
import sys
import textwrap
from collections.abc import Sequence
from typing import Any

from . import __version__
from .config import load_config
from .config.schema import all_keys
from .errors import InputError

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 for a run that finished, 1 for one that failed, 2 for bad input and 130 after Ctrl-C."""
    settings = list(_parser().parse_args(argv).settings)
    try:
        file = settings.pop(0) if settings and _is_config_file(settings[0]) else None
        cfg = load_config(file, settings)
        for key, value in (
            ("model.path", cfg.model.path),
            ("data.path", cfg.data.path or cfg.data.tasksets or cfg.data.rollouts_path),
        ):
            if not value:
                raise InputError(f"{key} is not set. Run, for example: {_EXAMPLE}")
        from .recipes import train  # Imports torch, which a mistyped key should not wait for.

        train(cfg)
    except InputError as error:
        print(f"ding-llm: error: {error}", file=sys.stderr)
        return 2
    except (FloatingPointError, MemoryError, RuntimeError) as error:
        # torch's class is not imported here.
        full = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
        if not full and not isinstance(error, FloatingPointError):
            raise
        print(f"ding-llm: error: {_OUT_OF_MEMORY if full else error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("ding-llm: interrupted.", file=sys.stderr)
        return 130
    return 0


_EXAMPLE = "ding-llm train model.path=HuggingFaceTB/SmolLM2-135M-Instruct data.path=problems.jsonl train.steps=20"
_OUT_OF_MEMORY = (
    "Out of memory. Lower train.tokens_per_microbatch or rollout.max_concurrent_samples, "
    "or set train.activation_checkpointing=true."
)


def _is_config_file(argument: str) -> bool:
    key, equals, _ = argument.partition("=")
    return not equals or "/" in key


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ding-llm", description="RL post-training of language models.")
    parser.add_argument("--version", action="version", version=f"ding-llm {__version__}")
    keys = [
        textwrap.fill(f"  {key + _default(field):<38} {field.description}", 120, subsequent_indent=" " * 41)
        for key, field in all_keys().items()
    ]
    train = parser.add_subparsers(dest="command", required=True).add_parser(
        "train",
        help="train a model",
        usage="ding-llm train [CONFIG.yaml] [key=value ...]",
        description=f"Train a model. For example:\n  {_EXAMPLE}",
        epilog="keys, with their defaults:\n" + "\n".join(keys),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    train.add_argument("settings", nargs="*", help="an optional YAML file, then key=value settings that override it")
    return parser


def _default(field: Any) -> str:
    if field.default_factory or field.default is None:
        return ""
    return "=" + (field.default if isinstance(field.default, str) else json.dumps(field.default))
