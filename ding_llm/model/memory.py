"""How much memory a model takes to hold, train and sample from, by arithmetic on its config."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor, nn

from ding_llm.config.schema import TrainConfig

from .architecture import is_within, skeleton, tower_names
from .gpu.row_head import LOGITS_PER_CHUNK
from .layers import expert_weights
from .lora import default_targets
from .shapes import AttentionShape, RecurrentShape, Shapes

FP32 = 4
USABLE_SHARE = 0.9
"""The share of the free memory to plan with. The rest is for the allocator's gaps, CUDA graphs and workspaces."""
PREFILL_TOKENS = 8192
# Four bits, and an fp32 scale for each 64 weights.
_NF4 = 0.5 + FP32 / 64
# Eight bits, and an fp32 scale for each 256 values.
_QUANTIZED_MOMENT = 1 + FP32 / 256
# What the head holds for each logit of a chunk.
_HEAD_BYTES = {"compiled": 8, "eager": 30}
_SAMPLER_BYTES = 16
# A running row has its own recurrent state, up to two snapshots, and its share of a step's copies.
_STATES_PER_ROW = 4
# Linear attention runs in chunks of so many tokens.
_LINEAR_CHUNK = 64


def free_bytes(device: torch.device) -> int:
    """What this process can still allocate. On a GPU, that includes what torch holds unused."""
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused


def slot_bytes(shapes: Shapes, dtype: torch.dtype) -> int:
    """The bytes of one token's keys and values."""
    return sum(_layer_slot_bytes(shapes, dtype))


def growing_slot_bytes(shapes: Shapes, dtype: torch.dtype) -> int:
    """The same while a cache grows, which holds one of its layers twice. It is never 0."""
    return slot_bytes(shapes, dtype) + max(_layer_slot_bytes(shapes, dtype), default=1)


def _layer_slot_bytes(shapes: Shapes, dtype: torch.dtype) -> list[int]:
    return [2 * layer.kv_heads * layer.head_size * dtype.itemsize for layer in shapes.cached.values()]


def state_bytes(shapes: Shapes, dtype: torch.dtype) -> int:
    """The bytes of one sequence's state in all recurrent layers."""
    return sum(
        dtype.itemsize * layer.channels * (layer.kernel - 1) + FP32 * layer.heads * layer.key_size * layer.value_size
        for layer in shapes.mixers
        if isinstance(layer, RecurrentShape)
    )


def row_state_bytes(shapes: Shapes, dtype: torch.dtype) -> int:
    """The bytes of the recurrent states that an engine holds for a running row."""
    return _STATES_PER_ROW * state_bytes(shapes, dtype)


def mixer_bytes(layer: AttentionShape | RecurrentShape, dtype: torch.dtype) -> float:
    """What a layer's attention or recurrence keeps of one token for the backward pass."""
    if isinstance(layer, AttentionShape):
        return dtype.itemsize * 2 * (layer.heads + layer.kv_heads) * layer.head_size
    # transformers' linear attention keeps copies of its inputs, squares of each chunk, and the state after each.
    head = 7 * (layer.key_size + layer.value_size) + 5 * _LINEAR_CHUNK
    head += 2 * layer.key_size * layer.value_size // _LINEAR_CHUNK
    return dtype.itemsize * 6 * layer.channels + FP32 * layer.heads * head


def sampling_bytes(shapes: Shapes, dtype: torch.dtype, rows: int) -> float:
    """What the graph engine needs beside its cache: one layer of a prefill, and the logits and states of its rows."""
    mlp = dtype.itemsize * (3 * shapes.mlp + 4 * shapes.routes * shapes.hidden)
    recurrences = [mixer_bytes(layer, dtype) for layer in shapes.mixers if isinstance(layer, RecurrentShape)]
    prefill = PREFILL_TOKENS * (4 * FP32 * (shapes.hidden + shapes.layer_inputs) + max([mlp, *recurrences]))
    widened_head = FP32 * shapes.vocabulary * shapes.hidden if dtype == torch.float32 else 0
    return prefill + widened_head + rows * (shapes.vocabulary * _SAMPLER_BYTES + row_state_bytes(shapes, dtype))


class Parameters(NamedTuple):
    """A model's numbers of parameters, by how they can be held."""

    total: int
    linear: int
    """In the layers' linear maps, which can be quantised."""
    experts: int
    embeddings: int
    """Of input and output."""
    adapter: int
    """Not a part of the total."""
    frozen_towers: int
    """Of the towers for images or sound, unless they train. A tower is always held in fp32."""

    @classmethod
    def of(
        cls,
        config: Any,
        lora_rank: int | None = None,
        lora_targets: Sequence[str] | None = None,
        train_vision: bool = False,
    ) -> "Parameters":
        from transformers.pytorch_utils import Conv1D

        module = skeleton(config)
        head, towers = module.get_output_embeddings(), tower_names(module)
        in_towers = {weight for name, weight in module.named_parameters() if is_within(name, towers)}
        linear = {
            name: layer.weight
            for name, layer in module.named_modules()
            if isinstance(layer, nn.Linear | Conv1D) and layer is not head
        }
        tables = {layer.weight for layer in module.modules() if isinstance(layer, nn.Embedding) or layer is head}
        targets = default_targets(module, train_vision) if lora_targets is None else lora_targets
        endings = tuple(f".{target}" for target in targets if target != "all-linear")
        adapted = {weight for name, weight in linear.items() if not endings or f".{name}".endswith(endings)}
        frozen_towers = set() if train_vision else in_towers
        return cls(
            total=_count(module.parameters()),
            linear=_count(set(linear.values()) - in_towers),
            experts=_count(expert_weights(module)),
            embeddings=_count(tables - in_towers),
            adapter=(lora_rank or 0) * sum(sum(weight.shape) for weight in adapted - frozen_towers),
            frozen_towers=_count(frozen_towers),
        )

    def bytes_held(self, dtype: str) -> float:
        """The bytes of the base weights, if they are held as `dtype`."""
        if dtype == "float32":
            return FP32 * self.total
        in_bf16 = self.experts + self.embeddings
        rest = self.total - self.linear - in_bf16
        return (_NF4 if dtype == "nf4" else 2) * self.linear + 2 * in_bf16 + FP32 * rest


def _count(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights)


class Moments(NamedTuple):
    """The bytes of an optimizer's state for each trained parameter."""

    layer_matrices: float
    others: float

    @classmethod
    def of(cls, cfg: TrainConfig) -> "Moments":
        """A plug-in is taken to need what AdamW does."""
        if cfg.optimizer == "sgd":
            size = FP32 if cfg.optimizer_args.get("momentum") else 0
            return cls(size, size)
        if cfg.optimizer == "muon":
            return cls(FP32, 2 * FP32)
        if cfg.optimizer == "adamw_8bit":
            return cls(2 * _QUANTIZED_MOMENT, 2 * FP32)
        size = 3 * FP32 if cfg.optimizer_args.get("amsgrad") else 2 * FP32
        return cls(size, size)


_ADAMW_MOMENTS = Moments.of(TrainConfig())


@dataclass(frozen=True)
class Footprint:
    """The bytes of one model on the GPU's path."""

    shapes: Shapes
    parameters: Parameters
    dtype: str
    """How its base weights are held."""
    compute_dtype: torch.dtype
    compiled: bool
    moments: Moments = _ADAMW_MOMENTS

    @property
    def trained(self) -> int:
        return self.parameters.adapter or self.parameters.total - self.parameters.frozen_towers

    def weights(self) -> float:
        """The base weights and the adapter, which is held twice, as its start is the reference."""
        return self.parameters.bytes_held(self.dtype) + 2 * FP32 * self.parameters.adapter

    def optimizer(self) -> float:
        """The gradients, and the optimizer's state."""
        in_layers = self.parameters.adapter or self.parameters.linear + self.parameters.experts
        state = self.moments.layer_matrices * in_layers + self.moments.others * (self.trained - in_layers)
        return FP32 * self.trained + state

    def bf16_copies(self) -> float:
        """One bf16 copy of the fp32 matrices. The sampler keeps one, and a training pass makes another."""
        if self.compute_dtype == torch.float32:
            return 0
        counts = self.parameters
        base = counts.linear + counts.experts + self.shapes.vocabulary * self.shapes.hidden
        return 2 * (counts.adapter + (base if self.dtype == "float32" else 0))

    def training_pass(self, tokens: int, checkpointing: bool) -> float:
        """The peak of a forward and backward pass, beyond the weights and the optimizer."""
        shapes, size = self.shapes, self.compute_dtype.itemsize
        # The norms' inputs are in fp32. The rest: their outputs, and the tensors of a gated MLP or of experts.
        # Experts compute in the dtype of their weights.
        mlp_size = FP32 if shapes.routes and self.dtype == "float32" else size
        mlp = mlp_size * (4 * shapes.mlp + 2 * shapes.routes * shapes.hidden)
        around = (4 * FP32 + 2 * size) * shapes.hidden + mlp
        layers = [tokens * (around + mixer_bytes(mixer, self.compute_dtype)) for mixer in shapes.mixers]
        kept = shapes.layers * tokens * FP32 * shapes.hidden if checkpointing else sum(layers)
        kept += tokens * 4 * FP32 * shapes.layer_inputs
        backward = max(layers) * (1.5 if checkpointing else 0.5)

        head_mode = "compiled" if self.compiled else "eager"
        head = _HEAD_BYTES[head_mode] * min(tokens * shapes.vocabulary, LOGITS_PER_CHUNK[head_mode])
        # A vocabulary's matrix in fp32: the embedding's gradient, or a narrow head that has to be widened.
        widens = self.dtype != "float32" and self.compute_dtype == torch.float32
        matrix = FP32 * shapes.vocabulary * shapes.hidden if widens else 0
        if not self.parameters.adapter:
            matrix = FP32 * shapes.vocabulary * max(shapes.hidden, shapes.layer_inputs)
        return self.bf16_copies() + kept + max(backward, head) + matrix
