"""The models of a run. Each loads when it is first needed."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from ding_llm._core.log import logger
from ding_llm.config import Config
from ding_llm.errors import InputError
from ding_llm.model.gpu.parts import check_kernels_key
from ding_llm.model.language_model import LanguageModel, Runner
from ding_llm.model.lora import Adapter, check_lora
from ding_llm.model.probe import pick_device, prepare
from ding_llm.model.source import ModelSource, model_source
from ding_llm.policies.fixed_keys import OF_THE_MODEL, OF_THE_OPTIMIZER, FixedKeys

from .critic import Critic, ValueModel
from .optimizer import Optimizer, Stepper
from .sizes import Sizes, check_frozen_dtype, choose_sizes, fixed_sizes, follows_memory, sizes_in

Role: TypeAlias = Literal["policy", "reference", "teacher", "critic"]


class Models:
    """Each model whole, in this process."""

    def __init__(self, cfg: Config, device: torch.device | None = None) -> None:
        self._cfg = cfg
        self.device = device or pick_device(cfg.model)
        self.helpers: Collection[str] = ()
        """The roles beside the policy that the run is going to load, which the sizes leave room for."""
        self.fixed_keys = FixedKeys(cfg)
        """Told which keys of the config have been used, as the model and its optimizer are made."""
        self._set_in_config = set(sizes_in(cfg))
        self._recorded_sizes: dict[str, Any] = {}
        self._whole: list[LanguageModel] = []

    def check(self) -> None:
        """Refuse what can be known to be wrong without any weights."""
        check_lora(self._cfg.lora, self.source)
        check_frozen_dtype(self._cfg)
        check_kernels_key(self._cfg.model, self.device)
        self._helper_source("algorithm.teacher_path", self._cfg.algorithm.teacher_path)
        self._helper_source("critic.path", self._cfg.critic.path)

    def loaded(self, name: str) -> bool:
        return name in vars(self) or (name != "optimizer" and f"_{name}" in vars(self))

    @cached_property
    def source(self) -> ModelSource:
        return model_source(self._cfg)

    @cached_property
    def sizes(self) -> Sizes:
        sizes = choose_sizes(self._cfg, self.source, self.device, self.helpers, self._recorded_sizes)
        if follows_memory(self._cfg, self.device):
            logger.info("Sizes: %s.", ", ".join(f"{name}={value}" for name, value in asdict(sizes).items()))
        return sizes

    def sizes_state(self) -> dict[str, Any]:
        """Those that the config left to the run. After an out-of-memory error, they are the ones that fitted."""
        sizes = asdict(self.sizes) | sizes_in(self._cfg)
        chosen = {name: value for name, value in sizes.items() if name not in self._set_in_config}
        return {"device": self.device.type, **chosen}

    def load_sizes_state(self, state: Mapping[str, Any] | None) -> None:
        """Sizes from another kind of device are dropped. A checkpoint without any was made with the fixed ones."""
        recorded = dict(state or {"device": self.device.type, **asdict(fixed_sizes(self.device))})
        if recorded.pop("device") != self.device.type:
            return
        if self._cfg.distributed.learners > 1:
            recorded.pop("frozen_dtype", None)
        self._recorded_sizes = recorded
        if not self._whole:
            vars(self).pop("sizes", None)
            return
        sizes = replace(self.sizes, **{**recorded, **sizes_in(self._cfg)})
        frozen = (not weight.requires_grad for model in self._whole for weight in model.module.parameters())
        if sizes.frozen_dtype != self.sizes.frozen_dtype and any(frozen):
            raise InputError(
                f"The checkpoint's run held frozen weights in {sizes.frozen_dtype}, and this policy has loaded them "
                f"in {self.sizes.frozen_dtype}. Set model.frozen_dtype={sizes.frozen_dtype}, and name that key in "
                "checkpoint.allow_changes."
            )
        self.resize(sizes)

    def resize(self, sizes: Sizes) -> None:
        """Applies to the models that are loaded, and to those to come."""
        self.sizes = sizes
        for model in self._whole:
            self._apply_sizes(model)

    @property
    def policy(self) -> LanguageModel:
        return self._policy[0]

    @property
    def adapter(self) -> Adapter | None:
        return self._policy[1]

    @property
    def learner(self) -> Runner:
        """The policy that trains."""
        return self.policy

    @property
    def holds_weights(self) -> bool:
        """If not, the policy's weights are those of `source`."""
        return self.loaded("_policy")

    @contextmanager
    def reference(self) -> Iterator[Runner]:
        """The policy as it was at the start. With an adapter, that takes no second copy of the base model."""
        if self.adapter is None:
            yield self._reference
        else:
            with self.adapter.as_at_start():
                yield self.policy

    @cached_property
    def teacher(self) -> Runner:
        if self._cfg.algorithm.teacher_path is None:
            raise InputError("There is no teacher to learn from. Set algorithm.teacher_path to a Hub id or a folder.")
        return self._frozen("teacher")

    @cached_property
    def critic(self) -> Critic:
        model = self.load("critic")[0]
        assert isinstance(model, ValueModel)
        return Critic(self._cfg, model)

    @cached_property
    def optimizer(self) -> Stepper:
        """The policy's optimizer."""
        self.fixed_keys.note(OF_THE_OPTIMIZER)
        return self._make_optimizer()

    def _make_optimizer(self) -> Stepper:
        return Optimizer(self._cfg.train, self.policy.module.parameters())

    def trained_weights(self) -> Mapping[str, Tensor]:
        return {name: each.detach() for name, each in self.policy.module.named_parameters() if each.requires_grad}

    @torch.no_grad()
    def load_trained_weights(self, weights: Mapping[str, Tensor]) -> None:
        for name, values in weights.items():
            self.policy.module.get_parameter(name).copy_(values)

    def weights_state(self) -> dict[str, Any]:
        state: dict[str, Any] = (self.adapter or self.policy.module).state_dict()
        return state

    def load_weights_state(self, state: Mapping[str, Tensor]) -> None:
        (self.adapter or self.policy.module).load_state_dict(state)

    def save(self, folder: Path, merged: bool) -> None:
        if self.adapter is None:
            self.source.save(self.policy.module, folder)
        else:
            (self.adapter.save_merged if merged else self.adapter.save)(folder)

    def sync(self) -> None:
        """Give `policy` and `learner` the same weights. Here they are one."""

    def close(self) -> None:
        """End any other processes."""

    def load(self, role: Role, onto: torch.device | None = None) -> tuple[LanguageModel, Adapter | None]:
        """A new model for `device`. If it is loaded `onto` another, the caller moves it."""
        source, trains = self.source, role in ("policy", "critic")
        if role == "teacher":
            source = self._helper_source("algorithm.teacher_path", self._cfg.algorithm.teacher_path)
        elif role == "critic":
            source = self._helper_source("critic.path", self._cfg.critic.path)
        adapted = bool(source.adapter_path or (trains and self._cfg.lora.rank))
        frozen_dtype = self.sizes.frozen_dtype  # The sizes go by the memory that is free before any model loads.
        module = source.load_weights(onto or self.device, frozen_dtype if adapted or not trains else "float32")
        adapter = Adapter(module, source, self._cfg) if adapted else None
        if not trains:
            module.requires_grad_(False)
        model = prepare(module, self._cfg.model, self.device)
        if role == "critic":
            model = ValueModel.of(model)
        self._apply_sizes(model)
        self._whole.append(model)
        if not trains:
            return model, None
        logger.info(
            "Loaded %s (%.1fM parameters%s) as the %s on %s in %s, on the %s path.",
            source.path,
            module.num_parameters() / 1e6,
            f", {module.num_parameters(only_trainable=True) / 1e6:.2f}M of them trained" if adapter else "",
            role,
            self.device,
            str(model.compute_dtype).removeprefix("torch."),
            "fast" if model.shares_prefixes else "plain",
        )
        return model, adapter

    @cached_property
    def _policy(self) -> tuple[LanguageModel, Adapter | None]:
        self.check()
        self.fixed_keys.note(OF_THE_MODEL)
        return self.load("policy")

    @cached_property
    def _reference(self) -> Runner:
        return self._frozen("reference")

    def _apply_sizes(self, model: LanguageModel) -> None:
        model.microbatch_tokens = self.sizes.tokens_per_microbatch
        model.mode.checkpointed = False
        trains = any(weight.requires_grad for weight in model.module.parameters())
        # Only a config that asks for it is refused if the model has no such layers.
        if (
            trains
            and self.sizes.activation_checkpointing
            and (model.layers() or self._cfg.train.activation_checkpointing)
        ):
            model.checkpoint_layers()

    def _frozen(self, role: Role) -> Runner:
        return self.load(role)[0]

    def _helper_source(self, key: str, path: str | None) -> ModelSource:
        """A model that is to read the policy's token ids."""
        if path is None:
            return self.source
        source, ours = ModelSource(path, key), self.source.tokenizer.get_vocab()
        if not ours.items() <= source.tokenizer.get_vocab().items():
            raise InputError(f"{key}={path} has another vocabulary than model.path. Name a model of the same family.")
        return source
