"""Tries a loss on made-up batches, for the faults that would spoil training without an error."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad

from ding_llm._core.log import logger
from ding_llm._core.names import name_of
from ding_llm.errors import InputError

from .base import PolicyLossFn, call_loss, named_inputs

_Batch: TypeAlias = dict[str, Tensor]
_ROWS, _WIDTH = 12, 6
_LOGPROBS = ("logprob", "old_logprob", "ref_logprob", "sampler_logprob", "teacher_logprobs")
_PER_TOKEN = (*_LOGPROBS, "advantages", "returns", "values", "entropy", "token_level_rewards")
# What the model computes, which the learner therefore has only for the rows of the micro-batch at hand.
_LIVE = ("logprob", "entropy")


def check_loss(fn: Callable[..., Any], **inputs: Tensor) -> list[str]:
    """Log and return each fault that is found; an empty list is a pass.

    It looks for masked positions that matter, a loss or gradient that is not finite, and coupling between rows that
    `couples_rows` or `rows_per_unit` does not declare. `inputs` are fields of your own, shaped [12] or [12, 6].
    """
    batch = _random_batch() | inputs
    if isinstance(fn, PolicyLossFn):
        fn = deepcopy(fn)
        fn.attach(normalizer=_WIDTH)
    for name, parameter in named_inputs(fn).items():
        if name not in batch and parameter.default is parameter.empty:
            raise InputError(f"The loss needs {name!r}. Pass it as a tensor of [{_ROWS}] or [{_ROWS}, {_WIDTH}].")
    with torch.enable_grad():
        faults = [*_masking_faults(fn, batch), *_finiteness_faults(fn, batch), *_coupling_faults(fn, batch)]
    for fault in faults:
        logger.warning("The loss %s: %s", name_of(fn), fault)
    return faults


def _random_batch(seed: int = 0) -> _Batch:
    rng = torch.Generator().manual_seed(seed)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape or (_ROWS, _WIDTH), generator=rng)

    rows = torch.arange(_ROWS)
    columns = torch.arange(_WIDTH)
    mask = (columns < 2 + rows[:, None] % 5) & (columns != 1 + rows[:, None] % 7)
    logprob = -0.5 - noise().abs()
    return {
        **{name: noise() for name in _PER_TOKEN},
        **{name: (logprob + 0.25 * noise()).clamp(max=-0.01) for name in _LOGPROBS},
        "entropy": noise().abs(),
        "action_mask": mask.float(),
        "reward": noise(_ROWS),
        "reward_baselines": noise(_ROWS),
        "group": rows // 4,
        "expert_mask": rows >= 8,
        "step": torch.ones_like(rows),
        "temperature": torch.ones(_ROWS),
    }


def _evaluate(fn: Callable[..., Any], batch: _Batch) -> tuple[Tensor, Tensor]:
    """The loss, and its gradients [2, B, T] by the log-probs and by the entropy."""
    live = {name: batch[name].clone().requires_grad_() for name in _LIVE}
    loss = call_loss(fn, named_inputs(fn), batch | live)[0]
    return loss.detach(), torch.stack(torch.autograd.grad(loss, list(live.values()), materialize_grads=True))


def _same(actual: Tensor, expected: Tensor) -> bool:
    return torch.allclose(actual, expected, rtol=1e-4, atol=1e-7, equal_nan=True)


def _masking_faults(fn: Callable[..., Any], batch: _Batch) -> Iterator[str]:
    mask = batch["action_mask"].bool()
    other = _random_batch(seed=1)
    loss, gradient = _evaluate(fn, batch)
    names = []
    for name in _PER_TOKEN:
        new_loss, new_gradient = _evaluate(fn, batch | {name: torch.where(mask, batch[name], other[name])})
        if not _same(new_loss, loss) or not _same(new_gradient[:, mask], gradient[:, mask]):
            names.append(name)
    if names:
        yield (
            f"Masked positions of {', '.join(names)} change the result, so padding and the environment's tokens would "
            "count. Reduce with masked_mean, masked_sum or aggregate_loss."
        )
        return
    padded = {name: pad(values, (0, 3)) if values.ndim == 2 else values for name, values in batch.items()}
    padded_loss, _ = _evaluate(fn, padded)
    if not _same(padded_loss, loss):
        yield "More padding changes the result, as with `.mean()`. Divide by the mask's sum, as masked_mean does."


def _finiteness_faults(fn: Callable[..., Any], batch: _Batch) -> Iterator[str]:
    mask = batch["action_mask"]
    logprob = batch["logprob"]
    others = _LOGPROBS[1:]
    cases = {
        "an ordinary batch": {},
        "an on-policy batch, in which all log-probs agree": dict.fromkeys(others, logprob),
        "advantages that are all 0": {"advantages": 0 * mask, "reward": torch.zeros(_ROWS)},
        "a row with an empty mask": {"action_mask": mask * (torch.arange(_ROWS) > 0)[:, None]},
        "tokens of probability 1": dict.fromkeys((*_LOGPROBS, "entropy"), 0 * mask),
        "log-probs 100 above the old and reference ones": dict.fromkeys(others, logprob - 100),
        "log-probs 100 below the old and reference ones": {"logprob": logprob - 100},
    }
    failed = []
    for case, changes in cases.items():
        changed = batch | changes
        # As in training, where masked positions hold 0 and their gradient goes nowhere.
        selected = changed["action_mask"].bool()
        loss, gradient = _evaluate(fn, changed | {name: changed[name] * selected for name in _PER_TOKEN})
        if not (loss.isfinite() and gradient[:, selected].isfinite().all()):
            failed.append(case)
    if failed:
        yield (
            f"The loss or its gradient is not finite for {'; '.join(failed)}. "
            "Bound an exponent before exp, as log_ratio does, and keep divisors, logs and roots away from 0."
        )


def _coupling_faults(fn: Callable[..., Any], batch: _Batch) -> Iterator[str]:
    if getattr(fn, "couples_rows", False):
        return
    mask = batch["action_mask"].bool()
    other = _random_batch(seed=2)
    gradient = _evaluate(fn, batch)[1]
    units = torch.arange(_ROWS)[:, None] // getattr(fn, "rows_per_unit", 1)
    for unit in units.unique():
        placeholders = {name: torch.where(mask & (units != unit), other[name], batch[name]) for name in _LIVE}
        own = mask & (units == unit)
        if not _same(_evaluate(fn, batch | placeholders)[1][:, own], gradient[:, own]):
            yield (
                "The gradient of one row depends on the log-probs or entropy of others, so it would change with the "
                "micro-batch size. Declare `couples_rows = True`, or `rows_per_unit` if only adjacent rows are coupled."
            )
            return
