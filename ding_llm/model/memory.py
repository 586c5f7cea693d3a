"""How much memory a model takes to hold, train and sample from, by arithmetic on its config."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor, nn

from ding_llm.config.schema import TrainConfig

from . import head as vocabulary_head
from .architecture import is_within, skeleton, tower_names
from .gpu.row_head import LOGITS_PER_CHUNK
from .layers import decoder_layers, expert_weights
from .lora import default_targets
from .norm import is_fusable
from .shapes import AttentionShape, RecurrentShape, Shapes

FP32 = 4
USABLE_SHARE = 0.9
"""The share of the free memory to plan with. The rest is for the allocator's gaps, CUDA graphs and workspaces."""
CUDA_CONTEXT = 0.7e9
"""What a process takes of a GPU before its first tensor. This and the next are assumed, not measured."""
NCCL_BUFFERS = 1e9
PREFILL_TOKENS = 8192
ROW_COUNTS = (1024, 768, 512, 384, 256, 192, 128, 64, 32, 16, 8)
"""The numbers of rows that an engine may be given. More gain no speed."""
# Four bits, and an fp32 scale for each 64 weights.
_NF4 = 0.5 + FP32 / 64
# Eight bits, and an fp32 scale for each 256 values.
_QUANTIZED_MOMENT = 1 + FP32 / 256
# What the head holds for each logit of a chunk.
_HEAD_BYTES = {"compiled": 8, "eager": 30}
SAMPLER_BYTES = 16
"""For each logit of a row that is sampled from."""
# Measured: what malloc leaves unused between the tensors of a pass.
_HEAP_GAPS = 1.6
# Those gaps are this share of the tensors that a Llama layer makes and drops: small allocations pin them in place.
_GAP_SHARE = 0.38
# A running row has its own recurrent state, up to two snapshots, and its share of a step's copies.
_STATES_PER_ROW = 4
# Linear attention runs in chunks of so many tokens.
_LINEAR_CHUNK = 64


def free_bytes(device: torch.device) -> int:
    """What this process can still allocate. On a GPU, that includes what torch holds unused."""
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    free, total = torch.cuda.mem_get_info(device)
    allocated = torch.cuda.memory_allocated(device)
    own_share = int(torch.cuda.get_per_process_memory_fraction(device.index) * total)  # Collectors may share a GPU.
    return min(free + torch.cuda.memory_reserved(device), own_share) - allocated


def total_bytes(device: torch.device) -> int:
    """A GPU's memory, or the RAM that this machine or container has."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    limits = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return int(min(limits))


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


def forward_bytes(shapes: Shapes, dtype: torch.dtype, tokens: float) -> float:
    """The peak of the layers in a pass without gradient, which holds the tensors of one at a time."""
    mlp = dtype.itemsize * (3 * shapes.mlp + 4 * shapes.routes * shapes.hidden)
    recurrences = [mixer_bytes(layer, dtype) for layer in shapes.mixers if isinstance(layer, RecurrentShape)]
    return tokens * (4 * FP32 * (shapes.hidden + shapes.layer_inputs) + max([mlp, *recurrences]))


def sampling_bytes(shapes: Shapes, dtype: torch.dtype, rows: int) -> float:
    """What the graph engine needs beside its cache: one layer of a prefill, and the logits and states of its rows."""
    prefill = forward_bytes(shapes, dtype, PREFILL_TOKENS)
    widened_head = FP32 * shapes.vocabulary * shapes.hidden if dtype == torch.float32 else 0
    return prefill + widened_head + rows * (shapes.vocabulary * SAMPLER_BYTES + row_state_bytes(shapes, dtype))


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
    adapted_outputs: int
    """The values of one token that come out of all adapted maps."""
    frozen_towers: int
    """Of the towers for images or sound, unless they train. A tower is always held in fp32."""
    largest_layer: int
    outside_layers: int
    """Embeddings and towers, which a rank holds whole through a pass."""
    normed: int
    """Not parameters: the values of one token that a layer's norms take in."""
    fused_norms: bool

    @classmethod
    def of(
        cls,
        config: Any,
        lora_rank: int | None = None,
        lora_targets: Sequence[str] | None = None,
        train_vision: bool = False,
    ) -> "Parameters":
        key = config.to_json_string(use_diff=False), lora_rank, str(lora_targets), train_vision
        if key not in _counted:  # To build the skeleton of a large model takes a while.
            _counted[key] = cls._of_module(skeleton(config), lora_rank, lora_targets, train_vision)
        return _counted[key]

    @classmethod
    def _of_module(
        cls, module: Any, lora_rank: int | None, lora_targets: Sequence[str] | None, train_vision: bool
    ) -> "Parameters":
        from transformers.pytorch_utils import Conv1D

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
        layers = decoder_layers(module)
        in_layers = [_count(layer.parameters()) for layer in layers]
        shapes = Shapes.of(module.config)
        return cls(
            total=_count(module.parameters()),
            linear=_count(set(linear.values()) - in_towers),
            experts=_count(expert_weights(module)),
            embeddings=_count(tables - in_towers),
            adapter=(lora_rank or 0) * sum(sum(weight.shape) for weight in adapted - frozen_towers),
            adapted_outputs=sum(len(weight) for weight in adapted - frozen_towers) if lora_rank else 0,
            frozen_towers=_count(frozen_towers),
            largest_layer=max(in_layers, default=0),
            outside_layers=_count(module.parameters()) - sum(in_layers),
            normed=max([2 * shapes.hidden, *map(_normed, layers, shapes.mixers)]),
            fused_norms=any(map(is_fusable, module.modules())),
        )

    def bytes_held(self, dtype: str) -> float:
        """The bytes of the base weights, if they are held as `dtype`."""
        if dtype == "float32":
            return FP32 * self.total
        in_bf16 = self.experts + self.embeddings
        rest = self.total - self.linear - in_bf16
        return (_NF4 if dtype == "nf4" else 2) * self.linear + 2 * in_bf16 + FP32 * rest


_counted: dict[tuple[Any, ...], Parameters] = {}


def _count(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights)


def _normed(layer: nn.Module, mixer: AttentionShape | RecurrentShape) -> int:
    """Llama has two norms in a layer. Gemma has four or more, and many models also norm each head."""
    heads = {}
    if isinstance(mixer, AttentionShape):
        queries, keys = mixer.heads * mixer.head_size, mixer.kv_heads * mixer.head_size
        heads = {"q_norm": queries, "k_norm": keys, "v_norm": keys}
    return sum(
        heads.get(name.rpartition(".")[2]) or _count(part.parameters())
        for name, part in layer.named_modules()
        if type(part).__name__.endswith("Norm")
    )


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
    """The bytes of one model, on each of the ranks that it is sharded over."""

    shapes: Shapes
    parameters: Parameters
    dtype: str
    """How its base weights are held."""
    compute_dtype: torch.dtype
    compiled: bool
    moments: Moments = _ADAMW_MOMENTS
    ranks: int = 1
    on_cpu: bool = False
    fast_path: bool = True

    @property
    def trained(self) -> int:
        return self.parameters.adapter or self.parameters.total - self.parameters.frozen_towers

    def weights(self) -> float:
        """The base weights and the adapter, which is held twice, as its start is the reference."""
        return (self.parameters.bytes_held(self.dtype) + 2 * FP32 * self.parameters.adapter) / self.ranks

    def gradients(self) -> float:
        return FP32 * self.trained / self.ranks

    def optimizer_state(self) -> float:
        in_layers = self.parameters.adapter or self.parameters.linear + self.parameters.experts
        return (self.moments.layer_matrices * in_layers + self.moments.others * (self.trained - in_layers)) / self.ranks

    def largest_piece(self) -> int:
        """The most parameters that are read, sent or saved at a time: a layer, or an embedding."""
        return max(self.parameters.largest_layer, self.shapes.vocabulary * self.shapes.hidden)

    def stand_in(self, dtype: str) -> float:
        """The model with one layer in place of all."""
        return (FP32 if dtype == "float32" else 2) * (self.parameters.outside_layers + self.parameters.largest_layer)

    def bf16_copies(self) -> float:
        """One bf16 copy of the fp32 matrices. The sampler keeps one, and a training pass makes another."""
        if self.compute_dtype == torch.float32 or self.ranks > 1:  # Ranks gather their layers in bf16.
            return 0
        counts = self.parameters
        base = counts.linear + counts.experts + self.shapes.vocabulary * self.shapes.hidden
        return 2 * (counts.adapter + (base if self.dtype == "float32" else 0))

    def scoring_pass(self, tokens: float) -> float:
        """The peak of a pass without gradient, beyond the weights."""
        return self._gathered() + max(forward_bytes(self.shapes, self.compute_dtype, tokens), self._head(tokens))

    def training_pass(self, tokens: float, checkpointing: bool) -> float:
        """The peak of a forward and backward pass, beyond the weights and the optimizer."""
        shapes = self.shapes
        layers = [tokens * (self._around_mixer() + mixer_bytes(mixer, self.compute_dtype)) for mixer in shapes.mixers]
        kept = shapes.layers * tokens * FP32 * shapes.hidden if checkpointing else sum(layers)
        kept += tokens * 4 * FP32 * shapes.layer_inputs
        backward = max(layers) * (1.5 if checkpointing else 0.5)
        if self.on_cpu:  # An adapter drops three more tensors: the base's output, its own, and that one scaled.
            dropped = 0 if checkpointing else 3 * FP32 * tokens * self.parameters.adapted_outputs
            kept = _HEAP_GAPS * kept + _GAP_SHARE * dropped
        weights = self.bf16_copies() + self._gathered() + self._whole_gradients()
        return weights + kept + max(backward, self._head(tokens))

    def _around_mixer(self) -> float:
        """What a layer's norms and its MLP or experts keep of one token for the backward pass."""
        shapes, size = self.shapes, self.compute_dtype.itemsize
        recomputes = self.on_cpu and self.fast_path
        # A norm keeps its input and the normed values, both in fp32, and the next product keeps its output.
        norms = 2 * FP32 * self.parameters.normed + 2 * size * shapes.hidden
        if recomputes and self.parameters.fused_norms:
            norms = FP32 * self.parameters.normed
        # A gated MLP keeps both projections, the activation and the product. Of SiLU's, the last two are recomputed.
        tensors = {"silu": 2 if recomputes else 4, "clamped": 7}.get(shapes.activation, 4)
        # Experts compute in the dtype of their weights.
        mlp_size = FP32 if shapes.routes and self.dtype == "float32" and self.ranks == 1 else size
        return norms + mlp_size * (tensors * shapes.mlp + 2 * shapes.routes * shapes.hidden)

    def _head(self, tokens: float) -> float:
        logits = tokens * self.shapes.vocabulary
        if self.on_cpu or not self.fast_path:  # The logits, their log-probs and a gradient.
            return 3 * FP32 * min(logits, vocabulary_head.LOGITS_PER_CHUNK["cpu"] if self.fast_path else math.inf)
        mode = "compiled" if self.compiled else "eager"
        return _HEAD_BYTES[mode] * min(logits, LOGITS_PER_CHUNK[mode])

    def _gathered(self) -> float:
        """What a rank holds whole: the embeddings, the layer that runs, and the next one."""
        counts = self.parameters
        whole = counts.outside_layers + 2 * (counts.largest_layer + counts.adapter / self.shapes.layers)
        return self.compute_dtype.itemsize * whole if self.ranks > 1 else 0

    def _whole_gradients(self) -> float:
        """Gradients on their way into those that the optimizer reads, or else a frozen head that is widened."""
        shapes, counts, size = self.shapes, self.parameters, self.compute_dtype.itemsize
        matrix = shapes.vocabulary * shapes.hidden
        if counts.adapter:
            return FP32 * matrix if self.dtype != "float32" and size == FP32 and not self.on_cpu else 0
        if self.ranks > 1:  # The head's waits for the pass to end. Each is copied to fp32 before it is scattered.
            return size * matrix + (size + FP32) * max(counts.largest_layer, counts.outside_layers)
        if self.on_cpu and self.fast_path:  # The embedding's is added in place.
            return 0
        return FP32 * shapes.vocabulary * max(shapes.hidden, shapes.layer_inputs)
