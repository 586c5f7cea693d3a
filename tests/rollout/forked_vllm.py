"""Starts vLLM's process as a fork of one that has imported vLLM, which is most of a tiny model's start."""

import functools
import os
import signal
import subprocess
import time
from multiprocessing.reduction import send_handle
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ding_llm._core import child_process
from ding_llm.rollout.vllm import main
from ding_llm.rollout.vllm.settings import environment


@functools.cache
def _server():
    program = Path(__file__).with_name("vllm_fork_server.py")
    return child_process.ChildProcess(program, environment=environment([torch.device("cpu")]))


class _Fork:
    """What `ChildProcess` uses of `Popen`."""

    def __init__(self, program, env, stdout, pass_fds, process_group, **others):
        server = _server()
        server.connection.send(("fork", (program, env, os.getcwd(), process_group)))
        for fd in (pass_fds[0], stdout.fileno() if stdout else 2):
            send_handle(server.connection, fd, server.pid)
        self.pid, self._status = server.connection.recv(), None

    def poll(self):
        if self._status is None and not _server().closed:
            self._status = _server().request(("poll", self.pid), 60)
        return self._status

    def wait(self, timeout=60):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("vLLM", timeout)
            time.sleep(0.02)

    def kill(self):
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)


def _popen(command, **options):
    if Path(main.__file__) in command:
        return _Fork(main.__file__, **options)
    return subprocess.Popen(command, **options)


@pytest.fixture(autouse=True)
def forked_vllm(request, monkeypatch):
    """A module imports this to use it. A test that must start vLLM as a user does asks for `fresh_vllm`."""
    is_wanted = request.node.get_closest_marker("vllm") and "fresh_vllm" not in request.fixturenames
    if is_wanted and not torch.cuda.is_available():
        monkeypatch.setattr(child_process, "subprocess", SimpleNamespace(**vars(subprocess) | {"Popen": _popen}))


@pytest.fixture
def fresh_vllm():
    pass
