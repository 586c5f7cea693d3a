"""The workloads on GSM8K, and the table of each."""

import functools
import json
import sys
import tempfile
import time
from argparse import Namespace
from pathlib import Path
from statistics import mean, median

import tiny_hybrid
import torch
from race import OURS, markdown, overhead, race, take_turns

from ding_llm.model.cpu.linear import product
from ding_llm.model.source import ModelSource

_SHAPES = {
    "chat": {"shots": 0, "new_tokens": 64, "peer_microbatch": 8},
    "fewshot": {"shots": 2, "new_tokens": 32, "peer_microbatch": 4},
}
_PROMPTS, _SAMPLES = 4, 8
_OFFLINE = {"sft": {"per_step": 16, "peer_microbatch": 1}, "dpo": {"per_step": 8, "peer_microbatch": 1}}


def grpo(name: str, args: Namespace) -> str:
    reports = race(_grpo_job(name, args), args, "TRL", lambda *_: {"peak_gflops": _matmul_peak(args.device)})
    ours = reports[OURS][1:]
    peak = median(step["peak_gflops"] for steps in reports.values() for step in steps)
    phases = []
    for phase, passes in ("sampling", 1), ("training", 3), ("optimizer", 0):
        seconds = [step["learning"] - step["optimizer"] if phase == "training" else step[phase] for step in ours]
        rate = median(passes * step["forward_gflop"] / own for step, own in zip(ours, seconds, strict=True))
        share = median(own / step["seconds"] for step, own in zip(ours, seconds, strict=True))
        speed = [f"{rate:.0f}", f"{rate / peak:.0%}"] if passes else ["", ""]
        phases.append([phase, f"{median(seconds):.2f}", f"{share:.1%}", *speed])
    header = f"phase; seconds; share of the step; GFLOP/s; share of the matmul peak of {peak:.0f}"
    return f"{_steps(reports)}\n\n{markdown(header, phases)}"


def offline(name: str, args: Namespace) -> str:
    """Races SFT or DPO. A pair rejects another question's answer, so that its replies share only the prompt."""
    job = _OFFLINE[name] | {"kind": name, "steps": args.steps + 1}
    data = _gsm8k(args.data)
    rows = []
    for row, other in zip(data[: job["steps"] * job["per_step"]], reversed(data), strict=False):
        own, wrong = ([{"role": "assistant", "content": source["answer"]}] for source in (row, other))
        replies = {"completion": own} if name == "sft" else {"chosen": own, "rejected": wrong}
        rows.append({"prompt": [{"role": "user", "content": row["question"]}], **replies})
    return _steps(race(job | {"rows": rows}, args, "TRL"))


def sampling(name: str, args: Namespace) -> str:
    source = ModelSource(args.model)
    table = []
    for shape in _SHAPES:
        job = _grpo_job(shape, args) | {"kind": name, "stop_ids": sorted(source.stop_ids)}
        chats = [row["prompt"] for row in job["rows"]]
        ids = source.tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        job["prompt_ids"] = [ids[start : start + _PROMPTS] for start in range(0, len(ids), _PROMPTS)]
        reports = race(job, args, "vLLM")
        rates = {who: [step["tokens"] / step["seconds"] for step in steps[1:]] for who, steps in reports.items()}
        for who, own in rates.items():
            ratio = median(rates[OURS]) / median(own)
            table.append([shape, who, f"{median(own):.0f}", f"{min(own):.0f}-{max(own):.0f}", f"{ratio:.2f}"])
    return markdown("requests; program; tokens/s; range; ours / this", table)


def scaling(name: str, args: Namespace) -> str:
    """`fewshot`, then with 10 times its samples, and with 10 times its examples and each question's text."""
    jobs = {
        "fewshot": _grpo_job("fewshot", args),
        "10x the samples": _grpo_job("fewshot", args) | {"samples": 10 * _SAMPLES},
        "10x the prompt": _grpo_job("fewshot", args, times=10),
    }
    table = []
    base = None
    for label, steps in take_turns({label: (OURS, job) for label, job in jobs.items()}, args).items():
        # Means, because the steps' prompts differ in length.
        seconds, gflop, tokens = (
            mean(step[key] for step in steps[1:]) for key in ("seconds", "forward_gflop", "distinct_tokens")
        )
        memory = steps[-1]["peak_gb"] - steps[-1]["fixed_gb"]
        held = max(step["held_tokens"] for step in steps)
        figures = seconds, 4 * gflop, memory, held, tokens
        base = base or figures
        cells = zip(figures, base, (".1f", ".0f", ".2f", ".0f", ".0f"), strict=True)
        table.append([label, *(f"{own:{form}} ({own / low:.1f}x)" if low else "" for own, low, form in cells)])
    header = "step; seconds; GFLOP needed; GB beyond libraries, weights and optimizer; tokens held; distinct tokens"
    return markdown(header, table)


def hybrid(name: str, args: Namespace) -> str:
    """A small Qwen3.5 with and without shared prefixes. No two questions have their examples in common."""
    job = _grpo_job("fewshot", args)
    data = _gsm8k(args.data)
    texts = [f"{row['question']}\n{row['answer']}" for row in data]
    job["rows"] = [
        {"prompt": "\n\n".join([*texts[-5 * (index + 1) :][:5], data[index]["question"]])}
        for index in range(len(job["rows"]))
    ]
    with tempfile.TemporaryDirectory() as folder:
        tiny_hybrid.save(folder, args.model)
        job["model"] = folder
        reports = take_turns({OURS: (OURS, job), "its plain path": (OURS, job | {"plain": True})}, args)
    return _steps(reports)


def _grpo_job(shape: str, args: Namespace, times: int = 1) -> dict:
    job = _SHAPES[shape] | {"steps": args.steps + 1}
    data = _gsm8k(args.data)
    examples = [
        {"role": role, "content": row[column]}
        for row in data[len(data) - job["shots"] :] * times
        for role, column in (("user", "question"), ("assistant", "answer"))
    ]
    questions = [" ".join([row["question"]] * times) for row in data[: job["steps"] * _PROMPTS]]
    rows = [{"prompt": [*examples, {"role": "user", "content": question}]} for question in questions]
    return job | {"kind": "grpo", "rows": rows, "per_step": _PROMPTS, "samples": _SAMPLES}


def _steps(reports: dict[str, list[dict]]) -> str:
    table = []
    ours = median(step["seconds"] for step in reports[OURS][1:])
    for who, (first, *steps) in reports.items():
        times = [step["seconds"] for step in steps]
        tokens = median(step["tokens"] for step in steps)
        spread, peak = f"{min(times):.1f}-{max(times):.1f}", f"{steps[-1]['peak_gb']:.2f}"
        figures = f"{first['seconds']:.1f}", f"{tokens:.0f}" if tokens else "", peak, f"{median(times) / ours:.2f}"
        table.append([who, f"{median(times):.1f}", spread, *figures])
    header = "program; step (s); range (s); launch and first step (s); sampled tokens; peak memory (GB); time / ours"
    return markdown(header, table) + overhead(reports[OURS][1:])


def _matmul_peak(device: str) -> float:
    """GFLOP/s of large square products, by the faster of torch's two libraries."""
    size, dtype = (8192, torch.bfloat16) if device == "cuda" else (2048, torch.float32)
    square = torch.randn(size, size, dtype=dtype, device=device)
    rates = []
    for multiply in torch.matmul, product:
        multiply(square, square)[0, 0].item()
        began = time.perf_counter()
        for _ in range(4):
            result = multiply(square, square)
        result[0, 0].item()
        rates.append(8 * size**3 / (time.perf_counter() - began) / 1e9)
    return max(rates)


@functools.cache
def _gsm8k(path: Path | None) -> list[dict]:
    beside = Path(__file__).parent / "../../shared/data/gsm8k/test.jsonl"
    if path or beside.exists():
        return [json.loads(line) for line in (path or beside).read_text(encoding="utf-8").split("\n") if line]
    import datasets

    try:
        return list(datasets.load_dataset("openai/gsm8k", "main", split="test"))
    except Exception as error:  # The Hub client raises many kinds.
        sys.exit(f'Cannot load openai/gsm8k ({error}). Name its test file: make bench ARGS="--data test.jsonl"')
