"""The program of a scoring process. It is run by its path and imports little, so that a killed one is soon replaced."""

import asyncio
import faulthandler
import inspect
import pickle
import sys
import traceback
from collections.abc import Awaitable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any


class _Server:
    def __init__(self, connection: Connection, dump: int) -> None:
        self._connection, self._dump = connection, dump
        self._loop = asyncio.new_event_loop()
        self._seconds = 0.0

    def serve(self) -> None:
        faulthandler.enable(self._dump)
        sys.path[:] = self._connection.recv()  # The package itself may be found only there.
        from ding_llm._core import math_threads

        functions: dict[int, Any] = {}
        while True:
            key, definition, payload, self._seconds = self._connection.recv()
            try:
                if definition is not None:
                    functions[key], prepare = definition.open()
                    if prepare:
                        prepare()
                calls = payload.open()
            except BaseException:
                self._connection.send(("unloadable", None, traceback.format_exc()))
                continue
            math_threads.watch(lift_limits=True)
            self._send(pickle.dumps(("started", None, None)))
            self._run(functions[key], calls)
            faulthandler.cancel_dump_traceback_later()

    def _run(self, fn: Any, calls: dict[int, Any]) -> None:
        waits = []
        for place, (arguments, logged) in calls.items():
            try:
                result = fn(**arguments)  # Outside the loop, as it may start one of its own.
                if inspect.isawaitable(result):
                    waits.append(self._loop.create_task(self._finish(place, result, logged)))
                    continue
                message = _done(place, result, logged)
            except BaseException as error:
                message = _raised(place, error)
            self._send(message)
        for each in waits:
            while not each.done():
                # From a task that the reward began, these end the loop before they reach whoever awaits it.
                with suppress(SystemExit, KeyboardInterrupt):
                    self._loop.run_until_complete(each)

    async def _finish(self, place: int, work: Awaitable[Any], logged: list[Any]) -> None:
        try:
            message = _done(place, await work, logged)
        except BaseException as error:
            message = _raised(place, error)
        self._send(message)

    def _send(self, message: bytes) -> None:
        # This timer needs no GIL. It shows where a call hangs, and ends it.
        faulthandler.dump_traceback_later(self._seconds, exit=True, file=self._dump)
        sys.stdout.flush()
        self._connection.send_bytes(message)


def _done(place: int, result: Any, logged: list[Any]) -> bytes:
    return pickle.dumps(("done", place, (result.tolist() if hasattr(result, "tolist") else result, logged)))


def _raised(place: int, error: BaseException) -> bytes:
    from ding_llm._core.failures import describe

    return pickle.dumps(("raised", place, (describe(error), "".join(traceback.format_exception(error)))))


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        _Server(Connection(int(sys.argv[1])), int(sys.argv[2])).serve()
