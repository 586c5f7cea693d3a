"""LoRA adapters, through peft."""

import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from ding_llm.config.schema import Config, LoraConfig
from ding_llm.errors import InputError, first_line, suggest

from .architecture import freeze_towers, is_multimodal, is_within, name_of, tower_names, with_wrapper_names
from .given import cpu_copy
from .layers import text_model
from .merging import merge_and_unload, merge_into_checkpoint
from .source import ModelSource
from .stand_in import StandIn

_IN_MIXTURE = re.compile(r"expert|router|\.gate(\.|$)")


def check_lora(cfg: LoraConfig, source: ModelSource) -> None:
    """Refuses `lora` keys that would have no effect."""
    sets_shape = cfg.alpha is not None or cfg.target_modules is not None
    if source.adapter_rank and (sets_shape or cfg.rank not in (None, source.adapter_rank)):
        raise InputError(
            f"{source.path} is an adapter of rank {source.adapter_rank}, which goes on training as it is. Unset "
            "lora.rank, lora.alpha and lora.target_modules, or start from a model saved with lora.save=merged."
        )
    if sets_shape and cfg.rank is None:
        raise InputError("lora.alpha and lora.target_modules have no effect while LoRA is off. Set lora.rank.")


def _check_targets(module: Any, targets: list[str]) -> None:
    """Refuses a target that names no layer. peft is content if any one of them matches."""
    paths = [f".{name}" for name, _ in module.named_modules()]
    for target in targets:
        if not any(path.endswith(f".{target}") for path in paths):
            names = {path.rpartition(".")[2] for path in paths if not path[-1].isdigit()} - {""}
            raise InputError(
                f"Check lora.target_modules: no layer is named {target!r}. {suggest(target, sorted(names))}"
            )


def is_mixture(module: Any) -> bool:
    return any(_IN_MIXTURE.search(name) for name, _ in module.named_modules())


def default_targets(module: Any, with_towers: bool) -> list[str]:
    """Every linear layer but the output, routers and experts, by the end of its name.

    Each has its parent's name too: peft would take a bare `up_proj` to mean the experts as well. One whose end would
    also name a layer of another kind, as in Gemma 4's tower, goes by its whole name.
    """
    from transformers.pytorch_utils import Conv1D

    head = module.get_output_embeddings()
    skipped = [] if with_towers else tower_names(module)
    layers = {name: layer for name, layer in module.named_modules() if not is_within(name, skipped)}
    others = [f".{name}" for name, layer in layers.items() if not isinstance(layer, nn.Linear | Conv1D)]
    targets = set()
    for name, layer in layers.items():
        if isinstance(layer, nn.Linear | Conv1D) and layer is not head and not _IN_MIXTURE.search(name):
            end = ".".join(step for step in name.split(".")[-2:] if not step.isdigit())
            is_ambiguous = name[-1].isdigit() or any(other.endswith(f".{end}") for other in others)
            targets.add(name if is_ambiguous else end)
    return sorted(targets)


def text_model_renaming(module: Any) -> dict[str, str]:
    """peft's `key_mapping` for an adapter that was trained on a multimodal model's text model alone."""
    if not is_multimodal(module.config):
        return {}
    decoder = text_model(module)
    parts = "|".join(name for name, _ in decoder.named_children())
    return {
        rf"^model\.(?=({parts})\.)": f"{name_of(decoder, module)}.",
        r"^lm_head\.": f"{name_of(module.get_output_embeddings(), module)}.",
    }


def _towers_pattern(module: Any) -> str | None:
    """peft's `exclude_modules` for all that lies in a tower."""
    towers = "|".join(map(re.escape, tower_names(module)))
    return rf"({towers})(\..*)?" if towers else None


def _new_adapter(module: Any, cfg: Config) -> Any:
    import peft

    settings = cfg.lora
    assert settings.rank
    targets = [target for target in settings.target_modules or [] if target != "all-linear"]
    _check_targets(module, targets)
    # Llama 4's router is a linear layer with two outputs, which peft would adapt and then fail to run.
    routers = [f".{name}" for name, layer in module.named_modules() if type(layer).__name__ == "Llama4Router"]
    if any(router.endswith(f".{target}") for router in routers for target in targets):
        raise InputError("peft cannot adapt this model's routers. Take them out of lora.target_modules.")
    if settings.target_modules is None or (routers and not targets):
        targets = default_targets(module, cfg.model.train_vision)
    config = peft.LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha or 2 * settings.rank,
        target_modules=targets or "all-linear",
        exclude_modules=None if cfg.model.train_vision else _towers_pattern(module),
        task_type="CAUSAL_LM",
    )
    return peft.get_peft_model(module, config)


def _saved_adapter(module: Any, source: ModelSource, stand_in: StandIn | None) -> tuple[Any, dict[str, Tensor]]:
    """The source's adapter, and the base model's weights that it replaces, such as retrained embeddings."""
    import peft

    assert source.adapter_path
    config = peft.LoraConfig.from_pretrained(source.adapter_path)
    renaming = text_model_renaming(module)
    stored = source.adapter_weights(renaming)
    if stored.keys().isdisjoint(source.adapter_weights()):  # Its targets were not meant for the towers.
        config.exclude_modules = config.exclude_modules or _towers_pattern(module)
    load = stand_in.load_adapter if stand_in else partial(peft.PeftModel.from_pretrained, module)
    model = load(source.adapter_path, config=config, is_trainable=True, key_mapping=renaming)
    # An adapter may train whole copies of layers. Those of narrow layers have rounded its values.
    if narrow := [weight for weight in module.parameters() if weight.requires_grad and weight.dtype != torch.float32]:
        for weight in narrow:
            weight.data = weight.data.float()
        peft.set_peft_model_state_dict(model, dict(stored))
    own = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    return model, {name: weight.clone() for name, weight in stored.items() if name not in own and "lora_" not in name}


class Adapter:
    """Puts the source's adapter, or else a new one, into a transformers model in place, and freezes the rest.

    `wrapper` is the user's `PeftModel` around a module that has its adapter already. `stand_in` is the one whose
    module this is, if any.
    """

    def __init__(
        self, module: Any, source: ModelSource, cfg: Config, wrapper: Any = None, stand_in: StandIn | None = None
    ) -> None:
        self._source = source
        self._replaced_weights: dict[str, Tensor] = {}
        try:
            with torch.random.fork_rng([]), warnings.catch_warnings():
                torch.default_generator.manual_seed(cfg.seed)
                # Otherwise peft goes on, with those weights as if untrained.
                warnings.filterwarnings("error", "Found missing adapter keys")
                warnings.filterwarnings("ignore", "fan_in_fan_out")
                if wrapper is not None:
                    self._peft = wrapper
                elif source.adapter_path:
                    self._peft, self._replaced_weights = _saved_adapter(module, source, stand_in)
                else:
                    self._peft = _new_adapter(module, cfg)
        except (InputError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # peft, safetensors and the Hub client each raise their own kinds.
            fix = "Name an adapter that fits its base model." if source.adapter_path else "Check lora.target_modules."
            raise InputError(f"Cannot set up LoRA for {source.path}: {first_line(error)[:200]} {fix}") from error
        self._peft.eval()
        if not cfg.model.train_vision:
            freeze_towers(module)
        self._weights = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
        self.start = {name: weight.detach().clone() for name, weight in self._weights.items()}
        """The weights that it began with."""

    @contextmanager
    def as_at_start(self) -> Iterator[None]:
        """Gives the adapter its first weights for the block, which makes the model the reference.

        That is not the same as switching it off: a run that continues an adapter has that adapter as its reference.
        """
        current = {name: weight.data for name, weight in self._weights.items()}
        try:
            for name, weight in self._weights.items():
                weight.data = self.start[name]
            yield
        finally:
            for name, weight in self._weights.items():
                weight.data = current[name]

    def state_dict(self) -> dict[str, Tensor]:
        return {name: weight.detach() for name, weight in self._weights.items()}

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        state = with_wrapper_names(state, self._weights)
        shapes = {name: weight.shape for name, weight in self._weights.items()}
        if {name: weight.shape for name, weight in state.items()} != shapes:
            raise InputError(
                "The checkpoint holds other weights than this adapter. Use the `lora` keys of its run. "
                "If it adapts experts, set lora.target_modules=all-linear."
            )
        for name, weight in self._weights.items():
            weight.copy_(state[name])

    def save(self, folder: Path) -> None:
        """Write the adapter, which `from_pretrained` loads on top of its base model."""
        base = Path(self._source.base_path)
        if self._source.base_path:
            self._peft.active_peft_config.base_model_name_or_path = str(base.resolve() if base.exists() else base)
        self._peft.save_pretrained(str(folder), save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # A blank model card.
        if self._replaced_weights:
            file = folder / "adapter_model.safetensors"
            weights = {name: weight.clone() for name, weight in load_file(file).items()}
            save_file(weights | self._replaced_weights, file, {"format": "pt"})
        self._source.save_processor(folder)

    def save_merged(self, folder: Path) -> None:
        """Write a model that needs no peft. It is merged on the CPU, into the checkpoint's own unrounded weights."""
        if self._source.is_given:
            self._source.save(merge_and_unload(cpu_copy(self._peft).float()), folder)
            return
        with tempfile.TemporaryDirectory() as scratch:
            self.save(Path(scratch))
            merge_into_checkpoint(self._source, Path(scratch), folder)
