"""The base class of losses."""

import inspect
from abc import ABCMeta, abstractmethod
from collections.abc import Callable
from functools import wraps
from typing import Any, ClassVar, TypeAlias

from torch import Tensor

from ding_llm.errors import suggest
from ding_llm.plugins import Registry

from ..masked import aggregate_loss

LossOutput: TypeAlias = tuple[Tensor, dict[str, float]]

POLICY_LOSS_FN = Registry("loss")

# For each backend, our name of an input and its name there.
_SPELLINGS = {
    "verl": {
        "logprob": "log_prob",
        "old_logprob": "old_log_probs",
        "ref_logprob": "ref_log_prob",
        "action_mask": "response_mask",
    },
    "tinker": {},
}


class PolicyLossFnMeta(ABCMeta):
    """Makes `__call__` accept the backend's names for its inputs, and ignore inputs that it does not declare."""

    ignore_keys: ClassVar[set[str]] = {"self", "kwargs", "logprob"}

    def __new__(mcs, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> "PolicyLossFnMeta":
        if "__call__" in namespace:
            namespace["__call__"] = _translating(namespace["__call__"])
        return super().__new__(mcs, name, bases, namespace)


def _translating(call: Callable[..., Any]) -> Callable[..., Any]:
    declared = set(inspect.signature(call).parameters)

    @wraps(call)
    def translated(self: "PolicyLossFn", *args: Any, **kwargs: Any) -> Any:
        ours = {theirs: name for name, theirs in _SPELLINGS[self.backend].items()}
        renamed = {ours.get(key, key): value for key, value in kwargs.items()}
        return call(self, *args, **{key: value for key, value in renamed.items() if key in declared})

    return translated


class PolicyLossFn(metaclass=PolicyLossFnMeta):
    """A loss with arguments. `__call__` names the batch fields that it needs; only `logprob` carries a gradient."""

    backend = "verl"
    loss_agg_mode = "token-mean"
    normalizer: float | None = None
    """The constant of `seq-mean-token-sum-norm`. If it is None, a policy uses `rollout.max_new_tokens`."""
    couples_rows = False
    """Set this if the gradient of one row depends on the log-probs of another."""

    def __init__(self, backend: str = "verl") -> None:
        if backend not in _SPELLINGS:
            raise ValueError(f"Unknown backend {backend!r}. {suggest(str(backend), _SPELLINGS)}")
        self.backend = backend

    @abstractmethod
    def __call__(self, logprob: Tensor, *args: Any, **kwargs: Any) -> LossOutput:
        """The loss and its metrics, from [B, T] tensors over the response positions."""

    @classmethod
    @abstractmethod
    def default_args(cls) -> dict[str, Any]:
        """The constructor arguments that a config starts from."""

    @property
    def select_keys(self) -> list[str]:
        """The inputs besides `logprob`, in the backend's spelling."""
        names = [name for name in named_inputs(self) if name not in PolicyLossFnMeta.ignore_keys]
        return [_SPELLINGS[self.backend].get(name, name) for name in names]

    def aggregate(self, values: Tensor, mask: Tensor) -> Tensor:
        return aggregate_loss(values, mask, self.loss_agg_mode, self.normalizer)


def named_inputs(loss: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The parameters of a loss after its first, which is the log-probs."""
    parameters = list(inspect.signature(getattr(loss, "forward", loss)).parameters.values())[1:]
    return {each.name: each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
