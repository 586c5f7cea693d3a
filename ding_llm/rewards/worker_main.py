"""The program of a scoring process. It is run by its path and imports little, so that a killed one is soon replaced."""

import asyncio
import faulthandler
import inspect
import io
import pickle
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any


class _Unpickler(pickle.Unpickler):
    """Reads only what the parent process sends."""

    def __init__(self, data: bytes, files: dict[str, str]) -> None:
        super().__init__(io.BytesIO(data))
        self._files = files

    def find_class(self, module: str, name: str) -> Any:
        if module in self._files and module not in sys.modules:
            from ding_llm.plugins import import_file

            import_file(self._files[module], "reward")
        return super().find_class(module, name)


def serve(connection: Connection, dump: int) -> None:
    functions: dict[int, Any] = {}
    loop = asyncio.new_event_loop()
    faulthandler.enable(dump)
    while True:
        key, definition, payload, seconds, sys.path[:], files = connection.recv()
        try:
            if definition is not None:
                functions[key], prepare = _Unpickler(definition, files).load()
                if prepare:
                    prepare()
            arguments, logged = _Unpickler(payload, files).load()
        except BaseException:
            connection.send(("unloadable", traceback.format_exc()))
            continue
        connection.send(("started", None))
        # This timer needs no GIL. It shows where the call hangs, and ends it even if the parent is gone.
        faulthandler.dump_traceback_later(seconds, exit=True, file=dump)
        try:
            result = functions[key](**arguments)
            result = loop.run_until_complete(result) if inspect.isawaitable(result) else result
            message = pickle.dumps(("done", (result.tolist() if hasattr(result, "tolist") else result, logged)))
        except BaseException:
            message = pickle.dumps(("raised", traceback.format_exc()))
        faulthandler.cancel_dump_traceback_later()
        sys.stdout.flush()
        connection.send_bytes(message)


if __name__ == "__main__":
    try:
        serve(Connection(int(sys.argv[1])), int(sys.argv[2]))
    except (EOFError, ConnectionError):
        sys.exit(0)
