"""The clock and the reward that all sides share. It imports nothing of ding_llm."""

import resource
import time
import zlib
from typing import Any

import torch

from .events import Events


class Stopwatch:
    """Sampling runs from the start of a step to its reward. Training is the rest, with the optimizer."""

    def __init__(self, device: str, events: Events) -> None:
        self._on_gpu = device == "cuda"
        self._events = events
        self._reply_tokens = 0
        self._started = self._sampled = self._now()

    def start(self) -> None:
        self._reply_tokens = 0
        self._started = self._now()

    def reward(self, completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        """A hash of the reply, so that every group has a gradient and no row is skipped."""
        self._sampled = self._now()
        self._reply_tokens += sum(len(ids) for ids in completion_ids)
        return [zlib.crc32(str(list(ids)).encode()) / 2**32 for ids in completion_ids]

    def end_step(self, trained_rows: int, all_tokens: int, **figures: float) -> None:
        """Report the step. `all_tokens` counts every row's prompt and reply."""
        ended = self._now()
        self._events.write(
            "step",
            step_s=ended - self._started,
            sampling_s=self._sampled - self._started,
            training_s=ended - self._sampled,
            trained_rows=trained_rows,
            prompt_tokens=all_tokens - self._reply_tokens,
            reply_tokens=self._reply_tokens,
            **self._peak_memory(),
            **figures,
        )

    def _now(self) -> float:
        if self._on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def _peak_memory(self) -> dict[str, int]:
        if self._on_gpu:
            return {"peak_bytes": torch.cuda.max_memory_allocated(), "reserved_bytes": torch.cuda.max_memory_reserved()}
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        return {"peak_bytes": resident, "reserved_bytes": resident}


def weight_dtypes(model: torch.nn.Module) -> str:
    return ", ".join(sorted({str(weight.dtype).removeprefix("torch.") for weight in model.parameters()}))
