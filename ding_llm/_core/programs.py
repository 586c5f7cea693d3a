"""Other people's programs as child processes: their output, and their end."""

import asyncio
import os
import subprocess
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from types import FrameType
from typing import Any, TextIO

import psutil

from .call_hook import report_calls

# Kills the group $1, and whatever has $2 in its environment: at once on a line of input, or a second after we have
# ended, even by SIGKILL. It is a subshell, as Ray kills an actor's own children along with it.
_GUARD = """trap '' HUP INT TERM
(
    read _ || sleep 1
    kill -s KILL -- "-$1"
    [ -z "$2" ] || kill -s KILL $(grep -lzxF -e "$2" /proc/[0-9]*/environ | cut -d / -f 3)
) 2>/dev/null
exit"""
_KEPT_BYTES = 16384
_started: ContextVar[list[subprocess.Popen[Any]]] = ContextVar("started")


@asynccontextmanager
async def guarded_group(group: int, variable: str = "") -> AsyncIterator[None]:
    """Kill a process group after this block, and also if this process is killed.

    `variable` is a `NAME=value` that only the group has been given. By that, those that have left it are found too.
    """
    guard = await asyncio.create_subprocess_exec(
        "/bin/sh", "-c", _GUARD, "guard", str(group), variable, stdin=asyncio.subprocess.PIPE, start_new_session=True
    )
    try:
        yield
    finally:
        with suppress(OSError):
            await guard.communicate(b"\n")


@asynccontextmanager
async def output_pipe() -> AsyncIterator[tuple[TextIO, asyncio.StreamReader]]:
    """A file for a program to write to, which the caller closes once that has started, and its reader."""
    read_end, write_end = os.pipe()
    with open(write_end, "w") as file:
        reader = asyncio.StreamReader()
        pipe, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader),
            open(read_end, "rb"),  # noqa: SIM115
        )
        try:
            yield file, reader
        finally:
            pipe.close()


async def keep_tail(reader: asyncio.StreamReader, tail: bytearray) -> None:
    while chunk := await reader.read(_KEPT_BYTES):
        tail += chunk
        del tail[:-_KEPT_BYTES]


def kill_tree(pid: int) -> None:
    """Kill a child of this process, with its descendants."""
    with suppress(psutil.Error):
        child = psutil.Process(pid)
        if child.ppid() != os.getpid():  # It has ended, and another process has its id.
            return
        for process in [child, *child.children(recursive=True)]:
            with suppress(psutil.Error):
                process.kill()


@contextmanager
def killing_programs_on_failure() -> Iterator[None]:
    """If the block raises, kill what `subprocess` has started in its context, which tasks and our threads inherit.

    It sees only the starts that an episode's `CallHook` reports.
    """
    started: list[subprocess.Popen[Any]] = []
    token = _started.set(started)
    try:
        yield
    except BaseException:
        for program in started:
            if getattr(program, "pid", None) and program.returncode is None:
                kill_tree(program.pid)
        raise
    finally:
        _started.reset(token)
        started.clear()


def _note_start(frame: FrameType) -> None:
    if (started := _started.get(None)) is not None:
        started.append(frame.f_locals["self"])


report_calls(subprocess.Popen.__init__, _note_start)
