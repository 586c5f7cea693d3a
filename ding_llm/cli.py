"""The `ding-llm` command."""

import argparse
import errno
import json
import sys
import textwrap
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import __version__
from .config import Config, load_config
from .config.schema import all_keys
from .errors import InputError, SaveError, Terminated, is_out_of_memory
from .eval_table import as_table

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 for a finished run, 1 for a failed one, 2 for bad input, 130 after Ctrl-C, 143 after SIGTERM."""
    arguments = _parser().parse_args(argv)
    settings, evaluates = list(arguments.settings), arguments.command == "eval"
    try:
        file = settings.pop(0) if settings and _is_config_file(settings[0]) else None
        run = None
        if evaluates and file:
            if Path(file).is_dir():
                file, settings = _config_of(Path(file)), [f"model.path={Path(file) / 'model'}", *settings]
            run = load_config(file) if Path(file).with_name("metrics.jsonl").exists() else None
            # The file's own `out` is the training run's, and a saved adapter already has its shape.
            settings[:0] = [
                f"out={Config().out}",
                "resume=false",
                "lora.rank=null",
                "lora.alpha=null",
                "lora.target_modules=null",
            ]
        cfg = load_config(file, settings)
        if cfg.resume and not file and (saved := Path(cfg.out, "config.yaml").expanduser()).is_file():
            cfg = load_config(saved, settings)
        has_data = (
            cfg.data.path or cfg.data.tasksets or cfg.env or (cfg.evaluates if evaluates else cfg.data.rollouts_path)
        )
        for key, value in (("model.path", cfg.model.path), ("data.path", has_data)):
            if not value:
                raise InputError(f"{key} is not set. Run, for example: {_EXAMPLES[arguments.command]}")
        from . import recipes  # Imports torch, which a mistyped key should not wait for.

        if evaluates:
            print(f"{as_table(recipes.evaluate(cfg, run))}\nThe figures and replies are in {cfg.out}.")
        else:
            recipes.train(cfg)
    except InputError as error:
        print(f"ding-llm: error: {error}", file=sys.stderr)
        return 2
    except (FloatingPointError, MemoryError, RuntimeError, OSError) as error:
        if is_out_of_memory(error):
            message = _OUT_OF_MEMORY
        elif isinstance(error, FloatingPointError | SaveError):
            message = str(error)
        elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            message = f"{error}. Make room, and go on with resume=true."
        else:
            raise
        print(f"ding-llm: error: {message}", file=sys.stderr)
        return 1
    except Terminated:
        print("ding-llm: terminated.", file=sys.stderr)
        return 143
    except SystemExit as error:  # From a user's code, whose status of 0 would pass for a finished run.
        traceback.print_exception(error)
        print("ding-llm: error: sys.exit() ended the run before it had finished.", file=sys.stderr)
        return error.code if isinstance(error.code, int) and error.code % 256 else 1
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


def _config_of(folder: Path) -> str:
    if (folder / "config.yaml").exists():
        return str(folder / "config.yaml")
    run = next((each for each in folder.parents[:2] if (each / "config.yaml").exists()), None)
    command = f"{run} model.path={folder}" if run else f"model.path={folder} eval.path=test.jsonl"
    raise InputError(f"{folder} is no run folder, as it has no config.yaml. For a model, run: ding-llm eval {command}")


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
