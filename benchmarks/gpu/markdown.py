"""Results as Markdown. Every text that a child process or the user gave goes through `scrub`."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from statistics import median
from typing import Any

from .children import Outcome
from .costs import sampling_cost, training_cost
from .privacy import scrub
from .results import OURS, Results
from .workloads import SHAPES

_ERROR_CHARACTERS = 2500
_TARGETS = (
    "Targets, on an H100 at 1.5B: a `math` step in under 3 s; every workload 3x as fast as TRL with `generate` and "
    "1.3x as fast as TRL with vLLM; sampling at 0.8x vLLM's tokens a second; training at 45% of the matmul peak."
)


def benchmark(results: Results) -> str:
    return _paragraphs([*_machine(results), *_workloads(results)])


def report(results: Results) -> str:
    sections = [*_machine(results), *_tests(results.tests), *_workloads(results), *_every_step(results)]
    return _paragraphs(["# ding_llm GPU report", *sections])


def _machine(results: Results) -> list[str]:
    device, plan = results.device, results.plan
    parts = ["## Machine", _listed(results.probe.last("versions"), private=False)]
    if not device:
        return [*parts, _problem("The device's probe", results.probe)]
    if device["device"] == "cuda":
        parts.append(f"{device['name']}, with {device['free_bytes'] / 1e9:.1f} GB free and {device['cores']} cores.")
    else:
        parts.append(f"**No GPU was used.** This ran on an {device['name']}, and its figures say nothing of a GPU.")
    ceilings = [
        [f"matmul peak in {device['dtype']}", f"{device['flops_per_s'] / 1e12:,.2f} TFLOP/s"],
        ["memory bandwidth", f"{device['bytes_per_s'] / 1e9:,.0f} GB/s"],
    ]
    parts.append(_table(["ceiling", "measured"], ceilings))
    parts.append(
        f"The model is `{results.shape}`, with random weights. Steps to warm up: {plan.warmup_steps}. "
        f"Timed steps: {plan.timed_steps}, of which the tables give the median."
    )
    if plan.overrides:
        parts.append(f"Our side ran with `{scrub(' '.join(plan.overrides))}`.")
    if device["device"] == "cuda":
        parts.append(_TARGETS)
    return [*parts, _problem("Making the model", results.model)]


def _tests(outcome: Outcome) -> list[str]:
    tests: dict[str, dict[str, Any]] = {}
    for event in outcome.all("test"):
        if tests.get(event["name"], {}).get("result") != "failed":
            tests[event["name"]] = event
    counts = Counter(test["result"] for test in tests.values())
    parts = ["## CUDA tests", ", ".join(f"{count} {result}" for result, count in counts.items())]
    if outcome.status != "failed" or not counts["failed"] or counts["unfinished"]:
        parts.append(_problem("pytest", outcome))
    by_file = Counter((name.partition("::")[0], test["result"]) for name, test in tests.items())
    if by_file:
        rows = [[scrub(file), result, count] for (file, result), count in by_file.items()]
        parts.append(_table(["file", "result", "tests"], rows))
    reasons = Counter(test["text"] for test in tests.values() if test["result"] == "skipped")
    parts.append("\n".join(f"- {count} x {scrub(reason)}" for reason, count in reasons.items()))
    for name, test in tests.items():
        if test["result"] in ("failed", "unfinished"):
            parts += [f"`{scrub(name)}`: {test['result']}.", _quoted(test["text"])]
    return parts


def _workloads(results: Results) -> list[str]:
    parts = []
    for name in results.plan.workloads:
        workload = results.workload(name)
        parts.append(f"## {name}")
        parts.append(f"{workload.prompts} prompts x {workload.samples} samples x {workload.new_tokens} new tokens.")
        header = ["side", "status", "step, s", "range", "x our step", "sampling, s", "tokens/s", "training, s"]
        header += ["peak GB", "reserved GB", "warm-up steps, s"]
        parts.append(_table(header, [_side_row(results, name, side) for side in results.plan.sides]))
        parts.append(_phases(results, name))
        parts.append("\n".join(filter(None, (_details(results, name, side) for side in results.plan.sides))))
        for side in results.plan.sides:
            if difference := results.wrong_work(name, side):
                parts.append(f"{side} is not compared: {difference}.")
            if results.run(name, side).status in ("failed", "missing"):
                parts.append(_problem(side, results.run(name, side)))
    return parts


def _side_row(results: Results, name: str, side: str) -> list[str]:
    run, timed = results.run(name, side), results.timed_steps(name, side)
    steps, status = run.all("step"), str(run.status)
    if results.wrong_work(name, side):
        status = "other work"
    elif run.status == "cut off":
        status = f"cut off after {len(steps)} of {results.plan.steps} steps"
    times, memory = [""] * 6, [""] * 2
    if timed:
        seconds, ratio = [step["step_s"] for step in timed], results.ratio(name, side)
        times = [
            f"{median(seconds):.3f}",
            f"{min(seconds):.3f}-{max(seconds):.3f}",
            "" if ratio is None else f"{ratio:.2f}",
            f"{median(step['sampling_s'] for step in timed):.3f}",
            f"{median(step['reply_tokens'] / step['sampling_s'] for step in timed):,.0f}",
            f"{median(step['training_s'] for step in timed):.3f}",
        ]
    if steps:
        memory = [f"{max(step[key] for step in steps) / 1e9:.1f}" for key in ("peak_bytes", "reserved_bytes")]
    warmup = ", ".join(f"{step['step_s']:.2f}" for step in steps[: results.plan.warmup_steps])
    return [side, status, *times, *memory, warmup]


def _phases(results: Results, name: str) -> str:
    timed, device = results.timed_steps(name, OURS), results.device
    if not timed:
        return ""
    value_bytes = 2 if device["dtype"] == "bfloat16" else 4
    rows = []
    for phase, cost_of in ("sampling", sampling_cost), ("training", training_cost):
        shares = []
        for index, step in enumerate(timed, start=results.plan.warmup_steps):
            cost = cost_of(SHAPES[results.shape], results.workload(name), index, value_bytes)
            shares.append(cost.shares(step[f"{phase}_s"], device["flops_per_s"], device["bytes_per_s"]))
        rows.append([phase, *(f"{median(column):.1%}" for column in zip(*shares, strict=True))])
    return _table(["our phase", "share of the matmul peak", "share of the bandwidth"], rows)


def _details(results: Results, name: str, side: str) -> str:
    run = results.run(name, side)
    details = run.last("details")
    if not details:
        return ""
    if side == OURS:
        details["largest logprob_gap"] = f"{max(step['logprob_gap'] for step in run.all('step')):.2g}"
    if details["weights"] != "float32":
        return f"- {side}: {_listed(details)}. **Its weights are not fp32, which saves it time and memory.**"
    return f"- {side}: {_listed(details)}"


def _every_step(results: Results) -> list[str]:
    lines = [
        json.dumps({"workload": name, "side": side, **step})
        for (name, side), run in results.runs.items()
        for step in run.all("step")
    ]
    return ["## Every step", "\n".join(f"    {line}" for line in lines)] if lines else []


def _problem(subject: str, outcome: Outcome) -> str:
    if outcome.status == "done":
        return ""
    return f"{subject}: {outcome.status}.\n\n{_quoted(outcome.error)}".rstrip()


def _quoted(error: str) -> str:
    text = scrub(error).strip()  # Before it is cut, which could leave half of a secret.
    if len(text) > _ERROR_CHARACTERS:
        text = f"{text[: _ERROR_CHARACTERS // 2]}\n[...]\n{text[-_ERROR_CHARACTERS // 2 :]}"
    return "\n".join(f"    {line}" for line in text.splitlines())


def _listed(values: Mapping[str, Any], private: bool = True) -> str:
    """The values on one line. Versions are not `private`: images often have them in environment variables too."""
    texts = {key: "unset" if value is None else " ".join(str(value).split()) for key, value in values.items()}
    return "; ".join(f"{key}: {scrub(text) if private else text}" for key, text in texts.items())


def _table(header: list[str], rows: Iterable[list[Any]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows])


def _paragraphs(parts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, parts)) + "\n"
