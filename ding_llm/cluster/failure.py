"""An exception on its way from a Ray actor to the learner."""

import pickle
import traceback
from typing import NamedTuple

import cloudpickle

from ding_llm.errors import first_line


class Failure(NamedTuple):
    """An actor returns this in place of raising, so that the caller gets the error's own type and not Ray's wrapper."""

    pickled: bytes | None
    summary: str
    where: str
    trace: str

    @classmethod
    def of(cls, error: BaseException, where: str) -> "Failure":
        try:
            pickled = cloudpickle.dumps(error)
        except Exception:
            pickled = None
        summary = f"{type(error).__name__}: {first_line(error)}"
        trace = "".join(traceback.format_exception(error)).rstrip()
        return cls(pickled, summary, where, trace)

    def error(self) -> BaseException:
        """The exception, with the remote traceback as a note. One that does not survive pickling is a RuntimeError."""
        try:
            error: BaseException = pickle.loads(self.pickled or b"")
        except Exception:
            error = RuntimeError(self.summary)
        error.__notes__ = [f"In {self.where}:\n{self.trace}"]
        return error
