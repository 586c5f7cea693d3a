"""An optimizer with a schedule, clipping, and a guard against non-finite gradients."""

import math
from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ding_llm._core.log import Reminder, logger
from ding_llm.config.schema import TrainConfig
from ding_llm.errors import InputError

from .optimizer_choice import OwnOptimizer, build_optimizers

_WEIGHT_KEYS = ("params", "param_names")


def check_schedule(cfg: TrainConfig) -> None:
    if cfg.warmup_ratio and cfg.warmup_steps:
        raise InputError("train.warmup_ratio and train.warmup_steps both give the warm-up. Unset one.")
    if cfg.schedule != "constant" and cfg.steps is None:
        raise InputError(f"train.schedule={cfg.schedule} needs to know where the run ends. Set train.steps.")
    if cfg.warmup_ratio and cfg.steps is None:
        raise InputError("train.warmup_ratio needs to know where the run ends. Set train.steps.")


def warmup_steps(cfg: TrainConfig) -> int:
    """The length of the warm-up. A share is rounded up, but not for a float's error: 0.07 of 100 steps is 7."""
    return cfg.warmup_steps or math.ceil(round(cfg.warmup_ratio * (cfg.steps or 0), 9))


def schedule_factor(cfg: TrainConfig, steps_done: int) -> float:
    """The next step's share of the peak rate. It is above 0 for every step of the run, so that none is wasted."""
    warmup = warmup_steps(cfg)
    if steps_done < warmup:
        return (steps_done + 1) / warmup
    if cfg.schedule == "constant" or cfg.steps is None:
        return 1.0
    progress = min((steps_done - warmup) / max(cfg.steps - warmup, 1), 1)
    return 1 - progress if cfg.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2


class Stepper(Protocol):
    """An optimizer as the learner uses it, whole or sharded."""

    def zero_grad(self) -> None: ...

    def step(self, lr: float) -> dict[str, float]: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Optimizer:
    """Steps the torch optimizers of the trained parameters: those of the config, or the user's `own`.

    `peak_lr` is the rate that they are made with. `step` scales every group's own rate by its `lr` over that one, so
    groups keep their ratios.
    """

    def __init__(
        self,
        cfg: TrainConfig,
        parameters: Iterable[nn.Parameter],
        module: nn.Module | None = None,
        peak_lr: float | None = None,
        own: OwnOptimizer | None = None,
    ) -> None:
        self._cfg = cfg
        self._parameters: list[Tensor] = [parameter for parameter in parameters if parameter.requires_grad]
        if any(parameter.dtype == torch.bfloat16 for parameter in self._parameters):
            raise InputError(
                "A weight that is held in bfloat16 is set to train, and its updates would round away. "
                "Set model.frozen_dtype=float32."
            )
        self._peak_lr = peak_lr or 1.0  # Rates of 0 have no ratios.
        self._optimizers = build_optimizers(cfg, self._peak_lr, self._parameters, module, own)
        self.name = "+".join(type(optimizer).__name__ for optimizer in self._optimizers)
        self._state_order: list[Tensor] = [parameter for group in self._groups() for parameter in group["params"]]
        """The parameters as the optimizers' states number them."""
        trained = set(self._parameters)
        # The user's optimizer may hold frozen ones, which a script can let train later.
        self._parameters += [parameter for parameter in self._state_order if parameter not in trained]
        self._first_settings = [deepcopy(_settings(group)) for group in self._groups()]
        self._nonfinite_steps = 0
        self._reminder = Reminder()

    def zero_grad(self) -> None:
        """Zero the gradients in place. Each parameter keeps one buffer, which exists before any activations do.

        An optimizer passes over a missing gradient but not a zero one, and skipping rows must not change the update.
        Also, buffers made anew in each step would split up the memory that activations reuse.
        """
        for optimizer in self._optimizers:
            optimizer.zero_grad(set_to_none=False)
        for parameter in self._parameters:
            if not parameter.requires_grad:
                parameter.grad = None
            elif parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def step(self, lr: float) -> dict[str, float]:
        """Clip the gradient and update the weights. A gradient that is not finite is skipped, and counted."""
        rates = [lr * (float(group["lr"]) / self._peak_lr) for group in self._groups()]
        norm = self._norm()
        grad_norm = norm.item()
        if math.isfinite(grad_norm):
            limit = self._max_grad_norm()
            if limit is not None and grad_norm > limit:
                nn.utils.clip_grads_with_norm_(self._parameters, limit, norm)
            self._step_at(rates)
        else:
            self._nonfinite_steps += 1
            self._reminder.warn(
                "The gradient is not finite, so this update is skipped. Check the loss and the rewards."
            )
        return {"grad_norm": grad_norm, "lr": rates[0], "nonfinite_steps": self._nonfinite_steps}

    def state_dict(self) -> dict[str, Any]:
        """`moments` is the state of the first optimizer, and `other_moments` that of the rest.

        Hyper-parameters are left to the config. `groups` has only what has changed in them, as some keep state there.
        """
        states = [optimizer.state_dict() for optimizer in self._optimizers]
        groups = zip(self._groups(), self._first_settings, strict=True)
        return {
            "name": self.name,
            "shapes": self._shapes(),
            "moments": states[0]["state"],
            "other_moments": [state["state"] for state in states[1:]],
            "groups": [_changed_settings(group, first) for group, first in groups],
            "extras": [{key: state[key] for key in state if key not in ("state", "param_groups")} for state in states],
            "nonfinite_steps": self._nonfinite_steps,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Earlier checkpoints have only AdamW's `moments`, and `nonfinite_steps`."""
        self._nonfinite_steps = state["nonfinite_steps"]
        if (name := state.get("name", "AdamW")) != self.name:  # Resuming has asked for checkpoint.allow_changes.
            logger.warning("The checkpoint's optimizer is %s, so %s begins without its state.", name, self.name)
            return
        self._check_weights(state)
        first_moments = {index: self._restored(index, saved) for index, saved in state["moments"].items()}
        all_moments = [first_moments, *deepcopy(state.get("other_moments", []))]
        changes = state.get("groups") or [{}] * len(self._first_settings)
        settings = (deepcopy(first | changed) for first, changed in zip(self._first_settings, changes, strict=True))
        extras = state.get("extras") or [{}]
        for optimizer, moments, extra in zip(self._optimizers, all_moments, deepcopy(extras), strict=True):
            groups = [
                {key: group[key] for key in _WEIGHT_KEYS if key in group} | next(settings)
                for group in optimizer.state_dict()["param_groups"]
            ]
            optimizer.load_state_dict({"state": moments, "param_groups": groups, **extra})

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _step_at(self, rates: list[float]) -> None:
        """Between steps, each group holds its peak rate, which the user may change."""
        groups = self._groups()
        peaks = [group["lr"] for group in groups]
        try:
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate
            for optimizer in self._optimizers:
                optimizer.step()
        finally:
            for group, peak in zip(groups, peaks, strict=True):
                group["lr"] = peak

    def _shapes(self) -> list[list[list[int]]]:
        """The shape of each whole parameter, group by group."""
        return [[list(self._whole_shape(parameter)) for parameter in group["params"]] for group in self._groups()]

    def _check_weights(self, state: Mapping[str, Any]) -> None:
        if any(isinstance(index, int) and index >= len(self._state_order) for index in state["moments"]):
            raise InputError(
                "The checkpoint's optimizer trained more weights than this model does. Freeze only what its run froze."
            )
        shapes = state.get("shapes", self._shapes())
        if shapes != self._shapes() and (state["moments"] or len(shapes) != len(self._shapes())):
            raise InputError(
                "The checkpoint's optimizer trained other weights than this one does, or in other groups. "
                "Freeze what its run froze, and make the optimizer as that did."
            )

    def _restored(self, index: Any, saved: Any) -> Any:
        """A copy of one parameter's state. AdamW's and SGD's moments have its shape, and can be sharded with it."""
        if type(self._optimizers[0]) not in (torch.optim.AdamW, torch.optim.SGD):
            return deepcopy(saved)
        parameter = self._state_order[index]
        return {
            name: value.clone() if name == "step" else self._restore_moment(name, value, parameter)
            for name, value in saved.items()
        }

    # A rank of a sharded learner overrides these four.

    def _norm(self) -> Tensor:
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        return nn.utils.get_total_norm(gradients)

    def _max_grad_norm(self) -> float | None:
        return self._cfg.max_grad_norm

    def _whole_shape(self, parameter: Tensor) -> torch.Size:
        return parameter.shape

    def _restore_moment(self, name: str, moment: Tensor, parameter: Tensor) -> Tensor:
        # Earlier checkpoints hold the critic's bias as a scalar.
        return moment.reshape(parameter.shape).clone()


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _WEIGHT_KEYS}


def _changed_settings(group: Mapping[str, Any], first: Mapping[str, Any]) -> dict[str, Any]:
    """What differs from a group's `first` settings. Tensors and containers always count as changed."""
    return {
        key: value
        for key, value in _settings(group).items()
        if key not in first or isinstance(value, Tensor | list | dict) or value != first[key]
    }
