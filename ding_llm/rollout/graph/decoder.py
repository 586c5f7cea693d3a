"""The device's side of sampling: prefill, and bursts of decoding steps that a graph can hold."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ding_llm._core.log import Reminder
from ding_llm.model.gpu.paged_attention import addresses_of, paged_attention
from ding_llm.model.gpu.paged_states import PagedStates
from ding_llm.model.gpu.parts import describe, turn_off
from ding_llm.model.gpu.row_head import finished_logits, fp32_product
from ding_llm.model.gpu.tree_attention import TreePlan, attend_to_cache
from ding_llm.model.language_model import LanguageModel
from ding_llm.model.layers import LayerMode
from ding_llm.model.memory import PREFILL_TOKENS
from ding_llm.model.prefix_tree import PrefixTree
from ding_llm.model.recurrent import Recur
from ding_llm.model.upload import upload
from ding_llm.rollout.sampler import keep_likeliest, sample
from ding_llm.rollout.states import StateCache

from .batch import Burst, Sampled
from .graphs import Graphs
from .sampling_model import SamplingModel

BURST_STEPS = 16
"""Tokens decoded between two looks by the host. The GPU idles during each look."""
# A row stops on the device at this many of its stop ids. At any others, only the host ends it, after the burst.
DEVICE_STOP_IDS = 16


def bucket_of(rows: int) -> int:
    """The rows of the graph that serves this many. The rest are padding."""
    if rows > 64:
        return math.ceil(rows / 64) * 64
    return max(1 << (rows - 1).bit_length(), 2)  # The next power of two.


class Decoder:
    """Runs the model for the graph engine.

    A graph holds the addresses of its tensors, so a step reads and writes only those made here. It finds the cache,
    which may move, through `_addresses`.
    """

    def __init__(self, learner: LanguageModel, max_rows: int) -> None:
        self.learner = learner
        self.max_rows = max_rows
        self.mode = LayerMode()
        self._sampler = SamplingModel(learner, self.mode)
        self._make_graphs: Callable[[], Graphs] | None = None
        self._graphs: Graphs | None = None
        self._replays: dict[tuple[int, int], Callable[[], None]] = {}
        """By the rows, and by the width of the kept sets."""
        self._reminder = Reminder()

        rows = bucket_of(max_rows)
        zeros = partial(torch.zeros, device=learner.device)
        self._addresses = zeros(2 + len(learner.layers()), dtype=torch.int64)
        self._tokens = zeros(rows, dtype=torch.int64)
        self._lengths = zeros(rows, dtype=torch.int32)  # -1 for padding, and for a row that has ended.
        self._position_lags = zeros(rows, dtype=torch.int32)
        self._ends = zeros(rows, dtype=torch.int32)
        self._temperatures = zeros(rows, dtype=torch.float32)
        self._cuts = zeros((rows, 3), dtype=torch.float64)
        self._stop_ids = zeros((rows, DEVICE_STOP_IDS), dtype=torch.int64)
        self._step_index = zeros(1, dtype=torch.int64)
        self._uniforms = zeros((BURST_STEPS, rows), dtype=torch.float64)
        self._sampled = zeros((BURST_STEPS, rows), dtype=torch.int64)
        self._logprobs = zeros((BURST_STEPS, rows), dtype=torch.float32)
        self._kept: dict[int, Tensor] = {}
        """By width, [steps, rows, width]. Each is made when it is first needed."""
        self.states = StateCache(learner, max_sessions=max_rows) if learner.is_hybrid else None
        self._paged_states = PagedStates(self.states.blank, learner.device) if self.states else None
        self._state_indices = zeros(rows, dtype=torch.int32)

    def use_graphs(self, make_graphs: Callable[[], Graphs] | None) -> None:
        """Drops the graphs so far. With None, each step is launched from Python."""
        self._make_graphs = make_graphs
        self._graphs = None
        self._replays = {}

    def refresh(self) -> None:
        """Takes on the learner's weights, and any change to its modules."""
        if self._sampler.is_current():
            self._sampler.refresh()
        else:
            self.use_graphs(self._make_graphs)
            self._sampler = SamplingModel(self.learner, self.mode)

    def warm_up(self) -> None:
        """Prepares the largest bucket first: the compiler tunes for it, and smaller graphs fit into its memory."""
        rows = bucket_of(self.max_rows)
        self._pad_all_rows()
        self._step_for(rows, 0)()

    def prefill(
        self,
        request_ids: list[int],
        tree: PrefixTree,
        slots: np.ndarray,
        is_cached: np.ndarray,
        caches: Sequence[Tensor],
    ) -> None:
        """Reads new requests' tokens. `slots` has every node's, and some of them are filled already."""
        model = self._sampler.model
        device_slots = upload(slots, model.device, torch.int32)
        chunks: Iterable[tuple[np.ndarray, Recur | None]]
        if self.states:
            chunks = self.states.prefill(request_ids, tree, is_cached, rereads_last=False, size=PREFILL_TOKENS)
        else:
            chunks = zip(tree.chunks(np.flatnonzero(~is_cached), PREFILL_TOKENS), repeat(None))
        for chunk, recur in chunks:
            plan = TreePlan(tree, chunk, model.device)
            attend = partial(_store_and_attend, caches, plan, device_slots, model.tensor(slots[chunk]))
            with self._inference():
                model.read(tree, chunk, attend, recur)

    def decode(self, request_ids: list[int], burst: Burst, caches: Sequence[Tensor]) -> Sampled:
        """Samples a burst. A row ends on the device after its count of tokens, or after a stop token."""
        rows, steps = burst.uniforms.shape
        width = self._kept_width(burst.most_kept)
        step = self._step_for(bucket_of(rows), width)
        stop_ids = burst.stop_ids[:, :DEVICE_STOP_IDS]
        table = upload(np.ascontiguousarray(burst.table), self.learner.device, torch.int32)
        self._pad_all_rows()
        _fill(self._addresses, addresses_of(table, caches))
        _fill(self._tokens[:rows], burst.tokens)
        _fill(self._lengths[:rows], burst.lengths)
        _fill(self._position_lags[:rows], burst.position_lags)
        _fill(self._ends[:rows], burst.lengths + burst.counts)
        _fill(self._temperatures[:rows], burst.temperatures)
        _fill(self._uniforms[:steps, :rows], burst.uniforms.T)
        _fill(self._stop_ids.fill_(-1)[:rows, : stop_ids.shape[1]], stop_ids)
        if width:
            _fill(self._cuts[:rows], burst.cuts)
        if self.states and self._paged_states:
            _fill(self._paged_states.addresses, self._paged_states.addresses_of(self.states.layers))
            _fill(self._state_indices[:rows], self.states.indices(request_ids))
        for _ in range(steps):
            step()

        def by_row(results: Tensor) -> np.ndarray:
            return results[:steps, :rows].transpose(0, 1).cpu().numpy()

        return Sampled(by_row(self._sampled), by_row(self._logprobs), by_row(self._kept[width]) if width else None)

    def _kept_width(self, most_kept: int) -> int:
        """The width of the graph that serves sets of this size, whose buffer then exists. 0 cuts nothing off."""
        if not most_kept:
            return 0
        width = min(1 << (most_kept - 1).bit_length(), len(self.learner.module.get_output_embeddings().weight))
        if width not in self._kept:
            self._kept[width] = self._sampled.new_zeros((*self._sampled.shape, width), dtype=torch.int32)
        return width

    def _pad_all_rows(self) -> None:
        self._lengths.fill_(-1)
        self._step_index.zero_()

    def _step_for(self, rows: int, width: int) -> Callable[[], None]:
        """What runs one step for a bucket: its graph, which is captured on first use, or else `_step` itself."""
        if (rows, width) in self._replays:
            return self._replays[rows, width]
        step = partial(self._step, rows, width)
        if self._make_graphs is None:
            return step
        if self._sampler.has_hooks():
            self._reminder.warn("The model has forward hooks, which a CUDA graph would skip, so sampling is slower.")
            return step
        self._pad_all_rows()
        step()
        try:
            self._graphs = self._graphs or self._make_graphs()
            self._replays[rows, width] = self._graphs.capture(step)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # The step itself has just run.
            self.use_graphs(None)
            turn_off(self.learner, "CUDA graphs", describe(error))
        self._pad_all_rows()
        return self._replays.get((rows, width), step)

    def _step(self, rows: int, width: int) -> None:
        """Reads each row's last token and samples its next. It never waits for the device."""
        model = self._sampler.model
        head = self.learner.head
        assert head is not None
        linear = model.module.get_output_embeddings()
        index = self._step_index
        tokens, lengths = self._tokens[:rows], self._lengths[:rows]
        positions = (lengths - self._position_lags[:rows]).clamp(min=0)
        recur = None
        if self._paged_states:
            recur = partial(self._paged_states.step, torch.where(lengths >= 0, self._state_indices[:rows], -1))
        with self._inference():
            hidden = model.packed(tokens, positions, partial(paged_attention, self._addresses, lengths), recur)
        with torch.no_grad():
            product = fp32_product(hidden.to(model.compute_dtype), linear.weight.to(model.compute_dtype).T)
            bias = None if linear.bias is None else linear.bias.detach()
            # Copies, as compiled code tells views apart.
            temperatures = self._temperatures[:rows].clone()
            uniforms = self._uniforms.index_select(0, index)[0, :rows].clone()
            finish = bias, head.scale, head.cap
            if width:
                logits = finished_logits(product, *finish)
                product, kept = keep_likeliest(logits, temperatures[:, None], self._cuts[:rows], width)
                self._kept[width][:, :rows].index_copy_(0, index, kept[None].int())
                finish = None, 1.0, None
            sampled, logprobs = self._sampling_function()(product, *finish, temperatures, uniforms)

        self._sampled[:, :rows].index_copy_(0, index, sampled[None])
        self._logprobs[:, :rows].index_copy_(0, index, logprobs[None])
        tokens.copy_(sampled)
        stops = (sampled[:, None] == self._stop_ids[:rows]).any(1)
        goes_on = (lengths >= 0) & (lengths + 1 < self._ends[:rows]) & ~stops
        lengths.copy_(torch.where(goes_on, lengths + 1, -1))
        index.add_(1)

    def _sampling_function(self) -> Callable[..., tuple[Tensor, Tensor]]:
        if not self.mode.compiled:
            return _sample_tokens
        from ding_llm.model.gpu.compiled import call_compiled

        return partial(call_compiled, _sample_tokens)

    @contextmanager
    def _inference(self) -> Iterator[None]:
        """No gradient, and autocast without its cache of converted weights, which is gone when a graph is replayed."""
        in_bf16 = self.learner.compute_dtype == torch.bfloat16
        with torch.no_grad(), torch.autocast(self.learner.device.type, torch.bfloat16, in_bf16, cache_enabled=False):
            yield


def _sample_tokens(
    product: Tensor, bias: Tensor | None, scale: float, cap: float | None, temperatures: Tensor, uniforms: Tensor
) -> tuple[Tensor, Tensor]:
    return sample(finished_logits(product, bias, scale, cap), temperatures[:, None], uniforms[:, None], True)


def _store_and_attend(
    caches: Sequence[Tensor],
    plan: TreePlan,
    slots: Tensor,
    own_slots: Tensor,
    layer: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *settings: Any,
) -> Tensor:
    caches[layer].index_copy_(0, own_slots, torch.stack([key, value], 1))
    return attend_to_cache(plan, query, caches[layer], slots, *settings)


def _fill(target: Tensor, values: Any) -> None:
    target.copy_(upload(np.ascontiguousarray(values), target.device, target.dtype))
