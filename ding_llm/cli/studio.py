"""`ding-llm studio`."""

import argparse

from .command import Command


def _studio(words: list[str], port: int) -> int:
    from ding_llm.studio import launch

    return launch(words, port)


def _add_port(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=_port, default=8501, metavar="N", help="the port to serve on (default 8501)")


def _port(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= 65535):
        raise argparse.ArgumentTypeError(f"{text!r} is no port. Give a number from 1 to 65535.")
    return int(text)


STUDIO = Command(
    _studio,
    "edit configs, compare runs and read replies in a browser",
    "[CONFIG.yaml] [FOLDER ...] [--port N]",
    "It opens the config, finds the runs in the folders (default: runs), and serves this machine only.",
    ["", "config.yaml runs old_runs --port 8600"],
    _add_port,
    takes_settings=False,
)
