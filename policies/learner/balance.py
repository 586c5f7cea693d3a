"""A mixture of experts' balancing loss, as a term of one update's loss."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor

from ding_llm.config import Config
from ding_llm.errors import InputError
from ding_llm.model.language_model import LanguageModel, PerToken, Runner
from ding_llm.model.routing import with_balance_loss


def check_balance_coef(cfg: Config, model: Runner) -> None:
    if cfg.train.balance_coef and model.balance_coef is None:
        raise InputError(
            "train.balance_coef has no effect: this model has no balancing loss in transformers, "
            "or its routers do not train, as under LoRA. Unset it."
        )


class BalanceTerm:
    """The rows' balancing losses, each weighted by its share of the batch's action tokens, times a coefficient."""

    def __init__(self, cfg: Config, model: Runner, action_mask: Tensor) -> None:
        wanted = model.balance_coef if cfg.train.balance_coef is None else cfg.train.balance_coef
        self.coef = 0.0 if model.balance_coef is None else wanted or 0.0
        self._routers = model.routers if self.coef and isinstance(model, LanguageModel) else None
        self._tokens = action_mask.count_nonzero().clamp(min=1)
        self._mean = torch.zeros((), device=action_mask.device)

    def watching(self) -> AbstractContextManager[None]:
        """The block for all of the update's passes, forward and backward. A rank watches its own routers."""
        return self._routers.hooked() if self._routers else nullcontext()

    def added_to(self, fn: PerToken) -> PerToken:
        """`fn`, with one more output if the term is on."""
        return partial(with_balance_loss, fn) if self.coef else fn

    def of_microbatch(self, added_outputs: Sequence[Tensor]) -> Tensor | float:
        """A micro-batch's part of the term."""
        if not self.coef:
            return 0.0
        (losses,) = added_outputs
        part = losses.sum() / self._tokens
        self._mean += part.detach()
        return self.coef * part

    def metrics(self) -> dict[str, float]:
        return {"balance_loss": self._mean.item()} if self.coef else {}
