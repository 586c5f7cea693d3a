"""Times one full GRPO step of ding_llm and of TRL. The two take turns, so a drift in speed reaches both."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

HERE = Path(__file__).parent
PROMPTS_PER_STEP = 4
WORKLOADS = {
    "chat": {"shots": 0, "new_tokens": 64, "peer_microbatch": 8},
    "fewshot": {"shots": 2, "new_tokens": 32, "peer_microbatch": 4},
}


def gsm8k_rows(path: Path | None, peer_python: str) -> list[dict]:
    beside = HERE / "../../shared/data/gsm8k/test.jsonl"
    if path or beside.exists():
        return [json.loads(line) for line in (path or beside).read_text(encoding="utf-8").split("\n") if line]
    # The peer's environment has `datasets`.
    code = "import datasets, json; print(json.dumps(list(datasets.load_dataset('openai/gsm8k', 'main')['test'])))"
    result = subprocess.run([peer_python, "-c", code], stdout=subprocess.PIPE, text=True)
    if result.returncode:
        sys.exit('Cannot load openai/gsm8k from the Hub. Name its test file: make bench ARGS="--data test.jsonl"')
    return json.loads(result.stdout)


def prompts_for(rows: list[dict], shots: int, count: int) -> list[list[dict]]:
    examples = [
        {"role": role, "content": row[column]}
        for row in rows[len(rows) - shots :]
        for role, column in (("user", "question"), ("assistant", "answer"))
    ]
    return [[*examples, {"role": "user", "content": row["question"]}] for row in rows[:count]]


def race(job: dict, commands: dict[str, list[str]]) -> dict[str, list[dict]]:
    """Each program's reports, one per step. Only one program works at a time; the other waits for its turn."""
    reports: dict[str, list[dict]] = {name: [] for name in commands}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "job.json").write_text(json.dumps(job))
        programs = {}
        for step in range(job["steps"]):
            for name, command in commands.items():
                if name in programs:
                    print(file=programs[name].stdin, flush=True)
                else:
                    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
                    programs[name] = stack.enter_context(subprocess.Popen([*command, folder / "job.json"], **pipes))
                    stack.callback(programs[name].kill)
                line = next((line for line in programs[name].stdout if line.startswith('{"seconds"')), None)
                if line is None:
                    sys.exit(f"{name} ended early.")
                reports[name].append(json.loads(line))
                print(f"  {name}, {f'step {step}' if step else 'warm-up'}: {line.strip()}", file=sys.stderr)
    return reports


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="the Python of an environment with TRL")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("--workload", choices=WORKLOADS, action="append")
    parser.add_argument("--alone", action="store_true", help="leave TRL out")
    args = parser.parse_args()

    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports its use otherwise.
    rows = gsm8k_rows(args.data, args.peer_python)
    commands = {"ding_llm": [sys.executable, str(HERE / "step_ours.py")]}
    if not args.alone:
        commands["TRL"] = [args.peer_python, str(HERE / "step_trl.py")]
    table = ["| workload | program | step (s) | range (s) | sampled tokens | peak memory (GB) | time / ours |"]
    table.append("|---" * 7 + "|")
    for workload in args.workload or WORKLOADS:
        print(f"{workload}:", file=sys.stderr)
        settings, steps = WORKLOADS[workload], args.steps + 1
        prompts = prompts_for(rows, settings["shots"], steps * PROMPTS_PER_STEP)
        job = {"model": args.model, "steps": steps, "prompts": prompts, "prompts_per_step": PROMPTS_PER_STEP}
        reports = race(job | settings | {"samples": 8, "lr": 1e-6}, commands)
        seconds = {name: [each["seconds"] for each in steps[1:]] for name, steps in reports.items()}
        for name, times in seconds.items():
            tokens = median(each["tokens"] for each in reports[name][1:])
            table.append(
                f"| {workload} | {name} | {median(times):.1f} | {min(times):.1f}-{max(times):.1f} | {tokens:.0f} "
                f"| {reports[name][-1]['peak_gb']:.2f} | {median(times) / median(seconds['ding_llm']):.2f} |"
            )
    print("\n".join(table))


if __name__ == "__main__":
    main()
