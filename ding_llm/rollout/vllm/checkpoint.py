"""The checkpoint that vLLM has loaded. An update brings the same weights again, under the same names."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from ding_llm.errors import InputError
from ding_llm.model.architecture import is_within, skeleton, tower_names
from ding_llm.model.source import ModelSource
from ding_llm.model.weight_stream import LazyWeights

from .settings import local_files


class Checkpoint:
    """Knows each weight by its stored name and by the learner's. transformers renames some, and fuses experts."""

    def __init__(self, source: ModelSource, with_towers: bool) -> None:
        from transformers.modeling_utils import load_state_dict

        self._module = skeleton(source.config)
        self._towers = tower_names(self._module)
        self._with_towers = with_towers
        self._state = self._module.state_dict(keep_vars=True)
        self._files: dict[str, Path] = {}
        self._shapes: dict[str, torch.Size] = {}
        for file in local_files(source.base_path):
            for stored, weight in load_state_dict(file, map_location="meta").items():
                self._files[stored], self._shapes[stored] = file, weight.shape
        self._learner_names, converted = _learner_names(self._module, self._files)
        self._stored_names = {name: stored for stored, name in self._learner_names.items() if stored not in converted}

    def check_update(self, shapes: Mapping[str, torch.Size]) -> None:
        """Refuse weights that are not those of the checkpoint's model, or that lack some of its text model."""
        known = {*self._learner_names.values(), *self._tied_names}
        for name, shape in shapes.items():
            if name not in known or name not in self._state or self._state[name].shape != shape:
                raise InputError(
                    f"vLLM has loaded model.path, which has no weight {name} of the shape {list(shape)}. "
                    "Save the changed model and start from that, or set rollout.engine=torch."
                )
        trained = [name for name, weight in self._module.named_parameters() if weight.requires_grad]
        if missing := [name for name in trained if name not in shapes and not is_within(name, self._towers)]:
            raise InputError(
                f"vLLM needs all weights in an update, and {len(missing)} are missing, such as {missing[0]}. "
                "To train with frozen layers, set lora.rank or rollout.engine=torch."
            )

    def as_stored(self, layer: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The learner's weights of one layer, as the checkpoint has them."""
        from transformers.core_model_loading import revert_weight_conversion

        wanted = {name: weight for name, weight in layer.items() if self._is_wanted(name)}
        renamed = {self._stored_names[name]: weight for name, weight in wanted.items() if name in self._stored_names}
        fused = {name: weight for name, weight in wanted.items() if name not in self._stored_names}
        return renamed | (revert_weight_conversion(self._module, fused) if fused else {})

    def weights_beside(self, trained: Collection[str]) -> LazyWeights:
        """The rest of the checkpoint, such as buffers and frozen towers, under the stored names."""
        rest = [stored for stored, name in self._learner_names.items() if name not in trained and self._is_wanted(name)]
        return LazyWeights({stored: self._shapes[stored] for stored in sorted(rest)}, self._fetch)

    def _is_wanted(self, name: str) -> bool:
        return name not in self._tied_names and (self._with_towers or not is_within(name, self._towers))

    @cached_property
    def _tied_names(self) -> set[str]:
        """The second names of shared weights. If a checkpoint has other values under one, neither side ties it."""
        first_names: dict[int, str] = {}
        tied = set()
        for name, weight in self._state.items():
            first = first_names.setdefault(id(weight), name)
            stored = [self._stored_names[either] for either in (first, name) if either in self._stored_names]
            if name != first and (len(stored) < 2 or torch.equal(*self._fetch(stored))):
                tied.add(name)
        return tied

    def _fetch(self, names: Sequence[str], dtype: torch.dtype | None = None) -> list[Tensor]:
        return [_read(self._files[name], name).to(dtype) for name in names]


def _learner_names(module: Any, stored_names: Collection[str]) -> tuple[dict[str, str], set[str]]:
    """The weight that `from_pretrained` loads each stored one into, and those that it does more to than rename."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    transforms = get_model_conversion_mapping(module)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    state = module.state_dict()
    names, converted = {}, set()
    for stored in stored_names:
        name, converter = rename_source_key(stored, renamings, converters, module.base_model_prefix, state)
        if name not in state and stored in state:
            name, converter = stored, None
        names[stored] = name
        if converter is not None:
            converted.add(stored)
    return names, converted


def _read(file: Path, name: str) -> Tensor:
    from transformers.modeling_utils import load_state_dict

    if file.suffix != ".safetensors":
        return load_state_dict(file)[name]  # It maps the file.
    with safe_open(file, "pt") as stored:
        weight: Tensor = stored.get_tensor(name)
    return weight
