"""What the program runs in: a script, or a notebook's kernel."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

from ding_llm._core.kernel import in_kernel
from ding_llm._core.log import logger

from .halves import Step


class Host:
    """A script, in which each line runs once. `ding_llm.notebook` has the subclass for a kernel."""

    is_interactive = False
    """Whether the process goes on after an error, so that a failed step is undone and made again."""

    def origin(self) -> Any:
        """Where the user's code is that is running now, such as a cell."""
        return None

    def place(self, origins: Sequence[Any]) -> slice:
        """Where a new item goes among those that came from `origins`. It replaces the items in the slice."""
        return slice(len(origins), len(origins))

    def on_use(self, step: Step, replaced: Sequence[Step], others: Sequence[Step]) -> None:
        """Called after `task.use`. `others` are the steps of other origins."""

    def on_failed_step(self, step: int, is_undone: bool) -> None:
        """Called after an error in a step that could be undone until it changed the weights."""
        if not is_undone:
            logger.warning("Step %d stopped after its update, so a resumed run starts from the last checkpoint.", step)

    def around_run(self, chain: Sequence[Step]) -> AbstractContextManager[Any]:
        """Entered by `task.run`, before the hooks of the middleware."""
        return nullcontext()


def current_host() -> Host:
    if not in_kernel():
        return Host()
    host: Host = import_module("ding_llm.notebook").kernel_host
    return host
