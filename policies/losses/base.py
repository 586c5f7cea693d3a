"""The base class of losses."""

import inspect
from abc import ABCMeta, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from functools import wraps
from typing import Any, ClassVar, Self, TypeAlias

from torch import Tensor

from ding_llm._core.names import name_of
from ding_llm._core.plugins import Registry, constructor_defaults
from ding_llm.errors import InputError, one_of
from ding_llm.policies.masked import BatchSize, aggregate_loss, check_agg_mode, mean_metric, metric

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
    """A loss with arguments. `__call__` names the batch fields that it needs; `logprob` and `entropy` are live."""

    backend = "verl"
    loss_agg_mode = "token-mean"
    normalizer: float | None = None
    """The constant of `seq-mean-token-sum-norm`. If it is None, a policy sets it from its config."""
    couples_rows = False
    """Set this if the gradient of one row depends on the log-probs of another."""
    rows_per_unit = 1
    """This many adjacent rows may depend on each other at no cost, as they share a micro-batch."""

    def __init__(self, backend: str = "verl") -> None:
        self.backend = one_of("backend", backend, _SPELLINGS)

    @abstractmethod
    def __call__(self, logprob: Tensor, *args: Any, **kwargs: Any) -> LossOutput:
        """The loss and its metrics, from [B, T] tensors over the response positions. A row is a whole episode."""

    @classmethod
    @abstractmethod
    def default_args(cls) -> dict[str, Any]:
        """The constructor arguments that a config starts from."""

    @property
    def select_keys(self) -> list[str]:
        """The inputs besides `logprob`, in the backend's spelling."""
        names = [name for name in named_inputs(self) if name not in PolicyLossFnMeta.ignore_keys]
        return [_SPELLINGS[self.backend].get(name, name) for name in names]

    def attach(self, normalizer: float) -> None:
        """Take on a policy's normalizer. The policy passes whole batches from now on."""
        if self.normalizer is None:  # The padded width would tie the size of the loss to the longest reply.
            self.normalizer = normalizer

    def aggregate(self, values: Tensor, mask: Tensor) -> Tensor:
        return aggregate_loss(values, mask, self.loss_agg_mode, self.normalizer)


class BuiltinLoss(PolicyLossFn):
    """A sum over units of rows, divided by the batch's size. Its `default_args` are its constructor's defaults."""

    whole_size: BatchSize | None = None
    """Set in a copy that is called on parts of a batch."""

    def __init__(self, backend: str = "verl", loss_agg_mode: str = "token-mean") -> None:
        super().__init__(backend)
        self.loss_agg_mode = check_agg_mode(loss_agg_mode)

    @classmethod
    def default_args(cls) -> dict[str, Any]:
        return constructor_defaults(cls, without="backend")

    def for_parts_of(self, batch: Mapping[str, Tensor]) -> Self:
        """A copy that takes some units of this batch, and gives their part of the batch's loss. Not its metrics."""
        loss = copy(self)
        loss.whole_size = BatchSize.of(batch["action_mask"])
        return loss

    def aggregate(self, values: Tensor, mask: Tensor) -> Tensor:
        return aggregate_loss(values, mask, self.loss_agg_mode, self.normalizer, self.whole_size)

    def finish(self, name: str, terms: Tensor, mask: Tensor, **per_token: Tensor) -> LossOutput:
        """The aggregate of the terms, reported as `name` beside the mean of each of `per_token`."""
        loss = self.aggregate(terms, mask)
        means = {key: mean_metric(values, mask) for key, values in per_token.items()}
        return loss, {name: metric(loss)} | means


def named_inputs(loss: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The parameters of a loss after its first, which is the log-probs."""
    parameters = list(inspect.signature(getattr(loss, "forward", loss)).parameters.values())[1:]
    variadic = (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)
    return {parameter.name: parameter for parameter in parameters if parameter.kind not in variadic}


def call_loss(loss: Callable[..., Any], inputs: Iterable[str], batch: Mapping[str, Tensor]) -> LossOutput:
    """Call any loss on the named fields of a batch, and check what it returns."""
    logprob = batch["logprob"]
    result = loss(logprob, **{name: batch[name] for name in inputs if name in batch})
    value, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not isinstance(value, Tensor) or value.numel() != 1 or not isinstance(metrics, Mapping):
        raise InputError(f"The loss {name_of(loss)} must return (scalar tensor, dict of metrics), not {result!r:.60}.")
    if logprob.requires_grad and not value.requires_grad:
        raise InputError(f"The loss {name_of(loss)} has no gradient. Compute it from `logprob`, without detaching.")
    return value.reshape(()), dict(metrics)
