"""Turns an image into a model's pixel inputs, and into the tokens that stand for it in a prompt.

The pixels come from transformers' image processors. Its whole processors are not used, as most need torchvision for
their video part.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from copy import deepcopy
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from ding_llm.config import Config
from ding_llm.data.images import Image
from ding_llm.errors import InputError, first_line, one_of

if TYPE_CHECKING:
    from .source import ModelSource

_MODEL_INPUTS = ("pixel_values", "pixel_attention_mask", "image_grid_thw", "image_position_ids")
_CACHED_SIZES = 1 << 14
_KEY = "data.image_processor_kwargs"


class ImageProcessor(ABC):
    """A family's rule for the tokens of an image, with the checkpoint's image processor."""

    _defaults: ClassVar[dict[str, Any]] = {}
    """What the family's whole processor tells its image processor."""

    def __init__(self, source: "ModelSource", settings: Mapping[str, Any]) -> None:
        self._config = source.config
        self._tokenizer = source.tokenizer
        self._processor = _load(source.base_path, self._defaults | dict(settings))
        self._layout_of_size = lru_cache(_CACHED_SIZES)(self._find_layout)
        self.token_id: int = self._config.image_token_id
        """The token whose embeddings are replaced by an image's features."""
        self._token = self._text_of(self.token_id)

    @property
    def placeholder(self) -> str:
        """What a chat template writes for an image."""
        return self._token

    def inputs(self, image: Image) -> dict[str, Tensor]:
        """The arguments of the model's `get_image_features`."""
        pixels = image.open()
        try:
            processed = self._process(pixels)
        except (ValueError, TypeError) as error:
            raise _refusal(image, error) from error
        if self._layout(processed) != self._layout_of_size(*image.size):
            raise InputError(
                f"{image.where} takes other tokens than transformers foretold. Set another size in {_KEY}."
            )
        return {name: processed[name] for name in _MODEL_INPUTS if name in processed}

    def expansion(self, image: Image) -> str:
        """The text that takes the placeholder's place. It depends on the image's size alone."""
        width, height = image.size
        try:
            return self._text(*self._layout_of_size(width, height))
        except (ValueError, TypeError) as error:
            raise _refusal(image, error) from error

    @abstractmethod
    def _layout(self, processed: Mapping[str, Any]) -> tuple[int, ...]:
        """The numbers in the image processor's output that the text depends on."""

    @abstractmethod
    def _foretold_layout(self, width: int, height: int) -> tuple[int, ...] | None:
        """The same from the size alone, if the settings allow that."""

    @abstractmethod
    def _text(self, *layout: Any) -> str: ...

    def _find_layout(self, width: int, height: int) -> tuple[int, ...]:
        import PIL.Image

        foretold = self._foretold_layout(width, height) if self._processor.do_resize else None
        return foretold or self._layout(self._process(PIL.Image.new("RGB", (width, height))))

    def _process(self, pixels: Any) -> Any:
        return self._processor(pixels, return_tensors="pt")

    def _text_of(self, token_id: int) -> str:
        token: str | None = self._tokenizer.convert_ids_to_tokens(token_id)
        if token is None:
            raise InputError(f"The model marks images with token {token_id}, which its tokenizer lacks. Use its own.")
        return token


class _Qwen(ImageProcessor):
    """A token for each square of patches."""

    def _layout(self, processed: Mapping[str, Any]) -> tuple[int, ...]:
        return (int(processed["image_grid_thw"].prod()),)

    def _foretold_layout(self, width: int, height: int) -> tuple[int, ...]:
        return (self._processor.get_number_of_image_patches(height, width, {}),)

    def _text(self, *layout: Any) -> str:
        (patches,) = layout
        return self._token * int(patches // self._processor.merge_size**2)


class _Idefics3(ImageProcessor):
    """Rows of named tiles, and then the whole image."""

    _defaults: ClassVar[dict[str, Any]] = {"return_row_col_info": True}

    def _layout(self, processed: Mapping[str, Any]) -> tuple[int, ...]:
        return int(processed["rows"][0][0]), int(processed["cols"][0][0])

    def _foretold_layout(self, width: int, height: int) -> tuple[int, ...] | None:
        processor = self._processor
        # transformers' count is off where the longer side is stretched to a whole number of tiles.
        if processor.do_image_splitting and processor.size["longest_edge"] % processor.max_image_size["longest_edge"]:
            return None
        return tuple(processor.get_number_of_image_patches(height, width, {})[1:])

    def _text(self, *layout: Any) -> str:
        rows, columns = layout
        vision = self._config.vision_config
        patches = (self._processor.max_image_size["longest_edge"] // vision.patch_size) ** 2
        tile = self._token * int(patches // self._config.scale_factor**2)
        edge = "<fake_token_around_image>"
        lines = [
            "".join(f"{edge}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) for row in range(rows)
        ]
        whole = f"{edge}<global-img>{tile}{edge}"
        return "\n".join([*lines, "", whole]) if lines else whole


class _Gemma3(ImageProcessor):
    """A fixed number of tokens for the image, and for each crop if `do_pan_and_scan` is set."""

    _defaults: ClassVar[dict[str, Any]] = {
        "do_pan_and_scan": False,
        "pan_and_scan_min_crop_size": 256,
        "pan_and_scan_max_num_crops": 4,
        "pan_and_scan_min_ratio_to_activate": 1.2,
    }

    @property
    def placeholder(self) -> str:
        return self._text_of(self._config.boi_token_id)

    def _layout(self, processed: Mapping[str, Any]) -> tuple[int, ...]:
        return (int(processed["num_crops"][0]),)

    def _foretold_layout(self, width: int, height: int) -> tuple[int, ...] | None:
        return None if self._processor.do_pan_and_scan else (0,)

    def _text(self, *layout: Any) -> str:
        return str(self._whole_processor.replace_image_token({"num_crops": layout}, 0))

    @cached_property
    def _whole_processor(self) -> Any:
        from transformers import Gemma3Processor

        return Gemma3Processor(self._processor, self._tokenizer, image_seq_length=self._config.mm_tokens_per_image)


class _Gemma4(ImageProcessor):
    """A token for each square of patches, between two marks."""

    def _layout(self, processed: Mapping[str, Any]) -> tuple[int, ...]:
        return (int(processed["num_soft_tokens_per_image"][0]),)

    def _foretold_layout(self, width: int, height: int) -> tuple[int, ...]:
        from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

        patch, pool = self._processor.patch_size, self._processor.pooling_kernel_size
        max_patches = self._processor.max_soft_tokens * pool**2
        height, width = get_aspect_ratio_preserving_size(height, width, patch, max_patches, pool)
        return (height * width // (patch * pool) ** 2,)

    def _text(self, *layout: Any) -> str:
        (tokens,) = layout
        begin, end = self._text_of(self._config.boi_token_id), self._text_of(self._config.eoi_token_id)
        return f"{begin}{self._token * tokens}{end}"


_FAMILIES: dict[str, type[ImageProcessor]] = {
    **dict.fromkeys(["idefics3", "smolvlm"], _Idefics3),
    **dict.fromkeys(["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"], _Qwen),
    "gemma3": _Gemma3,
    "gemma4": _Gemma4,
}


def image_processor(source: "ModelSource", cfg: Config) -> ImageProcessor:
    """The model's image processor, or an error if it takes no images here. Ask for it once an image is met."""
    family = _FAMILIES.get(source.config.model_type)
    if family is None or getattr(source.config, "vision_config", None) is None:
        raise InputError(
            f"There are images, but {source.path} is a {source.config.model_type} model, which is given only text. "
            f"Use one with a vision tower, of the types {', '.join(_FAMILIES)}."
        )
    return family(source, cfg.data.image_processor_kwargs)


def _load(path: str, settings: dict[str, Any]) -> Any:
    from transformers import AutoImageProcessor

    try:
        published = AutoImageProcessor.from_pretrained(path, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot load the image processor of {path}: {first_line(error)}\n"
            "Copy preprocessor_config.json there from the model that it was made from."
        ) from error
    names = published.valid_kwargs.__annotations__
    for name in settings:
        one_of(f"key of {_KEY}", name, names)
    # Made anew from its own values, as the `max_pixels` in a Qwen's file would override a given `size`.
    values = {name: value for name, value in published.to_dict().items() if name in names}
    values = {name: value for name, value in values.items() if name not in ("min_pixels", "max_pixels")}
    try:
        return type(published)(**deepcopy(values | settings))
    except (ValueError, TypeError) as error:
        raise InputError(f"{_KEY} does not fit the image processor: {first_line(error)}") from error


def _refusal(image: Image, error: Exception) -> InputError:
    width, height = image.size
    return InputError(
        f"{image.where}, of {width}x{height} pixels, is refused by the model's image processor: {first_line(error)} "
        f"Change the image, or {_KEY}."
    )
