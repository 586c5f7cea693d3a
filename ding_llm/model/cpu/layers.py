"""Samples through layers.c. With few rows, torch's products wait for memory, and all else for Python."""

from collections.abc import Sequence
from ctypes import byref, c_float, c_long, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ding_llm._core.log import logger
from ding_llm.model.fused_layers import FusedLayer, FusedLayers
from ding_llm.model.language_model import LanguageModel
from ding_llm.model.prefix_tree import PrefixTree
from ding_llm.model.probe import agree, trial_tokens
from ding_llm.model.tree_attention import tree_attend

from .c_build import build, struct, vector_lanes

_SOURCE = Path(__file__).with_suffix(".c")
# A narrower model would not win back the time of the build.
_MIN_WIDTH = 256
# Rows that attend to their common prefix together. That costs as much for a few rows as for a full group.
_MIN_ROWS_TOGETHER = 4
# Rows in a pass. The activations of more would leave the L2 cache.
_ROWS = 64
# Floats between rows of logits, whose stores would otherwise all compete for one set of the cache.
_ROW_GAP = 16


_Linear = struct(weight=c_void_p, bias=c_void_p, outputs=c_long, inputs=c_long)
_Norm = struct(weight=c_void_p, eps=c_float)
_Layer = struct(norms=_Norm * 4, linears=_Linear * 5, scale=c_float, window=c_long)
_Pass = struct(
    **dict.fromkeys(["rows", "groups", "threads", "longest"], c_long),
    **dict.fromkeys(["slots", "starts", "common", "cos", "sin", "x"], c_void_p),
    **dict.fromkeys(["normed", "qkv", "mixed", "wide", "peaks", "totals"], c_void_p),
)


def _common_slots(paths: Sequence[np.ndarray]) -> int:
    """How many first slots these rows attend to together."""
    if len(paths) < _MIN_ROWS_TOGETHER:
        return 0
    starts = np.stack([path[: min(map(len, paths))] for path in paths])
    return int((starts == starts[0]).all(0).cumprod().sum())


class _Weights:
    """The structs that the C code reads, and the tensors that they point to."""

    def __init__(self, layers: Sequence[FusedLayer], norm: Any, head: Any, heads: int) -> None:
        self._tensors: list[Tensor] = []
        self.layers = list(map(self._layer, layers))
        self.norm = self._norm(norm)
        self.head = self._linear(head.weight, head.bias)
        hidden_size, attention_size = layers[0].out[0].shape
        mlp_size = max(len(layer.gate[0]) for layer in layers)
        self.widths = hidden_size, len(layers[0].qkv[0]), attention_size, mlp_size, heads, heads
        """The widths of the buffers in `_Pass`, from `normed` on."""

    def _layer(self, layer: FusedLayer) -> Any:
        norms = tuple(map(self._norm, (*layer.norms, *(layer.head_norms or ()))))
        projections = layer.qkv, layer.out, layer.gate, layer.up, layer.down
        linears = tuple(self._linear(weight, bias) for weight, bias in projections)
        scale, window = layer.attention.scale, layer.attention.mask.window
        return _Layer(norms, linears, scale or 0, window or 0)  # Without a scale, the trial fails.

    def _norm(self, norm: Any) -> Any:
        return _Norm(self._address(norm.weight), norm.variance_epsilon)

    def _linear(self, weight: Tensor, bias: Tensor | None) -> Any:
        return _Linear(self._address(weight), None if bias is None else self._address(bias), *weight.shape)

    def _address(self, tensor: Tensor) -> int:
        self._tensors.append(tensor.detach().contiguous())
        return self._tensors[-1].data_ptr()


class CpuLayers:
    """Computes what `FusedLayers` and the head do, for rows of one token each. It reads their weights in place."""

    def __init__(self, model: LanguageModel, fused: FusedLayers) -> None:
        self._model = model
        self._fused = fused
        self._body = model.module.base_model
        self._lanes = vector_lanes()
        self._library: Any = None
        self._weights: _Weights | None = None
        if self._serves_model():
            heads, kv_heads = model.config.num_attention_heads, model.config.num_key_value_heads
            head_size = self._body.layers[0].self_attn.head_dim
            self.slot_shape = (2, kv_heads, head_size)
            sizes = {"HEADS": heads, "KV_HEADS": kv_heads, "HEAD_SIZE": head_size, "ROW_GAP": _ROW_GAP}
            self._library = build(_SOURCE, LANES=self._lanes, **sizes)
            if self.is_ready() and not self._passes_trial():
                self._library = None
                logger.warning("%s failed its trial, so sampling on this CPU is slower.", _SOURCE.name)
            self.forget()

    def forget(self) -> None:
        self._weights = None

    def is_built(self) -> bool:
        return self._library is not None

    def is_ready(self) -> bool:
        """Whether `logits` can serve the model as it is now. The first call after `forget` looks its weights up."""
        if self._weights is None and self.is_built() and self._fused.layers() and self._serves_model():
            head = self._model.module.get_output_embeddings()
            heads = self._model.config.num_attention_heads
            self._weights = _Weights(self._fused.layers(), self._body.norm, head, heads)
        return self._weights is not None

    def logits(self, tokens: Any, paths: Sequence[np.ndarray], caches: Sequence[Tensor], wanted: np.ndarray) -> Tensor:
        """Reads one token in each row, and returns the logits of the `wanted` rows, which ascend.

        `paths` are each row's slots in each layer's cache [slots, 2, kv heads, D]. The last is for its own token, and
        the others are filled already, or by an earlier row.
        """
        weights, head = self._weights, self._model.head  # Held here, as another thread may close the engine.
        assert weights is not None and head is not None
        ids = self._model.tensor(tokens)
        is_wanted = torch.from_numpy(np.isin(np.arange(len(tokens)), wanted))
        passes = (slice(start, start + _ROWS) for start in range(0, len(ids), _ROWS))
        states = [self._states(weights, ids[rows], paths[rows], caches)[is_wanted[rows]] for rows in passes]
        x = self._in_lanes(torch.cat(states))
        normed = torch.zeros_like(x)
        logits = x.new_empty(len(x) * self._lanes, weights.head.outputs + _ROW_GAP)
        step = _Pass(groups=len(x), threads=torch.get_num_threads(), x=x.data_ptr(), normed=normed.data_ptr())
        self._library.run_head(byref(step), byref(weights.norm), byref(weights.head), c_void_p(logits.data_ptr()))
        return head.finish(logits[: len(wanted), :-_ROW_GAP])

    def _states(
        self, weights: _Weights, tokens: Tensor, paths: Sequence[np.ndarray], caches: Sequence[Tensor]
    ) -> Tensor:
        """The hidden states after one pass through the layers."""
        lanes = self._lanes
        lengths = [len(path) for path in paths]
        slots = self._model.tensor(np.concatenate(paths))
        starts = self._model.tensor(np.cumsum([0, *lengths]))
        common = self._model.tensor([_common_slots(paths[row : row + lanes]) for row in range(0, len(paths), lanes)])
        x = self._body.embed_tokens(tokens)
        positions = starts.diff()[None] - 1
        cos, sin = (self._in_lanes(table[0]) for table in self._body.rotary_emb(x, positions))
        x = self._in_lanes(x)
        # Zeros, as idle lanes are computed too, and leftovers that happen to be denormal would slow all of them.
        buffers = [x.new_zeros(len(x), width, lanes) for width in weights.widths]
        addresses = [tensor.data_ptr() for tensor in (slots, starts, common, cos, sin, x, *buffers)]
        step = _Pass(len(paths), len(x), torch.get_num_threads(), max(lengths), *addresses)
        last_slot = int(slots.max())
        for layer, cache in zip(weights.layers, caches, strict=True):
            assert cache.shape[1:] == self.slot_shape and len(cache) > last_slot and cache.dtype == torch.float32
            self._library.run_layer(byref(step), byref(layer), c_void_p(cache.data_ptr()))
        return x.mT.flatten(0, 1)[: len(paths)]

    def _serves_model(self) -> bool:
        model = self._model
        return (
            self._lanes > 0
            and self._fused.is_exact
            and model.config.hidden_size >= _MIN_WIDTH
            and self._body.layers[0].self_attn.head_dim % self._lanes == 0
            and model.compute_dtype == torch.float32
            and all(weight.is_cpu and weight.dtype == torch.float32 for weight in model.module.parameters())
        )

    def _in_lanes(self, rows: Tensor) -> Tensor:
        """[rows, D] -> [groups, D, lanes], so that each row has one lane of a vector register."""
        padded = torch.nn.functional.pad(rows.float(), (0, 0, 0, -len(rows) % self._lanes))
        return padded.unflatten(0, (-1, self._lanes)).mT.contiguous()

    @torch.no_grad()
    def _passes_trial(self) -> bool:
        """Compares with the fused layers, to guard against a compiler that we have not tried."""
        model = self._model
        assert model.head is not None
        tokens = trial_tokens(model)
        positions = np.arange(len(tokens))
        states = self._fused.packed(tokens, positions, tree_attend(PrefixTree([tokens]), 0, model.device))
        caches = list(states.new_empty(len(self._body.layers), len(tokens), *self.slot_shape))
        paths = [positions[: end + 1] for end in positions]  # Each row is one token longer than the one before.
        # The first rows go apart, so that the others have more than one slot in common.
        half = len(tokens) // 2
        logits = [
            self.logits(tokens[rows], paths[rows], caches, np.arange(len(paths[rows])))
            for rows in (slice(half), slice(half, None))
        ]
        return agree(torch.cat(logits), model.head.logits(states))
