"""The `ding-llm` command. Each subcommand imports what it needs, so that help and mistakes are answered at once."""

import argparse
import errno
import json
import sys
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ding_llm._core.log import guard_tracebacks, print_error, printable
from ding_llm.errors import InputError, RunError, SaveError, Terminated, is_out_of_memory, suggest

from . import __version__

if TYPE_CHECKING:
    from ding_llm.config import Config

__all__ = ["main"]

_MODEL = "model.path=HuggingFaceTB/SmolLM2-135M-Instruct"
_OUT_OF_MEMORY = (
    "Out of memory. Lower train.tokens_per_microbatch or rollout.max_concurrent_samples, "
    "or set train.activation_checkpointing=true."
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The status is 0 if it finished, 1 if it failed, 2 for bad input, 130 or 143 after a signal."""
    guard_tracebacks()
    command, arguments = _parse(list(sys.argv[1:] if argv is None else argv))
    try:
        return command.run(**vars(arguments))
    except InputError as error:
        print(printable(f"ding-llm: error: {error}"), file=sys.stderr)
        return 2
    except (FloatingPointError, MemoryError, RuntimeError, OSError) as error:
        if is_out_of_memory(error):
            message = _OUT_OF_MEMORY
        elif isinstance(error, FloatingPointError | RunError | SaveError):
            message = str(error)
        elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            message = f"{error}. Make room, and go on with resume=true."
        else:
            raise
        print(printable(f"ding-llm: error: {message}"), file=sys.stderr)
        return 1
    except Terminated:
        print("ding-llm: terminated.", file=sys.stderr)
        return 143
    except SystemExit as error:  # From a user's code, whose status of 0 would pass for a finished run.
        print_error(type(error), error, error.__traceback__)
        print("ding-llm: error: sys.exit() ended the run before it had finished.", file=sys.stderr)
        if isinstance(error.code, int) and error.code % 256 != 0:  # The shell sees only the lowest byte.
            return error.code
        return 1
    except KeyboardInterrupt:
        print("ding-llm: interrupted.", file=sys.stderr)
        return 130


def _demo(words: list[str]) -> int:
    from ding_llm.demo import run

    run(words)
    return 0


def _train(words: list[str]) -> int:
    cfg = _load("train", *_split(words))
    from . import recipes  # Imports torch, which a mistyped key should not wait for.

    recipes.train(cfg)
    return 0


def _eval(words: list[str]) -> int:
    from ding_llm.config import Config, load_config
    from ding_llm.display.eval_table import as_table

    file, settings = _split(words)
    run = None
    if file:
        if Path(file).is_dir():
            settings = [f"model.path={Path(file) / 'model'}", *settings]
            file = _config_of(Path(file))
        if Path(file).with_name("metrics.jsonl").exists():
            run = load_config(file, complete=False)
        # The file's own `out` is the training run's, and a saved adapter already has its shape.
        shape = [f"lora.{key}=null" for key in ("rank", "alpha", "target_modules")]
        stores = ["buffer.path=null", "buffer.input_save_path=null"]  # Unused here, so their passwords are not asked.
        settings = [f"out={Config().out}", "resume=false", *shape, *stores, *settings]
    cfg = _load("eval", file, settings)
    from . import recipes

    table = as_table(recipes.evaluate(cfg, run))
    print(printable(f"{table}\nThe figures and replies are in {cfg.out}."))
    return 0


def _doctor(words: list[str]) -> int:
    cfg = _load("doctor", *_split(words))
    from ding_llm.doctor import diagnose

    diagnosis = diagnose(cfg)
    diagnosis.show()
    return 0 if diagnosis.healthy else 1


def _studio(words: list[str], port: int) -> int:
    from ding_llm.studio import launch

    return launch(words, port)


def _split(words: list[str]) -> tuple[str | None, list[str]]:
    """The config file, if the first word names one, and the settings."""
    if not words:
        return None, []
    key, equals, _ = words[0].partition("=")
    if equals and "/" not in key:
        return None, words
    return words[0], words[1:]


def _load(command: str, file: str | None, settings: list[str]) -> "Config":
    """The config of a command, which must name a model and data."""
    from ding_llm.config import load_config

    cfg = load_config(file or _config_to_resume(settings), settings)
    other_data = cfg.evaluates if command == "eval" else cfg.data.rollouts_path
    has_data = cfg.data.path or cfg.data.tasksets or cfg.env or other_data
    for key, value in (("model.path", cfg.model.path), ("data.path", has_data)):
        if not value:
            raise InputError(f"{key} is not set. Run, for example: ding-llm {command} {_COMMANDS[command].examples[0]}")
    return cfg


def _config_to_resume(settings: list[str]) -> str | None:
    """The stored config of the run that `out=... resume=true` names, if there is one."""
    from ding_llm.config import load_config

    # Only these two are read, as the others may pick entries of the run's own lists.
    asked = load_config(None, [word for word in settings if word.partition("=")[0].strip() in ("out", "resume")])
    saved = Path(asked.out, "config.yaml").expanduser()
    return str(saved) if asked.resume and saved.is_file() else None


def _config_of(folder: Path) -> str:
    """The config file of a run folder."""
    if (folder / "config.yaml").exists():
        return str(folder / "config.yaml")
    run = next((parent for parent in folder.parents[:2] if (parent / "config.yaml").exists()), None)
    command = f"{run} model.path={folder}" if run else f"model.path={folder} eval.path=test.jsonl"
    raise InputError(f"{folder} is no run folder, as it has no config.yaml. For a model, run: ding-llm eval {command}")


class _Command(NamedTuple):
    run: Callable[..., int]
    purpose: str
    usage: str
    details: str
    examples: list[str]


_COMMANDS = {
    "demo": _Command(
        _demo,
        "teach a small model arithmetic, in a few minutes on a CPU",
        "[key=value ...]",
        "It brings its own problems, downloads SmolLM2-135M-Instruct, and shows the accuracy before and after.",
        ["", "train.steps=8 seed=1 out=runs/demo"],
    ),
    "train": _Command(
        _train,
        "train a model",
        "[CONFIG.yaml] [key=value ...]",
        "Settings apply on top of the file. The exit status is 0 only for a run that finished.",
        [f"{_MODEL} data.path=problems.jsonl train.steps=20", "config.yaml out=runs/a", "out=runs/a resume=true"],
    ),
    "eval": _Command(
        _eval,
        "score a model on held-out problems",
        "[CONFIG.yaml | RUN_FOLDER] [key=value ...]",
        "Given a run folder, it scores the model that the run saved, with the run's settings.",
        [f"{_MODEL} eval.path=test.jsonl eval.samples_per_prompt=4", "runs/a eval.path=test.jsonl"],
    ),
    "doctor": _Command(
        _doctor,
        "try a config briefly, and say what would spoil a long run",
        "[CONFIG.yaml] [key=value ...]",
        "It takes what `ding-llm train` takes. The exit status is 0 for a healthy set-up and 1 for a faulty one.",
        [f"{_MODEL} data.path=problems.jsonl", "config.yaml rollout.max_new_tokens=512"],
    ),
    "studio": _Command(
        _studio,
        "edit configs, compare runs and read replies in a browser",
        "[CONFIG.yaml] [FOLDER ...] [--port N]",
        "It opens the config, finds the runs in the folders (default: runs), and serves this machine only.",
        ["", "config.yaml runs old_runs --port 8600"],
    ),
}


def _parse(words: list[str]) -> tuple[_Command, argparse.Namespace]:
    if words[:1] == ["help"]:
        words = [*words[1:2], "--help"]
    if not words or words[0] not in _COMMANDS:
        _answer_without_command(words)
    name = words[0]
    command = _COMMANDS[name]
    examples = "".join(f"\n  ding-llm {name} {example}".rstrip() for example in command.examples)
    parser = argparse.ArgumentParser(
        prog=f"ding-llm {name}",
        usage=f"%(prog)s {command.usage}",
        description=f"{command.purpose[0].upper()}{command.purpose[1:]}.\n{command.details}\n\nexamples:{examples}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    if name == "studio":
        parser.add_argument("--port", type=_port, default=8501, metavar="N", help="the port to serve on (default 8501)")
    elif name == "demo":
        parser.epilog = "`ding-llm train --help` lists the keys."
    else:
        parser.epilog = f"keys, with their defaults:\n{_keys_help()}"
    arguments, unknown = parser.parse_known_intermixed_args(words[1:])
    if unknown:
        hint = "" if name == "studio" else " Settings have no dashes: write, for example, train.steps=20."
        parser.error(f"unknown option {unknown[0].partition('=')[0]!r}.{hint}")
    return command, arguments


def _answer_without_command(words: list[str]) -> None:
    """Exit with the help, the version or an error."""
    commands = "".join(f"\n  {name:<8}{command.purpose}" for name, command in _COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="ding-llm",
        usage="%(prog)s COMMAND [ARGUMENT ...]",
        description=f"RL post-training of language models.\n\ncommands:{commands}",
        epilog="Start with `ding-llm demo`. `ding-llm COMMAND --help` has examples and the config keys.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("-V", "--version", action="version", version=f"ding-llm {__version__}")
    if not words:
        parser.exit(2, parser.format_help())
    parser.parse_known_args(words[:1])
    looks_like_setting = not words[0].startswith("-") and ("=" in words[0] or words[0].endswith((".yaml", ".yml")))
    hint = "Put a command first, such as train." if looks_like_setting else suggest(words[0], [*_COMMANDS, "--version"])
    parser.error(f"unknown command {words[0].partition('=')[0]!r}. {hint}")


def _port(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= 65535):
        raise argparse.ArgumentTypeError(f"{text!r} is no port. Give a number from 1 to 65535.")
    return int(text)


def _keys_help() -> str:
    from ding_llm.config.schema import all_keys

    return "\n".join(
        textwrap.fill(f"  {key + _default_suffix(field):<38} {field.description}", 120, subsequent_indent=" " * 41)
        for key, field in all_keys().items()
    )


def _default_suffix(field: Any) -> str:
    if field.default_factory or field.default is None:
        return ""
    return "=" + (field.default if isinstance(field.default, str) else json.dumps(field.default))
