"""Builds a C file for this CPU. That takes a third of a second, so nothing is kept on disk to go stale."""

import ctypes
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ding_llm._core.log import logger
from ding_llm.errors import first_line

_INSTRUCTIONS = {16: ["-mavx512f", "-mavx512vl", "-mavx512dq", "-mprefer-vector-width=512"], 8: ["-mavx2"]}
_FLAGS = [
    "-O2",
    "-mfma",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-strict-aliasing",
    "-shared",
    "-fPIC",
    "-fopenmp",
    f"-I{Path(__file__).parent}",
]
# No OpenMP library is linked, so torch's is used. A second one's threads would fight it for the cores.
_LIBRARIES = ["-nodefaultlibs", "-lmvec", "-lm", "-lc"]
_TIMEOUT_S = 60


def vector_lanes() -> int:
    """The floats in a register, or 0 where nothing is built."""
    lanes = {"AVX512": 16, "AVX2": 8}.get(torch.backends.cpu.get_cpu_capability(), 0)
    return lanes if sys.platform == "linux" else 0


def struct(**fields: Any) -> Any:
    """The ctypes class of a C struct with these fields, in this order."""
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


@cache
def build(source: Path, **macros: int) -> ctypes.CDLL | None:
    """Compiles and loads a C file, or warns and returns None. `macros` must have `LANES`."""
    flags = [*_FLAGS, *_INSTRUCTIONS[macros["LANES"]], *(f"-D{name}={value}" for name, value in macros.items())]
    try:
        with tempfile.TemporaryDirectory(prefix="ding-llm-") as folder:
            command = ["gcc", *flags, str(source), "-o", f"{folder}/built.so", *_LIBRARIES]
            subprocess.run(command, check=True, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_S)
            return ctypes.CDLL(f"{folder}/built.so")
    except (OSError, subprocess.SubprocessError) as error:
        cause = first_line(OSError(error.stderr) if isinstance(error, subprocess.CalledProcessError) else error)
        logger.warning(
            "Cannot build %s (%s), so work on this CPU is slower. It needs gcc, and a TMPDIR that allows programs.",
            source.name,
            cause,
        )
        return None
