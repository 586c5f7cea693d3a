"""Middleware that train the policy."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from numbers import Integral
from statistics import fmean
from typing import Any

from ding_llm._core.log import logger
from ding_llm._core.signals import commit
from ding_llm.config import ConfigLike, load_config
from ding_llm.errors import InputError
from ding_llm.framework import Middleware, OfflineRLContext, OnlineRLContext, Role, task
from ding_llm.framework.halves import Step
from ding_llm.framework.middleware import load_members_state, members_state
from ding_llm.framework.undo import in_memory
from ding_llm.policies import LLMPolicy
from ding_llm.script_check import check_script

from .buffers import offpolicy_data_fetcher
from .metrics import as_list, to_number


class trainer(Middleware):
    """Calls `policy.forward(ctx.train_data)`, and counts that as one training iteration."""

    roles = (Role.LEARNER,)
    reads = ("train_data",)
    writes = ("train_output",)
    _trains = True

    def __init__(self, cfg: ConfigLike, policy: Any, log_freq: int = 100) -> None:
        if log_freq < 1:
            raise InputError(f"log_freq must be at least 1, not {log_freq}.")
        self._policy, self._log_freq = policy, log_freq

    def __call__(self, ctx: Any) -> None:
        if ctx.train_data is None:
            return
        output = _forward(self._policy, ctx.train_data)
        if ctx.train_iter % self._log_freq == 0:
            if not isinstance(ctx, OnlineRLContext | OfflineRLContext):
                raise TypeError(f"trainer needs an OnlineRLContext or an OfflineRLContext, not {type(ctx).__name__}.")
            _log(ctx, as_list(output))
        ctx.train_iter += 1
        ctx.train_output, ctx.policy_version = output, _version(ctx, self._policy)

    def around_run(self, ctx: Any) -> AbstractContextManager[Any]:
        _check_chain(self._policy)
        return super().around_run(ctx)

    def state_dict(self) -> dict[str, Any]:
        return {"helpers": members_state(_helpers(self._policy))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        load_members_state(_helpers(self._policy), state["helpers"])


class multistep_trainer(Middleware):
    """Moves `ctx.train_data` to the policy's device, and counts every optimizer step that `forward` reports."""

    roles = (Role.LEARNER,)
    reads = ("train_data",)
    writes = ("train_output",)
    _trains = True

    def __init__(self, policy: Any, log_freq: int = 100) -> None:
        self._policy, self._log_freq = policy, log_freq
        self._last_logged = -1

    def __call__(self, ctx: Any) -> None:
        if ctx.train_data is None:
            return
        data, device = ctx.train_data, self._device()
        output = _forward(self._policy, data.to(device) if hasattr(data, "to") else data)
        steps = as_list(output)
        if steps and ctx.train_iter - self._last_logged >= self._log_freq:
            _log(ctx, steps)
            self._last_logged = ctx.train_iter
        ctx.train_iter += len(steps)
        ctx.train_output, ctx.policy_version = output, _version(ctx, self._policy)

    def around_run(self, ctx: Any) -> AbstractContextManager[Any]:
        _check_chain(self._policy)
        return super().around_run(ctx)

    def _device(self) -> Any:
        if hasattr(self._policy, "_device"):
            return self._policy._device
        if hasattr(self._policy, "get_attribute"):
            return self._policy.get_attribute("device")
        raise AttributeError("multistep_trainer needs the policy's device: give it `_device` or `get_attribute`.")

    def state_dict(self) -> dict[str, Any]:
        return {"last_logged": self._last_logged, "helpers": members_state(_helpers(self._policy))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._last_logged = state["last_logged"]
        load_members_state(_helpers(self._policy), state.get("helpers", {}))


class OffPolicyLearner(Middleware):
    """Fetches and trains up to `train.batches_per_step` times. `reward_model.estimate(batch)` may edit each batch.

    `steps` run on each batch in place of `trainer`.
    """

    roles = (Role.LEARNER,)
    writes = ("train_data", "train_output")

    def __init__(
        self,
        cfg: ConfigLike,
        policy: Any,
        buffer_: Any,
        reward_model: Any = None,
        log_freq: int = 100,
        *,
        steps: Sequence[Step] | None = None,
    ) -> None:
        cfg = load_config(cfg)
        self._rounds, self._reward_model = cfg.train.batches_per_step, reward_model
        self._fetch, self._steps = offpolicy_data_fetcher(cfg, buffer_), steps or [trainer(cfg, policy, log_freq)]
        self._policy, self._inner = policy, [self._fetch, *self._steps]

    def __call__(self, ctx: Any) -> None:
        outputs = []
        for _ in range(self._rounds):
            self._fetch(ctx)
            if ctx.train_data is None:
                break
            if self._reward_model is not None:
                self._reward_model.estimate(ctx.train_data)
            for step in self._steps:
                step(ctx)
            outputs.append(ctx.train_output)
        ctx.train_output = outputs

    def around_run(self, ctx: Any) -> AbstractContextManager[Any]:
        _check_chain(self._policy)
        return self._fetch.around_run(ctx)

    def on_finish(self, ctx: Any) -> None:
        self._fetch.on_finish(ctx)

    def close(self) -> None:
        self._fetch.close()

    def state_dict(self) -> dict[str, Any]:
        return members_state([self._fetch, *self._steps])

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        load_members_state([self._fetch, *self._steps], state)


def _check_chain(policy: Any) -> None:
    if isinstance(policy, LLMPolicy) and not task.router.is_active:  # Among peers, each has only a part of the chain.
        check_script(policy, task._lineup.given)


def _forward(policy: Any, data: Any) -> Any:
    if not isinstance(policy, LLMPolicy):  # Which tells by itself when its weights begin to change.
        commit()
    return policy.forward(data)


def _helpers(policy: Any) -> list[Any]:
    """What has state beside the policy's own: a user's loss or advantage function, and the guards."""
    if not isinstance(policy, LLMPolicy):
        return []
    return [policy.loss, policy._prepare.advantage, policy._guards, *[policy] * in_memory.get()]


def _version(ctx: Any, policy: Any) -> int:
    """How many batches the weights have been trained on."""
    version = getattr(policy, "version", None)
    return int(version if isinstance(version, Integral) else getattr(ctx, "policy_version", 0) + 1)


def _log(ctx: Any, steps: list[Mapping[str, Any]]) -> None:
    if not steps:
        return
    loss = fmean(to_number(each["total_loss"]) for each in steps)
    if isinstance(ctx, OfflineRLContext):
        logger.info("Training: Train Iter(%d)\tLoss(%.3f)", ctx.train_iter, loss)
    else:
        logger.info("Training: Train Iter(%d)\tEnv Step(%d)\tLoss(%.3f)", ctx.train_iter, ctx.env_step, loss)
