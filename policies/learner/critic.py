"""The model that estimates the return from each token on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor, nn

from ding_llm.config import Config
from ding_llm.model.architecture import is_multimodal, with_wrapper_names
from ding_llm.model.language_model import LanguageModel, Runner
from ding_llm.model.layers import text_model
from ding_llm.model.rows import Row
from ding_llm.policies.losses import value_loss
from ding_llm.policies.masked import masked_mean, masked_variance, unread_metrics

from .balance import BalanceTerm
from .microbatch import Microbatch, Splitter
from .optimizer import Optimizer, Stepper


@dataclass
class ValueModel(LanguageModel):
    """A language model with one number for its output."""

    parts: nn.ModuleDict = field(kw_only=True)
    """The `body`, which is `module`, and the `head`."""

    @classmethod
    def of(cls, model: LanguageModel) -> "ValueModel":
        """The language model's body under a new value head."""
        body = model.module.base_model
        if body is model.module and not is_multimodal(body.config):  # Llama 4 calls itself its own base model.
            body = text_model(body)
        width = model.module.get_output_embeddings().weight.shape[1]
        # From zero, so that the first advantages are plain returns rather than noise. A scalar could not be sharded.
        head = nn.ParameterDict({"weight": torch.zeros(width), "bias": torch.zeros(1)}).to(model.device)
        parts = nn.ModuleDict({"body": body, "head": head})
        attributes: dict[str, Any] = {attribute.name: getattr(model, attribute.name) for attribute in fields(model)}
        attributes.update(module=body, head=None, parts=parts)
        return cls(**attributes)

    def values(self, rows: Sequence[Row]) -> tuple[Tensor]:
        with self.autocast():
            hidden, places = self.hidden(rows)
        head: Any = self.parts["head"]
        return (hidden[self.tensor(places)].float() @ head["weight"].float() + head["bias"],)


class Critic:
    """Trains a `ValueModel`, which shares prefixes and micro-batches as the policy does."""

    def __init__(self, cfg: Config, model: ValueModel) -> None:
        self._cfg = cfg
        self._module = model.parts
        self._model: Runner = model
        self._optimizer: Stepper = Optimizer(cfg.train, model.parts.parameters(), model.parts, cfg.critic.lr)

    def values(self, batch: Mapping[str, Tensor]) -> Tensor:
        """[B, T]: the value of the state in which each action token was chosen."""
        return Splitter(batch).gather(self._model, ValueModel.values)

    def update(self, batch: Mapping[str, Tensor], lr: float) -> dict[str, float]:
        """One optimizer step toward the batch's `returns`."""
        old_values = batch["values"]
        returns = batch["returns"]
        mask = batch["action_mask"]
        tokens = mask.count_nonzero()
        values = old_values.clone()
        clip_range = self._cfg.critic.cliprange_value
        balance = BalanceTerm(self._cfg, self._model, mask)
        forward = balance.added_to(ValueModel.values)

        def backward(microbatch: Microbatch) -> None:
            with self._model.run_with_grad(forward, microbatch.shares) as (live, *added), unread_metrics():
                old, target, ones = (tensor[microbatch.cells][None] for tensor in (old_values, returns, mask))
                mean, _ = value_loss(live[None], old, target, ones, clip_range)
                (mean * len(live) / tokens + balance.of_microbatch(added)).backward()
            values[microbatch.cells] = live.detach()

        splitter = Splitter(batch)
        self._optimizer.zero_grad()
        with balance.watching():
            splitter.run(self._model, splitter.rows, backward)
        variance = masked_variance(returns, mask).item()
        unexplained = masked_variance(returns - old_values, mask).item()
        metrics = self._optimizer.step(lr) | {
            "value_mean": masked_mean(old_values, mask).item(),
            "explained_variance": 1 - unexplained / variance if variance > 1e-12 else 0.0,
            **balance.metrics(),
        }
        _, loss_metrics = value_loss(values, old_values, returns, mask, clip_range)
        return loss_metrics | {f"critic/{name}": value for name, value in metrics.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self._trained_weights(), "optimizer": self._optimizer.state_dict()}

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        own = self._trained_weights()
        weights = with_wrapper_names(state["weights"], own)
        for name, weight in own.items():
            weight.copy_(weights[name])
        self._optimizer.load_state_dict(state["optimizer"])

    def _trained_weights(self) -> dict[str, Tensor]:
        return {name: weight.detach() for name, weight in self._module.named_parameters() if weight.requires_grad}
