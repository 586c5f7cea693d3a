"""Llama-like layers for sampling, in a third of the operations. With few rows, their number decides the speed."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ding_llm._core.log import logger

from .attention import Attend, Settings
from .cpu.linear import Linear, by_rows, product
from .hooks import forward_hooks, has_global_forward_hooks
from .language_model import LanguageModel
from .norm import rms_norm
from .probe import agree, trial_tokens

_TYPES = frozenset({"llama", "mistral", "qwen2", "qwen3"})
# A weight and its bias.
_Projection = tuple[Tensor, Tensor | None]


class FusedLayer(NamedTuple):
    norms: tuple[Any, Any]
    """Before the attention, and before the MLP."""
    head_norms: tuple[Any, Any] | None
    """Of the queries and of the keys."""
    qkv: _Projection
    out: _Projection
    gate: _Projection
    up: _Projection
    down: _Projection
    attention: Settings
    """Those of the model's own layer."""


class FusedLayers:
    """A faster `LanguageModel.packed`, without gradient. It copies weights, so call `forget` when they change."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._body = model.module.base_model
        self._layers: list[FusedLayer] | None = None
        self._attention_settings: dict[int, Settings] = {}
        supported = model.config.model_type in _TYPES and model.config.hidden_act == "silu" and self._is_plain()
        self.is_exact = supported and self._passes_trial()
        self._tried_forwards = self._forwards()
        if supported and not self.is_exact:
            logger.warning("Fused layers failed their trial, so sampling runs the model's own, which is slower.")

    def forget(self) -> None:
        self._layers = None

    def layers(self) -> list[FusedLayer]:
        """The fused layers. The list is empty if the model's own have to run."""
        if self._layers is None:
            usable = self.is_exact and self._is_plain() and self._forwards() == self._tried_forwards
            self._layers = self._fuse(self._model.compute_dtype) if usable else []
        return self._layers

    def packed(self, tokens: Any, positions: Any, attend: Attend) -> Tensor:
        if self.layers():
            return self._forward(tokens, positions, attend)
        return self._model.packed(tokens, positions, attend)

    @torch.inference_mode()
    def _forward(self, tokens: Any, positions: Any, attend: Attend) -> Tensor:
        x = self._body.embed_tokens(self._model.tensor(tokens)).clone()
        cos, sin = (table[0, :, None] for table in self._body.rotary_emb(x, self._model.tensor(positions)[None]))
        heads, kv_heads = self._body.config.num_attention_heads, self._body.config.num_key_value_heads
        head_size = cos.shape[-1]
        half = head_size // 2
        sin = torch.cat([-sin[..., :half], sin[..., half:]], -1)  # With this sign, rotating by half is a roll.
        for index, layer in enumerate(self._layers or ()):
            qkv = by_rows(product(rms_norm(layer.norms[0], x), *layer.qkv)).view(len(x), -1, head_size)
            qk, value = qkv.split([heads + kv_heads, kv_heads], 1)
            if layer.head_norms:
                query, key = qk.split([heads, kv_heads], 1)
                qk = torch.cat([rms_norm(layer.head_norms[0], query), rms_norm(layer.head_norms[1], key)], 1)
            qk = (qk * cos).addcmul_(qk.roll(half, -1), sin).to(value.dtype)
            query, key = qk.split([heads, kv_heads], 1)
            x += product(attend(index, query, key, value, layer.attention).flatten(1), *layer.out)
            normed = rms_norm(layer.norms[1], x)
            gate = nn.functional.silu(product(normed, *layer.gate), inplace=True)
            x += product(gate.mul_(product(normed, *layer.up)), *layer.down)
        return rms_norm(self._body.norm, x)

    def _fuse(self, dtype: torch.dtype) -> list[FusedLayer]:
        fused = []
        for index, layer in enumerate(self._body.layers):
            attention, mlp = layer.self_attn, layer.mlp
            fused.append(
                FusedLayer(
                    norms=(layer.input_layernorm, layer.post_attention_layernorm),
                    head_norms=(attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else None,
                    qkv=_joined(dtype, attention.q_proj, attention.k_proj, attention.v_proj),
                    out=_joined(dtype, attention.o_proj),
                    gate=_joined(dtype, mlp.gate_proj),  # Joined with `up`, it would copy half the model for little.
                    up=_joined(dtype, mlp.up_proj),
                    down=_joined(dtype, mlp.down_proj),
                    attention=self._attention_settings[index],
                )
            )
        return fused

    def _named_modules(self) -> list[tuple[str, nn.Module]]:
        return [*self._body.named_modules(), ("head_proj", self._model.module.get_output_embeddings())]

    def _forwards(self) -> list[Any]:
        """Every module's `forward`. The trial says nothing of one that is replaced after it."""
        return [module.forward for _, module in self._named_modules()]

    def _is_plain(self) -> bool:
        """Whether the model is free of adapters and hooks, which need its own forward."""
        if has_global_forward_hooks():
            return False
        for name, module in self._named_modules():
            if name != "embed_tokens" and forward_hooks(module):  # The embedding is called as a module.
                return False
            if name.endswith("_proj") and type(module) not in (nn.Linear, Linear):
                return False
        return True

    @torch.no_grad()
    def _passes_trial(self) -> bool:
        """Compares with the model's own layers, and notes the settings that each of them attends with."""

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, settings: Settings) -> Tensor:
            self._attention_settings[layer] = settings
            q, k, v = (states.transpose(0, 1) for states in (query, key, value))
            output = nn.functional.scaled_dot_product_attention(q, k, v, scale=settings.scale, enable_gqa=True)
            return output.transpose(0, 1)

        tokens = trial_tokens(self._model)
        expected = self._model.packed(tokens, range(len(tokens)), attend)
        try:
            self._layers = self._fuse(torch.float32)
            return agree(self._forward(tokens, range(len(tokens)), attend), expected)
        except (AttributeError, KeyError, RuntimeError, ValueError):  # A release of transformers with another layout.
            return False
        finally:
            self.forget()


def _joined(dtype: torch.dtype, *linears: nn.Linear) -> _Projection:
    """One projection that gives the outputs of these layers side by side."""
    weight = torch.cat([linear.weight for linear in linears]) if len(linears) > 1 else linears[0].weight
    bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears]).to(dtype)
    return weight.detach().to(dtype), bias
