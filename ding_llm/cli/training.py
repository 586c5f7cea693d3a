"""The commands that run one config: `demo`, `train`, `eval` and `doctor`."""

from argparse import ArgumentParser
from pathlib import Path

from ding_llm._core.log import printable

from .command import Command, list_keys, point_to_keys
from .settings import EXAMPLE_MODEL, config_of, load, split


def _demo(words: list[str]) -> int:
    from ding_llm.demo import run

    run(words)
    return 0


def _train(words: list[str]) -> int:
    cfg = load("train", *split(words))
    from ding_llm import recipes  # Imports torch, which a mistyped key should not wait for.

    recipes.train(cfg)
    return 0


def _eval(words: list[str]) -> int:
    from ding_llm.config import Config, load_config
    from ding_llm.display.eval_table import as_table

    file, settings = split(words)
    run = None
    if file:
        if Path(file).is_dir():
            settings = [f"model.path={Path(file) / 'model'}", *settings]
            file = config_of(Path(file))
        if Path(file).with_name("metrics.jsonl").exists():
            run = load_config(file, complete=False)
        # The file's own `out` is the training run's, and a saved adapter already has its shape.
        shape = [f"lora.{key}=null" for key in ("rank", "alpha", "target_modules")]
        stores = ["buffer.path=null", "buffer.input_save_path=null"]  # Unused here, so their passwords are not asked.
        settings = [f"out={Config().out}", "resume=false", *shape, *stores, *settings]
    cfg = load("eval", file, settings)
    from ding_llm import recipes

    table = as_table(recipes.evaluate(cfg, run))
    print(printable(f"{table}\nThe figures and replies are in {cfg.out}."))
    return 0


def _doctor(words: list[str], gpus: str | None, ram: float | None, nodes: int | None) -> int:
    if (gpus, ram, nodes) != (None, None, None):
        return _plan(words, gpus, ram, nodes)
    cfg = load("doctor", *split(words))
    from ding_llm.doctor import diagnose

    diagnosis = diagnose(cfg)
    diagnosis.show()
    return 0 if diagnosis.healthy else 1


def _plan(words: list[str], gpus: str | None, ram: float | None, nodes: int | None) -> int:
    from ding_llm.config.machine import Machine

    machine = Machine.of(gpus, ram, nodes)
    cfg = load("doctor", *split(words), needs_data=False)
    from ding_llm.doctor import plan

    result = plan(cfg, machine)
    result.show()
    return 0 if result.fits else 1


def gigabytes(text: str) -> float:
    """`256` or `256GB`. argparse names this function in its error."""
    return float(text.lower().removesuffix("b").removesuffix("g"))


def _doctor_options(parser: ArgumentParser) -> None:
    parser.add_argument("--gpus", metavar="NxGB", help="plan on paper for so many GPUs of so many GB, such as 8x80")
    parser.add_argument("--ram", metavar="GB", type=gigabytes, help="and for so much RAM; alone, plan a run on the CPU")
    parser.add_argument("--nodes", metavar="N", type=int, help="and for so many such machines")
    list_keys(parser)


DEMO = Command(
    _demo,
    "teach a small model arithmetic, in a few minutes on a CPU",
    "[key=value ...]",
    "It brings its own problems, downloads SmolLM2-135M-Instruct, and shows the accuracy before and after.",
    ["", "train.steps=8 seed=1 out=runs/demo"],
    point_to_keys,
)
TRAIN = Command(
    _train,
    "train a model",
    "[CONFIG.yaml] [key=value ...]",
    "Settings apply on top of the file. The exit status is 0 only for a run that finished.",
    [f"{EXAMPLE_MODEL} data.path=problems.jsonl train.steps=20", "config.yaml out=runs/a", "out=runs/a resume=true"],
    list_keys,
)
EVAL = Command(
    _eval,
    "score a model on held-out problems",
    "[CONFIG.yaml | RUN_FOLDER] [key=value ...]",
    "Given a run folder, it scores the model that the run saved, with the run's settings.",
    [f"{EXAMPLE_MODEL} eval.path=test.jsonl eval.samples_per_prompt=4", "runs/a eval.path=test.jsonl"],
    list_keys,
)
DOCTOR = Command(
    _doctor,
    "try a config briefly, and say what would spoil a long run",
    "[CONFIG.yaml] [key=value ...] [--gpus NxGB] [--ram GB] [--nodes N]",
    "It takes what `ding-llm train` takes. The exit status is 0 for a healthy set-up and 1 for a faulty one.\n"
    "With --gpus or --ram it loads no weights and runs nothing, and says whether the run fits that memory.",
    [
        f"{EXAMPLE_MODEL} data.path=problems.jsonl",
        "config.yaml rollout.max_new_tokens=512",
        "config.yaml --gpus 8x80 --ram 256",
    ],
    _doctor_options,
)
