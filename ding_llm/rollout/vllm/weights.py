"""Gets a whole model's weights into vLLM and checks that they have arrived. Says which weights it cannot take."""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ding_llm.config.schema import Config
from ding_llm.errors import InputError
from ding_llm.model.architecture import skeleton, tower_names
from ding_llm.model.residual import needs_residual
from ding_llm.model.source import ModelSource
from ding_llm.model.weight_stream import LazyWeights, by_layer, by_layer_for_engine, shapes_of

from .adapter import adapter_shapes
from .checkpoint import Checkpoint
from .process import VllmError, VllmProcess
from .transfer import Transfer

_PLAIN_LORA_WEIGHT = re.compile(r"\.lora_([AB]\.weight|embedding_[AB])$")
_FIX = "Set rollout.engine=torch."
_obstacles_of_new_adapters: dict[tuple[str, str], str | None] = {}


def why_no_adapter(cfg: Config) -> str | None:
    """What in the config would keep vLLM from holding a LoRA adapter, if anything."""
    if cfg.model.frozen_dtype == "nf4":
        return "vLLM cannot sample from an nf4 base. Set rollout.engine=torch, or unset model.frozen_dtype."
    if cfg.model.train_vision:
        return "vLLM takes no adapter on a vision tower. Set rollout.engine=torch, or unset model.train_vision."
    return None


def why_not_vllm(cfg: Config, source: ModelSource) -> str | None:
    """What would keep vLLM from holding the learner's weights, and what to do about it, if anything."""
    if source.is_given:
        return "vLLM would load model.path, not the given model. Set rollout.engine=torch."
    has_adapter = bool(cfg.lora.rank or source.adapter_path)
    if has_adapter and (obstacle := why_no_adapter(cfg)):
        return obstacle
    if source.quantization:
        return (
            f"vLLM would run {source.base_path} quantized with {source.quantization}, and the learner unpacks it. "
            "Set rollout.engine=torch, or start from the plain copy that policy.save_model(folder, merged=True) writes."
        )
    if source.config.model_type == "gpt_oss" and not has_adapter:
        return "In an update, vLLM 0.32 passes over this model's experts. Set lora.rank, or rollout.engine=torch."
    if source.config.model_type == "qwen3_vl_moe":
        return "vLLM reads this model's experts transposed from how transformers writes them. Set rollout.engine=torch."
    if needs_residual(source.adapter_config) or source.adapter_config.get("layer_replication"):
        return (
            f"{source.path} changes the layers of its base model, which vLLM would load as they are. "
            "Set rollout.engine=torch, or start from the merged model that `ding-llm export` writes."
        )
    if source.adapter_path:
        return _why_not_these_layers(cfg, source)
    if not has_adapter:
        return None
    # To find a new adapter's layers takes seconds for a large model, and a plan asks many times.
    key = source.config.to_json_string(use_diff=False), str(cfg.lora.target_modules)
    if key not in _obstacles_of_new_adapters:
        _obstacles_of_new_adapters[key] = _why_not_these_layers(cfg, source)
    return _obstacles_of_new_adapters[key]


def _why_not_these_layers(cfg: Config, source: ModelSource) -> str | None:
    towers = {tower.rpartition(".")[2] for tower in tower_names(skeleton(source.config))}
    for name in adapter_shapes(cfg, source):
        if not _PLAIN_LORA_WEIGHT.search(name) or towers & set(name.split(".")):
            return (
                f"vLLM takes only LoRA matrices of the text model, and the adapter also has {name}. "
                "Set rollout.engine=torch, or start from a model saved with lora.save=merged."
            )
        if ".experts." in name:
            return (
                "The vLLM engine takes no adapter on the experts of a mixture. "
                "Unset lora.target_modules or name only attention layers in it, or set rollout.engine=torch."
            )
        if ".kv_b_proj." in name:  # vLLM 0.32 folds this layer's own weights into its latent attention.
            return (
                "The vLLM engine takes no adapter on kv_b_proj. "
                "Name the other layers in lora.target_modules, or set rollout.engine=torch."
            )
    return None


class ModelSender:
    """Sends one vLLM process all its weights anew, a layer at a time. What does not train comes from the checkpoint."""

    def __init__(self, source: ModelSource, process: VllmProcess, device: torch.device, with_towers: bool) -> None:
        self._source = source
        self._process = process
        self._device = device
        self._with_towers = with_towers
        self._transfer = Transfer(process, device)
        self._is_checked = False
        self.holds_checkpoint = True
        """Whether vLLM's weights are still those that it has loaded."""

    @property
    def arguments(self) -> dict[str, Any]:
        """What vLLM has to start with. This transfer engine only begins and ends an update."""
        return {"weight_transfer_config": {"backend": "ipc"}}

    def send(self, weights: Mapping[str, Tensor] | None) -> None:
        """None stands for those of the checkpoint."""
        if weights is None:
            if not self.holds_checkpoint:
                self._transfer.update(self._layers({}))
            self.holds_checkpoint = True
            return
        self._checkpoint.check_update(shapes_of(weights))
        self.holds_checkpoint = False
        if self._is_checked:
            self._transfer.update(self._layers(weights))
            return
        self._check_every_weight_arrives(shapes_of(weights))
        self._transfer.update(self._layers(weights))
        if left := [name for name, (has_nan, _) in self._survey().items() if has_nan]:
            raise InputError(
                f"After an update, {len(left)} of vLLM's weights hold NaN, such as {left[0]}. "
                "Unless the learner's do too, vLLM has not taken them: set rollout.engine=torch."
            )
        self._is_checked = True

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(self._source, self._with_towers)

    def _layers(self, weights: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        yield from map(self._checkpoint.as_stored, by_layer_for_engine(weights, self._process.call("dtype")))
        yield from by_layer(self._checkpoint.weights_beside(weights))

    def _check_every_weight_arrives(self, shapes: Mapping[str, torch.Size]) -> None:
        """Send NaN under the names of these weights, and see that no number is left in vLLM's model.

        A real update would not do: one step of training leaves most weights as they were in bf16.
        """
        blank = LazyWeights(
            shapes, lambda names, dtype: [torch.empty(shapes[name], dtype=dtype, device=self._device) for name in names]
        )
        try:
            self._transfer.update(map(_all_nan, self._layers(blank)))
        except VllmError as error:
            raise InputError(f"vLLM refuses the learner's weights: {str(error)[:1000]}\n{_FIX}") from error
        if stale := [name for name, (has_nan, has_number) in self._survey().items() if has_number or not has_nan]:
            raise InputError(
                f"An update does not reach {len(stale)} of vLLM's weights, such as {stale[0]}, "
                f"so it would sample from old ones. {_FIX}"
            )

    def _survey(self) -> dict[str, tuple[bool, bool]]:
        """For each of vLLM's weights, whether any worker's part of it holds NaN, and whether any holds a number."""
        merged: dict[str, tuple[bool, bool]] = {}
        for survey in self._process.call("on_workers", "survey_weights"):
            for name, (has_nan, has_number) in survey.items():
                had_nan, had_number = merged.get(name, (False, False))
                merged[name] = has_nan or had_nan, has_number or had_number
        return merged


def _all_nan(layer: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: weight.new_full((), torch.nan).expand(weight.shape) if weight.is_floating_point() else weight
        for name, weight in layer.items()
    }
