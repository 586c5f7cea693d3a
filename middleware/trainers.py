"""Middleware that train the policy."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from numbers import Integral
from statistics import fmean
from typing import Any

from ding_llm._core.log import logger
from ding_llm._core.signals import commit
from ding_llm.checks import check_script
from ding_llm.config import ConfigLike, load_config
from ding_llm.errors import InputError
from ding_llm.framework import Composite, Context, Middleware, OfflineRLContext, RLContext, Role, task
from ding_llm.framework.chain import walk
from ding_llm.framework.halves import Step
from ding_llm.framework.middleware import load_members_state, members_state
from ding_llm.policies import LLMPolicy

from .buffers import offpolicy_data_fetcher
from .fetchers import Fetcher, check_tokenizer
from .metrics import as_list, to_number


class _Trainer(Middleware):
    """Its state is that of the policy's loss, advantage function and guards. `CkptSaver` saves the policy itself."""

    roles = (Role.LEARNER,)
    reads = ("train_data",)
    writes = ("train_output",)
    updates_policy = True

    def around_run(self, ctx: Context) -> AbstractContextManager[Any]:
        _check_chain(self.policy)
        return super().around_run(ctx)

    def state_dict(self) -> dict[str, Any]:
        return {"helpers": members_state(self._helpers())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        load_members_state(self._helpers(), state.get("helpers", {}))

    def undo_parts(self) -> Sequence[Any]:
        return [self, self.policy.counters] if isinstance(self.policy, LLMPolicy) else [self]

    def _helpers(self) -> list[Any]:
        return self.policy.stateful_parts if isinstance(self.policy, LLMPolicy) else []

    def _forward(self, data: Any) -> Any:
        if not isinstance(self.policy, LLMPolicy):  # An LLMPolicy commits when its weights begin to change.
            commit()
        return self.policy.forward(data)

    def _publish(self, ctx: RLContext, output: Any) -> None:
        ctx.train_output = output
        version = getattr(self.policy, "version", None)
        ctx.policy_version = int(version) if isinstance(version, Integral) else getattr(ctx, "policy_version", 0) + 1


class trainer(_Trainer):
    """Calls `policy.forward(ctx.train_data)`, and counts that as one training iteration."""

    def __init__(self, cfg: ConfigLike, policy: Any, log_freq: int = 100) -> None:
        if log_freq < 1:
            raise InputError(f"log_freq must be at least 1, not {log_freq}.")
        self.policy = policy
        self._log_freq = log_freq

    def __call__(self, ctx: RLContext) -> None:
        if ctx.train_data is None:
            return
        output = self._forward(ctx.train_data)
        if ctx.train_iter % self._log_freq == 0:
            if not isinstance(ctx, RLContext):
                raise TypeError(f"trainer needs an OnlineRLContext or an OfflineRLContext, not {type(ctx).__name__}.")
            _log(ctx, as_list(output))
        ctx.train_iter += 1
        self._publish(ctx, output)


class multistep_trainer(_Trainer):
    """Moves `ctx.train_data` to the policy's device, and counts every optimizer step that `forward` reports."""

    def __init__(self, policy: Any, log_freq: int = 100) -> None:
        self.policy = policy
        self._log_freq = log_freq
        self._last_logged = -1

    def __call__(self, ctx: RLContext) -> None:
        data = ctx.train_data
        if data is None:
            return
        device = self._device()
        output = self._forward(data.to(device) if hasattr(data, "to") else data)
        updates = as_list(output)
        if updates and ctx.train_iter - self._last_logged >= self._log_freq:
            _log(ctx, updates)
            self._last_logged = ctx.train_iter
        ctx.train_iter += len(updates)
        self._publish(ctx, output)

    def state_dict(self) -> dict[str, Any]:
        return {"last_logged": self._last_logged} | super().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._last_logged = state["last_logged"]
        super().load_state_dict(state)

    def _device(self) -> Any:
        if isinstance(self.policy, LLMPolicy):
            return self.policy.device
        if hasattr(self.policy, "_device"):
            return self.policy._device  # noqa: SLF001  # DI-engine's policies have it under this name.
        if hasattr(self.policy, "get_attribute"):
            return self.policy.get_attribute("device")
        raise AttributeError("multistep_trainer needs the policy's device: give it `_device` or `get_attribute`.")


class OffPolicyLearner(Composite):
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
        self.policy = policy
        self._rounds = cfg.train.batches_per_step
        self._reward_model = reward_model
        self._fetch = offpolicy_data_fetcher(cfg, buffer_)
        self._steps = steps or [trainer(cfg, policy, log_freq)]
        self.children = [self._fetch, *self._steps]

    def __call__(self, ctx: RLContext) -> None:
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

    def around_run(self, ctx: Context) -> AbstractContextManager[Any]:
        _check_chain(self.policy)
        return super().around_run(ctx)


def _check_chain(policy: Any) -> None:
    for step in walk(task.chain):
        if isinstance(step, Fetcher):
            check_tokenizer(policy, step, step.tokenizer_id)
    if isinstance(policy, LLMPolicy) and not task.router.is_active:  # Among peers, each has only a part of the chain.
        check_script(policy, task.chain)


def _log(ctx: RLContext, updates: list[Mapping[str, Any]]) -> None:
    if not updates:
        return
    loss = fmean(to_number(update["total_loss"]) for update in updates)
    if isinstance(ctx, OfflineRLContext):
        logger.info("Training: Train Iter(%d)\tLoss(%.3f)", ctx.train_iter, loss)
    else:
        logger.info("Training: Train Iter(%d)\tEnv Step(%d)\tLoss(%.3f)", ctx.train_iter, ctx.env_step, loss)
