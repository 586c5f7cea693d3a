"""The models of a run whose policy the user has loaded."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from ding_llm.config import Config
from ding_llm.errors import InputError
from ding_llm.model.given import GivenSource, cpu_copy, make_ready, unwrapped
from ding_llm.model.lora import Adapter, check_lora
from ding_llm.model.source import ModelSource

from .models import Models, Role
from .optimizer_choice import OwnOptimizer


class GivenModels(Models):
    """The policy is the user's model itself. The reference and the critic begin as copies of it, as it was given."""

    def __init__(self, cfg: Config, source: GivenSource, own_optimizer: OwnOptimizer | None) -> None:
        super().__init__(cfg, source=source, own_optimizer=own_optimizer)
        self._by_role: dict[Role, Any] = {"policy": source.model}
        self._given_dtype = source.dtype
        check_lora(cfg.lora, source)
        source.check_frozen_dtype(cfg.model.frozen_dtype)

    def plan_for(self, helpers: Collection[str]) -> None:
        """A later loss may need the reference too, so its copy waits on the CPU even if this one does not."""
        super().plan_for(helpers)
        if not self.wants_adapter:
            self._by_role["reference"] = cpu_copy(self._by_role["policy"]).requires_grad_(False)
        if "critic" in helpers and self._cfg.critic.path is None:
            self._by_role["critic"] = cpu_copy(self._by_role["policy"])

    @property
    def holds_weights(self) -> bool:
        return True

    def saved_own_parts(self) -> dict[str, Any]:
        return super().saved_own_parts() | {"model": {"dtype": self._given_dtype, "lora": self.adapter is not None}}

    def start_state(self) -> dict[str, Any]:
        """All that does not train. The script that resumes may make another model, as with new random embeddings."""
        state: dict[str, Any] = {}
        if self.adapter:
            state = {"policy": self._frozen_weights("policy"), "adapter": self.adapter.start}
        elif "reference" in self.helpers or self.loaded("reference"):
            state = {"reference": self._frozen_weights("reference")}
        if "critic" in self._by_role:
            state["critic"] = self._frozen_weights("critic")
        return state

    @torch.no_grad()
    def load_start_state(self, state: Mapping[str, Any]) -> None:
        own = self.start_state()
        if "reference" in state and "reference" in self._by_role:
            own["reference"] = self._frozen_weights("reference")
        shared = own.keys() & state.keys()
        if any(_shapes(own[part]) != _shapes(state[part]) for part in shared):
            raise InputError("The checkpoint is of another model than the given one. Make it as that run's script did.")
        for part in shared:
            for name, weight in own[part].items():
                weight.copy_(state[part][name])

    def _load_module(self, role: Role, source: ModelSource, device: torch.device) -> tuple[Any, Adapter | None]:
        if source is not self.source:
            return super()._load_module(role, source, device)
        model = self._by_role[role]
        module = unwrapped(model)
        needs_adapter = module is model and bool(self._cfg.lora.rank)
        if needs_adapter:
            module.requires_grad_(False)
        is_frozen = role == "reference" or needs_adapter or module is not model
        make_ready(module, device, source.held_dtype(self.sizes.frozen_dtype) if is_frozen else "float32")
        if module is not model:
            return module, Adapter(module, source, self._cfg, model)
        return module, Adapter(module, source, self._cfg) if needs_adapter else None

    def _frozen_weights(self, role: Role) -> dict[str, Tensor]:
        if role == "critic":
            _ = self.critic  # Loading puts its adapter in, which changes the names.
        tensors = unwrapped(self._by_role[role]).state_dict(keep_vars=True)
        return {name: tensor.detach() for name, tensor in tensors.items() if not tensor.requires_grad}


def _shapes(weights: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in weights.items()}
