"""Decodes through cpu_layers.c. With few rows, torch's products wait for memory, and all else for Python."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_float, c_long, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..log import logger
from .attention import tree_attend
from .c_build import build, vector_lanes
from .fused_layers import FusedLayer, FusedLayers
from .language_model import LanguageModel
from .prefix_tree import PrefixTree
from .probe import agree, trial_tokens

_SOURCE = Path(__file__).with_suffix(".c")
# A narrower model would not win back the time of the build.
_LEAST_WIDTH = 256


def _struct(**fields: Any) -> Any:
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


_Linear = _struct(weight=c_void_p, bias=c_void_p, outputs=c_long, inputs=c_long)
_Norm = _struct(weight=c_void_p, eps=c_float)
_Layer = _struct(norms=_Norm * 4, linears=_Linear * 5, scale=c_float, window=c_long)
_Pass = _struct(rows=c_long, groups=c_long, threads=c_long, buffers=c_void_p * 9)


class CpuLayers:
    """The twin of `FusedLayers` and the head, for one new token of each row. It reads their weights in place."""

    def __init__(self, model: LanguageModel, fused: FusedLayers) -> None:
        self._model, self._fused, self._body = model, fused, model.module.base_model
        self._lanes = vector_lanes()
        self._library: Any = None
        self.forget()
        if self._fits():
            config, size = model.config, self._body.layers[0].self_attn.head_dim
            self._heads, self._slot = config.num_attention_heads, (2, config.num_key_value_heads, size)
            macros = {"LANES": self._lanes, "HEADS": self._heads, "KV_HEADS": self._slot[1], "HEAD_SIZE": size}
            self._library = build(_SOURCE, **macros)
            if self.is_ready() and not self._passes_trial():
                self._library = None
                logger.warning("%s failed its trial, so sampling on this CPU is slower.", _SOURCE.name)
        self.forget()

    def forget(self) -> None:
        self._layers: list[Any] | None = None
        self._in_use: list[Tensor] = []
        """What the structs point to, which has to outlive them."""

    def is_ready(self) -> bool:
        if self._layers is None:
            self._layers = list(map(self._layer, self._fused.layers())) if self._library and self._fits() else []
            if self._layers:
                head = self._model.module.get_output_embeddings()
                self._head = self._norm(self._body.norm), self._linear(head.weight, head.bias)
        return bool(self._layers)

    def logits(self, tokens: Tensor, paths: Sequence[np.ndarray], caches: Sequence[Tensor]) -> Tensor:
        """`paths` are each row's slots in each layer's cache [slots, 2, kv heads, D]. The last is for its token."""
        assert self._layers and self._model.head is not None
        slots, starts = torch.from_numpy(np.concatenate(paths)).long(), torch.tensor([0, *map(len, paths)]).cumsum(0)
        x = self._body.embed_tokens(tokens)
        cos, sin = (self._in_lanes(each[0]) for each in self._body.rotary_emb(x, starts.diff()[None] - 1))
        x, last = self._in_lanes(x), int(slots.max())
        widths = [self._layers[0].linears[0].inputs, self._layers[0].linears[0].outputs, self._heads * self._slot[2]]
        widths.append(max(layer.linears[2].outputs for layer in self._layers))
        # Idle lanes are computed too, and leftovers that happen to be denormal would slow all of them.
        buffers = [slots, starts, cos, sin, x, *(x.new_zeros(len(x), width, self._lanes) for width in widths)]
        step = _Pass(len(paths), len(x), torch.get_num_threads(), tuple(each.data_ptr() for each in buffers))
        for layer, cache in zip(self._layers, caches, strict=True):
            assert cache.shape[1:] == self._slot and len(cache) > last and cache.dtype == torch.float32
            self._library.run_layer(byref(step), byref(layer), c_void_p(cache.data_ptr()))
        logits = x.new_empty(len(x) * self._lanes, self._head[1].outputs)
        self._library.run_head(byref(step), *map(byref, self._head), c_void_p(logits.data_ptr()))
        return self._model.head.finish(logits[: len(paths)])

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

    def _layer(self, layer: FusedLayer) -> Any:
        norms = tuple(map(self._norm, (*layer.norms, *(layer.head_norms or ()))))
        linears = tuple(self._linear(*each) for each in (layer.qkv, layer.out, layer.gate, layer.up, layer.down))
        scale, window = layer.attention
        return _Layer(norms, linears, scale or self._slot[2] ** -0.5, window or 0)

    def _norm(self, norm: Any) -> Any:
        return _Norm(self._address(norm.weight), norm.variance_epsilon)

    def _linear(self, weight: Tensor, bias: Tensor | None) -> Any:
        return _Linear(self._address(weight), None if bias is None else self._address(bias), *weight.shape)

    def _address(self, tensor: Tensor) -> int:
        self._in_use.append(tensor.detach().contiguous())
        return self._in_use[-1].data_ptr()

    @torch.no_grad()
    def _passes_trial(self) -> bool:
        """Guards against a compiler that we have not tried. Each row is one token longer than the one before."""
        model, tokens = self._model, trial_tokens(self._model)
        assert model.head is not None
        places = np.arange(len(tokens))
        states = self._fused.packed(tokens, places, tree_attend(PrefixTree([tokens]), 0, model.device))
        caches = list(states.new_empty(len(self._body.layers), len(tokens), *self._slot))
        return agree(
            self.logits(model.tensor(tokens), [places[: end + 1] for end in places], caches), model.head.logits(states)
        )
