"""A model that stays in its checkpoint's files, from which its weights are read a layer at a time.

transformers' own loading onto shards cuts a tensor before it converts it, which goes wrong where that transposes,
splits or unpacks it. It also keeps all files mapped until the end.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from ding_llm.errors import InputError

from .architecture import layer_of, owner_of
from .source import ModelSource, without_progress_bars
from .tensor_files import MODEL_FILE, weight_files
from .weight_stream import LazyWeights, shapes_of


class StoredModel:
    """What `ModelSource.read_module` would load in this dtype, under the same names."""

    def __init__(self, source: ModelSource, dtype: str = "float32") -> None:
        from transformers.modeling_utils import load_state_dict

        self.module = source.read_module(torch.device("meta"), dtype)
        """The tensors that the checkpoint holds are on the meta device. The others are on the CPU."""
        self._path = source.base_path
        self._scratch = deepcopy(self.module)
        self._blanks: dict[str, Tensor] = self._scratch.state_dict(keep_vars=True)

        self._files: dict[str, str] = {}
        layers: dict[str | None, dict[str, Tensor]] = defaultdict(dict)
        named = getattr(self.module.config, "transformers_weights", None)
        names = [named.removesuffix(".index.json")] if named else [MODEL_FILE, "pytorch_model.bin"]
        for file in weight_files(source.base_path, names):
            for key, tensor in load_state_dict(file).items():
                self._files[key] = file
                layers[layer_of(key)][key] = tensor
        self._keys: dict[str, tuple[str, ...]] = {}
        """For each name, the checkpoint's keys of its layer. Those outside layers count as one."""
        for layer in layers.values():
            self._keys |= dict.fromkeys(self._converted(layer, "meta"), tuple(layer))

        self._tie_equal_weights()
        tensors = self.module.state_dict(keep_vars=True)
        stored = {id(tensors[name]): name for name in self._keys}
        self._stored_names = {name: stored[id(tensor)] for name, tensor in tensors.items() if id(tensor) in stored}
        """A tied weight may be stored under any of its names."""
        self._check_found(tensors.keys() - self._stored_names.keys())
        _compute_the_rest(self.module, set(stored))
        self._tensors: dict[str, Tensor] = self.module.state_dict()

    def read(self, names: Sequence[str], rows: Mapping[str, slice] | None = None) -> list[Tensor]:
        """Weights on the CPU, whole or some of their `rows`. Unless transformers converts them, only those are read."""
        converted = self._read_layers(self._stored_names[name] for name in names if name in self._stored_names)
        weights = []
        for name in names:
            own = self._tensors[name]
            whole = converted[self._stored_names[name]] if name in self._stored_names else own
            weights.append(whole[(rows or {}).get(name, ...)].to(own.dtype))
        return weights

    def weights(self, names: Iterable[str], changed: Mapping[str, Tensor] | None = None) -> LazyWeights:
        """These weights, with the `changed` ones in place of the checkpoint's."""
        changed = changed or {}
        for name, shape in shapes_of(changed).items():
            if name not in self._tensors or self._tensors[name].shape != shape:
                raise InputError(
                    f"{self._path} has no weight {name} of shape {list(shape)}. "
                    "Use the `model` and `lora` keys of the run that trained it."
                )

        def fetch(names: Sequence[str], dtype: torch.dtype | None) -> list[Tensor]:
            unchanged = [name for name in names if name not in changed]
            stored = dict(zip(unchanged, self.read(unchanged), strict=True))
            return [(stored[name] if name in stored else changed[name]).to(dtype) for name in names]

        return LazyWeights({name: self._tensors[name].shape for name in names}, fetch)

    def _read_layers(self, names: Iterable[str]) -> dict[str, Tensor]:
        """The files are mapped anew each time. The pages of an open one would add up in this process's memory."""
        from transformers.modeling_utils import load_state_dict

        keys = {key for name in names for key in self._keys[name]}
        files = {file: load_state_dict(file) for file in {self._files[key] for key in keys}}
        return self._converted({key: files[self._files[key]][key] for key in keys}, "cpu") if keys else {}

    def _converted(self, stored: Mapping[str, Tensor], device: str) -> dict[str, Tensor]:
        """What transformers makes of a checkpoint's tensors. Those that it only renames stay views of their file."""
        from transformers.core_model_loading import convert_and_load_state_dict_in_model
        from transformers.modeling_utils import LoadStateDictConfig

        scratch = self._scratch
        conversions = scratch._weight_conversions  # noqa: SLF001  # Those that loading has used.
        settings = LoadStateDictConfig(device_map={"": device}, dtype_plan={"*": None}, weight_mapping=conversions)
        with without_progress_bars():
            report, _ = convert_and_load_state_dict_in_model(scratch, dict(stored), settings)
        scratch._weight_conversions = conversions  # noqa: SLF001
        if failed := [*report.conversion_errors, *(name for name, *_ in report.mismatched_keys)]:
            raise self._unreadable(failed[0])
        converted = {}
        for name in self._blanks.keys() - report.missing_keys:
            converted[name] = getattr(*owner_of(scratch, name)).detach()
            setattr(*owner_of(scratch, name), self._blanks[name])
        return converted

    def _check_found(self, unread: Iterable[str]) -> None:
        """Refuses to give first values to a weight that transformers would have read."""
        optional = self.module._keys_to_ignore_on_load_missing or ()  # noqa: SLF001
        if missing := [name for name in unread if not any(re.search(pattern, name) for pattern in optional)]:
            raise self._unreadable(min(missing))

    def _unreadable(self, name: str) -> InputError:
        return InputError(
            f"{name} of {self._path} cannot be read by itself, a layer at a time. "
            "Load the model with transformers, and name a copy saved with save_original_format=False."
        )

    def _tie_equal_weights(self) -> None:
        """transformers ties two weights that are both stored only if they are equal, which on meta it cannot see."""
        for target, origin in list(self.module.all_tied_weights_keys.items()):
            if target not in self._keys or origin not in self._keys:
                continue
            converted = self._read_layers([target, origin])
            if torch.equal(converted[target], converted[origin]):
                setattr(*owner_of(self.module, target), getattr(*owner_of(self.module, origin)))
            else:
                del self.module.all_tied_weights_keys[target]


def _compute_the_rest(module: Any, stored: set[int]) -> None:
    """Gives values to the tensors that no checkpoint holds, such as rotary frequencies, as transformers does."""
    for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
        if id(tensor) not in stored:
            blank = torch.empty_like(tensor, device="cpu")
            is_parameter = isinstance(tensor, nn.Parameter)
            setattr(*owner_of(module, name), nn.Parameter(blank, tensor.requires_grad) if is_parameter else blank)
    for part in module.modules():
        vars(part).pop("_is_hf_initialized", None)
    module.initialize_weights()
