"""Lets a sweep make its children's calls in this process, as each new one would take seconds to import torch."""

import pickle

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


def _call(call):
    return _sent(_sent(call)())


def _sent(value):
    return pickle.loads(pickle.dumps(value))
