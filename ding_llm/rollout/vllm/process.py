"""Runs vLLM in a process of its own. In ours it would patch torch, reseed it, and take the default process group."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ding_llm._core.child_process import ChildDiedError, ChildProcess

# Time for an orderly shutdown, which frees the shared memory of tensor-parallel workers.
_SHUTDOWN_S = 10
_LOG_LINES = 40


class VllmError(RuntimeError):
    """A call raised in vLLM's process, or ended it. The end of its log is in the notes."""


class VllmProcess(ChildProcess):
    """Makes the calls that main.py serves. One that fails or is interrupted closes it, as its state is then unknown."""

    def __init__(self, environment: Mapping[str, str], timeout_s: float) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="ding-llm-vllm-"))
        """For files that are passed to vLLM, and for its own temporary ones."""
        self._timeout_s = timeout_s
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        super().__init__(
            Path(__file__).with_name("main.py"),
            environment={**environment, "TMPDIR": str(self.folder)},
            output=None if "VLLM_LOGGING_LEVEL" in environment else self._log,
            folder=self.folder,
            grace_s=_SHUTDOWN_S,
        )

    def call(self, method: str, *args: Any) -> Any:
        error: Exception
        try:
            failure, result = self.request((method, args), self._timeout_s)
        except TimeoutError:
            error = TimeoutError(
                f"vLLM's `{method}` took over vllm.timeout_s={self._timeout_s:g}. If it is slow, raise that."
            )
        except ChildDiedError:
            error = VllmError(
                f"vLLM's process died in `{method}` with exit status {self.poll()}. "
                "Status -9 often means that the machine ran out of memory."
            )
        else:
            if not failure:
                return result
            error = VllmError(failure)
        error.add_note("\n".join(["The end of vLLM's log:", *self._log_lines()[-_LOG_LINES:]]))
        self.close()
        raise error

    def _log_lines(self) -> list[str]:
        self._log.seek(0)
        return self._log.read().decode(errors="replace").splitlines()
