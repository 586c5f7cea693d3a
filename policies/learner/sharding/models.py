"""The models of a run with several learner ranks."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ding_llm._core.current_run import current_run
from ding_llm._core.log import logger
from ding_llm.cluster.connection import is_connected
from ding_llm.config import Config
from ding_llm.errors import InputError, SaveError, first_line, install_command
from ding_llm.model.language_model import LanguageModel, Runner
from ding_llm.model.lora import Adapter
from ding_llm.model.saving import save_trained
from ding_llm.model.source import ModelSource
from ding_llm.model.weight_stream import LazyWeights
from ding_llm.policies.fixed_keys import OPTIMIZER_KEYS
from ding_llm.policies.learner.critic import Critic
from ding_llm.policies.learner.models import Models, Role, copy_weights
from ding_llm.policies.learner.optimizer import Stepper
from ding_llm.policies.learner.sizes import Sizes, needs_checkpointing

from .model import ShardedModel, ShardedOptimizer
from .parked import ParkedWeights
from .team import Team, team_for


class ShardedModels(Models):
    """Models that are sharded over the ranks.

    The exception is `policy`: a whole copy of the learner, which loads only if this process samples from it.
    """

    def __init__(self, cfg: Config, source: ModelSource | None = None) -> None:
        super().__init__(cfg, source=source)
        if find_spec("ray") is None:  # The ranks start only after the first rollout.
            raise InputError(f"distributed.learners above 1 needs Ray. Run: {install_command('ray')}")
        self._sharded: dict[Role, ShardedModel] = {}
        self._optimizer = ShardedOptimizer(cfg, self._learner_for_optimizer)
        self._optimizer_lost = False
        self._team: Team | None = None
        self._longest_row = 0
        # The trained weights, while neither shards nor the copy hold them.
        self._parked_weights: ParkedWeights | None = None
        # The learner's revision and the copy's fingerprints when the two were last equal.
        self._synced_revision = 0
        self._fingerprints: dict[str, tuple[int, float]] = {}

    @property
    def learner(self) -> ShardedModel:
        if "policy" not in self._sharded:
            self.check()
            model = ShardedModel(self._cfg, "policy", self.device, self.sizes)
            if self.loaded("policy"):
                self._check_trained(model)
                model.load_weights(dict(self.policy.module.named_parameters()))
                self._fingerprints = _fingerprints(self.policy)
            elif self._parked_weights is not None:
                model.load_weights(self.trained_weights())
            self._sharded["policy"] = model
            self._synced_revision = model.revision
            self._parked_weights = None
        return self._sharded["policy"]

    @property
    def holds_weights(self) -> bool:
        return super().holds_weights or "policy" in self._sharded or self._parked_weights is not None

    @contextmanager
    def reference(self) -> Iterator[Runner]:
        if self.wants_adapter:
            with self.learner.as_at_start():
                yield self.learner
        else:
            yield self._reference

    def trained_weights(self) -> Mapping[str, Tensor]:
        if self.loaded("policy"):
            self.sync_ranks()
            return super().trained_weights()
        if self._parked_weights is not None:
            return LazyWeights(dict(self._parked_weights.shapes), self._fetch)
        layout = self.learner.layout
        return LazyWeights({name: layout.shapes[name] for name in layout.trained}, self._fetch)

    def load_trained_weights(self, weights: Mapping[str, Tensor]) -> None:
        if "policy" in self._sharded:
            self.learner.load_weights(weights)
        elif self.loaded("policy"):
            super().load_trained_weights(weights)
        else:
            self._parked_weights = self._parked_weights or ParkedWeights(self._cfg.out)
            self._parked_weights.update(weights)

    def readable(self, state: Mapping[str, Any]) -> dict[str, Any]:
        return dict(state)

    def weights_state(self) -> dict[str, Any]:
        return self.learner.state_dict()

    def load_weights_state(self, state: Mapping[str, Tensor]) -> None:
        self.sync_ranks()
        self.learner.load_state_dict(state)
        self._optimizer_lost = False
        self.sync_ranks()

    def save(self, folder: Path, merged: bool) -> None:
        if self.loaded("policy"):
            super().save(folder, merged)
            return
        save_trained(self.source, self._cfg, self.trained_weights() if self.holds_weights else {}, folder, merged)

    def resize(self, sizes: Sizes) -> None:
        super().resize(sizes)
        for model in self._sharded.values():
            model.resize(sizes)

    def make_room_for(self, row_tokens: int) -> None:
        """Ranks cannot try a pass again, so they plan anew for a row that is longer than any before."""
        if row_tokens <= self._longest_row:
            return
        self._longest_row = row_tokens
        if needs_checkpointing(self._cfg, self.source, self.device, self.helpers, self.sizes, row_tokens):
            logger.info("A row of %d tokens needs activation checkpointing, which is on from now on.", row_tokens)
            self.resize(replace(self.sizes, activation_checkpointing=True))

    def load_sizes_state(self, state: Mapping[str, Any] | None) -> None:
        """This is the first part of a checkpoint to load, so it is here that ranks which have ended are given up."""
        if any(model.is_lost for model in self._sharded.values()):
            self._release()
        super().load_sizes_state(state)
        self._longest_row = 0  # These sizes may be from before that row.

    def free_memory(self) -> None:
        models = [model for model in self._sharded.values() if not model.is_lost]
        if models:
            models[0].team.call(None, "free_memory", [model.number for model in models])

    def sync_ranks(self) -> None:
        """Copy updates from the shards to `policy`. Edits to `policy.model` go the other way, so that they count."""
        if not self.loaded("policy") or "policy" not in self._sharded:
            return
        learner = self.learner
        parameters = dict(self.policy.module.named_parameters())
        self._check_trained(learner)
        if learner.revision != self._synced_revision:
            # A stale copy may differ by an update that was interrupted, so nothing in it counts as an edit.
            shapes = {name: learner.layout.shapes[name] for name in learner.layout.trained}
            copy_weights(LazyWeights(shapes, learner.fetch), self.policy.module)
            fingerprints = _fingerprints(self.policy)
        else:
            fingerprints = _fingerprints(self.policy)
            edited = [name for name in parameters if fingerprints[name] != self._fingerprints[name]]
            if edited:
                learner.load_weights({name: parameters[name] for name in edited})
        self._synced_revision = learner.revision
        self._fingerprints = fingerprints

    def gpus_of_ranks(self) -> list[int]:
        """This starts the ranks to see, unless they are sure to get the machine's first GPUs, or may never train."""
        if self.device.type != "cuda" or self._parked_weights is not None or current_run.is_among_peers:
            return []
        roles = self._cfg.distributed
        shares_ray = roles.address or roles.collectors or roles.evaluator or is_connected()
        if not shares_ray and not self.device.index:
            return []
        self._team = team_for(self._cfg, self.device)
        return self._team.gpus_here

    def close(self) -> None:
        """End the ranks. The weights are kept, on disk or in `policy`. The optimizer's state is not."""
        models = list(self._sharded.values())
        teams = {model.team for model in models} | ({self._team} if self._team else set())
        if any(model.is_lost for model in models):
            return  # Lost models stay, so that any further use says what was lost.
        if self.outlasts_close or self.loaded("policy"):
            self._keep_weights()
            self._release()
        else:
            for model in models:
                model.release()
        for team in teams:
            if not team.models:
                team.end()

    def _fetch(self, names: Sequence[str], dtype: torch.dtype | None) -> Sequence[Tensor]:
        """Trained weights from wherever they are by now, so that `trained_weights` outlast `close`."""
        if self.loaded("policy"):
            weights = self.trained_weights()
            return [weights[name].to(dtype) for name in names]
        if self._parked_weights is not None:
            return self._parked_weights.read(names, dtype)
        return self.learner.fetch(names, dtype)

    def _keep_weights(self) -> None:
        if "policy" not in self._sharded or not self.learner.revision:
            return
        team = self.learner.team
        try:
            if self.loaded("policy"):
                self.sync_ranks()
            else:
                parked = ParkedWeights(self._cfg.out)
                parked.update(self.trained_weights())
                self._parked_weights = parked
        except BaseException as error:
            if isinstance(error, OSError) and not team.ended:
                raise SaveError(
                    f"close() could not keep the weights on the disk of {self._cfg.out}: {first_line(error)}. "
                    "The ranks still hold them. Make room, and call it again."
                ) from error
            team.end()
            raise

    def _load_policy(self) -> tuple[LanguageModel, Adapter | None]:
        self.check()
        model, adapter = self.load("policy")
        if self.holds_weights:
            copy_weights(self.trained_weights(), model.module)
        self._parked_weights = None
        self._fingerprints = _fingerprints(model)
        self._synced_revision = self.learner.revision if "policy" in self._sharded else 0
        return model, adapter

    def _make_optimizer(self) -> Stepper:
        self.fixed_keys.record(OPTIMIZER_KEYS)
        return self._optimizer

    def _load_critic(self) -> Critic:
        return _ShardedCritic(self._cfg, self._shard("critic"))

    def _load_frozen(self, role: Role) -> Runner:
        return self._shard(role)

    def _runners(self) -> Iterable[Runner]:
        return [*super()._runners(), *self._sharded.values()]

    def _has_frozen_weights(self) -> bool:
        return super()._has_frozen_weights() or any(model.layout.has_frozen_weights for model in self._sharded.values())

    def _shard(self, role: Role) -> ShardedModel:
        self.check()
        self._sharded[role] = ShardedModel(self._cfg, role, self.device, self.sizes)
        return self._sharded[role]

    def _learner_for_optimizer(self) -> ShardedModel:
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
        if self._optimizer.has_state:
            self._optimizer_lost = True
        for role in ("reference", "teacher", "critic"):
            self._parts.pop(role, None)


class _ShardedCritic(Critic):
    def __init__(self, cfg: Config, model: ShardedModel) -> None:
        self._cfg = cfg
        self._model = self._sharded = model
        self._optimizer = ShardedOptimizer(cfg, lambda: model)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._sharded.load_state_dict(state["weights"])
        self._optimizer.load_state_dict(state["optimizer"])

    def _trained_weights(self) -> dict[str, Any]:
        return self._sharded.state_dict()


@torch.no_grad()
def _fingerprints(model: LanguageModel) -> dict[str, tuple[int, float]]:
    """For each parameter, what changes when it is edited: its version, and its sum for edits through `.data`."""
    parameters = dict(model.module.named_parameters())
    versions = [parameter._version for parameter in parameters.values()]  # noqa: SLF001
    sums = torch.stack([parameter.sum() for parameter in parameters.values()]).tolist()
    return dict(zip(parameters, zip(versions, sums, strict=True), strict=True))
