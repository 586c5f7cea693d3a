"""The arithmetic demo: its problems, settings and report, and `ding-llm demo`. Torch is imported once it is needed."""

import json
import math
import os
import random
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ding_llm.config import Config, load_config
from ding_llm.errors import InputError, RunError
from ding_llm.storage.run_folder import check_unused

if TYPE_CHECKING:
    from ding_llm.data import Problem
    from ding_llm.framework import RLContext

__all__ = ["CONFIG", "SETTINGS", "make_problems", "report"]

SETTINGS: dict[str, Any] = {
    "model": {"path": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    "rollout": {"prompts_per_step": 8, "samples_per_prompt": 8, "max_new_tokens": 12, "on_truncation": "zero"},
    "eval": {"samples_per_prompt": 2},
}
CONFIG = SETTINGS | {"train": {"steps": 24, "lr": 1e-5}}
_DATA_KEYS = ("data.path", "data.tasksets", "data.rollouts_path", "eval.path", "eval.sets")
_SCORING_KEYS = ("eval.greedy", "reward", "env", "tools", "agent", "agent_command", "workflow")


def make_problems(held_out: int = 96) -> tuple[list[dict], list[dict]]:
    """Training and held-out problems. No pair of numbers is in both under the same operation, in either order."""
    facts = {
        "+": [(a, b, a + b) for a in range(2, 50) for b in range(2, min(a, 20) + 1)],
        "-": [(a, b, a - b) for a in range(2, 50) for b in range(2, min(a, 20) + 1)],
        "*": [(a, b, a * b) for a in range(2, 21) for b in range(2, min(a, 10) + 1)],
        "/": [(a * b, b, a) for a in range(2, 13) for b in range(2, 11)],
    }
    rows = [
        {"prompt": f"What is {a} {sign} {b}? Reply with the number only.", "answer": result}
        for sign, triples in facts.items()
        for a, b, result in triples
    ]
    random.Random(0).shuffle(rows)
    return rows[held_out:], rows[:held_out]


def report(cfg: Config, ctx: "RLContext", *metrics: str) -> None:
    """Print metrics and accuracy before and after, show some replies, check the saved model, and plot the reward."""
    out = Path(cfg.out).expanduser()
    steps = _read_jsonl(out / "metrics.jsonl")
    for name in metrics:
        print(f"{name}: {steps[0][name]:.3f} in the first step, {steps[-1][name]:.3f} in the last")
    if not ctx.train_iter:
        raise RunError("The demo made no update, so there is nothing to report. The warnings above say why.")
    before, *_, after = _read_jsonl(out / "evals.jsonl")
    print("\nHeld-out accuracy   before   after")
    for label, key in (("sampled", "reward"), ("greedy", "greedy_reward")):
        print(f"  {label:<18}{before[key]:<9.3f}{after[key]:.3f}")
    print("\nSampled replies after training")
    for reply in ctx.eval_output["sampled"][:: cfg.eval.samples_per_prompt][:6]:
        print(f"  {reply.problem.prompt:<48}{reply.completion!r:<24} {'right' if reply.reward else 'wrong'}")
    problems = [reply.problem for reply in ctx.eval_output["greedy"]]
    accuracy = _accuracy_in_plain_transformers(out / "model", problems, cfg)
    verdict = "the same" if math.isclose(accuracy, after["greedy_reward"], abs_tol=1e-6) else "NOT the same"
    if cfg.model.frozen_dtype == "nf4" and cfg.lora.rank:
        verdict = "on the checkpoint's own base, not the nf4 one that it trained on"
    print(f"\nGreedy accuracy of {out / 'model'} in plain transformers: {accuracy:.3f} ({verdict})")
    _plot_reward(out)
    print(f"Reward plot: {out / 'reward.png'}")


def run(settings: list[str]) -> None:
    """What `ding-llm demo` does: write the problems to the run folder, and train on them as `ding-llm train` would."""
    cfg = load_config(CONFIG, settings)
    out = Path(cfg.out).expanduser()
    if cfg.resume and (out / "config.yaml").is_file():
        cfg = load_config(out / "config.yaml", settings)
    elif not cfg.resume:
        check_unused(out, hint="With resume=true, the demo continues it.")
    _check_settings(settings, cfg)
    problems_file = out.absolute() / "problems.jsonl"
    held_out_file = out.absolute() / "held_out.jsonl"
    cfg = cfg.replace({"data.path": problems_file, "eval.path": held_out_file})
    problems, held_out = make_problems()
    print(
        f"This demo teaches {cfg.model.path} arithmetic with {cfg.algorithm.name.upper()}: "
        f'"{problems[0]["prompt"]}"\n'
        f"It scores the model on {len(held_out[: cfg.eval.max_problems])} held-out problems, trains it on others "
        f"for {cfg.train.steps or 'some'} steps of {cfg.rollout.prompts_per_step} problems with "
        f"{cfg.rollout.samples_per_prompt} replies each, and scores it again.\n"
        "With the default settings that takes about 4 minutes on 2 cores, after a download of 270 MB.\n"
        f"The run goes to {out}.\n",
        flush=True,
    )
    with _data_files(out.absolute(), {problems_file: problems, held_out_file: held_out}):
        from . import recipes

        ctx = recipes.train(cfg)
    report(cfg, ctx)
    print(f"\nTry next\n{_next_steps(out)}")


def _check_settings(settings: list[str], cfg: Config) -> None:
    """Refuse what the report could not describe, before the training and not after it."""
    given, default = load_config(None, settings), Config()
    for key in (*_DATA_KEYS, *_SCORING_KEYS):
        if given.value_of(key) != default.value_of(key):
            raise InputError(f"The demo has its own problems and report, so it takes no {key}. Use ding-llm train.")
    if not cfg.eval.samples_per_prompt or not cfg.model.path:
        raise InputError("The demo needs a model.path, and eval.samples_per_prompt above 0.")
    from ding_llm.policies.presets import preset_of

    if preset_of(cfg).data != "problems":
        raise InputError(f"The demo has problems, and {cfg.algorithm.name} trains on examples. Use ding-llm train.")


@contextmanager
def _data_files(folder: Path, files: dict[Path, list[dict]]) -> Iterator[None]:
    """Write JSONL files into the run folder. No other file is replaced, and none is left if the run never starts."""
    texts = {path: "".join(json.dumps(row) + "\n" for row in rows).encode() for path, rows in files.items()}
    new = [path for path in texts if not os.path.lexists(path)]
    for path, text in texts.items():
        if path not in new and not (path.is_file() and path.read_bytes() == text):
            raise InputError(f"{path} is not the demo's, which would replace it. Choose another `out`.")
    check_unused(folder, ())
    folder_existed = folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        for path in new:
            path.write_bytes(texts[path])
        yield
    finally:
        if not (folder / "config.yaml").exists():
            for path in new:
                path.unlink(missing_ok=True)
            if not folder_existed and not any(folder.iterdir()):
                folder.rmdir()


def _next_steps(out: Path) -> str:
    folder, config = shlex.quote(str(out)), shlex.quote(str(out / "config.yaml"))
    named = out.resolve() if out.name in ("", "..") else out
    again = shlex.quote(f"out={named}-gspo")
    steps = {
        "Read the curves and every reply in a browser (needs the extra `studio`)": f"studio {config} {folder}",
        "Train again with another algorithm": f"train {config} algorithm.name=gspo {again}",
        "Check a set-up before a long run; add data.path=FILE for your own problems": f"doctor {config}",
    }
    return "\n".join(f"  {purpose}:\n    ding-llm {command}" for purpose, command in steps.items())


def _accuracy_in_plain_transformers(folder: Path, problems: list["Problem"], cfg: Config) -> float:
    """The greedy accuracy of a saved model, sampled by transformers' own `generate`."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, logging

    from ding_llm.model.source import model_source
    from ding_llm.rewards import numeric_reward

    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)  # An adapter's base may be in bf16.
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    encoder = model_source(cfg).encoder(cfg)
    prompts = [encoder.encode(problem) for problem in problems]
    inputs = tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
    limits = {"max_new_tokens": cfg.rollout.max_new_tokens, "pad_token_id": tokenizer.pad_token_id}
    replies = model.generate(**inputs, **limits, do_sample=False)[:, inputs.input_ids.shape[1] :]
    completions = tokenizer.batch_decode(replies, skip_special_tokens=True)
    right = numeric_reward(completions, [problem.answer for problem in problems])
    ended = (replies == tokenizer.eos_token_id).any(1)
    return (torch.tensor(right) * ended).mean().item()


def _plot_reward(out: Path) -> None:
    from matplotlib.figure import Figure

    steps, evals = _read_jsonl(out / "metrics.jsonl"), _read_jsonl(out / "evals.jsonl")
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    if scored := [step for step in steps if step["reward"] is not None]:
        axes.plot([step["train_iter"] for step in scored], [step["reward"] for step in scored], label="training reward")
    for key, label, style in (("reward", "held-out, sampled", "o"), ("greedy_reward", "held-out, greedy", "s")):
        axes.plot([line["train_iter"] for line in evals], [line[key] for line in evals], style, label=label)
    axes.set(xlabel="training iteration", ylabel="share of right replies", ylim=(0, 1))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(out / "reward.png", dpi=120)


def _read_jsonl(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]
