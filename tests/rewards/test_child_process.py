"""The child process behind reward workers, vLLM and Data-Juicer."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from ding_llm._core.child_process import ChildDiedError, ChildProcess

PROGRAM = """
import os, subprocess, sys, time
from multiprocessing.connection import Connection
connection = Connection(int(sys.argv[1]))
try:
    while True:
        connection.send(eval(connection.recv()))
except EOFError:
    time.sleep(0.2)
    open("ended by itself", "w").close()
    time.sleep(float(sys.argv[2]))
"""
SPAWN = "os.getpid(), subprocess.Popen(['sleep', '60']).pid"


@pytest.fixture
def program():
    Path("folder").mkdir()
    Path("program.py").write_text(PROGRAM)
    return Path("program.py")


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_ended(pids):
    deadline = time.monotonic() + 20
    while any(map(running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("grace_s", [0, 20])
def test_close_ends_the_whole_group_and_removes_the_folder(grace_s, program):
    child = ChildProcess(program, 0, folder=Path("folder"), grace_s=grace_s)
    pids = child.request(SPAWN, 20)
    assert os.getpgid(child.pid) != os.getpgid(0)
    child.close()
    assert_ended(pids)
    assert child.closed and not Path("folder").exists() and Path("ended by itself").exists() == bool(grace_s)


@pytest.mark.parametrize(
    ("request_", "timeout_s", "error"), [("os._exit(3)", 20, ChildDiedError), ("9**9**9**9", 0.2, TimeoutError)]
)
def test_request_without_an_answer_closes_the_child(request_, timeout_s, error, program):
    child = ChildProcess(program, 0)
    with pytest.raises(error):
        child.request(request_, timeout_s)
    assert child.closed and child.poll() == (3 if error is ChildDiedError else -signal.SIGKILL)


def test_child_outlives_a_fork_of_its_parent_but_not_a_killed_parent(program):
    script = f"""
import os, sys
from pathlib import Path
from ding_llm._core.child_process import ChildProcess
child = ChildProcess(Path("program.py"), 60, folder=Path("folder"), grace_s=1)
if not os.fork():
    sys.exit()
os.wait()
Path("pids").write_text("%d %d" % child.request({SPAWN!r}, 20))
os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == -signal.SIGKILL
    assert_ended(list(map(int, Path("pids").read_text().split())))
    assert not Path("folder").exists()
