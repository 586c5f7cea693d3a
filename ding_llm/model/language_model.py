"""Runs a causal LM on rows of tokens, by the fast paths that it allows.

`scoring.logprobs` is the way of a training pass: `hidden` merges the rows into a prefix tree, `packed` sends that
through the layers, and the head scores the action tokens. A model that cannot share prefixes gets padded rows instead.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ding_llm.errors import InputError

from . import scoring
from .attention import Attend, by_layer
from .head import Head
from .held_prefix import HeldPrefix
from .kernels import Kernels
from .layers import LayerMode, decoder_layers, expert_weights, run_in_mode, text_model
from .prefix_tree import PrefixTree
from .recompute import recomputing
from .rows import Row
from .upload import upload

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
        try:
            with self.autocast():
                tokens, positions, attend = self._beyond_held(PrefixTree([prefix]))
                self.packed(tokens, positions, held.recording(attend))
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
        inputs, indices = self._padded(rows)
        logits: Tensor = self.module(**inputs).logits.flatten(0, 1)
        return logits[self.tensor(indices)]

    def hidden(self, rows: Sequence[Row]) -> tuple[Tensor, np.ndarray]:
        """Final hidden states [N, D], and for every action token the index of the state that predicts it."""
        if not self.shares_prefixes:
            inputs, indices = self._padded(rows)
            return text_model(self.module)(**inputs)[0].flatten(0, 1), indices
        tree = PrefixTree([row.inputs for row in rows])
        nodes = np.concatenate([path[row.actions - 1] for path, row in zip(tree.paths, rows, strict=True)])
        states = self.packed(*self._beyond_held(tree))
        held_nodes = len(tree) - len(states)
        return states, nodes - held_nodes

    def packed(self, tokens: Any, positions: Any, attend: Attend) -> Tensor:
        """Final hidden states of tokens laid end to end, with `attend` deciding what each one sees."""
        with ExitStack() as stack:
            if torch.is_grad_enabled():
                stack.enter_context(self.kernels.around_lookup(self.module.get_input_embeddings()))
                if not self.mode.compiled:  # The compiler makes its own choice of what to keep.
                    stack.enter_context(recomputing())
            output = text_model(self.module)(
                input_ids=self.tensor(tokens)[None],
                position_ids=self.tensor(positions)[None],
                # Given any 4D mask, transformers builds none of its own, which would be N x N.
                attention_mask=torch.ones(1, 1, 1, 1, dtype=torch.bool, device=self.device),
                use_cache=False,
                ding_attend=by_layer(attend),
            )
        hidden: Tensor = output[0][0]
        return hidden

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

    def _beyond_held(self, tree: PrefixTree) -> tuple[np.ndarray, np.ndarray, Attend]:
        """The arguments of `packed` for the nodes that follow the held prefix, or for all if none is held."""
        start = self.held.length if self.held else 0
        attend = self.kernels.tree_attend(tree, start, self.device)
        if self.held:
            attend = self.held.prepending(attend)
        return tree.tokens[start:], tree.positions[start:], attend

    def _padded(self, rows: Sequence[Row]) -> tuple[dict[str, Any], np.ndarray]:
        """The model's inputs for padded rows, and the flat index of the position that predicts each action token."""
        # Padding on the right is never seen by a real token. The mask comes from lengths, as any id may be a real one.
        ids = pad_sequence([self.tensor(row.inputs) for row in rows], batch_first=True)
        width = ids.shape[1]
        mask = self.tensor(np.arange(width) < np.array([[len(row.inputs)] for row in rows]))
        indices = np.concatenate([index * width + row.actions - 1 for index, row in enumerate(rows)])
        return {"input_ids": ids, "attention_mask": mask, "use_cache": False}, indices
