"""Runs a causal LM on rows of tokens, by the fast paths that it allows.

`scoring.logprobs` is the way of a training pass: `hidden` merges the rows into a prefix tree, `read` sends that
through the layers, and the head scores the action tokens. A model that cannot share prefixes gets padded rows instead.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ding_llm.errors import InputError

from . import recurrent, scoring
from .attention import Attend, by_layer
from .head import Head, head_of
from .held_prefix import HeldPrefix
from .image_marks import has_images
from .kernels import Kernels
from .layers import LayerMode, decoder_layers, expert_weights, run_in_mode, text_model
from .prefix_tree import PrefixTree
from .recompute import recomputing
from .recurrent import Recur
from .routing import Routers, recording_prefix
from .rows import Row
from .tree_recurrence import TreeRecurrence
from .upload import upload
from .vision import IMAGE_TYPES, ImageTokens, Vision

CPU_MICROBATCH_TOKENS = 576


# (model, rows) -> tensors with a value for each action token, row after row. It may be sent to other processes.
PerToken: TypeAlias = Callable[[Any, Sequence[Row]], tuple[Tensor, ...]]


class Runner(Protocol):
    """A model as the learner uses it, whole or sharded. A pass takes up to `ranks` micro-batches side by side."""

    device: torch.device
    shares_prefixes: bool
    ranks: int
    gpu_parts: dict[str, str]
    microbatch_tokens: int
    """The tokens of one pass."""

    @property
    def config(self) -> Any: ...

    @property
    def precision(self) -> torch.dtype: ...

    @property
    def balance_coef(self) -> float | None: ...

    def run(self, fn: PerToken, shares: Sequence[Sequence[Row]]) -> tuple[Tensor, ...]:
        """`fn` of each micro-batch, joined, without gradient."""

    def run_with_grad(
        self, fn: PerToken, shares: Sequence[Sequence[Row]]
    ) -> AbstractContextManager[tuple[Tensor, ...]]:
        """The same with gradient. One `backward()` inside the block reaches the parameters by the block's end."""


@dataclass
class LanguageModel:
    """A transformers model, with the fast paths that `probe.prepare` has found to serve it. A `Runner` of one rank."""

    module: Any
    device: torch.device
    compute_dtype: torch.dtype = torch.float32
    head: Head | None = None
    """None: the logits must come from the model's own forward."""
    shares_prefixes: bool = False
    """Whether the model takes our attention, and so can run on a prefix tree."""
    is_hybrid: bool = False
    """Whether it shares prefixes and has recurrent layers, so that every pass needs a `Recur`."""
    vision: Vision | None = None
    """None: the model takes no images."""
    routers: Routers | None = None
    """None: the model has no balancing loss."""
    kernels: Kernels = field(default_factory=Kernels)
    mode: LayerMode = field(default_factory=LayerMode)
    gpu_parts: dict[str, str] = field(default_factory=dict)
    """Each part of the GPU's path that was asked for: `on`, or `off: ` and why."""
    microbatch_tokens: int = CPU_MICROBATCH_TOKENS
    held: HeldPrefix | None = None
    """The prefix of the innermost `holding` block."""
    ranks = 1

    @property
    def config(self) -> Any:
        return self.module.config

    @property
    def precision(self) -> torch.dtype:
        """The narrowest dtype that it computes in. Experts compute in that of their weights, also without autocast."""
        narrow = any(weight.dtype == torch.bfloat16 for weight in expert_weights(self.module))
        return torch.bfloat16 if narrow else self.compute_dtype

    @property
    def balance_coef(self) -> float | None:
        """The model's own weight for its balancing loss. None if it has no such loss, or its routers are frozen."""
        return self.routers.coef if self.routers and self.routers.train else None

    @torch.no_grad()
    def run(self, fn: PerToken, shares: Sequence[Sequence[Row]]) -> tuple[Tensor, ...]:
        (rows,) = shares
        return fn(self, rows)

    @contextmanager
    def run_with_grad(self, fn: PerToken, shares: Sequence[Sequence[Row]]) -> Iterator[tuple[Tensor, ...]]:
        (rows,) = shares
        yield fn(self, rows)

    @contextmanager
    def holding(self, prefix: np.ndarray) -> Iterator[None]:
        """Compute a prefix once for all passes in the block, whose rows must begin with it. Blocks may be nested."""
        outer = self.held
        held = HeldPrefix(len(prefix), parent=outer)
        tree = PrefixTree([prefix])
        nodes, attend, recur = self._beyond_held(tree, wanted=[len(prefix) - 1])
        try:
            with self.autocast(), recording_prefix(self.routers, held):
                self.read(tree, nodes, held.recording(attend), recur)
            if recur:
                held.record_snapshot(recur.snapshots.pop(len(prefix) - 1))
            self.held = held
            yield
            held.backward()
        finally:
            self.held = outer
            held.release()

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.compute_dtype == torch.bfloat16)

    def tensor(self, ids: Any) -> Tensor:
        """Integers of the host, on the model's device."""
        return upload(ids, self.device)

    logprobs = scoring.logprobs
    over_vocabulary = scoring.over_vocabulary

    def own_logits(self, rows: Sequence[Row]) -> Tensor:
        """The logits that predict the action tokens, by the model's own forward."""
        ids, mask, indices = self._padded(rows)
        if self.vision or has_images(ids):
            return self.logits_of(self._padded_hidden(ids, mask)[self.tensor(indices)])
        logits: Tensor = self.module(input_ids=self.tensor(ids), attention_mask=mask, use_cache=False).logits
        logits = logits.flatten(0, 1)
        return logits[self.tensor(indices)]

    def logits_of(self, hidden: Tensor) -> Tensor:
        """The logits of final hidden states, for a model that takes images."""
        head = head_of(self.module)
        logits: Tensor = head.linear(hidden).float() * head.scale
        return torch.tanh(logits / head.cap) * head.cap if head.cap else logits

    def hidden(self, rows: Sequence[Row]) -> tuple[Tensor, np.ndarray]:
        """Final hidden states [N, D], and for every action token the index of the state that predicts it."""
        if not self.shares_prefixes:
            ids, mask, indices = self._padded(rows)
            return self._padded_hidden(ids, mask), indices
        tree = PrefixTree([row.inputs for row in rows])
        nodes = np.concatenate([path[row.actions - 1] for path, row in zip(tree.paths, rows, strict=True)])
        states = self.read(tree, *self._beyond_held(tree))
        held_nodes = len(tree) - len(states)
        return states, nodes - held_nodes

    def read(self, tree: PrefixTree, nodes: np.ndarray, attend: Attend, recur: Recur | None = None) -> Tensor:
        """Final hidden states of some nodes of a tree. They hold each of their images whole."""
        tokens = tree.tokens[nodes]
        if not has_images(tree.tokens):
            return self.packed(tokens, tree.positions[nodes], attend, recur)
        vision = self.require_vision()
        by_sequence = [vision.positions(tree.tokens[path])[..., :-1] for path in tree.paths]
        positions = np.empty((*by_sequence[0].shape[:-1], len(tree)), np.int64)
        positions[..., np.concatenate(tree.paths)] = np.concatenate(by_sequence, -1)
        images = vision.image_tokens(tokens, self.device) if has_images(tokens) else None
        return self.packed(tokens, positions[..., nodes], attend, recur, images)

    def packed(
        self, tokens: Any, positions: Any, attend: Attend, recur: Recur | None = None, images: ImageTokens | None = None
    ) -> Tensor:
        """Final hidden states of tokens laid end to end, with `attend` and `recur` deciding what each one sees."""
        # Given any 4D mask, transformers builds none of its own, which would be N x N.
        mask: Any = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=self.device)
        if self.is_hybrid:
            assert recur is not None
            mask = recurrent.masks(self.mode.outside_compiled_code(recur), mask)
        with ExitStack() as stack:
            if torch.is_grad_enabled():
                stack.enter_context(self.kernels.around_lookup(self.module.get_input_embeddings()))
                if not self.mode.compiled:  # The compiler makes its own choice of what to keep.
                    stack.enter_context(recomputing())
            ids, positions = self.tensor(tokens)[None], self.tensor(positions)
            inputs = {"input_ids": ids} if images is None else self.require_vision().text_inputs(ids, images)
            output = text_model(self.module)(
                **inputs,
                position_ids=positions.unsqueeze(-2),
                attention_mask=mask,
                use_cache=False,
                ding_attend=by_layer(attend, positions),
            )
        hidden: Tensor = output[0][0]
        return hidden

    def next_position(self, sequence: np.ndarray) -> int:
        """The rotary position of a token that follows the sequence. An image may take fewer than it has tokens."""
        return int(self.require_vision().positions(sequence).max()) if has_images(sequence) else len(sequence)

    def require_vision(self) -> Vision:
        if self.vision is None:
            raise InputError(
                f"A sequence has an image, but a model of the type {self.config.model_type} takes none here. "
                f"Leave the images out, or use one of these types: {', '.join(IMAGE_TYPES)}."
            )
        return self.vision

    def layers(self) -> list[Any]:
        return decoder_layers(self.module)

    def checkpoint_layers(self) -> None:
        """Turn activation checkpointing on."""
        layers = self.layers()
        if not layers:
            raise InputError(f"{type(self.module).__name__} does not support train.activation_checkpointing. Unset it.")
        for layer in layers:
            run_in_mode(layer, self.mode)
        self.mode.checkpointed = True

    def _beyond_held(
        self, tree: PrefixTree, wanted: Sequence[int] = ()
    ) -> tuple[np.ndarray, Attend, TreeRecurrence | None]:
        """The arguments of `read` for the nodes that follow the held prefix, or for all if none is held."""
        held = self.held
        start = held.length if held else 0
        nodes = np.arange(start, len(tree))
        attend = self.kernels.tree_attend(tree, start, self.device)
        if held:
            attend = held.prepending(attend)
        if not self.is_hybrid:
            return nodes, attend, None
        known = {start - 1: held.snapshot} if held else {}
        return nodes, attend, TreeRecurrence(tree, nodes, self.device, known, wanted)

    def _padded(self, rows: Sequence[Row]) -> tuple[np.ndarray, Tensor, np.ndarray]:
        """Padded inputs, their mask, and the flat index of the position that predicts each action token."""
        # Padding on the right is never seen by a real token. The mask comes from lengths, as any id may be a real one.
        inputs = [row.inputs for row in rows]
        width = max(map(len, inputs))
        mask = np.arange(width) < np.array([[len(sequence)] for sequence in inputs])
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(inputs)
        indices = np.concatenate([index * width + row.actions - 1 for index, row in enumerate(rows)])
        return ids, self.tensor(mask), indices

    def _padded_hidden(self, ids: np.ndarray, mask: Tensor) -> Tensor:
        if has_images(ids):
            output = self.require_vision().forward(ids, self.device, attention_mask=mask, use_cache=False)
        else:
            output = text_model(self.module)(input_ids=self.tensor(ids), attention_mask=mask, use_cache=False)
        hidden: Tensor = output[0].flatten(0, 1)
        return hidden
