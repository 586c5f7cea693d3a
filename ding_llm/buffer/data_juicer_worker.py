"""The child process of `DataJuicer`: one line of JSON in, one out. It imports nothing of ding_llm, to start sooner."""

import difflib
import inspect
import json
import os
import re
import sys
from typing import Any

_STATISTICS = "__dj__stats__"
_INDEX = "__ding_llm_row__"
_ROWS_PER_PROCESS = 5000
_SPAWNS = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn")


def forbid_installs(event: str, arguments: tuple[Any, ...]) -> None:
    """An audit hook, which cannot be removed. Some operators call pip, uv or git by themselves."""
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

        LazyLoader._install_package = staticmethod(_refuse)
        from data_juicer import ops

        self._processes, self._operators, self._mapper = processes, [], ops.Mapper
        for ((name, arguments),) in map(dict.items, operators):
            if name not in ops.OPERATORS.modules:
                raise ValueError(
                    f"no operator {name!r}. Nearest: {difflib.get_close_matches(name, ops.OPERATORS.modules)}."
                )
            kind, arguments = ops.OPERATORS.modules[name], arguments or {}
            if not issubclass(kind, (ops.Filter, ops.Deduplicator, ops.Selector, *[ops.Mapper] * edits_allowed)):
                why = (
                    "would edit text, which sampled replies and lists of messages do not allow"
                    if issubclass(kind, ops.Mapper)
                    else "does not work row by row"
                )
                raise ValueError(f"{name} {why}. Use filters, deduplicators and selectors.")
            # Its operators take any keyword, and would ignore a mistyped one.
            known = {*inspect.signature(kind.__init__).parameters, *kind._BASE_PARAMS}
            for key in arguments.keys() - known:
                raise ValueError(f"{name} has no argument {key!r}. Nearest: {difflib.get_close_matches(key, known)}.")
            self._operators.append(kind(**{"auto_op_parallelism": False, **arguments}))

    def run(self, texts: list[dict[str, str]], columns: list[dict[str, Any]] | None) -> list[Any]:
        kept: dict[int, dict[str, Any]] = {index: {} for index in range(len(texts))}
        for each in self._operators:
            if isinstance(each, self._mapper):
                for field in texts[0]:
                    rows = self._apply(each, [{_INDEX: at, "text": texts[at][field]} for at in kept])
                    if [row[_INDEX] for row in rows] != list(kept):
                        raise ValueError(f"{each._name} adds or removes rows, which a mapper here must not.")
                    for row in rows:
                        texts[row[_INDEX]][field] = row["text"]
                continue
            rows = [
                {**(columns[at] if columns else {}), _INDEX: at, "text": "\n".join(texts[at].values())}
                | ({_STATISTICS: statistics} if statistics else {})
                for at, statistics in kept.items()
            ]
            kept = {row[_INDEX]: row.get(_STATISTICS) or {} for row in self._apply(each, rows)}
        return [(at, texts[at], statistics) for at, statistics in kept.items()]

    def _apply(self, operator: Any, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        from data_juicer.core.data import NestedDataset
        from datasets import Dataset

        processes = min(self._processes, len(rows) // _ROWS_PER_PROCESS)
        operator.num_proc = processes if processes > 1 else None
        return list(operator.run(NestedDataset(Dataset.from_list(rows))).to_list()) if rows else []


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever an operator prints goes to the log.
    sys.addaudithook(forbid_installs)
    session = None
    for line in sys.stdin:
        reply: dict[str, Any] = {"result": None}
        try:
            if session is None:
                session = Session(**json.loads(line))
            else:
                reply["result"] = session.run(**json.loads(line))
        except Exception as error:
            reply = {"error": str(error) or type(error).__name__}
        print(json.dumps(reply, default=str), file=replies, flush=True)


if __name__ == "__main__":
    main()
