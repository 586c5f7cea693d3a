"""The demos' problems, and the report that they end with."""

import json
import math
import random
from pathlib import Path

import torch
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

from ding_llm.rewards import numeric_reward

SETTINGS = {
    "model": {"path": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    "rollout": {"prompts_per_step": 8, "samples_per_prompt": 8, "max_new_tokens": 12, "on_truncation": "zero"},
    "eval": {"samples_per_prompt": 2},
}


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


def report(cfg, ctx, *metrics: str) -> None:
    """Print metrics and accuracy before and after, show some replies, check the saved model, and plot the reward."""
    out = Path(cfg.out).expanduser()
    steps = _read(out / "metrics.jsonl")
    for name in metrics:
        print(f"{name}: {steps[0][name]:.3f} in the first step, {steps[-1][name]:.3f} in the last")
    before, *_, after = _read(out / "evals.jsonl")
    print("\nHeld-out accuracy   before   after")
    for label, key in (("sampled", "reward"), ("greedy", "greedy_reward")):
        print(f"  {label:<18}{before[key]:<9.3f}{after[key]:.3f}")
    print("\nSampled replies after training")
    for reply in ctx.eval_output["sampled"][:: cfg.eval.samples_per_prompt][:6]:
        print(f"  {reply.problem.prompt:<48}{reply.completion!r:<24} {'right' if reply.reward else 'wrong'}")
    problems = [reply.problem for reply in ctx.eval_output["greedy"]]
    accuracy = _accuracy_in_plain_transformers(out / "model", problems, cfg.rollout.max_new_tokens)
    verdict = "the same" if math.isclose(accuracy, after["greedy_reward"], abs_tol=1e-6) else "NOT the same"
    print(f"\nGreedy accuracy of {out / 'model'} in plain transformers: {accuracy:.3f} ({verdict})")
    _plot(out)
    print(f"Reward plot: {out / 'reward.png'}")


def _accuracy_in_plain_transformers(folder: Path, problems: list, max_new_tokens: int) -> float:
    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32
    )  # An adapter's base may be stored in bf16.
    chats = [[{"role": "user", "content": problem.prompt}] for problem in problems]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    replies = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)[:, inputs.input_ids.shape[1] :]
    right = numeric_reward(
        tokenizer.batch_decode(replies, skip_special_tokens=True), [each.answer for each in problems]
    )
    ended = (replies == tokenizer.eos_token_id).any(1)
    return (torch.tensor(right) * ended).mean().item()


def _plot(out: Path) -> None:
    steps, evals = _read(out / "metrics.jsonl"), _read(out / "evals.jsonl")
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    if scored := [each for each in steps if each["reward"] is not None]:
        axes.plot([each["train_iter"] for each in scored], [each["reward"] for each in scored], label="training reward")
    for key, label, style in (("reward", "held-out, sampled", "o"), ("greedy_reward", "held-out, greedy", "s")):
        axes.plot([each["train_iter"] for each in evals], [each[key] for each in evals], style, label=label)
    axes.set(xlabel="training iteration", ylabel="share of right replies", ylim=(0, 1))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(out / "reward.png", dpi=120)


def _read(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]
