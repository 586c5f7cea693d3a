"""What the tests' jobs do in their child processes. Nothing here imports torch."""

import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def hold_gpus(name, until=()):
    """Take each visible GPU, which fails if another job has it, and keep them until those jobs have started."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    held = [Path(f"gpu-{gpu}") for gpu in visible.split(",")]
    for gpu in held:
        gpu.mkdir()
    Path(name).write_text(visible)
    wait_until(lambda: all(Path(other).exists() for other in until))
    time.sleep(0.1)  # A job that starts too early has time to collide.
    for gpu in held:
        gpu.rmdir()


def start_program_and_die(how):
    program = subprocess.Popen(["sleep", "600"])
    Path(f"{how}.pid").write_text(str(program.pid))
    print("last words")
    if how == "error":
        raise KeyError("no such key")
    if how == "exit":
        os._exit(0)
    os.kill(os.getpid(), signal.SIGKILL)


def tell(secret):
    print(f"I know {secret} \x1b[2J")
    sys.stdout.buffer.write(b"\xff\n")
    Path("argv").write_bytes(Path("/proc/self/cmdline").read_bytes())
    raise ValueError(f"{secret} was refused")


def save_at(name, numbers):
    """Note each signal, and after one of `numbers` take a while to save."""
    received = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: received.append(number))
    Path(f"{name}.partial").write_text(str(os.getpid()))
    Path(f"{name}.partial").rename(f"{name}.pid")
    wait_until(lambda: received)
    Path(f"{name}.signalled").touch()
    wait_until(lambda: set(numbers) & set(received))
    time.sleep(0.2)
    Path(f"{name}.saved").touch()


if __name__ == "__main__":
    import pretended_runs

    from ding_llm.sweep.processes import Job, run_jobs

    signal.signal(signal.SIGINT, signal.default_int_handler)
    numbers = list(map(int, sys.argv[1:]))
    jobs = [Job(name, partial(pretended_runs.save_at, name, numbers), Path(f"{name}.log"), 1) for name in "abc"]
    run_jobs(jobs, ["0", "1"])
