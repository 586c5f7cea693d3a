"""Makes the torch optimizers that `train.optimizer` names, or that a script gives."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from ding_llm._core.log import logger
from ding_llm._core.names import name_of
from ding_llm._core.plugins import Registry, accepted
from ding_llm.config.schema import TrainConfig
from ding_llm.errors import InputError, first_line, import_extra
from ding_llm.model.layers import layer_matrices

from .muon import Muon

Optimizers: TypeAlias = list[torch.optim.Optimizer]
OwnOptimizer: TypeAlias = torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | Callable[..., Any]
"""An optimizer, several that share the weights out, or a function or class that makes either."""

_BUILT_IN = Registry("optimizer")


def build_optimizers(
    cfg: TrainConfig, lr: float, weights: list[Tensor], module: nn.Module | None, own: OwnOptimizer | None
) -> Optimizers:
    """The optimizers of a module's trained `weights`: the user's `own`, or else those of the config."""
    if own is None and cfg.optimizer in _BUILT_IN:
        return _built_in(cfg, lr, weights, module)
    chosen = _BUILT_IN.get(cfg.optimizer) if own is None else own
    takes_lr = callable(chosen) and _takes_lr(chosen)
    if not takes_lr and cfg.lr not in (0, TrainConfig().lr):
        logger.warning("train.lr has no effect, as the optimizer %s has its own rates.", name_of(chosen))
    args = ({"lr": lr} if takes_lr else {}) | (cfg.optimizer_args if own is None else {})
    made = _call_factory(chosen, weights, module, args) if callable(chosen) else chosen
    optimizers = list(made) if isinstance(made, list | tuple) else [made]
    assert module is not None
    _check_own(optimizers, module)
    for optimizer in optimizers:
        if optimizer.state:  # It may date from before the weights were widened or moved. Loading casts it to theirs.
            optimizer.load_state_dict(optimizer.state_dict())
    return optimizers


def check_optimizer(cfg: TrainConfig) -> None:
    """Refuse an unknown name, and a built-in's bad arguments. This needs no model, and runs no plug-in."""
    if "lr" in cfg.optimizer_args:
        raise InputError("train.optimizer_args has `lr`. Set train.lr instead.")
    if cfg.optimizer not in _BUILT_IN:
        if ":" not in cfg.optimizer and "." not in cfg.optimizer:
            _BUILT_IN.get(cfg.optimizer)  # Raises, with a suggestion.
        return
    for name in ("betas", "weight_decay"):
        if name in cfg.optimizer_args:
            raise InputError(f"train.optimizer_args has `{name}`. For {cfg.optimizer}, set train.{name} instead.")
    if cfg.optimizer_args or cfg.optimizer == "adamw_8bit":
        _built_in(cfg, cfg.lr, [nn.Parameter(torch.zeros(2, 2))], None)


def load_plugin(cfg: TrainConfig) -> None:
    """Import the optimizer's file, so that a mistake in it shows before the weights load."""
    _BUILT_IN.get(cfg.optimizer)


def _built_in(cfg: TrainConfig, lr: float, weights: list[Tensor], module: nn.Module | None) -> Optimizers:
    try:
        optimizers: Optimizers = _BUILT_IN.get(cfg.optimizer)(cfg, lr, weights, module)
    except InputError:
        raise
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"train.optimizer_args does not fit {cfg.optimizer}: {first_line(error)}") from error
    return optimizers


@_BUILT_IN.register_module("adamw")
def _adamw(cfg: TrainConfig, lr: float, weights: list[Tensor], module: nn.Module | None) -> Optimizers:
    arguments = {"fused": True} | cfg.optimizer_args
    return [torch.optim.AdamW(_decay_groups(cfg, weights), lr, cfg.betas, **arguments)]


@_BUILT_IN.register_module("sgd")
def _sgd(cfg: TrainConfig, lr: float, weights: list[Tensor], module: nn.Module | None) -> Optimizers:
    return [torch.optim.SGD(_decay_groups(cfg, weights), lr, **cfg.optimizer_args)]


@_BUILT_IN.register_module("adamw_8bit")
def _adamw_8bit(cfg: TrainConfig, lr: float, weights: list[Tensor], module: nn.Module | None) -> Optimizers:
    """Embeddings keep moments in fp32: their rows' gradients differ too much in size for 8 bits."""
    bitsandbytes = import_extra("bitsandbytes", "nf4", "train.optimizer=adamw_8bit")
    matrices, rest = _split(cfg, weights, module)
    quantized = bitsandbytes.optim.AdamW8bit(
        matrices, lr, cfg.betas, weight_decay=cfg.weight_decay, **cfg.optimizer_args
    )
    eps = quantized.defaults["eps"]
    return [quantized, torch.optim.AdamW(_decay_groups(cfg, rest), lr, cfg.betas, eps, fused=True)]


@_BUILT_IN.register_module("muon")
def _muon(cfg: TrainConfig, lr: float, weights: list[Tensor], module: nn.Module | None) -> Optimizers:
    matrices, rest = _split(cfg, weights, module)
    return [
        Muon(matrices, lr, cfg.weight_decay, **cfg.optimizer_args),
        torch.optim.AdamW(_decay_groups(cfg, rest), lr, cfg.betas, fused=True),
    ]


def _decay_groups(cfg: TrainConfig, weights: list[Tensor]) -> list[dict[str, Any]]:
    """Only matrices decay. A checkpoint numbers the weights in this order."""
    return [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": cfg.weight_decay},
        {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},
    ]


def _split(cfg: TrainConfig, weights: list[Tensor], module: nn.Module | None) -> tuple[list[Tensor], list[Tensor]]:
    """The layers' matrices, and the rest: embeddings, the head, and vectors. Without a module, all are the former."""
    in_layers = set(weights if module is None else layer_matrices(module))
    matrices = [weight for weight in weights if weight in in_layers]
    if not matrices:
        raise InputError(f"{cfg.optimizer} is for the matrices of layers, and none trains. Set train.optimizer=adamw.")
    return matrices, [weight for weight in weights if weight not in in_layers]


def _takes_lr(factory: Callable[..., Any]) -> bool:
    """A `partial` that has its rate keeps it."""
    return bool(accepted(factory, {"lr": None})) and "lr" not in getattr(factory, "keywords", {})


def _call_factory(
    factory: Callable[..., Any], weights: list[Tensor], module: nn.Module | None, args: Mapping[str, Any]
) -> Any:
    """Its first argument gets the weights, or the module if it is named `model`."""
    first_name = next(iter(inspect.signature(factory).parameters), None)
    try:
        return factory(module if first_name == "model" else list(weights), **args)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"Cannot make the optimizer {name_of(factory)}: {first_line(error)}\n"
            "It is called with the weights (or `model`), `lr`, and any train.optimizer_args."
        ) from error


def _check_own(optimizers: list[Any], module: nn.Module) -> None:
    """Refuse optimizers that do not hold each trained weight of the module once, or that hold anything else."""
    for optimizer in optimizers:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise InputError(f"An optimizer is a torch.optim.Optimizer, not a {type(optimizer).__name__}.")
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    if any(group.get("lr") is None for group in groups):
        raise InputError("The optimizer has a group without `lr`, which the schedule needs. Give it one.")
    held = [weight for group in groups for weight in group["params"]]
    distinct = set(held)
    if not distinct <= set(module.parameters()):
        raise InputError(
            "The optimizer holds weights that are not the model's, and that no checkpoint would save. "
            "Make it from model.parameters(), after any resizing or wrapping."
        )
    if len(distinct) < len(held):
        raise InputError("The optimizers hold a weight twice, such as a tied head and embedding. Give it to one group.")
    missing = [name for name, weight in module.named_parameters() if weight.requires_grad and weight not in distinct]
    if missing:
        raise InputError(
            f"The optimizer lacks {len(missing)} weights that train, such as {missing[0]}. Add them, or freeze them "
            "with requires_grad_(False). With lora.rank, pass a function that makes the optimizer."
        )
