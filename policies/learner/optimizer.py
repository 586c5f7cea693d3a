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
    def __init__(self, cfg: TrainConfig, parameters: Iterable[nn.Parameter]) -> None:
        self._cfg = cfg
        self._parameters = [each for each in parameters if each.requires_grad]
        if any(parameter.dtype == torch.bfloat16 for parameter in self._parameters):
            raise InputError(
                "A weight that is held in bfloat16 is set to train, and its updates would round away. "
                "Set model.frozen_dtype=float32."
            )
        groups = [
            {"params": [each for each in self._parameters if each.ndim > 1], "weight_decay": cfg.weight_decay},
            {"params": [each for each in self._parameters if each.ndim <= 1], "weight_decay": 0.0},
        ]
        self._adamw = torch.optim.AdamW(groups, betas=cfg.betas, fused=True)
        self._nonfinite_steps = 0
        self._reminder = Reminder()

    def zero_grad(self) -> None:
        """Every parameter keeps one gradient buffer for good, which exists before any activations do.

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
        norm = self._norm()
        size = norm.item()
        if math.isfinite(size):
            if self._cfg.max_grad_norm is not None and size > self._cfg.max_grad_norm:
                nn.utils.clip_grads_with_norm_(self._parameters, self._cfg.max_grad_norm, norm)
            for group in self._adamw.param_groups:
                group["lr"] = lr
            self._adamw.step()
        else:
            self._nonfinite_steps += 1
            self._reminder.warn(
                "The gradient is not finite, so this update is skipped. Check the loss and the rewards."
            )
        return {"grad_norm": size, "lr": lr, "nonfinite_steps": self._nonfinite_steps}

    def state_dict(self) -> dict[str, Any]:
        # Hyper-parameters are left to the config.
        return {"moments": self._adamw.state_dict()["state"], "nonfinite_steps": self._nonfinite_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        moments = {
            index: {
                key: value.clone() if key == "step" else self._fitted(value, self._numbered(index))
                for key, value in each.items()
            }
            for index, each in state["moments"].items()
        }
        self._adamw.load_state_dict({**self._adamw.state_dict(), "state": moments})
        self._nonfinite_steps = state["nonfinite_steps"]

    def _norm(self) -> Tensor:
        return nn.utils.get_total_norm([each.grad for each in self._parameters if each.grad is not None])

    def _numbered(self, index: int) -> Tensor:
        """The parameter that has this number in the state."""
        matrices, vectors = (group["params"] for group in self._adamw.param_groups)
        parameter: Tensor = (matrices + vectors)[index]
        return parameter

    def _fitted(self, moment: Tensor, parameter: Tensor) -> Tensor:
        # Earlier checkpoints hold the critic's bias as a scalar.
        return moment.reshape(parameter.shape).clone()
