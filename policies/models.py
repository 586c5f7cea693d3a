"""The models of a run. Each loads when it is first needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from ding_llm.config import Config
from ding_llm.errors import InputError
from ding_llm.log import logger
from ding_llm.model.language_model import LanguageModel
from ding_llm.model.lora import Adapter, check_lora
from ding_llm.model.probe import pick_device, prepare
from ding_llm.model.source import ModelSource, model_source

from .critic import Critic


class Models:
    def __init__(self, cfg: Config) -> None:
        self._cfg = cfg
        self.device = pick_device(cfg.model)

    def check(self) -> None:
        """Refuse what can be known to be wrong without any weights."""
        check_lora(self._cfg.lora, self.source)
        self._helper_source("algorithm.teacher_path", self._cfg.algorithm.teacher_path)
        self._helper_source("critic.path", self._cfg.critic.path)

    def loaded(self, name: str) -> bool:
        return name in vars(self)

    @cached_property
    def source(self) -> ModelSource:
        return model_source(self._cfg)

    @property
    def policy(self) -> LanguageModel:
        return self._policy[0]

    @property
    def adapter(self) -> Adapter | None:
        return self._policy[1]

    @contextmanager
    def reference(self) -> Iterator[LanguageModel]:
        """The policy as it was at the start. With an adapter, that takes no second copy of the base model."""
        if self.adapter is None:
            yield self._reference
        else:
            with self.adapter.as_at_start():
                yield self.policy

    @cached_property
    def teacher(self) -> LanguageModel:
        if self._cfg.algorithm.teacher_path is None:
            raise InputError("There is no teacher to learn from. Set algorithm.teacher_path to a Hub id or a folder.")
        return self._frozen(self._helper_source("algorithm.teacher_path", self._cfg.algorithm.teacher_path))

    @cached_property
    def critic(self) -> Critic:
        return Critic(
            self._cfg, self._trainable(self._helper_source("critic.path", self._cfg.critic.path), "critic")[0]
        )

    @cached_property
    def _policy(self) -> tuple[LanguageModel, Adapter | None]:
        self.check()
        return self._trainable(self.source, "policy")

    @cached_property
    def _reference(self) -> LanguageModel:
        return self._frozen(self.source)

    def _frozen(self, source: ModelSource) -> LanguageModel:
        module = source.load_weights(self.device)
        if source.adapter_path:
            Adapter(module, source, self._cfg)
        return prepare(module.requires_grad_(False), self._cfg.model)

    def _trainable(self, source: ModelSource, role: str) -> tuple[LanguageModel, Adapter | None]:
        module = source.load_weights(self.device)
        adapter = Adapter(module, source, self._cfg) if source.adapter_path or self._cfg.lora.rank else None
        model = prepare(module, self._cfg.model)
        if self._cfg.train.activation_checkpointing:
            model.checkpoint_layers()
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

    def _helper_source(self, key: str, path: str | None) -> ModelSource:
        """A model that is to read the policy's token ids."""
        if path is None:
            return self.source
        source, ours = ModelSource(path, key), self.source.tokenizer.get_vocab()
        if not ours.items() <= source.tokenizer.get_vocab().items():
            raise InputError(f"{key}={path} has another vocabulary than model.path. Name a model of the same family.")
        return source
