"""The class in which a checkpoint was published, and what a multimodal one holds beside its text model."""

import inspect
import re
from collections.abc import Collection, Iterable, Mapping
from copy import deepcopy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .layers import text_model

_T = TypeVar("_T")


def is_multimodal(config: Any) -> bool:
    """Whether the config is that of a wrapper around a text model."""
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    return config.get_text_config() is not config and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def is_causal_lm(config: Any) -> bool:
    """Whether the model continues a text. Some multimodal ones do so only beside an image."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    if config.is_encoder_decoder:
        return False
    if not is_multimodal(config):
        return type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    forward = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)].forward
    return list(inspect.signature(forward).parameters)[1] == "input_ids"


def published_config(config: Any) -> Any:
    """The config itself, or its text model's if it says that the checkpoint holds only that."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    if not is_multimodal(config) or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return config
    causal_lm = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    is_text_only = config.architectures == [causal_lm.__name__] and causal_lm.config_class is not type(config)
    return config.get_text_config() if is_text_only else config


def auto_class(config: Any) -> Any:
    """The loader of the whole model. `AutoModelForCausalLM` would leave out the towers of some."""
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if is_multimodal(config) else AutoModelForCausalLM


def skeleton(config: Any) -> Any:
    """The model's structure, with no weights."""
    with torch.device("meta"):
        return auto_class(config).from_config(deepcopy(config))


def name_of(part: nn.Module, module: nn.Module) -> str:
    return next(name for name, candidate in module.named_modules() if candidate is part)


def owner_of(module: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The part that holds a parameter or buffer, and its attribute there."""
    parent, _, attribute = name.rpartition(".")
    return module.get_submodule(parent), attribute


def layer_of(name: str) -> str | None:
    """The numbered layer that a weight lies in, if any."""
    match = re.match(r"(.*?\.\d+)\.", name)
    return match[1] if match else None


def saved_tensors(module: nn.Module) -> dict[str, Tensor]:
    """What a model's files hold: its parameters and lasting buffers, a tied one under the first of its names."""
    first: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        first.setdefault(id(tensor), (name, tensor))
    return dict(first.values())


def tower_names(module: Any) -> list[str]:
    """The outermost parts beside the text model and the head: towers for images or sound, and their projections."""
    if not is_multimodal(module.config):
        return []
    text_parts = [name_of(part, module) for part in (text_model(module), module.get_output_embeddings())]
    towers = set()
    for name, _ in module.named_parameters():
        if not is_within(name, text_parts):
            steps = name.split(".")
            parents = (".".join(steps[: depth + 1]) for depth in range(len(steps)))
            towers.add(next(parent for parent in parents if not any(is_within(part, [parent]) for part in text_parts)))
    return sorted(towers)


def is_within(name: str, parents: Collection[str]) -> bool:
    return any(name == parent or name.startswith(f"{parent}.") for parent in parents)


def freeze_towers(module: Any) -> None:
    towers = tower_names(module)
    for name, weight in module.named_parameters():
        if is_within(name, towers):
            weight.requires_grad_(False)


def with_wrapper_names(state: Mapping[str, _T], names: Iterable[str]) -> dict[str, _T]:
    """A checkpoint's weights under the model's `names`. Earlier checkpoints hold a wrapper's text model alone."""
    by_text_name = {name.replace("language_model.", "", 1): name for name in names}
    return {by_text_name.get(name, name): value for name, value in state.items()}
