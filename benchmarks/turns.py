"""What all sides of a race share: the job, the rewards and the stopwatch. It imports nothing of ding_llm."""

import json
import re
import resource
import sys
import time
import zlib
from pathlib import Path

import torch


class Turns:
    def __init__(self) -> None:
        job_file = Path(sys.argv[1])
        self.folder = job_file.parent
        self.job = json.loads(job_file.read_text())
        self.on_gpu = self.job["device"] == "cuda"
        self.tokens = 0
        self._began = float(sys.argv[2])  # The first step's time runs from the launch.
        self._steps = 0

    def now(self) -> float:
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.time()

    def reward(self, completions: list, completion_ids: list[list[int]], **columns: list) -> list[float]:
        """Whether each reply is right. Without answers it is a hash, so that every group has signal."""
        self.tokens += sum(map(len, completion_ids))
        if "answer" not in columns:
            return [zlib.crc32(str(ids).encode()) / 2**32 for ids in completion_ids]
        replies = zip(completions, completion_ids, columns["answer"], strict=True)
        return [
            is_right(reply[-1]["content"], ids[-1] in self.job["stop_ids"], answer) for reply, ids, answer in replies
        ]

    def end_step(self, model: torch.nn.Module | None = None, /, **figures: float) -> None:
        """Report all the time since the last turn began, then wait for the next."""
        seconds = self.now() - self._began
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        peak = torch.cuda.max_memory_allocated() if self.on_gpu else peak
        self._steps += 1
        if model is not None and self._steps % self.job.get("save_every", sys.maxsize) == 0:
            from safetensors.torch import save_file

            save_file(dict(model.named_parameters()), self.folder / "weights.safetensors")
        print(
            f"\n{json.dumps({'seconds': seconds, 'tokens': self.tokens, 'peak_gb': peak / 1e9, **figures})}", flush=True
        )
        sys.stdin.readline()
        self._began = time.time()
        self.tokens = 0


def is_right(reply: str, ended: bool, answer: int) -> float:
    """1 if the reply has ended and its last number is the answer, else 0."""
    numbers = re.findall(r"-?\d+(?:\.\d+)?", reply)
    return float(ended and bool(numbers) and float(numbers[-1]) == answer)
