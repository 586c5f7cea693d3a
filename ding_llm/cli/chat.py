"""`ding-llm chat`."""

import argparse
import os
import sys

from ding_llm.errors import InputError

from .command import Command
from .settings import split


def _chat(words: list[str], base: str | None) -> int:
    is_path = bool(words) and os.path.exists(words[0])  # A sweep's folders may have `=` in their names.
    model, settings = (words[0], words[1:]) if is_path else split(words)
    if model is None:
        raise InputError("Name the run or model to talk to. Run, for example: ding-llm chat runs/a")
    from ding_llm.trained.chat import Chat
    from ding_llm.trained.saved import SavedModel
    from ding_llm.trained.terminal import converse, tell

    saved = SavedModel.find(model, base)
    chat = Chat(saved, settings)
    tell(f"This is {saved.weights}, at temperature {chat.sampling.temperature:g}.")
    try:
        converse(chat)
    except BrokenPipeError:  # The reader has had enough, as `head` does. Python would fail again in its last flush.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    finally:
        chat.policy.close()
    return 0


def add_base_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--base", metavar="MODEL", help="where the model that the run started from is, if it has moved")


CHAT = Command(
    _chat,
    "talk to a run's model in the terminal",
    "RUN [key=value ...] [--base MODEL]",
    "RUN is a run's folder, one of its checkpoints, an exported folder or a Hub id. The run's own template, system\n"
    "prompt and sampling settings apply, with key=value on top. From a pipe, each line is one turn.",
    [
        "runs/a",
        "runs/a/checkpoints/eval rollout.temperature=0 rollout.max_new_tokens=1024",
        "HuggingFaceTB/SmolLM2-135M-Instruct 'data.system_prompt=Be brief.'",
    ],
    add_base_option,
)
