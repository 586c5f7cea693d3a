"""What both sides of the step benchmark share: the job, the reward and the stopwatch."""

import json
import resource
import sys
import time
import zlib
from pathlib import Path


class Turns:
    def __init__(self) -> None:
        self.job = json.loads(Path(sys.argv[1]).read_text())
        self._began = time.perf_counter()
        self._tokens = 0

    def reward(self, completion_ids: list[list[int]], **kwargs: object) -> list[float]:
        """A hash, so that every group has signal and no row is skipped."""
        self._tokens += sum(map(len, completion_ids))
        return [zlib.crc32(str(ids).encode()) / 2**32 for ids in completion_ids]

    def end_step(self) -> None:
        """Report all the time since the last turn began, then wait for the next."""
        seconds = time.perf_counter() - self._began
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        report = {"seconds": round(seconds, 2), "tokens": self._tokens, "peak_gb": round(peak / 1e9, 2)}
        print(f"\n{json.dumps(report)}", flush=True)
        sys.stdin.readline()
        self._began, self._tokens = time.perf_counter(), 0
