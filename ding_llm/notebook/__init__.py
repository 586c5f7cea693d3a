"""What differs in a Jupyter kernel: cells are run again, and a run outlasts errors and rebuilt chains."""

from .host import detached, kernel_host
from .session import RunWriter, Session

__all__ = ["RunWriter", "Session", "detached", "kernel_host"]
