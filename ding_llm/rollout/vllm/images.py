"""Gets images into vLLM, as the pixel inputs that the learner has of them. vLLM's own processor is passed by."""

from collections import OrderedDict
from collections.abc import Collection
from importlib.util import find_spec

import numpy as np
import torch

from ding_llm.config import Config
from ding_llm.data.columns import NO_IMAGES
from ding_llm.data.images import Image
from ding_llm.model.source import ModelSource

from .process import VllmProcess

# For these, vLLM's log-probs have been compared with the learner's.
_TILED_TYPES = ("idefics3", "smolvlm")
_IMAGE_TYPES = (*_TILED_TYPES, "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe", "gemma3")
# Images wait in vLLM's process for the rest of their group, and for an episode's later turns.
_HELD_BYTES = 1 << 30


def expects_images(cfg: Config) -> bool:
    """Whether the config says that there are images. A guessed column or an environment may bring some all the same."""
    return (
        cfg.model.train_vision or bool(cfg.data.image_processor_kwargs) or cfg.data.image_key not in (None, NO_IMAGES)
    )


def why_no_images(cfg: Config, source: ModelSource, device: torch.device) -> str | None:
    """What would keep vLLM from seeing this model's images as the learner does, and what to do about it."""
    model_type = source.config.model_type
    if model_type not in _IMAGE_TYPES:
        return (
            f"The vLLM engine takes no images for a {model_type} model, only for {', '.join(_IMAGE_TYPES)}. "
            "Set rollout.engine=torch."
        )
    if model_type in _TILED_TYPES:
        own_tile = {"longest_edge": source.config.vision_config.image_size}
        if cfg.data.image_processor_kwargs.get("max_image_size", own_tile) != own_tile:
            return (
                f"vLLM takes only tiles of this model's own size, {own_tile['longest_edge']} pixels. "
                "Take max_image_size out of data.image_processor_kwargs, or set rollout.engine=torch."
            )
    if model_type == "gemma3":
        # An image's tokens see each other. vLLM does that only on a GPU, and only within the sliding window.
        most = source.config.text_config.sliding_window if device.type == "cuda" else 1
        if source.config.mm_tokens_per_image > most:
            return "vLLM would not let the tokens of this model's images see each other. Set rollout.engine=torch."
    # transformers always interleaves these models' rotary axes, and vLLM only if the config says so.
    if model_type.startswith("qwen3") and not source.config.text_config.rope_parameters.get("mrope_interleaved"):
        return (
            f"vLLM would give the images of {source.base_path} other positions than the learner. "
            "Add `mrope_interleaved: true` to the rope_parameters in its config.json, or set rollout.engine=torch."
        )
    if model_type == "smolvlm" and find_spec("num2words") is None:
        return "vLLM needs num2words for this model's images. Run `pip install num2words`, or set rollout.engine=torch."
    return None


class ImageSender:
    """Sends one vLLM process each image once. Past a limit, it has those dropped that were used least recently."""

    def __init__(self, cfg: Config, source: ModelSource, process: VllmProcess) -> None:
        self._cfg = cfg
        self._source = source
        self._process = process
        self._held_bytes: OrderedDict[str, int] = OrderedDict()

    def send(self, images: Collection[Image]) -> None:
        """Have vLLM hold these images, under their digests, at least until the next call."""
        needed = {image.digest: image for image in images}
        for digest, image in needed.items():
            if digest not in self._held_bytes:
                inputs = self._inputs(image)
                self._process.call("add_image", digest, inputs)
                self._held_bytes[digest] = sum(array.nbytes for array in inputs.values())
            self._held_bytes.move_to_end(digest)
        while len(self._held_bytes) > len(needed) and sum(self._held_bytes.values()) > _HELD_BYTES:
            oldest, _ = self._held_bytes.popitem(last=False)
            self._process.call("drop_image", oldest)

    def _inputs(self, image: Image) -> dict[str, np.ndarray]:
        """The arguments of vLLM's model. They are arrays, as a tensor would be sent by way of shared memory."""
        inputs = {name: value.numpy() for name, value in self._source.image_processor(self._cfg).inputs(image).items()}
        if self._source.config.model_type == "gemma3":
            return {"pixel_values": inputs["pixel_values"], "num_patches": np.array([len(inputs["pixel_values"])])}
        if self._source.config.model_type not in _TILED_TYPES:
            return inputs
        tiles = {name: value[0] for name, value in inputs.items()}
        return tiles | {"num_patches": np.array([len(tiles["pixel_values"])])}
