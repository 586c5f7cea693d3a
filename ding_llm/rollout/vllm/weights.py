"""Gets the learner's weights into vLLM: a whole model's, or an adapter's."""

import itertools
import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from ding_llm.config.schema import Config, LoraConfig
from ding_llm.errors import InputError
from ding_llm.model.architecture import is_within, skeleton, tower_names
from ding_llm.model.lora import text_model_renaming
from ding_llm.model.source import ModelSource

from .process import VllmProcess
from .settings import local_folder

_PLAIN_LORA_WEIGHT = re.compile(r"\.lora_([AB]\.weight|embedding_[AB])$")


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
    if source.config.model_type == "qwen3_vl_moe":
        return "vLLM reads this model's experts transposed from how transformers writes them. Set rollout.engine=torch."
    if source.adapter_path:
        module = skeleton(source.config)
        towers = {tower.rpartition(".")[2] for tower in tower_names(module)}
        for name in source.adapter_weights():
            if not _PLAIN_LORA_WEIGHT.search(name) or towers & set(name.split(".")):
                return (
                    f"vLLM takes only LoRA matrices of the text model, and the adapter also has {name}. "
                    "Set rollout.engine=torch, or start from a model saved with lora.save=merged."
                )
    return None


class ModelSender:
    """Sends a whole model's weights, a layer at a time, so that it needs little memory of its own."""

    def __init__(self, source: ModelSource, devices: list[torch.device]) -> None:
        self._source, self._devices = source, devices

    @property
    def sends_everything(self) -> bool:
        """Whether vLLM can do without what it holds. Buffers and frozen towers are never sent."""
        has_buffers = self._skeleton.state_dict().keys() & dict(self._skeleton.named_buffers()).keys()
        return not has_buffers and not self._source.is_multimodal

    def send(self, process: VllmProcess, weights: Mapping[str, Tensor] | None) -> None:
        if weights is None:
            return
        towers = tower_names(self._skeleton)
        names = [
            name for name, _ in self._skeleton.named_parameters() if name in weights or not is_within(name, towers)
        ]
        if missing := [name for name in names if name not in weights]:
            raise InputError(
                f"vLLM needs all weights in an update, and {len(missing)} are missing, such as {missing[0]}. "
                "To train with frozen layers, set lora.rank or rollout.engine=torch."
            )
        layers = self._layers(names, weights)
        if self._devices[0].type == "cuda":
            self._by_ipc(process, layers)
        else:
            self._by_files(process, layers)

    @cached_property
    def _skeleton(self) -> Any:
        return skeleton(self._source.config)

    def _layers(self, names: list[str], weights: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        """Each layer's weights as a checkpoint has them. In memory, transformers renames some and fuses experts."""
        from transformers.core_model_loading import revert_weight_conversion

        for _, layer in itertools.groupby(names, lambda name: re.sub(r"(\.\d+)\..*", r"\1", name)):
            yield revert_weight_conversion(self._skeleton, {name: weights[name].detach() for name in layer})

    def _by_files(self, process: VllmProcess, layers: Iterator[dict[str, Tensor]]) -> None:
        with tempfile.TemporaryDirectory(dir=process.folder) as folder:
            files: list[str] = []
            for layer in layers:
                files.append(f"{folder}/{len(files)}.safetensors")
                _save(layer, files[-1])
            process.call("load_files", files)

    def _by_ipc(self, process: VllmProcess, layers: Iterator[dict[str, Tensor]]) -> None:
        """Use vLLM's IPC transfer. Its own sender serves one GPU, and would join the learner's process group."""
        process.call("on_workers", "init_weight_transfer_engine", {"packed": False})
        process.call("on_workers", "start_weight_update")
        for layer in layers:
            # Each worker opens the copy on its own GPU, and takes its shard. A tensor that is there is not copied.
            copies = {device: [weight.to(device).contiguous() for weight in layer.values()] for device in self._devices}
            for device in self._devices:
                torch.cuda.synchronize(device)
            by_uuid = {str(torch.cuda.get_device_properties(device).uuid): copies[device] for device in copies}
            process.call("on_workers", "update_weights", ipc_update(list(layer), by_uuid))
        process.call("on_workers", "finish_weight_update")
        torch.cuda.ipc_collect()


def ipc_update(names: list[str], copies: Mapping[str, list[Tensor]]) -> dict[str, Any]:
    """The fields of vLLM's `IPCWeightTransferUpdateInfo`, from the named tensors on each GPU, by its UUID."""
    tensors = next(iter(copies.values()))
    return {
        "names": names,
        "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors],
        "shapes": [list(tensor.shape) for tensor in tensors],
        "ipc_handles": [{gpu: reduce_tensor(copies[gpu][index])[1] for gpu in copies} for index in range(len(names))],
    }


class AdapterSender:
    """Sends a LoRA adapter as a folder in peft's format, which is the only form that vLLM takes."""

    sends_everything = False

    def __init__(self, source: ModelSource, cfg: LoraConfig) -> None:
        self._source = source
        if source.adapter_path:
            file = Path(local_folder(source.adapter_path), "adapter_config.json")
            self._config = json.loads(file.read_text(encoding="utf-8"))
        else:
            assert cfg.rank
            targets = cfg.target_modules or "all-linear"
            self._config = {"r": cfg.rank, "lora_alpha": cfg.alpha or 2 * cfg.rank, "target_modules": targets}

    def send(self, process: VllmProcess, weights: Mapping[str, Tensor] | None) -> None:
        if weights is not None:
            # A saved adapter has the prefix of peft's wrapper, and lacks the name that it had in the model.
            saved = {"base_model.model." + re.sub(r"\.default\b", "", name): weight for name, weight in weights.items()}
        elif self._source.adapter_path:
            saved = self._source.adapter_weights(text_model_renaming(skeleton(self._source.config)))
        else:  # A new adapter starts out as no change.
            return
        if any(".experts." in name for name in saved):
            raise InputError(
                "The vLLM engine takes no adapter on the experts of a mixture. "
                "Unset lora.target_modules or name only attention layers in it, or set rollout.engine=torch."
            )
        folder = process.folder / "adapter"
        folder.mkdir(exist_ok=True)
        (folder / "adapter_config.json").write_text(json.dumps(self._config), encoding="utf-8")
        file = folder / "adapter_model.safetensors"
        file.unlink(missing_ok=True)  # vLLM may still map the last one.
        _save(saved, str(file))
        process.call("load_adapter", str(folder))


def _save(tensors: Mapping[str, Tensor], file: str) -> None:
    save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, file)
