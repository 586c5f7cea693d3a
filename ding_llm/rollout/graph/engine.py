"""Schedules requests onto the rows of a `Decoder`, within the cache's budget."""

import itertools
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from ding_llm._core.log import Reminder
from ding_llm.errors import InputError
from ding_llm.model.memory import USABLE_SHARE, free_bytes, growing_slot_bytes, sampling_bytes
from ding_llm.model.prefix_tree import PrefixTree
from ding_llm.model.shapes import Shapes
from ding_llm.rollout.engine import Completion, Request
from ding_llm.rollout.jobs import Job

from .batch import Batch
from .cache import PagedCache
from .decoder import BURST_STEPS, DEVICE_STOP_IDS, Decoder


class GraphEngine:
    """An `Engine`. A row's last token is always unread, so new and old rows look alike and prefill needs no logits.

    When the cache is full, idle sessions lose their part first. Then the newest rows wait, and are read again later.
    `cache_tokens` limits the cache; by default, the free memory does.
    """

    def __init__(
        self, decoder: Decoder, context_tokens: int | None, version: int = 0, cache_tokens: int | None = None
    ) -> None:
        self._decoder = decoder
        self._model = decoder.learner
        self._states = decoder.states
        self._shapes = Shapes.of(decoder.learner.config)
        self._context_tokens = context_tokens
        self._version = version
        self._cache_tokens = cache_tokens
        self._ids = itertools.count()
        self._waiting: dict[int, Job] = {}
        self._batch = Batch(decoder.max_rows)
        self._sessions: set[int] = set()
        self._cache: PagedCache | None = None
        self._is_full = False
        self._reminder = Reminder()

    def submit(self, request: Request) -> int:
        request_id = next(self._ids)
        vocabulary = len(self._model.module.get_input_embeddings().weight)
        job = Job.of(request, request_id, self._context_tokens, vocabulary)
        if request.images:
            self._model.require_vision()
        if job.prompt[-1] < 0:  # The last token is read as a sampled one is.
            raise InputError("A prompt ends on an image's placeholder. Add the text that follows the image.")
        if request.is_continuation:
            self._waiting = {request_id: job} | self._waiting
        else:
            self._waiting[request_id] = job
        return request_id

    def step(self) -> list[Completion]:
        if not self.pending():
            return []
        cache = self._cache or self._wake()
        try:
            self._admit(cache)
            return self._decode(cache)
        except torch.OutOfMemoryError:  # Something else has taken memory since the budget was set.
            budget = cache.capacity * 3 // 4
        except BaseException:
            self.sleep()  # The cache may be half written.
            raise
        del cache  # Only out here is it free of the error's traceback.
        self.sleep()
        self._wake().budget = budget
        self._reminder.warn("Out of memory in sampling. It goes on with a cache of %d tokens.", budget)
        return []

    def abort(self, request_id: int) -> Completion | None:
        if request_id in self._batch.jobs:
            return self._finish(request_id, "abort")
        job = self._waiting.pop(request_id, None)
        if job is None:
            return None
        job.completion.finish_reason = "abort"
        self._sleep_if_idle()
        return job.completion

    def release(self, session: int) -> None:
        self._sessions.discard(session)
        if self._cache is not None:
            self._cache.forget(("session", session))
        if self._states:
            self._states.release(session)
        self._sleep_if_idle()

    def pending(self) -> int:
        return len(self._waiting) + len(self._batch)

    def update_weights(self, version: int, weights: Mapping[str, Tensor] | None = None) -> None:
        # Unfinished sequences are read again, so nothing that the old weights computed is used.
        self.sleep()
        if weights is not None:
            self._model.module.load_state_dict(weights)
        self._version = version

    def sleep(self) -> None:
        """Frees the cache. Unfinished requests keep their tokens, and the graphs stay."""
        self._send_back(list(self._batch.jobs))
        self._cache = None
        if self._states:
            self._states.clear()
        self._is_full = False

    def close(self) -> None:
        self.sleep()
        self._waiting.clear()
        self._sessions.clear()

    def _wake(self) -> PagedCache:
        """Takes on the learner's weights, and makes a cache with a budget for the memory that is free now."""
        self._decoder.refresh()
        dtype, device = self._model.compute_dtype, self._model.device
        room = USABLE_SHARE * free_bytes(device) - sampling_bytes(self._shapes, dtype, self._decoder.max_rows)
        slot = growing_slot_bytes(self._shapes, dtype)
        budget = self._cache_tokens or int(max(room, free_bytes(device) / 4) / slot)
        self._cache = PagedCache(self._shapes, dtype, device, budget)
        return self._cache

    def _admit(self, cache: PagedCache) -> None:
        """Starts waiting requests. That costs a pass through the model, so a long queue waits for several rows."""
        room = self._decoder.max_rows - len(self._batch)
        if self._is_full or room < min(len(self._waiting), self._decoder.max_rows // 4):
            return
        jobs = list(itertools.islice(self._waiting.values(), room))
        while jobs and not self._try_to_start(jobs, cache):
            if len(jobs) == 1 and not self._batch:
                raise InputError(
                    f"A sequence of {len(jobs[0].sequence())} tokens does not fit the {cache.budget} that the free "
                    "memory can cache. Lower rollout.max_new_tokens, or free memory with lora.rank and "
                    "model.frozen_dtype."
                )
            jobs = jobs[: len(jobs) // 2]
            self._is_full = True

    def _try_to_start(self, jobs: list[Job], cache: PagedCache) -> bool:
        """Reads the jobs' tokens and gives each a row, if the cache also has room for the next burst."""
        sequences = [job.sequence() for job in jobs]
        inputs = [sequence[:-1] for sequence in sequences]
        tree = PrefixTree(inputs)
        slots = np.full(len(tree), -1)
        for path, known in zip(tree.paths, cache.lookup(inputs), strict=True):
            slots[path[: len(known)]] = known
        is_cached = slots >= 0
        unread = np.flatnonzero(~is_cached)
        burst = self._batch.next_counts(BURST_STEPS).sum() + sum(min(job.remaining, BURST_STEPS) for job in jobs)
        reused = slots[is_cached]
        if not cache.reserve(len(unread) + burst, lambda: np.concatenate([self._batch.slots_in_use(), reused])):
            return False
        slots[unread] = cache.take(len(unread))
        request_ids = [job.completion.request_id for job in jobs]
        self._decoder.prefill(request_ids, tree, slots, is_cached, cache.layers)
        for request_id, job, sequence, path in zip(request_ids, jobs, sequences, tree.paths, strict=True):
            self._batch.add(job, sequence[-1], slots[path], self._model.next_position(sequence[:-1]))
            del self._waiting[request_id]
            cache.remember(("row", request_id), sequence[:-1], slots[path])
        return True

    def _decode(self, cache: PagedCache) -> list[Completion]:
        """Runs one burst. If the cache has no room for it, the newest rows go back to the queue first."""
        batch = self._batch
        while not cache.reserve(batch.next_counts(BURST_STEPS).sum(), batch.slots_in_use):
            self._send_back(list(batch.jobs)[-max(len(batch) // 8, 1) :])
            self._is_full = bool(batch)
        if not batch:
            return []
        counts = batch.next_counts(BURST_STEPS)
        burst = batch.burst(counts, cache.take(counts.sum()))
        sampled = self._decoder.decode(list(batch.jobs), burst, cache.layers)
        finished = batch.record(counts, sampled)
        return [self._finish(request_id, reason) for request_id, reason in finished.items()]

    def _finish(self, request_id: int, reason: str) -> Completion:
        assert self._cache is not None
        job, slots = self._batch.remove(request_id, self._version)
        job.completion.finish_reason = reason
        session = job.request.session
        if session is not None:
            self._sessions.add(session)
            self._cache.remember(("session", session), job.sequence()[:-1], slots)
            if self._states:
                # Where only the host sees a reply's end, the device may have gone on.
                ran_on = job.request.may_end_early or len(job.request.stop_ids) > DEVICE_STOP_IDS
                self._states.keep(request_id, session, None if ran_on else job.sequence()[:-1])
        self._forget_row(request_id)
        self._is_full = False
        self._sleep_if_idle()
        return job.completion

    def _send_back(self, request_ids: list[int]) -> None:
        """Moves running jobs to the front of the queue."""
        jobs = {request_id: self._batch.remove(request_id, self._version)[0] for request_id in request_ids}
        self._waiting = jobs | self._waiting
        for request_id in request_ids:
            self._forget_row(request_id)

    def _forget_row(self, request_id: int) -> None:
        assert self._cache is not None
        self._cache.forget(("row", request_id))
        if self._states:
            self._states.remove(request_id)

    def _sleep_if_idle(self) -> None:
        if not self.pending() and not self._sessions:
            self.sleep()
