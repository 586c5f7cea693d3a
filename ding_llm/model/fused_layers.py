"""Llama-like layers for sampling, in a third of the operations. With few rows, their number decides the speed."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ding_llm._core.log import logger

from .attention import Attend
from .cpu.linear import Linear, by_rows, product
from .language_model import LanguageModel
from .norm import rms_norm
from .probe import agree, trial_tokens

_TYPES = frozenset({"llama", "mistral", "qwen2", "qwen3"})
_Projection = tuple[Tensor, Tensor | None]


class FusedLayer(NamedTuple):
    norms: tuple[Any, Any]
    head_norms: tuple[Any, Any] | None
    qkv: _Projection
    out: _Projection
    gate: _Projection
    up: _Projection
    down: _Projection
    attention: tuple[float | None, int | None]
    """The scale and the sliding window that the model's own layer attends with."""


class FusedLayers:
    """The twin of `LanguageModel.packed`. It copies weights, so it has to `forget` them when they change."""

    def __init__(self, model: LanguageModel) -> None:
        self._model, self._body = model, model.module.base_model
        self._layers: list[FusedLayer] | None = None
        self._settings: list[tuple[float | None, int | None]] = []
        fits = model.config.model_type in _TYPES and model.config.hidden_act == "silu" and self._is_plain()
        self.is_exact, self._tried = fits and self._passes_trial(), self._code()
        if fits and not self.is_exact:
            logger.warning("Fused layers failed their trial, so sampling runs the model's own, which is slower.")

    def forget(self) -> None:
        self._layers = None

    def layers(self) -> list[FusedLayer]:
        """None of them, if the model's own have to run."""
        if self._layers is None:
            fits = self.is_exact and self._is_plain() and self._code() == self._tried
            self._layers = self._fused(self._model.compute_dtype) if fits else []
        return self._layers

    def packed(self, tokens: Any, positions: Any, attend: Attend) -> Tensor:
        return (self._forward if self.layers() else self._model.packed)(tokens, positions, attend)

    @torch.inference_mode()
    def _forward(self, tokens: Any, positions: Any, attend: Attend) -> Tensor:
        x = self._body.embed_tokens(self._model.tensor(tokens)).clone()
        cos, sin = (each[0, :, None] for each in self._body.rotary_emb(x, self._model.tensor(positions)[None]))
        width, heads, kv_heads = (
            cos.shape[-1],
            self._body.config.num_attention_heads,
            self._body.config.num_key_value_heads,
        )
        sin = torch.cat([-sin[..., : width // 2], sin[..., width // 2 :]], -1)
        for index, layer in enumerate(self._layers or ()):
            qkv = by_rows(product(rms_norm(layer.norms[0], x), *layer.qkv)).view(len(x), -1, width)
            both, value = qkv.split([heads + kv_heads, kv_heads], 1)
            if layer.head_norms:
                both = torch.cat(list(map(rms_norm, layer.head_norms, both.split([heads, kv_heads], 1))), 1)
            both = (both * cos).addcmul_(both.roll(width // 2, -1), sin).to(value.dtype)
            query, key = both.split([heads, kv_heads], 1)
            x += product(attend(index, query, key, value, *layer.attention).flatten(1), *layer.out)
            normed = rms_norm(layer.norms[1], x)
            gate = nn.functional.silu(product(normed, *layer.gate), inplace=True)
            x += product(gate.mul_(product(normed, *layer.up)), *layer.down)
        return rms_norm(self._body.norm, x)

    def _fused(self, dtype: torch.dtype) -> list[FusedLayer]:
        def joined(*parts: nn.Linear) -> _Projection:
            weight = torch.cat([each.weight for each in parts]) if parts[1:] else parts[0].weight
            bias = None if parts[0].bias is None else torch.cat([each.bias for each in parts]).to(dtype)
            return weight.detach().to(dtype), bias

        return [
            FusedLayer(
                (each.input_layernorm, each.post_attention_layernorm),
                (attention.q_norm, attention.k_norm) if hasattr(attention := each.self_attn, "q_norm") else None,
                joined(attention.q_proj, attention.k_proj, attention.v_proj),
                joined(attention.o_proj),
                joined(each.mlp.gate_proj),  # Joined with the next, it would copy half of the model for little gain.
                joined(each.mlp.up_proj),
                joined(each.mlp.down_proj),
                settings,
            )
            for each, settings in zip(self._body.layers, self._settings, strict=True)
        ]

    def _modules(self) -> list[tuple[str, nn.Module]]:
        return [*self._body.named_modules(), ("head_proj", self._model.module.get_output_embeddings())]

    def _code(self) -> list[Any]:
        """The trial says nothing of a module or a `forward` that is replaced after it."""
        return [each.forward for _, each in self._modules()]

    def _is_plain(self) -> bool:
        """Adapters and hooks need the model's own forward."""
        return not (torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks) and not any(
            each._forward_hooks
            or each._forward_pre_hooks
            or (name.endswith("_proj") and type(each) not in (nn.Linear, Linear))
            for name, each in self._modules()
            if name != "embed_tokens"
        )

    @torch.no_grad()
    def _passes_trial(self) -> bool:
        def attend(
            layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
        ) -> Tensor:
            self._settings[layer:] = [(scale, window), *self._settings[layer + 1 :]]
            q, k, v = (each.transpose(0, 1) for each in (query, key, value))
            return nn.functional.scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=True).transpose(0, 1)

        tokens = trial_tokens(self._model)
        expected = self._model.packed(tokens, range(len(tokens)), attend)
        try:
            self._layers = self._fused(torch.float32)
            return agree(self._forward(tokens, range(len(tokens)), attend), expected)
        except (AttributeError, RuntimeError, ValueError):  # A release of transformers with another layout.
            return False
        finally:
            self.forget()
