"""The GPU workloads and `make gpu-report`, at sizes that need no GPU. Nothing here depends on how long it takes."""

import math
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from ding_llm.model.prefix_tree import PrefixTree

sys.path.append(str(Path(__file__).parents[1]))

from benchmarks.gpu import costs, markdown, random_model, trl_sizes
from benchmarks.gpu.children import ROOT, Children, Outcome
from benchmarks.gpu.privacy import scrub
from benchmarks.gpu.results import OURS, PEERS, Plan, Results
from benchmarks.gpu.suite import Suite, run_order
from benchmarks.gpu.workloads import SHAPES, WORKLOADS, Shape, Workload, dataset, workload_for

GENERATE, VLLM = "TRL, generate", "TRL, vLLM"
PLAN = Plan(sys.executable, sys.executable, workloads=("math",), warmup_steps=1, timed_steps=3)
GPU = {"kind": "device", "device": "cuda", "name": "A GPU", "free_bytes": 80e9, "cores": 8, "dtype": "bfloat16"}
GPU |= {"flops_per_s": 8e14, "bytes_per_s": 3e12}
SECRET = "correct-horse-battery"


def steps(*seconds: float, **changes: float) -> Outcome:
    """A run of `math` with these step times, a quarter of which is sampling."""
    events = []
    for index, step_s in enumerate(seconds):
        times = {"step_s": step_s, "sampling_s": step_s / 4, "training_s": step_s * 3 / 4}
        figures = {"peak_bytes": 30e9, "reserved_bytes": 40e9, "grad_norm": 1.0, "logprob_gap": 0.01}
        events.append({"kind": "step", **times, **figures, **WORKLOADS["math"].work(index), **changes})
    return Outcome("done", events=events)


def results_of(runs: dict[str, Outcome]) -> Results:
    by_workload = {("math", side): outcome for side, outcome in runs.items()}
    return Results(PLAN, probe=Outcome("done", events=[GPU]), model=Outcome("done"), runs=by_workload)


def row(text: str, name: str) -> list[str]:
    """The other cells of the table row that has this name."""
    (line,) = (line for line in text.splitlines() if line.startswith(f"| {name} |"))
    return [cell.strip() for cell in line.split("|")[2:-1]]


def run_script(children: Children, code: str) -> Outcome:
    return children.run(lambda folder: [sys.executable, "-c", code, str(folder)], {})


def unlimited() -> Children:
    return Children(total_s=math.inf, limit_s=math.inf)


class FakeChildren(Children):
    """Starts nothing. The sides' outcomes come from a list."""

    def __init__(self, outcomes: list[Outcome]) -> None:
        self.outcomes, self.jobs = outcomes, []

    def run_module(self, python: str, module: str, job: dict, env: dict) -> Outcome:
        if not module.startswith("side_"):
            return Outcome("done", events=[GPU])
        self.jobs.append(job)
        return self.outcomes.pop(0)


@pytest.mark.parametrize("name", SHAPES)
def test_a_shape_counts_the_weights_of_its_model(name):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(random_model.make_config(SHAPES[name]))
    assert SHAPES[name].parameters == sum(weight.numel() for weight in model.parameters() if weight.ndim > 1)


def test_prompts_have_their_planned_lengths_and_no_reply_can_end():
    shape, workload = SHAPES["tiny"], workload_for("context", "tiny")
    tokenizer = random_model.make_tokenizer(shape)
    prompts = [tokenizer(problem["prompt"]).input_ids for problem in dataset(workload, shape, steps=2)]
    assert [len(prompt) for prompt in prompts] == workload.prompt_lengths(0) + workload.prompt_lengths(1)
    assert tokenizer.pad_token_id < shape.vocab <= tokenizer.eos_token_id


def test_flops_count_each_distinct_token_once():
    shape, workload = SHAPES["tiny"], workload_for("context", "tiny")
    fresh = iter(range(workload.preamble_tokens, 10_000))
    rows, predicting = [], set()
    for length in workload.prompt_lengths(0):
        prompt = [*range(workload.preamble_tokens), *(next(fresh) for _ in range(length - workload.preamble_tokens))]
        for _ in range(workload.samples):
            rows.append(prompt + [next(fresh) for _ in range(workload.new_tokens - 1)])
            predicting.update(rows[-1][-workload.new_tokens :])
    tree = PrefixTree([np.array(tokens) for tokens in rows])
    products = shape.layer_weights * len(tree) + shape.head_weights * len(predicting)
    attention = 2 * shape.hidden * shape.layers * (tree.positions + 1).sum()
    assert costs.sampling_cost(shape, workload, 0, 2).flops == 2 * (products + attention)
    assert costs.training_cost(shape, workload, 0, 2).flops == 6 * (products + attention)


def test_memory_traffic_of_a_small_case():
    shape = Shape(hidden=4, mlp=8, layers=1, heads=2, kv_heads=1, vocab=10, tied=True)
    workload = Workload(prompts=2, samples=3, new_tokens=3, preamble_tokens=5, question_tokens=0)
    weights = 16 + 8 + 8 + 16 + 3 * 32 + 40
    keys = (5 + 6 * 1) + (5 + 6 * 2)
    assert costs.sampling_cost(shape, workload, 0, 2).traffic_bytes == 2 * (3 * weights + keys * 4)
    assert costs.training_cost(shape, workload, 0, 2).traffic_bytes == weights * (2 * 2 + 32)


def test_the_tables_give_medians_ratios_and_shares_without_the_warm_up():
    text = markdown.benchmark(results_of({OURS: steps(90, 4, 4, 4), GENERATE: steps(50, 10, 12, 20)}))
    figures = ["12.000", "10.000-20.000", "3.00", "3.000", "21,845", "9.000", "30.0", "40.0", "50.00"]
    assert row(text, GENERATE) == ["done", *figures]
    # About 68,000 tokens at 3.1 GFLOP each, and 256 reads of 3.1 GB of weights with 260 GB of keys and values.
    assert [round(float(cell[:-1])) for cell in row(text, "sampling")] == [26, 35]
    assert [round(float(cell[:-1])) for cell in row(text, "training")] == [26, 1]


def test_a_run_that_was_cut_off_is_compared_on_the_steps_that_both_finished():
    results = results_of({OURS: steps(9, 2, 5, 5), GENERATE: replace(steps(9, 8), status="cut off")})
    assert results.ratio("math", GENERATE) == 4
    assert row(markdown.benchmark(results), GENERATE)[0] == "cut off after 2 of 4 steps"


@pytest.mark.parametrize("side", [OURS, GENERATE])
@pytest.mark.parametrize(
    "change",
    [{"reply_tokens": 9}, {"prompt_tokens": 9}, {"trained_rows": 9}, {"grad_norm": 0}, {"grad_norm": math.nan}],
)
def test_a_side_that_did_other_work_is_not_compared(side, change):
    results = results_of({OURS: steps(1, 1), GENERATE: steps(1, 1)} | {side: steps(1, 1, **change)})
    assert results.ratio("math", GENERATE) is None
    assert f"{side} is not compared: step 1 has {next(iter(change))}=" in markdown.benchmark(results)
    assert results.failed == (side == OURS)


def test_a_peer_with_smaller_weights_is_pointed_out():
    peer = steps(1, 1)
    peer.events.append({"kind": "details", "weights": "bfloat16"})
    assert "weights are not fp32" in markdown.benchmark(results_of({GENERATE: peer}))


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("raise ValueError('no kernel image')", "ValueError: no kernel image"),
        ("import os; os.kill(os.getpid(), 9)", "Exit status -9."),
    ],
)
def test_a_failed_peer_keeps_its_row_and_shows_its_error(code, error):
    results = results_of({OURS: steps(1, 1), GENERATE: run_script(unlimited(), code)})
    text = markdown.report(results)
    assert row(text, GENERATE) == ["failed", *[""] * 9]
    assert row(text, VLLM) == ["not run", *[""] * 9]
    assert error in text
    assert not results.failed


@pytest.mark.parametrize(("seconds", "ratio"), [((2, 2), None), ((2, 2, 2, 2), 2)])
def test_a_failed_peer_is_compared_only_if_it_finished_every_step(seconds, ratio):
    results = results_of({OURS: steps(1, 1, 1, 1), VLLM: replace(steps(*seconds), status="failed")})
    assert results.ratio("math", VLLM) == ratio


def test_a_peer_without_its_python_is_missing(tmp_path):
    assert unlimited().run_module(str(tmp_path / "python"), "side_trl", {}, {}).status == "missing"


def test_a_peer_that_runs_out_of_memory_gets_smaller_passes():
    children = FakeChildren([Outcome("failed", "CUDA out of memory."), Outcome("failed", "Another error.")])
    suite = Suite(replace(PLAN, sides=(GENERATE,)), children)
    list(suite.run([]))
    assert [job["rows_per_pass"] for job in children.jobs] == [32, 16]
    assert suite.results.run("math", GENERATE).error == "Another error."


def test_a_peer_checkpoints_activations_only_as_a_last_resort():
    assert trl_sizes.attempts(SHAPES["1.5B"], WORKLOADS["context"], 5, 30e9) == [(1, False), (1, True)]


def test_every_side_runs_once_and_one_comparison_comes_first():
    order = run_order(replace(PLAN, workloads=tuple(WORKLOADS)))
    assert sorted(order) == sorted((name, side) for name in WORKLOADS for side in (OURS, *PEERS))
    assert order[:5] == [("math", OURS), ("math", VLLM), ("math", GENERATE), ("long", OURS), ("context", OURS)]


HANGS = """
import pathlib, subprocess, sys, time
from benchmarks.gpu.events import Events
sleep = [sys.executable, "-c", "import time; time.sleep(600)"]
pids = [subprocess.Popen(sleep, start_new_session=own).pid for own in (False, True)]
Events(pathlib.Path(sys.argv[1])).write("step", pids=pids)
pathlib.Path({marker!r}).touch()
time.sleep(600)
"""


@pytest.mark.parametrize(("total_s", "next_status"), [(50, "not run"), (500, "done")])
def test_a_child_is_ended_at_the_deadline_or_its_own_limit_with_all_that_it_started(total_s, next_status, tmp_path):
    marker = tmp_path / "started"
    children = Children(total_s, limit_s=80, clock=lambda: 100 if marker.exists() else 0)
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as bystander:
        outcome = run_script(children, HANGS.format(marker=str(marker)))
        bystander.communicate(b"\n")
    assert bystander.returncode == 0
    assert outcome.status == "cut off"
    for pid in outcome.last("step")["pids"]:
        with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
            psutil.Process(pid).wait(timeout=5)
        with suppress(psutil.NoSuchProcess):
            assert psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    assert run_script(children, "pass").status == next_status


def test_with_no_time_every_part_is_reported_as_not_run():
    children = unlimited()
    children.stop()
    suite = Suite(PLAN, children)
    list(suite.run(["tests"]))
    text = markdown.report(suite.results)
    assert "pytest: not run." in text
    assert {row(text, side)[0] for side in PLAN.sides} == {"not run"}


def test_children_are_told_to_contact_nobody(monkeypatch):
    names = ["HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "VLLM_NO_USAGE_STATS"]
    for name in names:
        monkeypatch.setenv(name, "0")
    code = f"import os; assert all(os.environ[name] == '1' for name in {names})"
    assert run_script(unlimited(), code).status == "done"


@pytest.mark.parametrize(
    ("private", "text"),
    [
        (SECRET, f"401 for {SECRET}"),
        ("apollo-eleven", "in project apollo-eleven"),
        ("OTHER_NAME", "assert 'a' in environ({'OTHER_NAME': '1'})"),
        ("gpubox7", "gpubox7:123:123 [0] NCCL WARN from gpubox7.lab.example"),
        ("mallory", "torchinductor_mallory is not writable"),
        ("thesis", "No such file: /data/thesis/model"),
        ("thesis", "No such file: '/data/my thesis/model'"),
        ("thesis", "gcc -I/data/thesis/include ~/thesis/main.c"),
        ("thesis", 'File "/data/my thesis/venv/lib/python3.11/site-packages/torch/a.py", line 1'),
        ("thesis", "../../thesis/lib/python3.11/site-packages/torch/a.py:1: in f"),
        ("hunter2", "proxy https://me:hunter2@proxy.example:3128 refused"),
        ("192.0.2.7", "cannot reach 192.0.2.7."),
        ("hf_" + "a" * 30, "token hf_" + "a" * 30),
    ],
)
def test_the_file_holds_nothing_private(private, text, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", SECRET)
    monkeypatch.setenv("PROJECT", "apollo-eleven")
    monkeypatch.setattr("socket.gethostname", lambda: "gpubox7.lab.example")
    monkeypatch.setattr("getpass.getuser", lambda: "mallory")
    ours = steps(1, 1)
    ours.events.append({"kind": "details", "weights": "float32", "CUDA graphs": f"off: {text}"})
    results = results_of({OURS: ours, GENERATE: Outcome("failed", text), VLLM: Outcome("missing", text)})
    results.plan, results.model = replace(PLAN, overrides=(text,)), Outcome("failed", text)
    tests = [{"kind": "test", "name": f"{end} {text}", "result": end, "text": text} for end in ("failed", "skipped")]
    results.tests = Outcome("cut off", text, tests)
    report = markdown.report(results)
    assert private not in report
    assert "CUDA graphs: off" in report


def test_an_error_stays_readable():
    text = f'File "{ROOT}/ding_llm/cli.py", File "/opt/lib/site-packages/torch/a.py": 3/4 of 1.5 GB, a / b'
    assert scrub(text) == 'File "ding_llm/cli.py", File "torch/a.py": 3/4 of 1.5 GB, a / b'


CUDA_TESTS = """
import os, pytest
pytestmark = pytest.mark.cuda
def test_passes(): pass
def test_skips(): pytest.skip("needs two GPUs")
def test_fails(): raise RuntimeError(f"wrong sum {os.environ['SOME_API_KEY']} {__file__}")
@pytest.mark.ray
def test_is_left_out(): pass
def test_crashes(): os._exit(3)
def test_comes_too_late(): pass
"""


def run_report(folder: Path, *arguments: str) -> tuple[int, str]:
    out = folder / "report.md"
    command = [sys.executable, "-m", "benchmarks.gpu.report", "--out", str(out), "--minutes", "60", *arguments]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "SOME_API_KEY": SECRET}
    status = subprocess.run(command, cwd=ROOT, env=env, stdout=subprocess.DEVNULL).returncode
    text = out.read_text(encoding="utf-8")
    assert [private for private in (SECRET, str(folder), f"{ROOT}/") if private in text] == []
    return status, text


@pytest.mark.slow
@pytest.mark.parametrize("choice", ["--peer generate", pytest.param("", marks=pytest.mark.extended, id="all peers")])
def test_the_tiny_report_runs_to_its_end(choice, tmp_path):
    arguments = ["--workload", "context", "--tests", "tests/gpu/test_cuda.py", "--vllm-python", sys.executable]
    status, text = run_report(tmp_path, *arguments, *choice.split())
    assert status == 0, text
    assert "No GPU was used" in text and "needs a GPU" in text
    for side in (OURS, GENERATE) if choice else (OURS, GENERATE, "TRL, continuous batching"):
        assert row(text, side)[0] == "done" and all(row(text, side)), text
    assert f"| {VLLM} |" not in text if choice else row(text, VLLM)[0] != "not run"
    assert all(cell.endswith("%") for cell in row(text, "sampling") + row(text, "training"))


@pytest.mark.slow
def test_the_report_outlives_a_crash_of_the_tests_and_a_failure_of_our_side(tmp_path):
    (tmp_path / "test_kernels.py").write_text(CUDA_TESTS)
    arguments = ["--alone", "--workload", "math", "--set", "train.nothing=1", "--tests", str(tmp_path)]
    status, text = run_report(tmp_path, *arguments)
    assert status == 1
    assert "1 passed, 1 skipped, 1 failed, 1 unfinished, 1 not run" in text
    assert "wrong sum" in text and "needs two GPUs" in text and "test_crashes`: unfinished" in text
    assert row(text, OURS)[0] == "failed"
