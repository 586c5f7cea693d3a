"""Runs Data-Juicer in a child process. In ours it would install packages, and change logging and `datasets`."""

import json
import os
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml

from ding_llm._core.child_process import ChildDiedError, ChildProcess
from ding_llm._core.dry_run import stop_if_dry_run
from ding_llm._core.text_file import read_text
from ding_llm.errors import InputError, first_line, install_command

_TIMEOUT_HOURS = 6
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}


class DataJuicer:
    """A session with fixed operators, given as [{name: arguments}]. A config file's `process` list replaces them."""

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
            or not all(isinstance(operator, dict) and len(operator) == 1 for operator in operators)
        ):
            raise InputError(
                "Data-Juicer needs operators, as [{name: arguments}], or a config_path with them under `process`."
            )
        if processes < 1:
            raise InputError("Data-Juicer needs at least 1 process.")
        if find_spec("data_juicer") is None:
            raise InputError(f"Data-Juicer is not installed. Run: {install_command('data-juicer')}")
        stop_if_dry_run()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        program = Path(__file__).with_name("data_juicer_worker.py")
        self._process = ChildProcess(program, environment=os.environ | _QUIET, output=self._log)
        try:
            self._ask({"operators": operators, "processes": processes, "edits_allowed": edits_allowed})
        except BaseException:
            self.close()
            raise

    def run(
        self, texts: list[dict[str, str]], columns: list[dict[str, Any]] | None = None, images: list[str] | None = None
    ) -> list[tuple[int, dict[str, str], dict[str, Any]]]:
        """For each row that is kept: its index, its texts, and its statistics.

        A mapper edits each of a row's texts. A filter sees them joined, as `text`, beside the row's `columns`.
        Rows that differ in their `images`, which are digests, are no duplicates.
        """
        return list(self._ask({"texts": texts, "columns": columns, "images": images})) if texts else []

    def close(self) -> None:
        self._process.close()
        self._log.close()

    def _ask(self, request: dict[str, Any]) -> Any:
        if self._process.closed:
            raise RuntimeError("This Data-Juicer session is closed.")
        try:
            reply = json.loads(self._process.request(json.dumps(request), _TIMEOUT_HOURS * 3600))
        except (ChildDiedError, TimeoutError):
            self._log.seek(0)
            tail = self._log.read()[-600:].decode(errors="replace").strip()
            raise RuntimeError(f"Data-Juicer's process ended, or ran for over {_TIMEOUT_HOURS} hours: {tail}") from None
        if "error" in reply:
            raise InputError(f"Data-Juicer: {first_line(ValueError(reply['error']))}")
        return reply["result"]
