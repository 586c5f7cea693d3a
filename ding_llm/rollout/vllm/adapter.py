"""Gets a LoRA adapter into vLLM, and checks that it has arrived."""

import json
import re
from collections.abc import Mapping
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from ding_llm.config import Config
from ding_llm.errors import InputError
from ding_llm.model.architecture import skeleton
from ding_llm.model.lora import Adapter, text_model_renaming
from ding_llm.model.source import ModelSource
from ding_llm.model.weight_stream import by_layer_for_engine, shapes_of

from .process import VllmError, VllmProcess

# The bits of 2**-14 in bf16. The 3,840 values from there on are exact in fp16 too.
_FIRST_MARKER = 0x3880
_FIX = "Name other layers in lora.target_modules, or set rollout.engine=torch."


def adapter_shapes(cfg: Config, source: ModelSource) -> Mapping[str, torch.Size]:
    """The weights of the run's adapter, under the names of a saved one. This loads no model."""
    if source.adapter_path:
        return shapes_of(_first_weights(source))
    with torch.device("meta"):
        weights = Adapter(skeleton(source.config), source, cfg).state_dict()
    return {_saved_name(name): weight.shape for name, weight in weights.items()}


class AdapterSender:
    """Sends one vLLM process the adapter as a folder in peft's format, which is the only form that it takes."""

    def __init__(self, cfg: Config, source: ModelSource, process: VllmProcess) -> None:
        self._source = source
        self._process = process
        self._shapes = adapter_shapes(cfg, source)
        self._markers: dict[str, float] = {}
        self._has_sent = False
        if source.adapter_path:
            self._config = dict(source.adapter_config)
        else:
            assert cfg.lora.rank
            alpha = cfg.lora.alpha or 2 * cfg.lora.rank
            self._config = {"r": cfg.lora.rank, "lora_alpha": alpha, "target_modules": self._layer_names()}

    @property
    def arguments(self) -> dict[str, Any]:
        """What vLLM has to start with. Unless the layers are named, 0.36 would adapt experts and no embeddings."""
        return {"lora_target_modules": self._layer_names()}

    def send(self, weights: Mapping[str, Tensor] | None) -> None:
        """None stands for the adapter that the run began with."""
        if not self._markers:
            self._check_every_matrix_arrives()
        if weights is None and not self._source.adapter_path:  # A new adapter starts out as no change.
            self._process.call("load_adapter", None)
            return
        self._load(self._config, _first_weights(self._source) if weights is None else self._gather(weights))
        if not self._has_sent and set(self._markers.values()) <= self._held_values():
            raise InputError("vLLM has kept its adapter in place of a new one. Set rollout.engine=torch.")
        self._has_sent = True

    def _layer_names(self) -> list[str]:
        return sorted({name.rpartition(".lora_")[0].rpartition(".")[2] for name in self._shapes})

    def _gather(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        shapes = {_saved_name(name): shape for name, shape in shapes_of(weights).items()}
        if differing := shapes.items() ^ self._shapes.items():
            raise InputError(
                f"vLLM takes the adapter that the config describes, and what trains differs in {min(differing)[0]}. "
                "Freeze and add no weights through policy.model, or set rollout.engine=torch."
            )
        layers = by_layer_for_engine(weights, self._process.call("dtype"))
        return {_saved_name(name): weight.cpu() for layer in layers for name, weight in layer.items()}

    def _check_every_matrix_arrives(self) -> None:
        """Load an adapter whose matrices each hold a value of their own, and look for those where the kernels read.

        vLLM skips a matrix whose name it does not know, and a young adapter is too small a change to show that.
        """
        values = (_FIRST_MARKER + torch.arange(len(self._shapes))).to(torch.int16).view(torch.bfloat16)
        self._markers = dict(zip(self._shapes, values.tolist(), strict=True))
        marked = {name: value.expand(self._shapes[name]) for name, value in zip(self._shapes, values, strict=True)}
        rank = self._config["r"]
        try:
            self._load({"r": rank, "lora_alpha": rank, "target_modules": self._layer_names()}, marked)
        except VllmError as error:
            raise InputError(f"vLLM refuses the adapter: {str(error)[:1000]}\n{_FIX}") from error
        held = self._held_values()
        if lost := [name for name, value in self._markers.items() if value not in held]:
            raise InputError(
                f"vLLM would sample without {len(lost)} of the adapter's {len(marked)} matrices, such as {lost[0]}. "
                + _FIX
            )

    def _held_values(self) -> set[float]:
        return set().union(*self._process.call("on_workers", "survey_adapter"))

    def _load(self, config: Mapping[str, Any], weights: Mapping[str, Tensor]) -> None:
        folder = self._process.folder / "adapter"
        folder.mkdir(exist_ok=True)
        (folder / "adapter_config.json").write_text(json.dumps(config), encoding="utf-8")
        file = folder / "adapter_model.safetensors"
        file.unlink(missing_ok=True)  # vLLM may still map the last one.
        save_file({name: weight.clone(memory_format=torch.contiguous_format) for name, weight in weights.items()}, file)
        self._process.call("load_adapter", str(folder))


def _first_weights(source: ModelSource) -> dict[str, Tensor]:
    return source.adapter_weights(text_model_renaming(skeleton(source.config)))


def _saved_name(name: str) -> str:
    """A saved adapter has the prefix of peft's wrapper, and lacks the name that it had in the model."""
    return "base_model.model." + re.sub(r"\.default\b", "", name)
