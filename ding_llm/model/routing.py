"""The routers of a mixture of experts, and the loss that keeps them from favouring a few experts.

A sequence's loss is transformers' `aux_loss` for that sequence alone: E * sum over the E experts of f * P. Here f is
how often an expert is among the chosen, and P its probability, both as means over the sequence's tokens and all layers.
So it does not depend on which other sequences share the pass.
"""

import inspect
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from .held_prefix import HeldPrefix
from .layers import LayerMode, text_model
from .prefix_tree import PrefixTree
from .rows import Row

if TYPE_CHECKING:
    from .language_model import LanguageModel, PerToken

_INSIDE_ADAPTER = re.compile(r"\.(base_layer|original_module|modules_to_save)\b.*")


class Routers:
    """Records the logits of a model's routers."""

    def __init__(self, routers: list[nn.Module], output_index: int, config: Any, mode: LayerMode) -> None:
        self.coef: float = config.router_aux_loss_coef or 0.0
        self._routers = routers
        self._output_index = output_index
        self._top_k: int = config.num_experts_per_tok
        self._mode = mode
        self.is_hooked = False
        self._logits: list[Tensor] | None = None

    @classmethod
    def of(cls, module: Any, mode: LayerMode) -> "Routers | None":
        """None unless transformers has this balancing loss for the model. Others balance by a bias, or not at all."""
        decoder = text_model(module)
        config = decoder.config
        if not hasattr(inspect.getmodule(type(decoder)), "load_balancing_loss_func"):
            return None
        recorder = decoder.can_record_outputs.get("router_logits")
        router_class = getattr(recorder, "target_class", None)
        has_settings = hasattr(config, "router_aux_loss_coef") and hasattr(config, "num_experts_per_tok")
        if not has_settings or router_class is None or not router_class.__name__.endswith("Router"):
            return None
        names = [name for name, layer in decoder.named_modules() if isinstance(layer, router_class)]
        outer_names = dict.fromkeys(_INSIDE_ADAPTER.sub("", name) for name in names)
        return cls([decoder.get_submodule(name) for name in outer_names], recorder.index, config, mode)

    @property
    def train(self) -> bool:
        return any(weight.requires_grad for router in self._routers for weight in router.parameters())

    @contextmanager
    def hooked(self) -> Iterator[None]:
        """Keeps hooks on the routers for the block. Blocks may be nested.

        A compiled layer needs the same hooks when activation checkpointing runs it again, and CUDA graphs allow none.
        """
        was_hooked = self.is_hooked
        with ExitStack() as hooks:
            if not was_hooked:
                record: Any = self._record
                for router in self._routers:
                    hooks.enter_context(router.register_forward_hook(self._mode.outside_compiled_code(record)))
            self.is_hooked = True
            try:
                yield
            finally:
                self.is_hooked = was_hooked

    @contextmanager
    def recording(self) -> Iterator[list[Tensor]]:
        """Gives the list that gets each router's logits [tokens, experts], for one pass in the block."""
        self._logits = []
        try:
            with self.hooked():
                yield self._logits
        finally:
            self._logits = None

    def usage(self, logits: list[Tensor]) -> Tensor:
        """[tokens, 2 * experts]: whether a token chose each expert, then its probabilities. Means over the layers."""
        total = logits[0].new_zeros(len(logits[0]), 2 * logits[0].shape[1], dtype=torch.float32)
        for layer_logits in logits:
            probabilities = layer_logits.float().softmax(-1)
            chosen = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(self._top_k).indices, 1.0)
            total = total + torch.cat([chosen, probabilities], 1)
        return total / len(logits)

    def _record(self, router: nn.Module, args: Any, output: Sequence[Tensor]) -> None:
        if self._logits is not None:
            self._logits.append(output[self._output_index].flatten(0, -2))


@contextmanager
def recording_prefix(routers: Routers | None, held: HeldPrefix) -> Iterator[None]:
    """Notes how the prefix that is computed in the block uses the experts, if the passes to come will ask."""
    if routers is None or not routers.is_hooked:
        yield
        return
    with routers.recording() as logits:
        yield
    held.record_expert_usage(routers.usage(logits).sum(0))


def with_balance_loss(fn: "PerToken", model: "LanguageModel", rows: Sequence[Row]) -> tuple[Tensor, ...]:
    """The outputs of `fn`, and then for each action token the balancing loss of its row."""
    assert model.routers
    with model.routers.recording() as logits:
        outputs = fn(model, rows)
    lengths = np.array([len(row.tokens) - 1 for row in rows])
    tokens = _computed_tokens(model, rows, lengths)
    starts = np.cumsum([0, *map(len, tokens[:-1])])
    usage = model.routers.usage(logits)
    sums = nn.functional.embedding_bag(model.tensor(np.concatenate(tokens)), usage, model.tensor(starts), mode="sum")
    held = model.held
    while held is not None:
        sums = sums + held.expert_usage
        held = held.parent
    chosen, probabilities = (sums / model.tensor(lengths)[:, None]).chunk(2, 1)
    losses = chosen.shape[1] * (chosen * probabilities).sum(1)
    row_of_action = np.repeat(np.arange(len(rows)), [len(row.actions) for row in rows])
    return *outputs, losses[model.tensor(row_of_action)]


def _computed_tokens(model: "LanguageModel", rows: Sequence[Row], lengths: np.ndarray) -> list[np.ndarray]:
    """For each row, where its tokens are among those of the pass. That leaves out padding and a held prefix."""
    if not model.shares_prefixes:
        return [index * lengths.max() + np.arange(length) for index, length in enumerate(lengths)]
    held_tokens = model.held.length if model.held else 0
    return [path[held_tokens:] - held_tokens for path in PrefixTree([row.inputs for row in rows]).paths]
