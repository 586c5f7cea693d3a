"""The task's host in a kernel."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ding_llm._core import signals
from ding_llm._core.log import logger
from ding_llm._core.names import name_of
from ding_llm.config import Config
from ding_llm.framework.halves import Step
from ding_llm.framework.host import Host
from ding_llm.framework.registry import kind_of

from .cells import Cell, place_of, running_cell
from .session import Session


class KernelHost(Host):
    is_interactive = True

    def __init__(self) -> None:
        self.session: Session | None = None
        """The run that `ding_init` last began."""

    def session_for(self, cfg: Config) -> Session:
        """The run under way if `cfg` belongs to it, or else a new one."""
        if not (self.session and self.session.adopt(cfg)):
            self.session = Session(cfg)
        return self.session

    def has_written(self, folder: Path, names: Iterable[str]) -> bool:
        """Whether the run has any of `names` there, so that a middleware which writes them is a rebuilt one."""
        if self.session is None or not self.session.owns(folder):
            return False
        return any((folder / name).exists() for name in names)

    def origin(self) -> Cell | None:
        return running_cell()

    def place(self, origins: Sequence[Any]) -> slice:
        return place_of(running_cell(), origins)

    def on_use(self, step: Step, replaced: Sequence[Step], others: Sequence[Step]) -> None:
        if replaced:
            logger.info("This cell replaces what it added before: %s.", ", ".join(map(name_of, replaced)))
        elif running_cell() and kind_of(step) in map(kind_of, others):
            logger.warning("The chain now has more than one %s. To swap one instead, use task.replace.", name_of(step))

    def on_failed_step(self, step: int, is_undone: bool) -> None:
        if is_undone:
            logger.info("Step %d is undone. The next task.run begins with it.", step)
        else:
            logger.warning("Step %d stopped after its training, so it counts. The logs may lack it.", step)

    @contextmanager
    def around_run(self, chain: Sequence[Step]) -> Iterator[None]:
        session = self.session
        takes_part = session is not None and session.before_run(chain)
        with signals.deferred():
            try:
                yield
            finally:
                if session and takes_part:
                    session.after_run(chain)


kernel_host = KernelHost()


@contextmanager
def detached() -> Iterator[None]:
    """Run chains that the notebook's run takes no notice of, such as the doctor's trial."""
    session = kernel_host.session
    kernel_host.session = None
    try:
        yield
    finally:
        kernel_host.session = session
