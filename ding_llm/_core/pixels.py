"""Decodes image files to what a viewer shows of them."""

import sys
from io import BytesIO
from typing import Any

MAX_PIXELS = 64_000_000
# Pillow reads more, but some of those by starting another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
_FILE_ENDS = (b"\xff\xd9", b"IEND\xaeB`\x82")
_PNG_ORIENTATIONS = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")
_ORIENTATION = 0x0112
_QUARTER_TURNS = (5, 6, 7, 8)
_TOO_LARGE = f"has more than {MAX_PIXELS // 10**6} million pixels, which is the limit. Scale it down."


class Unusable(Exception):
    """Its text goes on from the image's name."""


def is_pil(value: Any) -> bool:
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, module.Image)


def opened(data: bytes) -> Any:
    """A PIL image of which only the header has been read."""
    import PIL.Image

    PIL.Image.init()
    try:
        return PIL.Image.open(BytesIO(data), formats=[name for name in _FORMATS if name in PIL.Image.OPEN])
    except PIL.UnidentifiedImageError:
        raise Unusable("is no image that can be read. Give a JPEG, PNG, WebP, GIF, BMP or TIFF file.") from None
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise Unusable(_TOO_LARGE) from None


def checked_size(data: bytes) -> tuple[int, int]:
    """The upright width and height. A file is decoded for that only if it does not end as a whole one does."""
    image = opened(data)
    _check(image)
    if image.format == "PNG":  # Pillow would decode it to look for an orientation.
        if data.endswith(_FILE_ENDS) and not any(chunk in data for chunk in _PNG_ORIENTATIONS):
            return image.width, image.height
    elif image.format == "WEBP" or (image.format in ("JPEG", "MPO") and data.endswith(_FILE_ENDS)):
        is_turned = image.getexif().get(_ORIENTATION) in _QUARTER_TURNS
        return (image.height, image.width) if is_turned else (image.width, image.height)
    image = rgb(image)
    return image.width, image.height


def rgb(image: Any) -> Any:
    """A copy in 8-bit RGB, upright, with white behind what is transparent, and without metadata."""
    import numpy as np
    import PIL.Image
    import PIL.ImageOps

    _check(image)
    image = PIL.ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16 bits at 255.
        image = PIL.Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        image = ImageCms.profileToProfile(image, BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB")
    elif image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info.clear()
    return image


def png(image: Any) -> bytes:
    """The `rgb` of a PIL image as a file."""
    file = BytesIO()
    rgb(image).save(file, "PNG", compress_level=1)
    return file.getvalue()


def _check(image: Any) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise Unusable(_TOO_LARGE)
    if getattr(image, "is_animated", False) and image.format != "MPO":  # That is a camera's JPEG with previews.
        raise Unusable("has several frames, and video is not supported. Save the frame that is meant.")
    if image.mode == "F" or (image.mode == "I" and image.format not in ("PNG", "PPM")):
        raise Unusable("has 32-bit pixels, whose range is unknown. Save it with 8 or 16 bits.")
