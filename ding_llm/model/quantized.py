"""Checkpoints that were published quantised. FP8 and MXFP4 are unpacked as they load, and the others are refused."""

import math
import re
from collections.abc import Iterable
from typing import Any

from ding_llm.errors import InputError

from .tensor_files import TensorFiles

_UNPACKING_CONFIGS = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}
_SCALE_NAME = re.compile(r"(weight_scale(_\w+)?|_scale_inv|[._]scales)$")
_DEFAULT_BLOCK = (128, 128)
_FIX = "Name the model that it was made from. To hold that in 4 bits, set lora.rank and model.frozen_dtype=nf4."


def quantization_of(config: Any) -> str | None:
    """The method by which a checkpoint's config says that it is quantised."""
    settings = _settings_of(config)
    return str(settings.get("quant_method", "an unnamed method")) if settings else None


def check_quantization(method: str | None, path: str) -> None:
    if method is not None and method not in _UNPACKING_CONFIGS:
        raise InputError(f"{path} is quantized with {method}, and only fp8 and mxfp4 can be unpacked. {_FIX}")


def unpacking_options(method: str | None) -> dict[str, Any]:
    """The arguments with which `from_pretrained` gives plain weights."""
    import transformers

    if method not in _UNPACKING_CONFIGS:
        return {}
    return {"quantization_config": getattr(transformers, _UNPACKING_CONFIGS[method])(dequantize=True)}


def check_whole_blocks(config: Any, path: str) -> None:
    """Refuses an FP8 matrix that ends in a part of a block. transformers would spread its scales evenly over it."""
    block = _settings_of(config).get("weight_block_size", _DEFAULT_BLOCK)
    if quantization_of(config) != "fp8" or not block:
        return
    shapes = TensorFiles(path).shapes
    for name, shape in shapes.items():
        grid = shapes.get(f"{name}_scale_inv") or shapes.get(f"{name.removesuffix('weight')}scale") or []
        for side, block_side, scales in zip(reversed(shape), reversed(block), reversed(grid), strict=False):
            if side % block_side and 1 < scales == math.ceil(side / block_side):
                raise InputError(
                    f"{path} is quantized in blocks of {block_side}, which do not divide the side {side} of {name}, "
                    f"and transformers cannot unpack that. {_FIX}"
                )


def check_scales_used(unused_keys: Iterable[str], path: str) -> None:
    """Refuses weights that were read without their scales, as in a format that transformers does not know."""
    if scales := sorted(filter(_SCALE_NAME.search, unused_keys)):
        raise InputError(f"{path} is quantized in a form that cannot be unpacked: {scales[0]} is not used. {_FIX}")


def forget_quantization(module: Any) -> None:
    """Makes an unpacked model save as a plain one."""
    # transformers undoes the steps of loading when it saves: it would quantise again, under a config that denies it.
    module._weight_conversions = None  # noqa: SLF001
    vars(module.config.get_text_config()).pop("quantization_config", None)


def _settings_of(config: Any) -> dict[str, Any]:
    holders = (config, config.get_text_config())
    return next(filter(None, (getattr(holder, "quantization_config", None) for holder in holders)), {})
