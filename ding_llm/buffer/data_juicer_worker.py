"""The child process of `DataJuicer`, which answers requests in JSON. To start sooner, it imports none of ours."""

import difflib
import inspect
import json
import re
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

_STATISTICS = "__dj__stats__"
_INDEX = "__ding_llm_row__"
_ROWS_PER_PROCESS = 5000
_SPAWNS = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn")


def forbid_installs(event: str, arguments: tuple[Any, ...]) -> None:
    """An audit hook that refuses installers, as some operators call pip, uv or git by themselves."""
    command = arguments[1] if event == "subprocess.Popen" else arguments[:3]
    if event in _SPAWNS and re.search(r"""(^|[\s'"])(install|uninstall|clone|develop)([\s'"]|$)""", str(command)):
        raise ImportError(
            f"an operator tried to run {command}. Nothing is installed at run time: do it yourself first."
        )


def _refuse(package: str, pip_args: Any = None) -> None:
    raise ImportError(f"an operator needs {package}. Nothing is installed at run time; run: pip install {package}")


class Session:
    def __init__(self, operators: list[dict[str, Any]], processes: int, edits_allowed: bool) -> None:
        from data_juicer.utils.lazy_loader import LazyLoader

        # It has no setting that keeps it from installing what an operator lacks.
        LazyLoader._install_package = staticmethod(_refuse)  # noqa: SLF001
        from data_juicer import ops

        self._processes = processes
        self._mapper_class = ops.Mapper
        self._deduplicator_class = ops.Deduplicator
        self._operators: list[tuple[str, Any]] = []
        allowed = [ops.Filter, ops.Deduplicator, ops.Selector]
        if edits_allowed:
            allowed.append(ops.Mapper)
        for ((name, arguments),) in map(dict.items, operators):
            if name not in ops.OPERATORS.modules:
                raise ValueError(
                    f"no operator {name!r}. Nearest: {difflib.get_close_matches(name, ops.OPERATORS.modules)}."
                )
            kind = ops.OPERATORS.modules[name]
            arguments = arguments or {}
            if not issubclass(kind, tuple(allowed)):
                why = (
                    "would edit text, which sampled replies and lists of messages do not allow"
                    if issubclass(kind, ops.Mapper)
                    else "does not work row by row"
                )
                raise ValueError(f"{name} {why}. Use filters, deduplicators and selectors.")
            # Its operators take any keyword, and would ignore a mistyped one.
            known = {*inspect.signature(kind.__init__).parameters, *kind._BASE_PARAMS}  # noqa: SLF001
            if unknown := arguments.keys() - known:
                key = min(unknown)
                raise ValueError(f"{name} has no argument {key!r}. Nearest: {difflib.get_close_matches(key, known)}.")
            self._operators.append((name, kind(**{"auto_op_parallelism": False, **arguments})))

    def run(
        self, texts: list[dict[str, str]], columns: list[dict[str, Any]] | None, images: list[str] | None
    ) -> list[Any]:
        """For each row that is kept: its index, its texts, and its statistics."""
        kept: dict[int, dict[str, Any]] = {index: {} for index in range(len(texts))}
        for name, operator in self._operators:
            if isinstance(operator, self._mapper_class):
                for field in texts[0]:
                    rows = self._apply(operator, [{_INDEX: index, "text": texts[index][field]} for index in kept])
                    if [row[_INDEX] for row in rows] != list(kept):
                        raise ValueError(f"{name} adds or removes rows, which a mapper here must not.")
                    for row in rows:
                        texts[row[_INDEX]][field] = row["text"]
            else:
                rows = [
                    {**(columns[index] if columns else {}), _INDEX: index, "text": "\n".join(texts[index].values())}
                    | ({_STATISTICS: statistics} if statistics else {})
                    for index, statistics in kept.items()
                ]
                if images and isinstance(operator, self._deduplicator_class):
                    rows = self._deduplicate(operator, rows, images)
                else:
                    rows = self._apply(operator, rows)
                kept = {row[_INDEX]: row.get(_STATISTICS) or {} for row in rows}
        return [(index, texts[index], statistics) for index, statistics in kept.items()]

    def _deduplicate(self, operator: Any, rows: list[dict[str, Any]], images: list[str]) -> list[dict[str, Any]]:
        """Apply a deduplicator among the rows that have the same images."""
        alike: dict[str, list[dict[str, Any]]] = {}
        for row in rows:
            alike.setdefault(images[row[_INDEX]], []).append(row)
        kept = [row for group in alike.values() for row in (self._apply(operator, group) if len(group) > 1 else group)]
        return sorted(kept, key=lambda row: row[_INDEX])

    def _apply(self, operator: Any, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        from data_juicer.core.data import NestedDataset
        from datasets import Dataset

        processes = min(self._processes, len(rows) // _ROWS_PER_PROCESS)
        operator.num_proc = processes if processes > 1 else None
        return list(operator.run(NestedDataset(Dataset.from_list(rows))).to_list()) if rows else []


def _serve(connection: Connection) -> None:
    """The first request that succeeds sets up the session, and each later one runs it."""
    session = None
    while True:
        request = json.loads(connection.recv())
        reply: dict[str, Any] = {"result": None}
        try:
            if session is None:
                session = Session(**request)
            else:
                reply["result"] = session.run(**request)
        except Exception as error:
            reply = {"error": str(error) or type(error).__name__}
        connection.send(json.dumps(reply, default=str))


if __name__ == "__main__":
    sys.addaudithook(forbid_installs)
    with suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])))
