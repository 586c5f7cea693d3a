"""Samples through layers.c. With few rows, torch's products wait for memory, and all else for Python."""

from collections.abc import Sequence
from ctypes import byref, c_float, c_long, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ding_llm._core.log import logger
from ding_llm.model.attention import tree_attend
from ding_llm.model.fused_layers import FusedLayer, FusedLayers
from ding_llm.model.language_model import LanguageModel
from ding_llm.model.prefix_tree import PrefixTree
from ding_llm.model.probe import agree, trial_tokens

from .c_build import build, struct, vector_lanes

_SOURCE = Path(__file__).with_suffix(".c")
# A narrower model would not win back the time of the build.
_LEAST_WIDTH = 256
_LEAST_TOGETHER = 4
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


def _common(paths: Sequence[np.ndarray]) -> int:
    """How many first slots these rows attend to together. That costs as much for a few rows as for a full group."""
    if len(paths) < _LEAST_TOGETHER:
        return 0
    starts = np.stack([path[: min(map(len, paths))] for path in paths])
    return int((starts == starts[0]).all(0).cumprod().sum())


class _Weights:
    """The structs that the C code reads, and the tensors that they point to."""

    def __init__(self, layers: Sequence[FusedLayer], norm: Any, head: Any, heads: int) -> None:
        self._tensors: list[Tensor] = []
        self.layers = list(map(self._layer, layers))
        self.norm, self.head = self._norm(norm), self._linear(head.weight, head.bias)
        qkv, out, wide = layers[0].qkv[0], layers[0].out[0], max(len(each.gate[0]) for each in layers)
        self.widths = len(out), len(qkv), out.shape[1], wide, heads, heads
        """Of a pass's buffers, from `normed` on."""

    def _layer(self, layer: FusedLayer) -> Any:
        norms = tuple(map(self._norm, (*layer.norms, *(layer.head_norms or ()))))
        linears = tuple(self._linear(*each) for each in (layer.qkv, layer.out, layer.gate, layer.up, layer.down))
        scale, window = layer.attention
        return _Layer(norms, linears, scale or 0, window or 0)  # Without a scale, the trial fails.

    def _norm(self, norm: Any) -> Any:
        return _Norm(self._address(norm.weight), norm.variance_epsilon)

    def _linear(self, weight: Tensor, bias: Tensor | None) -> Any:
        return _Linear(self._address(weight), None if bias is None else self._address(bias), *weight.shape)

    def _address(self, tensor: Tensor) -> int:
        self._tensors.append(tensor.detach().contiguous())
        return self._tensors[-1].data_ptr()


class CpuLayers:
    """The twin of `FusedLayers` and the head, for rows of one token each. It reads their weights in place."""

    def __init__(self, model: LanguageModel, fused: FusedLayers) -> None:
        self._model, self._fused, self._body = model, fused, model.module.base_model
        self._lanes = vector_lanes()
        self._library: Any = None
        self.forget()
        if self._fits():
            heads, kv_heads = model.config.num_attention_heads, model.config.num_key_value_heads
            self.slot = (2, kv_heads, self._body.layers[0].self_attn.head_dim)
            sizes = {"HEADS": heads, "KV_HEADS": kv_heads, "HEAD_SIZE": self.slot[2], "ROW_GAP": _ROW_GAP}
            self._library = build(_SOURCE, LANES=self._lanes, **sizes)
            if self.is_ready() and not self._passes_trial():
                self._library = None
                logger.warning("%s failed its trial, so sampling on this CPU is slower.", _SOURCE.name)
        self.forget()

    def forget(self) -> None:
        self._weights: _Weights | None = None

    def is_built(self) -> bool:
        return self._library is not None

    def is_ready(self) -> bool:
        if self._weights is None and self._library and (layers := self._fused.layers()) and self._fits():
            head, heads = self._model.module.get_output_embeddings(), self._model.config.num_attention_heads
            self._weights = _Weights(layers, self._body.norm, head, heads)
        return self._weights is not None

    def logits(self, tokens: Any, paths: Sequence[np.ndarray], caches: Sequence[Tensor], wanted: np.ndarray) -> Tensor:
        """Of the `wanted` rows, which ascend.

        `paths` are each row's slots in each layer's cache [slots, 2, kv heads, D]. The last is for its own token, and
        the others are filled already, or by an earlier row.
        """
        weights, head = self._weights, self._model.head  # Held here, as another thread may close the engine.
        assert weights is not None and head is not None
        ids, kept = self._model.tensor(tokens), torch.from_numpy(np.isin(np.arange(len(tokens)), wanted))
        passes = (slice(at, at + _ROWS) for at in range(0, len(ids), _ROWS))
        states = [self._states(weights, ids[rows], paths[rows], caches)[kept[rows]] for rows in passes]
        x = self._in_lanes(torch.cat(states))
        normed, logits = torch.zeros_like(x), x.new_empty(len(x) * self._lanes, weights.head.outputs + _ROW_GAP)
        step = _Pass(groups=len(x), threads=torch.get_num_threads(), x=x.data_ptr(), normed=normed.data_ptr())
        self._library.run_head(byref(step), byref(weights.norm), byref(weights.head), c_void_p(logits.data_ptr()))
        return head.finish(logits[: len(wanted), :-_ROW_GAP])

    def _states(
        self, weights: _Weights, tokens: Tensor, paths: Sequence[np.ndarray], caches: Sequence[Tensor]
    ) -> Tensor:
        """One pass through the layers."""
        lengths, lanes = list(map(len, paths)), self._lanes
        common = [_common(paths[at : at + lanes]) for at in range(0, len(paths), lanes)]
        slots, starts, shared = map(self._model.tensor, (np.concatenate(paths), np.cumsum([0, *lengths]), common))
        x = self._body.embed_tokens(tokens)
        cos, sin = (self._in_lanes(each[0]) for each in self._body.rotary_emb(x, starts.diff()[None] - 1))
        x, last = self._in_lanes(x), int(slots.max())
        # Idle lanes are computed too, and leftovers that happen to be denormal would slow all of them.
        buffers = [slots, starts, shared, cos, sin, x, *(x.new_zeros(len(x), size, lanes) for size in weights.widths)]
        step = _Pass(len(paths), len(x), torch.get_num_threads(), max(lengths), *(each.data_ptr() for each in buffers))
        for layer, cache in zip(weights.layers, caches, strict=True):
            assert cache.shape[1:] == self.slot and len(cache) > last and cache.dtype == torch.float32
            self._library.run_layer(byref(step), byref(layer), c_void_p(cache.data_ptr()))
        return x.mT.flatten(0, 1)[: len(paths)]

    def _fits(self) -> bool:
        model = self._model
        return (
            self._lanes > 0
            and self._fused.is_exact
            and model.config.hidden_size >= _LEAST_WIDTH
            and self._body.layers[0].self_attn.head_dim % self._lanes == 0
            and all(
                each.is_cpu and each.dtype == model.compute_dtype == torch.float32 for each in model.module.parameters()
            )
        )

    def _in_lanes(self, rows: Tensor) -> Tensor:
        padded = torch.nn.functional.pad(rows.float(), (0, 0, 0, -len(rows) % self._lanes))
        return padded.unflatten(0, (-1, self._lanes)).mT.contiguous()

    @torch.no_grad()
    def _passes_trial(self) -> bool:
        """Guards against a compiler that we have not tried. Each row is one token longer than the one before."""
        model, tokens = self._model, trial_tokens(self._model)
        assert model.head is not None
        places = np.arange(len(tokens))
        states = self._fused.packed(tokens, places, tree_attend(PrefixTree([tokens]), 0, model.device))
        caches = list(states.new_empty(len(self._body.layers), len(tokens), *self.slot))
        # The first rows go apart, so that the others have more than one slot in common.
        paths, half = [places[: end + 1] for end in places], len(tokens) // 2
        parts = [self.logits(tokens[at], paths[at], caches, places[: len(paths[at])]) for at in np.s_[:half, half:]]
        return agree(torch.cat(parts), model.head.logits(states))
