"""The models of a run. Each loads when it is first needed."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar

import torch
from torch import Tensor

from ding_llm._core.current_run import current_run
from ding_llm._core.log import logger
from ding_llm.config import Config
from ding_llm.errors import InputError
from ding_llm.model.architecture import freeze_towers, is_within, tower_names, with_wrapper_names
from ding_llm.model.gpu.parts import check_kernels_key
from ding_llm.model.language_model import LanguageModel, Runner
from ding_llm.model.layers import text_model
from ding_llm.model.lora import Adapter, check_lora
from ding_llm.model.probe import pick_device, prepare
from ding_llm.model.routing import Routers
from ding_llm.model.source import ModelSource, published_source
from ding_llm.model.weight_stream import LazyWeights, by_layer
from ding_llm.policies.fixed_keys import MODEL_KEYS, OPTIMIZER_KEYS, FixedKeys
from ding_llm.storage.codec import gathered

from .balance import check_balance_coef
from .critic import Critic, ValueModel
from .optimizer import Optimizer, Stepper
from .optimizer_choice import OwnOptimizer, load_plugin
from .sizes import Sizes, check_frozen_dtype, choose_sizes, follows_memory, recorded_sizes, sizes_in

Role: TypeAlias = Literal["policy", "reference", "teacher", "critic"]
_T = TypeVar("_T")


class Models:
    """The policy, its optimizer and its helper models, each whole and in this process, and the sizes they run at."""

    def __init__(
        self,
        cfg: Config,
        device: torch.device | None = None,
        source: ModelSource | None = None,
        own_optimizer: OwnOptimizer | None = None,
    ) -> None:
        """`source` and `own_optimizer` take the place of `model.path` and `train.optimizer`."""
        self._cfg = cfg
        self._own_source = source
        self._own_optimizer = own_optimizer
        self._peak_lr = cfg.train.lr
        self.device = device or pick_device(cfg.model)
        self.helpers: Collection[str] = ()
        """The roles beside the policy that the run is going to load, which the sizes leave room for."""
        self.fixed_keys = FixedKeys(cfg)
        self.engine_dtype: torch.dtype | None = None
        """Set it before the policy loads, if that never trains. A whole model's large matrices are then held in it."""
        self.are_rounded = False
        """Whether the trained weights are another policy's, rounded for an engine."""
        self.outlasts_close = True
        """Unset it if nothing uses the policy after `close`. Ranks then write no copy of their weights."""
        self._parts: dict[str, Any] = {}
        """What has been loaded, under its role or as `optimizer`."""
        self._whole_models: list[LanguageModel] = []
        self._received: Mapping[str, Tensor] | None = None
        """Another policy's weights, until there is a model to take them."""
        self._sizes: Sizes | None = None
        self._recorded_sizes: dict[str, Any] = {}
        self._sizes_set_in_config = set(sizes_in(cfg))
        self._configured_microbatch_tokens = cfg.train.tokens_per_microbatch

    def plan_for(self, helpers: Collection[str]) -> None:
        self.helpers = helpers

    def check(self) -> None:
        """Refuse what can be known to be wrong without any weights."""
        check_lora(self._cfg.lora, self.source)
        check_frozen_dtype(self._cfg)
        if self._cfg.lora.rank or self.source.adapter_path:
            self.source.check_frozen_dtype(self._cfg.model.frozen_dtype)
        check_kernels_key(self._cfg.model, self.device)
        if self._cfg.model.train_vision and not self.source.is_multimodal:
            raise InputError(f"{self.source.path} has no vision tower to train. Unset model.train_vision.")
        if self._own_optimizer is None and not current_run.is_among_peers:  # A collector never trains.
            load_plugin(self._cfg.train)
        self._source_of("teacher")
        self._source_of("critic")

    def check_token_id(self, largest: int) -> None:
        """Refuse a token that the policy has no embedding for. Some tokenizers have such tokens, and never use them."""
        config = self.policy.config if self.loaded("policy") else self.source.config  # The user may have resized it.
        known = getattr(config.get_text_config(), "vocab_size", None)
        if known is None or largest < known:
            return
        tokenizer = self.source.tokenizer
        if largest >= len(tokenizer):
            raise InputError(f"A sequence has ids beyond the model's {known}. Use the model's own tokenizer.")
        raise InputError(
            f"The token {tokenizer.convert_ids_to_tokens(largest)!r} has the id {largest}, but {self.source.path} has "
            f"embeddings for {known} tokens. Grow it with resize_token_embeddings(len(tokenizer)), and save it."
        )

    def loaded(self, part: Role | Literal["optimizer"]) -> bool:
        return part in self._parts

    def gpus_of_ranks(self) -> list[int]:
        """The GPUs of this machine that the ranks are on, with rank 0's first. Empty if any GPUs will do for vLLM."""
        return []

    def close(self) -> None:
        """End any other processes."""

    # The parts.

    @cached_property
    def source(self) -> ModelSource:
        return self._own_source or published_source(self._cfg)

    @property
    def tokenizer_id(self) -> str:
        """That of `source`, which need not load for it."""
        return self._own_source.tokenizer_id if self._own_source else ""

    @property
    def policy(self) -> LanguageModel:
        return self._once("policy", self._load_policy)[0]

    @property
    def adapter(self) -> Adapter | None:
        return self._once("policy", self._load_policy)[1]

    @property
    def wants_adapter(self) -> bool:
        """Whether the policy is going to have one. Asking loads no model."""
        return bool(self._cfg.lora.rank or self.source.adapter_rank)

    def current_policy(self) -> LanguageModel:
        """`policy`, with the newest weights."""
        self.refresh()
        return self.policy

    @property
    def learner(self) -> Runner:
        """The policy that trains."""
        return self.policy

    @property
    def optimizer(self) -> Stepper:
        """The policy's optimizer."""
        return self._once("optimizer", self._make_optimizer)

    @optimizer.setter
    def optimizer(self, optimizer: Stepper) -> None:
        self._parts["optimizer"] = optimizer

    @contextmanager
    def reference(self) -> Iterator[Runner]:
        """The policy as it was at the start. With an adapter, that takes no second copy of the base model."""
        adapter = self.adapter if self.loaded("policy") or self.wants_adapter else None
        if adapter is None:
            yield self._reference
        else:
            with adapter.as_at_start():
                yield self.policy

    @property
    def teacher(self) -> Runner:
        """The model of `algorithm.teacher_path`. Without one, a hint makes the policy its own teacher."""
        if self._cfg.algorithm.teacher_path is None and not self.loaded("teacher"):
            if self._cfg.algorithm.teacher_hint:
                return self.learner
            raise InputError("There is no teacher to learn from. Set algorithm.teacher_path to a Hub id or a folder.")
        return self._once("teacher", lambda: self._load_frozen("teacher"))

    @cached_property
    def teacher_source(self) -> ModelSource:
        return self._source_of("teacher")

    @property
    def critic(self) -> Critic:
        return self._once("critic", self._load_critic)

    # The policy's weights.

    @property
    def holds_weights(self) -> bool:
        """Whether the policy's weights are in memory. If not, they are those of `source`, or received ones."""
        return self.loaded("policy")

    def trained_weights(self) -> Mapping[str, Tensor]:
        parameters = self.policy.module.named_parameters()
        return {name: parameter.detach() for name, parameter in parameters if parameter.requires_grad}

    def load_trained_weights(self, weights: Mapping[str, Tensor]) -> None:
        copy_weights(weights, self.policy.module)

    def sampler_weights(self) -> Mapping[str, Tensor]:
        """The newest trained weights, which may be received ones."""
        return self.trained_weights() if self._received is None else self._received

    def changed_weights(self) -> Mapping[str, Tensor] | None:
        """`sampler_weights`, or None while they are those of `source`. This loads no model."""
        if self._received is None and not self.holds_weights:
            return None
        return self.sampler_weights()

    def receive(self, weights: Mapping[str, Tensor]) -> None:
        """Take on another policy's trained weights. If no model is loaded, those that can wait for `refresh` do."""
        if isinstance(weights, LazyWeights) and weights.once:
            self._received = None
            self.load_trained_weights(weights)
        else:
            self._received = weights
        if self.holds_weights:
            self.refresh()

    def check_exact(self) -> None:
        """Refuse to save or train rounded weights, which have lost most of a short run's updates."""
        if self.are_rounded:
            raise InputError(
                "This process only samples, so it got the weights rounded to its engine's dtype. Save and train on "
                "the learner. In Parallel.runner, a peer gets exact weights if it also has the role `evaluator`."
            )

    def forget_received(self) -> None:
        self._received = None

    def refresh(self) -> None:
        """Bring the models up to date with received weights, with each other, and with the config."""
        if self._received is not None:
            self.load_trained_weights(self._received)
            self._received = None
        self.sync_ranks()
        self.follow_config()

    def sync_ranks(self) -> None:
        """Give `policy` and `learner` the same weights. Here they are one."""

    def free_memory(self) -> None:
        """Have any other processes give back what they keep between steps, as an engine may need it."""

    def readable(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """A policy's state, with tensors of a kind that these models can load."""
        whole: dict[str, Any] = gathered(dict(state))
        return whole

    def weights_state(self) -> dict[str, Any]:
        state: dict[str, Any] = (self.adapter or self.policy.module).state_dict()
        return state

    def load_weights_state(self, state: Mapping[str, Tensor]) -> None:
        if self.adapter:
            self.adapter.load_state_dict(state)
            return
        module = self.policy.module
        own = module.state_dict()
        towers = tower_names(module)
        # A checkpoint of the text model alone leaves the towers as they are.
        kept = {name: weight for name, weight in own.items() if is_within(name, towers)}
        module.load_state_dict(kept | with_wrapper_names(state, own))

    def own_parts(self) -> dict[str, Any]:
        """What a script has given the policy. A checkpoint needs the same again, and no config says so."""
        optimizer = self.optimizer if self._own_optimizer is not None else None
        parts = {
            "model": self.source.is_given,
            "tokenizer": self.tokenizer_id,
            "optimizer": optimizer.name if isinstance(optimizer, Optimizer) else None,
        }
        return {name: value for name, value in parts.items() if value}

    def saved_own_parts(self) -> dict[str, Any]:
        """What an export of the saved model has to know of them."""
        parts = {"tokenizer": self.tokenizer_id, "optimizer": self._own_optimizer is not None}
        return {name: value for name, value in parts.items() if value}

    def start_state(self) -> dict[str, Any]:
        """The weights that do not train, where a run that resumes cannot read them from a path."""
        return {}

    def load_start_state(self, state: Mapping[str, Any]) -> None:
        """Take on a `start_state`."""

    def save(self, folder: Path, merged: bool) -> None:
        if self.adapter is None:
            self.source.save(self.policy.module, folder)
        elif merged:
            self.adapter.save_merged(folder)
        else:
            self.adapter.save(folder)

    # The sizes.

    @property
    def sizes(self) -> Sizes:
        """The sizes in force. After an out-of-memory error, they are the ones that fitted."""
        if self._sizes is None:
            trains = self.engine_dtype is None
            self._sizes = choose_sizes(self._cfg, self.source, self.device, self.helpers, self._recorded_sizes, trains)
            if follows_memory(self.device):
                logger.info("Sizes: %s.", ", ".join(f"{name}={value}" for name, value in asdict(self._sizes).items()))
        return self._sizes

    def resize(self, sizes: Sizes) -> None:
        """Apply other sizes to the models that are loaded, and to those to come."""
        self._sizes = sizes
        for model in self._whole_models:
            self._apply_sizes(model)

    def set_microbatch_tokens(self, tokens: int) -> None:
        self._sizes = replace(self.sizes, tokens_per_microbatch=tokens)
        for model in self._runners():
            model.microbatch_tokens = tokens

    def make_room_for(self, row_tokens: int) -> None:
        """Get ready to train on a row this long. One process need not: it tries again if memory runs out."""

    def follow_config(self) -> None:
        """Take on `train.tokens_per_microbatch` if the user has changed it, as they may between steps."""
        tokens = self._cfg.train.tokens_per_microbatch
        if tokens is not None and tokens != self._configured_microbatch_tokens:
            self.set_microbatch_tokens(tokens)
        self._configured_microbatch_tokens = tokens

    def sizes_state(self) -> dict[str, Any]:
        """The sizes that the config left to the run, for a checkpoint."""
        chosen = {name: value for name, value in asdict(self.sizes).items() if name not in self._sizes_set_in_config}
        return {"device": self.device.type, **chosen}

    def load_sizes_state(self, state: Mapping[str, Any] | None) -> None:
        recorded = recorded_sizes(state, self._cfg, self.device)
        if recorded is None:
            return
        self._recorded_sizes = recorded
        if not list(self._runners()):
            self._sizes = None
            return
        sizes = replace(self.sizes, **(recorded | sizes_in(self._cfg)))
        if sizes.frozen_dtype != self.sizes.frozen_dtype and self._has_frozen_weights():
            raise InputError(
                f"The checkpoint's run held frozen weights in {sizes.frozen_dtype}, and this policy has loaded them "
                f"in {self.sizes.frozen_dtype}. Set model.frozen_dtype={sizes.frozen_dtype}, and name that key in "
                "checkpoint.allow_changes."
            )
        self.resize(sizes)

    # Loading.

    def load(self, role: Role) -> tuple[LanguageModel, Adapter | None]:
        """Load a new model."""
        source = self._source_of(role)
        trains = role in ("policy", "critic")
        _ = self.sizes  # They go by the memory that is free before any model loads.
        module, adapter = self._load_module(role, source, self.device)
        if not trains:
            module.requires_grad_(False)
        elif not self._cfg.model.train_vision:
            freeze_towers(module)
        elif role == "policy":
            _check_towers_train(module)
        cfg = self._cfg  # The model must not keep these models alive.
        model = prepare(module, cfg.model, lambda image: source.image_processor(cfg).inputs(image))
        if trains:
            model.routers = Routers.of(module, model.mode)
        if role == "policy":
            check_balance_coef(self._cfg, model)
        if role == "critic":
            model = ValueModel.of(model)
        self._apply_sizes(model)
        self._whole_models.append(model)
        if not trains:
            return model, None
        total, trained = module.num_parameters(), module.num_parameters(only_trainable=True)
        logger.info(
            "Loaded %s (%.1fM parameters%s) as the %s on %s in %s, on the %s path.",
            source.path,
            total / 1e6,
            f", {trained / 1e6:.2f}M of them trained" if trained < total else "",
            role,
            self.device,
            str(model.compute_dtype).removeprefix("torch."),
            "fast" if model.shares_prefixes else "plain",
        )
        return model, adapter

    def _load_module(self, role: Role, source: ModelSource, device: torch.device) -> tuple[Any, Adapter | None]:
        trains = role in ("policy", "critic")
        has_adapter = bool(source.adapter_path or (trains and self._cfg.lora.rank))
        trained_dtype = "bfloat16" if self.engine_dtype == torch.bfloat16 else "float32"
        dtype = self.sizes.frozen_dtype if has_adapter or not trains else trained_dtype
        module = self._load_weights(source, device, dtype)
        return module, self._add_adapter(module, source) if has_adapter else None

    def _load_weights(self, source: ModelSource, device: torch.device, dtype: str) -> Any:
        return source.load_weights(device, dtype)

    def _add_adapter(self, module: Any, source: ModelSource) -> Adapter:
        return Adapter(module, source, self._cfg)

    def _once(self, part: str, make: Callable[[], _T]) -> _T:
        if part not in self._parts:
            self._parts[part] = make()
        made: _T = self._parts[part]
        return made

    @property
    def _reference(self) -> Runner:
        return self._once("reference", lambda: self._load_frozen("reference"))

    def _load_policy(self) -> tuple[LanguageModel, Adapter | None]:
        self.check()
        self.fixed_keys.record(MODEL_KEYS)
        return self.load("policy")

    def _make_optimizer(self) -> Stepper:
        self.fixed_keys.record(OPTIMIZER_KEYS)
        module = self.policy.module
        return Optimizer(self._cfg.train, module.parameters(), module, self._peak_lr, self._own_optimizer)

    def _load_critic(self) -> Critic:
        model, _ = self.load("critic")
        assert isinstance(model, ValueModel)
        return Critic(self._cfg, model)

    def _load_frozen(self, role: Role) -> Runner:
        return self.load(role)[0]

    def _source_of(self, role: Role) -> ModelSource:
        """Where a role's model comes from. One with a path of its own must read the policy's token ids."""
        key = {"teacher": "algorithm.teacher_path", "critic": "critic.path"}.get(role)
        path = self._cfg.value_of(key) if key else None
        if key is None or path is None:
            return self.source
        source = ModelSource(path, key)
        if not self.source.tokenizer.get_vocab().items() <= source.tokenizer.get_vocab().items():
            raise InputError(f"{key}={path} has another vocabulary than model.path. Name a model of the same family.")
        return source

    def _runners(self) -> Iterable[Runner]:
        return self._whole_models

    def _has_frozen_weights(self) -> bool:
        return any(map(has_frozen_weights, self._whole_models))

    def _apply_sizes(self, model: LanguageModel) -> None:
        model.microbatch_tokens = self.sizes.tokens_per_microbatch
        model.mode.checkpointed = False
        trains = any(weight.requires_grad for weight in model.module.parameters())
        if not (trains and self.sizes.activation_checkpointing):
            return
        # A model without such layers raises here, but only if the config itself asks for checkpointing.
        if model.layers() or self._cfg.train.activation_checkpointing:
            model.checkpoint_layers()


def has_frozen_weights(model: LanguageModel) -> bool:
    """Whether any of it is held as `model.frozen_dtype` says. Towers are not."""
    return any(not weight.requires_grad for weight in text_model(model.module).parameters())


@torch.no_grad()
def copy_weights(weights: Mapping[str, Tensor], module: Any) -> None:
    """Copy weights into a transformers model, a layer at a time."""
    for layer in by_layer(weights):
        for name in layer:
            module.get_parameter_or_buffer(name).copy_(layer[name])
        del layer


def _check_towers_train(module: Any) -> None:
    towers = tower_names(module)
    if not any(weight.requires_grad and is_within(name, towers) for name, weight in module.named_parameters()):
        raise InputError(
            "No weight of a vision tower trains, so model.train_vision has no effect. "
            "Unset it, or start an adapter whose lora.target_modules are unset or name layers of the tower."
        )
