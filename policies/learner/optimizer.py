"""AdamW with a schedule, clipping, and a guard against non-finite gradients."""

import math
from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ding_llm._core.log import Reminder
from ding_llm.config.schema import TrainConfig
from ding_llm.errors import InputError


def check_schedule(cfg: TrainConfig) -> None:
    if cfg.schedule != "constant" and cfg.steps is None:
        raise InputError(f"train.schedule={cfg.schedule} needs to know where the run ends. Set train.steps.")


def schedule_factor(cfg: TrainConfig, steps_done: int) -> float:
    """The next step's share of the peak rate. It is above 0 for every step of the run, so that none is wasted."""
    if steps_done < cfg.warmup_steps:
        return (steps_done + 1) / cfg.warmup_steps
    if cfg.schedule == "constant" or cfg.steps is None:
        return 1.0
    progress = min((steps_done - cfg.warmup_steps) / max(cfg.steps - cfg.warmup_steps, 1), 1)
    return 1 - progress if cfg.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2


class Stepper(Protocol):
    """An optimizer as the learner uses it, whole or sharded."""

    def zero_grad(self) -> None: ...

    def step(self, lr: float) -> dict[str, float]: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Optimizer:
    """AdamW over the trained parameters. Only matrices decay."""

    def __init__(self, cfg: TrainConfig, parameters: Iterable[nn.Parameter]) -> None:
        self._cfg = cfg
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        if any(parameter.dtype == torch.bfloat16 for parameter in self._parameters):
            raise InputError(
                "A weight that is held in bfloat16 is set to train, and its updates would round away. "
                "Set model.frozen_dtype=float32."
            )
        matrices = [parameter for parameter in self._parameters if parameter.ndim > 1]
        vectors = [parameter for parameter in self._parameters if parameter.ndim <= 1]
        self._state_order = matrices + vectors
        """The parameters as AdamW's state numbers them."""
        groups = [{"params": matrices, "weight_decay": cfg.weight_decay}, {"params": vectors, "weight_decay": 0.0}]
        self._adamw = torch.optim.AdamW(groups, betas=cfg.betas, fused=True)
        self._nonfinite_steps = 0
        self._reminder = Reminder()

    def zero_grad(self) -> None:
        """Zero the gradients in place. Each parameter keeps one buffer, which exists before any activations do.

        AdamW passes over a missing gradient but not a zero one, and skipping rows must not change the update. Also,
        buffers made anew in each step would split up the memory that activations reuse.
        """
        self._adamw.zero_grad(set_to_none=False)
        for parameter in self._parameters:
            if not parameter.requires_grad:
                parameter.grad = None
            elif parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def step(self, lr: float) -> dict[str, float]:
        """Clip the gradient and update the weights. A gradient that is not finite is skipped, and counted."""
        norm = self._norm()
        grad_norm = norm.item()
        if math.isfinite(grad_norm):
            limit = self._max_grad_norm()
            if limit is not None and grad_norm > limit:
                nn.utils.clip_grads_with_norm_(self._parameters, limit, norm)
            for group in self._adamw.param_groups:
                group["lr"] = lr
            self._adamw.step()
        else:
            self._nonfinite_steps += 1
            self._reminder.warn(
                "The gradient is not finite, so this update is skipped. Check the loss and the rewards."
            )
        return {"grad_norm": grad_norm, "lr": lr, "nonfinite_steps": self._nonfinite_steps}

    def state_dict(self) -> dict[str, Any]:
        # Hyper-parameters are left to the config.
        return {"moments": self._adamw.state_dict()["state"], "nonfinite_steps": self._nonfinite_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if any(index >= len(self._state_order) for index in state["moments"]):
            raise InputError(
                "The checkpoint's optimizer trained more weights than this model does. Freeze only what its run froze."
            )
        moments = {
            index: {
                name: value.clone() if name == "step" else self._restore_moment(value, self._state_order[index])
                for name, value in saved.items()
            }
            for index, saved in state["moments"].items()
        }
        self._adamw.load_state_dict({**self._adamw.state_dict(), "state": moments})
        self._nonfinite_steps = state["nonfinite_steps"]

    # A rank of a sharded learner overrides these three.

    def _norm(self) -> Tensor:
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        return nn.utils.get_total_norm(gradients)

    def _max_grad_norm(self) -> float | None:
        return self._cfg.max_grad_norm

    def _restore_moment(self, moment: Tensor, parameter: Tensor) -> Tensor:
        # Earlier checkpoints hold the critic's bias as a scalar.
        return moment.reshape(parameter.shape).clone()
