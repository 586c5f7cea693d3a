"""The running requests as arrays, so that the host's work for a burst has no loop over rows or tokens.

Only the rows with stop strings, a thinking budget or kept sets are looked at one by one.
"""

from typing import NamedTuple

import numpy as np

from ding_llm.rollout.jobs import NOT_FINITE, Job


class Burst(NamedTuple):
    """What the device needs to decode a few tokens in each row."""

    tokens: np.ndarray
    """Each row's last token, which the model has yet to read."""
    lengths: np.ndarray
    """The tokens before it, which are in the cache."""
    position_lags: np.ndarray
    """How far its rotary position is behind that number, as an image may take fewer positions than tokens."""
    counts: np.ndarray
    """The tokens to sample."""
    table: np.ndarray
    """[rows, positions]: the slots, also those of the tokens to come."""
    temperatures: np.ndarray
    uniforms: np.ndarray
    """[rows, steps]"""
    stop_ids: np.ndarray
    """[rows, any], padded with -1."""
    cuts: np.ndarray
    """[rows, 3], for `keep_likeliest`."""

    @property
    def most_kept(self) -> int:
        return int(self.cuts[:, 1].max())


class Sampled(NamedTuple):
    """A burst's results [rows, steps]. Past a row's count, or its stop token, they mean nothing."""

    tokens: np.ndarray
    logprobs: np.ndarray
    kept: np.ndarray | None
    """[rows, steps, any]: the kept ids, padded with -1. None if no row cuts any off."""


class Batch:
    """Each job keeps one row of the arrays until it leaves. Only then are its tokens added to its completion."""

    def __init__(self, max_rows: int) -> None:
        self.jobs: dict[int, Job] = {}
        """By request id, the oldest first."""
        self._rows: dict[int, int] = {}
        self._watched: dict[int, list[int]] = {}
        """By request id, the whole reply so far of each job that may end early."""
        self._free_rows = list(reversed(range(max_rows)))
        self._last, self._lengths, self._sampled, self._limits, self._position_lags = np.zeros((5, max_rows), np.int64)
        self._temperatures = np.zeros(max_rows, np.float32)
        self._cuts = np.zeros((max_rows, 3))
        self._may_end_early, self._reports_kept = np.zeros((2, max_rows), bool)
        self._stop_ids = np.zeros((max_rows, 0), np.int64)
        self._slots = np.zeros((max_rows, 0), np.int32)
        self._tokens = np.zeros((max_rows, 0), np.int32)
        self._logprobs = np.zeros((max_rows, 0), np.float32)
        self._uniforms = np.zeros((max_rows, 0), np.float64)

    def __len__(self) -> int:
        return len(self.jobs)

    def add(self, job: Job, last_token: int, slots: np.ndarray, position: int) -> None:
        """Gives a job a row. `slots` hold all of its tokens but the last, which has this rotary position."""
        request = job.request
        limit = job.remaining
        self._slots = _widened(self._slots, len(slots) + limit)
        self._stop_ids = _widened(self._stop_ids, len(request.stop_ids), fill=-1)
        self._tokens = _widened(self._tokens, limit)
        self._logprobs = _widened(self._logprobs, limit)
        self._uniforms = _widened(self._uniforms, limit)

        row = self._free_rows.pop()
        self._last[row] = last_token
        self._lengths[row] = len(slots)
        self._position_lags[row] = len(slots) - position
        self._sampled[row] = 0
        self._limits[row] = limit
        self._temperatures[row] = request.temperature
        self._cuts[row] = job.cuts
        self._may_end_early[row] = request.may_end_early
        self._reports_kept[row] = job.reports_kept
        self._slots[row, : len(slots)] = slots
        self._stop_ids[row] = -1
        self._stop_ids[row, : len(request.stop_ids)] = list(request.stop_ids)
        # A reply's n-th token takes its seed's n-th number, however often the job has left and come back.
        self._uniforms[row, :limit] = np.random.default_rng(request.seed).random(job.max_new_tokens)[-limit:]
        self._rows[job.completion.request_id] = row
        self.jobs[job.completion.request_id] = job
        if request.may_end_early:
            self._watched[job.completion.request_id] = list(job.completion.tokens)

    def remove(self, request_id: int, version: int) -> tuple[Job, np.ndarray]:
        """Returns the job with its completion up to date, and the slots of all its tokens but the last."""
        job, row = self.jobs.pop(request_id), self._rows.pop(request_id)
        count = self._sampled[row]
        job.completion.tokens += self._tokens[row, :count].tolist()
        job.completion.logprobs += self._logprobs[row, :count].tolist()
        job.completion.versions += [version] * count
        self._free_rows.append(row)
        self._watched.pop(request_id, None)
        return job, self._slots[row, : self._lengths[row]]

    def slots_in_use(self) -> np.ndarray:
        rows = self._active()
        lengths = self._lengths[rows]
        table = self._slots[rows, : lengths.max(initial=0)]
        return table[np.arange(table.shape[1]) < lengths[:, None]]

    def next_counts(self, steps: int) -> np.ndarray:
        """How many tokens each row samples in a burst of this many steps."""
        rows = self._active()
        return np.minimum(self._limits[rows] - self._sampled[rows], steps)

    def burst(self, counts: np.ndarray, new_slots: np.ndarray) -> Burst:
        """Lays out a burst in which each row samples its count of tokens, into `new_slots`."""
        rows = self._active()
        steps = np.arange(counts.max())
        lengths = self._lengths[rows]
        index, step = np.nonzero(steps < counts[:, None])
        self._slots[rows[index], lengths[index] + step] = new_slots
        uniforms = np.zeros((len(rows), len(steps)))
        uniforms[index, step] = self._uniforms[rows[index], self._sampled[rows[index]] + step]
        table = self._slots[rows, : (lengths + counts).max()]
        settings = self._temperatures[rows], uniforms, self._stop_ids[rows], self._cuts[rows]
        return Burst(self._last[rows], lengths, self._position_lags[rows], counts, table, *settings)

    def record(self, counts: np.ndarray, sampled: Sampled) -> dict[int, str]:
        """Takes a burst's results up to where each row's reply ends. Returns who finished, and why."""
        tokens, logprobs, kept = sampled
        rows = self._active()
        request_ids = list(self._rows)
        steps = np.arange(tokens.shape[1])
        stops = (tokens[:, :, None] == self._stop_ids[rows, None, :]).any(2) & (steps < counts[:, None])
        stopped = stops.any(1)
        counts = np.where(stopped, stops.argmax(1) + 1, counts)
        for place in np.flatnonzero(self._may_end_early[rows]):
            count = self._count_to_early_end(request_ids[place], tokens[place, : counts[place]])
            if count is not None:
                counts[place], stopped[place] = count, True
        index, step = np.nonzero(steps < counts[:, None])
        if not np.isfinite(logprobs[index, step]).all():
            raise FloatingPointError(NOT_FINITE)
        cells = rows[index], self._sampled[rows[index]] + step
        self._tokens[cells], self._logprobs[cells] = tokens[index, step], logprobs[index, step]
        self._last[rows] = tokens[np.arange(len(rows)), counts - 1]
        self._lengths[rows] += counts
        self._sampled[rows] += counts
        if kept is not None:
            for place in np.flatnonzero(self._reports_kept[rows]):
                self.jobs[request_ids[place]].completion.add_kept(kept[place, : counts[place]])
        finished = np.flatnonzero(stopped | (self._sampled[rows] == self._limits[rows]))
        return {request_ids[place]: "stop" if stopped[place] else "length" for place in finished}

    def _count_to_early_end(self, request_id: int, new_tokens: np.ndarray) -> int | None:
        """How many of a row's new tokens belong to its reply, if a stop string or its thinking budget ends that."""
        reply = self._watched[request_id]
        checked = len(reply)
        reply += new_tokens.tolist()
        end = self.jobs[request_id].request.early_end(reply, checked)
        return None if end is None else end - checked

    def _active(self) -> np.ndarray:
        return np.fromiter(self._rows.values(), np.int64, len(self._rows))


def _widened(array: np.ndarray, width: int, fill: int = 0) -> np.ndarray:
    """The array with at least `width` columns. It grows with room to spare."""
    if width <= array.shape[1]:
        return array
    return np.pad(array, ((0, 0), (0, width + width // 4 - array.shape[1])), constant_values=fill)
