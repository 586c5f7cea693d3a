"""`ding-llm export`."""

import argparse

from ding_llm._core.log import printable
from ding_llm.errors import InputError

from .chat import add_base_option
from .command import Command


def _export(words: list[str], adapter: bool, dtype: str | None, rounding: str, base: str | None) -> int:
    if len(words) != 2:
        raise InputError("Name a run and a new folder, and no settings. Run, for example: ding-llm export runs/a model")
    from ding_llm.trained import export_model

    export = export_model(words[0], words[1], merged=not adapter, dtype=dtype, rounding=rounding, base=base)
    print(printable(f"Exported {export.weights} to {export.folder}.\n{export.describe_rounding()}"))
    return 0


def _add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--adapter", action="store_true", help="write the LoRA adapter alone, not merged into its base")
    parser.add_argument(
        "--dtype",
        choices=["bfloat16", "float16", "float32"],
        help="default: that of the model which the run began with",
    )
    parser.add_argument(
        "--rounding",
        choices=["auto", "nearest", "stochastic"],
        default="auto",
        help="auto rounds stochastically where rounding to the nearest would lose the update",
    )
    add_base_option(parser)


EXPORT = Command(
    _export,
    "write a run's model as a folder to publish or serve",
    "RUN DIR [--adapter] [--dtype DTYPE] [--rounding HOW] [--base MODEL]",
    "RUN is a run's folder, or one of its checkpoints. DIR must be new or empty, and gets a model card too.",
    ["runs/a my-model", "runs/a/checkpoints/eval best --dtype float32", "runs/lora my-adapter --adapter"],
    _add_options,
    takes_settings=False,
)
