"""The program of a reward worker. It is run by its path and imports little, so that a killed one is soon replaced.

Each message to the parent is (kind, index of the call, content). workers.py says what the kinds mean.
"""

import asyncio
import faulthandler
import inspect
import pickle
import sys
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

# A worker cannot make alarms work on threads that the reward starts by itself.
_ALARM_FIX = "Call that code without a thread of your own, or turn its limit off, as reward_timeout_s takes its place."


class _Server:
    def __init__(self, connection: Connection, dump_fd: int) -> None:
        self._connection = connection
        self._dump_fd = dump_fd
        self._loop = asyncio.new_event_loop()
        self._timeout_s = 0.0

    def serve(self) -> None:
        faulthandler.enable(self._dump_fd)
        sys.path[:] = self._connection.recv()  # The package itself may be found only there.
        from ding_llm._core.alarm_watch import watch_alarms
        from ding_llm._core.rate_limits import Gate

        functions: dict[int, Any] = {}
        while True:
            key, definition, payload, self._timeout_s, slots = self._connection.recv()
            try:
                if definition is not None:
                    functions[key], prepare = definition.open()
                    if prepare:
                        prepare()
                calls = payload.open()
            except BaseException:
                reason = f"A worker process cannot load the reward or its arguments:\n{traceback.format_exc()}"
                self._connection.send(("refused", None, reason))
                continue
            with watch_alarms() as self._alarms:
                self._send(pickle.dumps(("started", None, None)))
                self._run(partial(Gate(slots).call, functions[key]), calls)
            faulthandler.cancel_dump_traceback_later()

    def _run(self, call: Callable[[dict[str, Any]], Any], calls: dict[int, Any]) -> None:
        """Make the calls, and send each outcome as soon as it is there. Async calls overlap."""
        tasks = []
        for index, (arguments, logged) in calls.items():
            try:
                result = call(arguments)  # Outside the loop, as it may start one of its own.
                if inspect.isawaitable(result):
                    tasks.append(self._loop.create_task(self._finish(index, result, logged)))
                    continue
                message = _done(index, result, logged)
            except BaseException as error:
                message = _raised(index, error)
            self._send(message)
        for task in tasks:
            while not task.done():
                # From a task that the reward began, these end the loop before they reach whoever awaits it.
                with suppress(SystemExit, KeyboardInterrupt):
                    self._loop.run_until_complete(task)

    async def _finish(self, index: int, work: Awaitable[Any], logged: list[Any]) -> None:
        try:
            message = _done(index, await work, logged)
        except BaseException as error:
            message = _raised(index, error)
        self._send(message)

    def _send(self, message: bytes) -> None:
        if self._alarms.refused_at:
            error = self._alarms.error("A reward", _ALARM_FIX)
            message = pickle.dumps(("refused", None, "\n".join([str(error), *error.__notes__])))
        # This timer needs no GIL. It shows where the next call hangs, and ends it.
        faulthandler.dump_traceback_later(self._timeout_s, exit=True, file=self._dump_fd)
        self._connection.send_bytes(message)


def _done(index: int, result: Any, logged: list[Any]) -> bytes:
    return pickle.dumps(("done", index, (result.tolist() if hasattr(result, "tolist") else result, logged)))


def _raised(index: int, error: BaseException) -> bytes:
    from ding_llm._core.failures import describe
    from ding_llm._core.rate_limits import NotCalledError, retry_after

    if isinstance(error, NotCalledError):
        return pickle.dumps(("held back", index, None))
    trace = "".join(traceback.format_exception(error))
    return pickle.dumps(("raised", index, (describe(error), trace, retry_after(error))))


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        _Server(Connection(int(sys.argv[1])), int(sys.argv[2])).serve()
