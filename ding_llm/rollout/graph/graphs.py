"""Records a step on the device once, to launch it again as a whole."""

from collections.abc import Callable
from typing import Protocol

import torch


class Graphs(Protocol):
    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        """Returns what replays the step. The step may run in here, and must have run once before."""


class CudaGraphs:
    """Captures CUDA graphs. They share their memory, as only one runs at a time and none leaves a result there."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._has_captured = False

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        main = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main)
        # This block restores the stream also when a capture fails.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            # A first run makes the stream's workspaces. The strict one is for start-up, as it affects all threads.
            if self._has_captured:
                step()
            else:
                _run_without_waiting(step)
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                step()
        main.wait_stream(self._stream)
        self._has_captured = True
        return graph.replay


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def _run_without_waiting(step: Callable[[], None]) -> None:
    """Runs a step, and raises if it waits for the device. Inside a capture, that would spoil the capture."""
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode(before)
