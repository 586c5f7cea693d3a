"""The models of a run with several learner ranks."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ding_llm.config import Config
from ding_llm.errors import InputError, install_command
from ding_llm.model.language_model import LanguageModel, Runner
from ding_llm.model.lora import Adapter
from ding_llm.policies.learner.critic import Critic
from ding_llm.policies.learner.models import Models, Role
from ding_llm.policies.learner.optimizer import Stepper

from .model import ShardedModel, ShardedOptimizer


class ShardedModels(Models):
    """All are sharded but `policy`: a whole copy of the learner, which loads only if this process samples from it."""

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)
        if find_spec("ray") is None:  # The ranks start only after the first rollout.
            raise InputError(f"distributed.learners above 1 needs Ray. Run: {install_command('ray')}")
        self._sharded: dict[Role, ShardedModel] = {}
        self._optimizer = ShardedOptimizer(cfg, self._resumable)
        self._optimizer_lost = False
        # The trained weights, while neither shards nor the copy hold them.
        self._kept: Mapping[str, Tensor] | None = None
        # The learner's revision and the copy's marks when the two were last equal.
        self._revision = 0
        self._marks: dict[str, tuple[int, float]] = {}

    @property
    def learner(self) -> ShardedModel:
        if "policy" not in self._sharded:
            self.check()
            model = ShardedModel(self._cfg, "policy", self.device, self.sizes)
            if self.loaded("_policy"):
                self._check_trained(model)
                model.load_weights(dict(self.policy.module.named_parameters()))
                self._marks = _marks(self.policy)
            elif self._kept is not None:
                model.load_weights(self._kept)
            self._sharded["policy"], self._revision, self._kept = model, model.revision, None
        return self._sharded["policy"]

    @property
    def holds_weights(self) -> bool:
        return super().holds_weights or "policy" in self._sharded or self._kept is not None

    @contextmanager
    def reference(self) -> Iterator[Runner]:
        if self.source.adapter_path or self._cfg.lora.rank:
            with self.learner.as_at_start():
                yield self.learner
        else:
            yield self._reference

    @cached_property
    def critic(self) -> Critic:
        return _ShardedCritic(self._cfg, self._shard("critic"))

    def _make_optimizer(self) -> Stepper:
        return self._optimizer

    def trained_weights(self) -> Mapping[str, Tensor]:
        if self.loaded("_policy"):
            self.sync()
            return super().trained_weights()
        if self._kept is not None:
            return self._kept
        names = self.learner.layout.trained
        return dict(zip(names, self.learner.gather(names), strict=True))

    def load_trained_weights(self, weights: Mapping[str, Tensor]) -> None:
        if "policy" in self._sharded:
            self.learner.load_weights(weights)
        elif self.loaded("_policy"):
            super().load_trained_weights(weights)
        else:
            self._kept = {**(self._kept or {}), **weights}

    def weights_state(self) -> dict[str, Any]:
        return self.learner.state_dict()

    def load_weights_state(self, state: Mapping[str, Tensor]) -> None:
        if any(each.team.ended for each in self._sharded.values()):
            self._release()
        self.sync()
        self.learner.load_state_dict(state)
        self._optimizer_lost = False
        self.sync()

    def save(self, folder: Path, merged: bool) -> None:
        if self.loaded("_policy"):
            return super().save(folder, merged)
        cfg = self._cfg.model_copy(deep=True)
        cfg.model.fast_path = False  # It computes nothing, and the GPU's kernels would not run here.
        whole = Models(cfg, torch.device("cpu"))
        if self.holds_weights:
            whole.load_trained_weights(self.trained_weights())
        whole.save(folder, merged)

    def sync(self) -> None:
        """Edits to `policy.model` go to the shards, as they would count in one process. Updates come from there."""
        if not self.loaded("_policy") or "policy" not in self._sharded:
            return
        learner, parameters = self.learner, dict(self.policy.module.named_parameters())
        self._check_trained(learner)
        stale, marks = learner.revision != self._revision, _marks(self.policy)
        # While it is stale, the copy may differ by an update that was interrupted.
        if stale:
            learner.gather(names := learner.layout.trained, into=[parameters[name] for name in names])
            marks = _marks(self.policy)
        elif edited := {name: each for name, each in parameters.items() if marks[name] != self._marks[name]}:
            learner.load_weights(edited)
        self._revision, self._marks = learner.revision, marks

    def close(self) -> None:
        """The weights are kept here. The optimizer's state, at twice their size, is not."""
        teams = {each.team for each in self._sharded.values()}
        if any(each.ended for each in teams):
            return  # The dead models stay, so that any further use says what was lost.
        try:
            if "policy" in self._sharded and self.learner.revision:
                weights = self.trained_weights()
                self._kept = None if self.loaded("_policy") else weights
        except BaseException:
            for team in teams:
                team.end()
            raise
        self._release()
        for team in teams:
            if not team.models:
                team.end()

    @cached_property
    def _policy(self) -> tuple[LanguageModel, Adapter | None]:
        self.check()
        model, adapter = self.load("policy")
        if self.holds_weights:
            with torch.no_grad():
                for name, values in self.trained_weights().items():
                    model.module.get_parameter(name).copy_(values)
        self._kept, self._marks = None, _marks(model)
        self._revision = self.learner.revision if "policy" in self._sharded else 0
        return model, adapter

    def _frozen(self, role: Role) -> Runner:
        return self._shard(role)

    def _shard(self, role: Role) -> ShardedModel:
        self.check()
        self._sharded[role] = ShardedModel(self._cfg, role, self.device, self.sizes)
        return self._sharded[role]

    def _resumable(self) -> ShardedModel:
        if self._optimizer_lost:
            raise InputError(
                "close() ended the learner's ranks, and the optimizer's state with them. "
                "Call it only after training and saving, or go on from a checkpoint with load_state_dict."
            )
        return self.learner

    def _check_trained(self, learner: ShardedModel) -> None:
        if list(super().trained_weights()) != learner.layout.trained:
            raise InputError(
                "A sharded learner cannot freeze or add parameters through policy.model. "
                "Undo that and set lora.rank, or set distributed.learners=1."
            )

    def _release(self) -> None:
        for model in self._sharded.values():
            model.release()
        self._sharded.clear()
        self._optimizer_lost |= self._optimizer.has_state
        for name in ("_reference", "teacher", "critic"):
            vars(self).pop(name, None)


class _ShardedCritic(Critic):
    def __init__(self, cfg: Config, model: ShardedModel) -> None:
        self._cfg, self._model, self._sharded = cfg, model, model
        self._optimizer = ShardedOptimizer(cfg, lambda: model)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._sharded.load_state_dict(state["weights"])
        self._optimizer.load_state_dict(state["optimizer"])

    def _trained(self) -> dict[str, Any]:
        return self._sharded.state_dict()


@torch.no_grad()
def _marks(model: LanguageModel) -> dict[str, tuple[int, float]]:
    """What changes when a parameter is edited. The version misses edits through `.data`."""
    parameters = dict(model.module.named_parameters())
    sums = torch.stack([each.sum() for each in parameters.values()]).tolist()
    return {name: (each._version, total) for (name, each), total in zip(parameters.items(), sums, strict=True)}
