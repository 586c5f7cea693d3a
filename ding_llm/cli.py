"""The `ding-llm` command."""

import argparse
import json
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import __version__
from .config import Config, load_config
from .config.schema import all_keys
from .errors import InputError
from .eval_table import as_table

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 for a run that finished, 1 for one that failed, 2 for bad input and 130 after Ctrl-C."""
    arguments = _parser().parse_args(argv)
    settings, evaluates = list(arguments.settings), arguments.command == "eval"
    try:
        file = settings.pop(0) if settings and _is_config_file(settings[0]) else None
        if evaluates and file:
            if Path(file).is_dir():
                file, settings = f"{file}/config.yaml", [f"model.path={Path(file) / 'model'}", *settings]
            settings.insert(0, f"out={Config().out}")  # The file's own is the training run's.
        cfg = load_config(file, settings)
        has_data = (
            cfg.data.path or cfg.data.tasksets or cfg.env or (cfg.evaluates if evaluates else cfg.data.rollouts_path)
        )
        for key, value in (("model.path", cfg.model.path), ("data.path", has_data)):
            if not value:
                raise InputError(f"{key} is not set. Run, for example: {_EXAMPLES[arguments.command]}")
        from . import recipes  # Imports torch, which a mistyped key should not wait for.

        if evaluates:
            print(f"{as_table(recipes.evaluate(cfg))}\nThe figures and replies are in {cfg.out}.")
        else:
            recipes.train(cfg)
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


_MODEL = "model.path=HuggingFaceTB/SmolLM2-135M-Instruct"
_EXAMPLES = {
    "train": f"ding-llm train {_MODEL} data.path=problems.jsonl train.steps=20",
    "eval": f"ding-llm eval {_MODEL} eval.path=test.jsonl eval.samples_per_prompt=4",
}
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
    commands = parser.add_subparsers(dest="command", required=True)
    for name, purpose, source in (
        ("train", "train a model", "CONFIG.yaml"),
        ("eval", "score a model on held-out problems", "CONFIG.yaml | RUN_FOLDER"),
    ):
        command = commands.add_parser(
            name,
            help=purpose,
            usage=f"ding-llm {name} [{source}] [key=value ...]",
            description=f"{purpose.capitalize()}. For example:\n  {_EXAMPLES[name]}",
            epilog="keys, with their defaults:\n" + "\n".join(keys),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.add_argument("settings", nargs="*", help=f"an optional {source}, then key=value settings on top of it")
    return parser


def _default(field: Any) -> str:
    if field.default_factory or field.default is None:
        return ""
    return "=" + (field.default if isinstance(field.default, str) else json.dumps(field.default))
