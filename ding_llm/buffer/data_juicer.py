"""Data-Juicer in a child process. In ours it would install packages, and change logging and `datasets` for everyone."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import weakref
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml

from ding_llm._core.text_file import read_text
from ding_llm.errors import InputError, first_line, install_command

_TIMEOUT_SECONDS = 6 * 3600


class DataJuicer:
    """`operators` are [{name: arguments}]. A config file's `process` list takes their place."""

    def __init__(
        self, operators: list[dict[str, Any]] | None, config_path: str | None, processes: int, edits_allowed: bool
    ) -> None:
        if config_path:
            try:
                document = yaml.safe_load(read_text(config_path, "Data-Juicer config"))
            except yaml.YAMLError as error:
                raise InputError(f"{config_path}: not valid YAML: {' '.join(str(error).split())[:200]}") from None
            operators = document.get("process") if isinstance(document, dict) else None
        if (
            not operators
            or not isinstance(operators, list)
            or not all(isinstance(each, dict) and len(each) == 1 for each in operators)
        ):
            raise InputError(
                "Data-Juicer needs operators, as [{name: arguments}], or a config_path with them under `process`."
            )
        if processes < 1:
            raise InputError("Data-Juicer needs at least 1 process.")
        if find_spec("data_juicer") is None:
            raise InputError(f"Data-Juicer is not installed. Run: {install_command('data-juicer')}")
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        quiet = {
            "RAY_USAGE_STATS_ENABLED": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
        }
        # -P: this folder has modules named like those of the standard library.
        command = [sys.executable, "-P", str(Path(__file__).with_name("data_juicer_worker.py"))]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        # In a group of its own, so that it outlasts a Ctrl-C for the rest of the step.
        self._process = subprocess.Popen(command, env=os.environ | quiet, text=True, process_group=0, **pipes)
        self.close = weakref.finalize(self, _end, self._process, self._log)
        try:
            self._ask({"operators": operators, "processes": processes, "edits_allowed": edits_allowed})
        except BaseException:
            self.close()
            raise

    def run(
        self, texts: list[dict[str, str]], columns: list[dict[str, Any]] | None = None
    ) -> list[tuple[int, dict[str, str], dict[str, Any]]]:
        """For each row that is kept: its index, its texts, and its statistics.

        A mapper edits each of a row's texts. A filter sees them joined, as `text`, beside the row's `columns`.
        """
        return list(self._ask({"texts": texts, "columns": columns})) if texts else []

    def _ask(self, request: dict[str, Any]) -> Any:
        process = self._process
        if not self.close.alive:
            raise RuntimeError("This Data-Juicer session is closed.")
        assert process.stdin and process.stdout
        watchdog = threading.Timer(_TIMEOUT_SECONDS, process.kill)
        watchdog.daemon = True
        watchdog.start()
        try:
            print(json.dumps(request), file=process.stdin, flush=True)
            line = process.stdout.readline()
        except BrokenPipeError:
            line = ""
        except BaseException:
            self.close()  # Its answer would be taken for that of the next request.
            raise
        finally:
            watchdog.cancel()
        if not line:
            self._log.seek(0)
            tail = self._log.read()[-600:].decode(errors="replace").strip()
            raise RuntimeError(f"Data-Juicer's process ended, or ran for over {_TIMEOUT_SECONDS // 3600} hours: {tail}")
        reply = json.loads(line)
        if "error" in reply:
            raise InputError(f"Data-Juicer: {first_line(ValueError(reply['error']))}")
        return reply["result"]


def _end(process: subprocess.Popen[str], log: Any) -> None:
    process.kill()
    process.communicate()
    log.close()
