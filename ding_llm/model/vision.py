"""Gives a multimodal model's text model its images: each one's features, and for some models its rotary positions."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ding_llm.data.images import Image
from ding_llm.errors import InputError

from .image_marks import image_of
from .layers import text_model
from .upload import upload

ProcessImage: TypeAlias = Callable[[Image], Mapping[str, Tensor]]
"""image -> the arguments of the model's `get_image_features`"""

# The tests compare each of these with the model's own forward. The value names the argument by which the wrapper is
# told which tokens are an image's, if it lets those see each other.
IMAGE_TYPES = {
    **dict.fromkeys(["idefics3", "smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"]),
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe"]),
    "gemma3": "token_type_ids",
    "gemma4": "mm_token_type_ids",
}
# A frozen tower's features wait on the host, so that sampling and training encode an image once between them.
_KEPT_FEATURE_BYTES = 2 << 30
_KEPT_GRIDS = 4096


class ImageTokens(NamedTuple):
    """The image tokens of a pass."""

    where: Tensor
    """Their indices among its tokens, row after row."""
    features: Tensor
    """[depth, tokens, D]: their embeddings, and then what some models add after each of their first layers."""


class Vision:
    """The parts of a multimodal wrapper that lie around its text model. Sequences have their images' marks."""

    def __init__(self, module: Any, process: ProcessImage) -> None:
        self._wrapper = module.base_model
        self._text_model = text_model(module)
        self._process = process
        self._features: OrderedDict[int, Tensor] = OrderedDict()
        self._grids: OrderedDict[int, np.ndarray] = OrderedDict()
        self._wrapper.register_load_state_dict_post_hook(partial(_forget, self._features))

    def positions(self, sequence: np.ndarray) -> np.ndarray:
        """The rotary position of each token and of the one to come: [T + 1], or [3, T + 1] where images have a grid."""
        if not hasattr(self._wrapper, "get_rope_index"):
            return np.arange(len(sequence) + 1)
        positions = np.tile(np.arange(len(sequence) + 1), (3, 1))
        image_tokens = np.flatnonzero(sequence < 0)
        while len(image_tokens):
            start = image_tokens[0]
            grid = self._grid(int(sequence[start]))
            stop = start + grid.shape[1]
            positions[:, stop:] += grid.max() + 1 - grid.shape[1]
            positions[:, start:stop] = positions[0, start] + grid
            image_tokens = image_tokens[grid.shape[1] :]
        return positions

    def image_tokens(self, tokens: np.ndarray, device: torch.device) -> ImageTokens:
        """The features for the marks among these tokens, which hold each of their images whole."""
        where = np.flatnonzero(tokens < 0)
        marks = tokens[where]
        rows = np.empty(len(where), np.int64)
        features: list[Tensor] = []
        for mark in dict.fromkeys(marks.tolist()):
            own = self._encoded(mark, device)
            count = int((marks == mark).sum())
            rows[marks == mark] = sum(earlier.shape[1] for earlier in features) + np.arange(count) % own.shape[1]
            features.append(own)
        return ImageTokens(upload(where, device), torch.cat(features, 1).index_select(1, upload(rows, device)))

    def text_inputs(self, ids: Tensor, images: ImageTokens) -> dict[str, Any]:
        """What the text model takes in place of `input_ids` [B, T]."""
        config = self._text_model.config
        has_layer_inputs = bool(getattr(config, "hidden_size_per_layer_input", 0))
        ids = ids.masked_fill(ids < 0, config.pad_token_id if has_layer_inputs else 0)
        embeddings = self._text_model.get_input_embeddings()(ids)
        features, *deeper = images.features.to(embeddings.dtype).unbind()
        inputs = {"inputs_embeds": embeddings.flatten(0, 1).index_copy(0, images.where, features).view_as(embeddings)}
        if has_layer_inputs:
            inputs["per_layer_inputs"] = self._text_model.get_per_layer_inputs(ids, None)
        if deeper:
            is_image = torch.zeros_like(ids, dtype=torch.bool).flatten().index_fill(0, images.where, True)
            inputs |= {"visual_pos_masks": is_image.view_as(ids), "deepstack_visual_embeds": deeper}
        return inputs

    def forward(self, sequences: np.ndarray, device: torch.device, **options: Any) -> Any:
        """The text model's output for sequences [B, T] from their start, with the attention that it has by itself."""
        ids = upload(sequences, device)
        inputs = self.text_inputs(ids, self.image_tokens(sequences.ravel(), device))
        positions = np.stack([self.positions(sequence)[..., :-1] for sequence in sequences], -2)
        inputs["position_ids"] = upload(positions, device)
        if token_types := IMAGE_TYPES[self._wrapper.config.model_type]:
            return self._wrapper(**inputs, **{token_types: (ids < 0).long()}, **options)
        return self._text_model(**inputs, **options)

    def _encoded(self, mark: int, device: torch.device) -> Tensor:
        """An image's features [depth, tokens, D]."""
        if self._tower_trains():
            return self._encode(mark, device)
        if mark not in self._features:
            with torch.no_grad():
                self._features[mark] = self._encode(mark, device).cpu()
        self._features.move_to_end(mark)
        features = self._features[mark]
        while sum(kept.nbytes for kept in self._features.values()) > _KEPT_FEATURE_BYTES:
            self._features.popitem(last=False)
        return features.to(device)

    def _encode(self, mark: int, device: torch.device) -> Tensor:
        image, placeholders = image_of(mark)
        inputs = {name: value.to(device) for name, value in self._process(image).items()}
        output = self._wrapper.get_image_features(**inputs, return_dict=True)
        layers = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        # Each is a tensor, or a sequence of them, with a part for every tile of the image.
        features = torch.stack([torch.cat([part.reshape(-1, part.shape[-1]) for part in parts]) for parts in layers])
        _check_count(placeholders, features.shape[1])
        return features

    def _tower_trains(self) -> bool:
        parts = [part for part in self._wrapper.children() if part is not self._text_model]
        return any(weight.requires_grad for part in parts for weight in part.parameters())

    def _grid(self, mark: int) -> np.ndarray:
        """[3, tokens]: the time, row and column of each of an image's tokens."""
        if mark not in self._grids:
            image, placeholders = image_of(mark)
            grid = self._process(image)["image_grid_thw"]
            _check_count(placeholders, int(grid.prod()) // self._wrapper.config.vision_config.spatial_merge_size**2)
            ones = torch.ones(1, placeholders, dtype=torch.int64)
            positions, _ = self._wrapper.get_rope_index(ones, mm_token_type_ids=ones, image_grid_thw=grid)
            if len(self._grids) >= _KEPT_GRIDS:
                self._grids.popitem(last=False)
            self._grids[mark] = positions[:, 0].numpy()
        return self._grids[mark]


def _forget(features: dict[int, Tensor], *hook_arguments: Any) -> None:
    features.clear()


def _check_count(placeholders: int, features: int) -> None:
    if placeholders != features:
        raise InputError(
            f"A sequence has {placeholders} placeholders for an image that the model makes {features} tokens of. "
            "Use the model and the data.image_processor_kwargs with which it was tokenised."
        )
