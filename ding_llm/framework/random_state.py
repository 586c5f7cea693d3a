"""The global random streams. Ours are seeded for each use, but users' code may draw from these."""

import random
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np


def capture() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    torch = sys.modules.get("torch")
    return {
        "python": (version, np.array(words, np.uint32), gauss),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state() if torch else None,
        "cuda": torch.cuda.get_rng_state() if torch and torch.cuda.is_initialized() else None,
    }


def restore(state: Mapping[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(state["numpy"])
    if (torch := sys.modules.get("torch")) and state["torch"] is not None:
        torch.set_rng_state(state["torch"])
        if state["cuda"] is not None and torch.cuda.is_available():
            torch.cuda.set_rng_state(state["cuda"])
