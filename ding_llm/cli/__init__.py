"""The `ding-llm` command. Each subcommand imports what it needs, so that help and mistakes are answered at once."""

import argparse
import errno
import sys
from collections.abc import Sequence

from ding_llm import __version__
from ding_llm._core.log import guard_tracebacks, print_error, printable
from ding_llm.errors import InputError, RunError, SaveError, Terminated, is_out_of_memory, suggest

from .chat import CHAT
from .command import Command
from .compare import COMPARE
from .export import EXPORT
from .studio import STUDIO
from .sweep import SWEEP
from .training import DEMO, DOCTOR, EVAL, TRAIN

__all__ = ["main"]

COMMANDS = {
    "demo": DEMO,
    "train": TRAIN,
    "sweep": SWEEP,
    "eval": EVAL,
    "compare": COMPARE,
    "doctor": DOCTOR,
    "studio": STUDIO,
    "chat": CHAT,
    "export": EXPORT,
}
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


def _parse(words: list[str]) -> tuple[Command, argparse.Namespace]:
    if words[:1] == ["help"]:
        words = [*words[1:2], "--help"]
    if not words or words[0] not in COMMANDS:
        _answer_without_command(words)
    name = words[0]
    command = COMMANDS[name]
    examples = "".join(f"\n  ding-llm {name} {example}".rstrip() for example in command.examples)
    parser = argparse.ArgumentParser(
        prog=f"ding-llm {name}",
        usage=f"%(prog)s {command.usage}",
        description=f"{command.purpose[0].upper()}{command.purpose[1:]}.\n{command.details}\n\nexamples:{examples}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    command.set_up(parser)
    arguments, unknown = parser.parse_known_intermixed_args(words[1:])
    if unknown:
        hint = " Settings have no dashes: write, for example, train.steps=20." if command.takes_settings else ""
        parser.error(f"unknown option {unknown[0].partition('=')[0]!r}.{hint}")
    return command, arguments


def _answer_without_command(words: list[str]) -> None:
    """Exit with the help, the version or an error."""
    commands = "".join(f"\n  {name:<8}{command.purpose}" for name, command in COMMANDS.items())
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
    hint = "Put a command first, such as train." if looks_like_setting else suggest(words[0], [*COMMANDS, "--version"])
    parser.error(f"unknown command {words[0].partition('=')[0]!r}. {hint}")
