"""The model that estimates the return from each token on."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ding_llm.config import Config
from ding_llm.model.language_model import LanguageModel, Row

from .losses import value_loss
from .masked import masked_mean, masked_variance
from .microbatch import Splitter
from .optimizer import Optimizer


class Critic:
    """A language model with one number for its output. It shares prefixes and micro-batches as the policy does."""

    def __init__(self, cfg: Config, model: LanguageModel) -> None:
        self._cfg = cfg
        width = model.module.get_output_embeddings().weight.shape[1]
        self._model = replace(model, module=model.module.base_model, head=None)
        # From zero, so that the first advantages are plain returns rather than noise.
        self._head = nn.ParameterDict({"weight": torch.zeros(width), "bias": torch.zeros(())}).to(model.device)
        self._module = nn.ModuleDict({"body": self._model.module, "head": self._head})
        self._optimizer = Optimizer(cfg.train, self._module.parameters())

    def values(self, batch: Mapping[str, Tensor]) -> Tensor:
        """[B, T]: the value of the state in which each action token was chosen."""
        return self._splitter(batch).gather(self._model, self._forward)

    def update(self, batch: Mapping[str, Tensor], lr: float) -> dict[str, float]:
        """One optimizer step toward the batch's `returns`."""
        old, returns, mask = batch["values"], batch["returns"], batch["action_mask"]
        values, splitter, clip = old.clone(), self._splitter(batch), self._cfg.critic.cliprange_value
        self._optimizer.zero_grad()
        for part in splitter.split(self._model, splitter.rows):
            live = self._forward(part.rows)
            value_loss(values.index_put(part.cells, live), old, returns, mask, clip)[0].backward()
            values[part.cells] = live.detach()
            del live  # Frees its graph before the next part's is built.
        spread, error = (masked_variance(each, mask).item() for each in (returns, returns - old))
        metrics = self._optimizer.step(lr) | {
            "value_mean": masked_mean(old, mask).item(),
            "explained_variance": 1 - error / spread if spread > 1e-12 else 0.0,
        }
        return value_loss(values, old, returns, mask, clip)[1] | {f"critic/{k}": v for k, v in metrics.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self._trained(), "optimizer": self._optimizer.state_dict()}

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, weight in self._trained().items():
            weight.copy_(state["weights"][name])
        self._optimizer.load_state_dict(state["optimizer"])

    def _trained(self) -> dict[str, Tensor]:
        return {name: each.detach() for name, each in self._module.named_parameters() if each.requires_grad}

    def _splitter(self, batch: Mapping[str, Tensor]) -> Splitter:
        return Splitter(batch, self._cfg.train.tokens_per_microbatch)

    def _forward(self, rows: list[Row]) -> Tensor:
        with self._model.autocast():
            hidden, places = self._model.hidden(rows)
        value: Tensor = hidden[self._model.tensor(places)].float() @ self._head["weight"] + self._head["bias"]
        return value
