"""A sweep's scheduling, with pretended GPUs and real child processes."""

import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pretended_runs
import psutil
import pytest
import torch
from pretended_runs import hold_gpus, wait_until

from ding_llm.config import load_config
from ding_llm.errors import InputError, RunError
from ding_llm.sweep.gpus import gpus_for, visible_gpus
from ding_llm.sweep.processes import Job, call_in_child, run_jobs


def job(name, call, gpus=0):
    return Job(name, call, Path("logs", name), gpus)


def has_ended(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_jobs_run_side_by_side_and_never_share_a_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,GPU-ab,2")
    jobs = [
        job("pair", partial(hold_gpus, "pair", until=["one", "next"]), 2),
        job("all", partial(hold_gpus, "all"), 3),
        job("alone", partial(hold_gpus, "alone")),
        job("one", partial(hold_gpus, "one", until=["pair"]), 1),
        job("next", partial(hold_gpus, "next"), 1),
    ]
    assert run_jobs(jobs, ["5", "GPU-ab", "2"]) == {}
    seen = {job.name: Path(job.name).read_text() for job in jobs}
    assert seen == {"pair": "5,GPU-ab", "one": "2", "next": "2", "all": "5,GPU-ab,2", "alone": "5,GPU-ab,2"}


def test_without_gpus_jobs_take_turns(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert run_jobs([job(name, partial(hold_gpus, name)) for name in "ab"], []) == {}


@pytest.mark.parametrize(
    ("variable", "count", "expected"),
    [(None, 2, ["0", "1"]), ("3, 1", 2, ["3", "1"]), ("0,-1,2", 1, ["0"]), ("", 0, []), ("GPU-ab", 1, ["GPU-ab"])],
)
def test_gpus_are_named_as_the_variable_names_them(variable, count, expected, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if variable is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    assert visible_gpus() == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("", 1),
        ("model.device=cpu", 0),
        ("model.device=cuda:1", 0),
        ("distributed.collectors=9 distributed.address=auto", 0),
        ("vllm.tensor_parallel_size=2", 2),
        ("distributed.learners=2 distributed.collectors=2 vllm.tensor_parallel_size=2 distributed.evaluator=true", 8),
        ("distributed.collectors=3 distributed.gpus_per_collector=0.1 distributed.gpus_per_learner=0.7", 1),
    ],
)
def test_a_run_gets_the_gpus_of_all_its_roles(settings, expected):
    assert gpus_for(load_config(None, settings.split()), 8, None) == expected


def test_a_run_that_the_gpus_do_not_suffice_for_is_refused():
    cfg = load_config({"distributed.learners": 2})
    assert (gpus_for(cfg, 0, None), gpus_for(cfg, 4, 4)) == (0, 4)
    for available, per_run, message in [(1, None, "torch finds 1"), (4, 1, "needs 2"), (2, 3, "torch finds 2")]:
        with pytest.raises(InputError, match=message):
            gpus_for(cfg, available, per_run)


def test_a_job_that_dies_is_reported_and_leaves_no_process():
    ways = {"error": "KeyError: 'no such key'", "exit": "status 0 before it had finished", "kill": "was killed"}
    jobs = [job(how, partial(pretended_runs.start_program_and_die, how)) for how in ways]
    failures = run_jobs([*jobs, job("last", partial(hold_gpus, "last"))], [])
    assert list(failures) == list(ways) and Path("last").exists()
    for how, cause in ways.items():
        log = Path("logs", how).read_text()
        assert cause in failures[how] and cause in log and "last words" in log
        wait_until(partial(has_ended, Path(f"{how}.pid").read_text()))
    assert "Traceback" in Path("logs/error").read_text()


def test_a_log_has_no_secret_even_if_the_users_code_prints_it():
    load_config({"env_args.api_key": "swordfish-22"})
    failures = run_jobs([job("a", partial(pretended_runs.tell, "swordfish-22"))], [])
    log = Path("logs/a").read_text()
    assert "I know <hidden-secret> \\x1b[2J\n\\xff" in log and "<hidden-secret> was refused" in failures["a"]
    assert "swordfish" not in log + Path("argv").read_text()


def test_a_call_gives_its_result_or_its_error():
    assert call_in_child(os.getppid) == os.getpid()
    with pytest.raises(RunError, match="was killed"):
        call_in_child(partial(pretended_runs.start_program_and_die, "kill"))


@pytest.mark.parametrize(
    ("sent", "saves_at", "is_saved"),
    [
        ([signal.SIGINT], signal.SIGINT, True),
        ([signal.SIGTERM], signal.SIGTERM, True),
        pytest.param([signal.SIGHUP], signal.SIGTERM, True, marks=pytest.mark.slow),
        pytest.param([signal.SIGINT, signal.SIGINT], signal.SIGTERM, True, marks=pytest.mark.slow),
        pytest.param([signal.SIGINT, signal.SIGTERM], signal.SIGTERM, True, marks=pytest.mark.slow),
        pytest.param([signal.SIGTERM, signal.SIGINT], 0, False, marks=pytest.mark.slow),
        pytest.param([signal.SIGKILL], signal.SIGTERM, False, marks=pytest.mark.slow),
    ],
)
def test_a_signal_stops_all_jobs_and_starts_no_other(sent, saves_at, is_saved):
    command = ["env", "--default-signal=HUP", sys.executable, pretended_runs.__file__, str(int(saves_at))]
    with subprocess.Popen(command) as sweep:
        try:
            wait_until(lambda: Path("a.pid").exists() and Path("b.pid").exists())
            sweep.send_signal(sent[0])
            for number in sent[1:]:
                wait_until(lambda: Path("a.signalled").exists() and Path("b.signalled").exists())
                sweep.send_signal(number)
            assert sweep.wait(120) in (-signal.SIGINT, 143, -signal.SIGKILL)
        finally:
            sweep.kill()
    for name in "ab":
        wait_until(partial(has_ended, Path(f"{name}.pid").read_text()))
        assert Path(f"{name}.saved").exists() == is_saved
    assert not Path("c.pid").exists()
