"""Lets a sweep make its children's calls in this process, as each new one would take seconds to import torch."""

import pickle
import sys
from pathlib import Path
from unittest import mock

from ding_llm.cli import main
from ding_llm.errors import first_line
from ding_llm.sweep import running


def in_this_process(monkeypatch):
    """Returns the list that gets each job which is run."""
    started = []

    def run_jobs(jobs, gpus):
        failures = {}
        for job in jobs:
            started.append(job)
            try:
                _call(job.call)
            except Exception as error:
                failures[job.name] = first_line(error)
        return failures

    monkeypatch.setattr(running, "call_in_child", _call)
    monkeypatch.setattr(running, "run_jobs", run_jobs)
    return started


def planned_command(words):
    """The command line of a sweep with real runs, whose checks this process has made for it."""

    def plan_and_stop(call):
        Path("plan.pickle").write_bytes(pickle.dumps(call()))
        raise KeyboardInterrupt

    with mock.patch.object(running, "call_in_child", plan_and_stop):
        assert main(words) == 130
    return [sys.executable, __file__, *words]


def _call(call):
    return _sent(_sent(call)())


def _sent(value):
    return pickle.loads(pickle.dumps(value))


if __name__ == "__main__":
    running.call_in_child = lambda call: pickle.loads(Path("plan.pickle").read_bytes())
    status = main()
    print("The sweep has imported torch:", "torch" in sys.modules, file=sys.stderr)
    sys.exit(status)
