"""Decodes image files to what a viewer shows of them."""

from io import BytesIO
from typing import Any

import numpy as np

MAX_PIXELS = 64_000_000
# Pillow reads more, but some of those by starting another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
_FILE_ENDS = (b"\xff\xd9", b"IEND\xaeB`\x82")
_ORIENTATION = 0x0112
_QUARTER_TURNS = (5, 6, 7, 8)
_TOO_LARGE = f"has more than {MAX_PIXELS // 10**6} million pixels, which is the limit. Scale it down."


class Unusable(Exception):
    """Its text goes on from the image's name."""


def checked_size(data: bytes) -> tuple[int, int]:
    """The upright width and height. A file that ends as a whole JPEG or PNG does is not decoded for that."""
    image = _opened(data)
    # A camera's MPO is a JPEG with previews.
    if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":
        raise Unusable(f"has {image.n_frames} frames, and video is not supported. Save the frame that is meant.")
    if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
        raise Unusable("has 32-bit pixels, whose range is unknown. Save it with 8 or 16 bits.")
    # A PNG may have its orientation after its pixels. WebP's reader finds a cut file by itself.
    is_whole = image.format == "WEBP" or (image.format in ("JPEG", "PNG", "MPO") and data.endswith(_FILE_ENDS))
    if not is_whole or (image.format == "PNG" and (b"eXIf" in data or b"rofile type exif" in data)):
        size: tuple[int, int] = rgb(data).size
        return size
    may_be_turned = image.format != "PNG" or b"tiff:Orientation" in data
    if may_be_turned and image.getexif().get(_ORIENTATION) in _QUARTER_TURNS:
        return image.height, image.width
    return image.width, image.height


def rgb(data: bytes) -> Any:
    """A PIL image in 8-bit RGB, upright, with white behind what is transparent."""
    import PIL.Image
    import PIL.ImageOps

    image = PIL.ImageOps.exif_transpose(_opened(data))
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16 bits at 255.
        image = PIL.Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        image = ImageCms.profileToProfile(image, BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB")
    elif image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _opened(data: bytes) -> Any:
    import PIL.Image

    PIL.Image.init()
    try:
        image = PIL.Image.open(BytesIO(data), formats=[name for name in _FORMATS if name in PIL.Image.OPEN])
    except PIL.UnidentifiedImageError:
        raise Unusable("is no image that can be read. Give a JPEG, PNG, WebP, GIF, BMP or TIFF file.") from None
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise Unusable(_TOO_LARGE) from None
    if image.width * image.height > MAX_PIXELS:
        raise Unusable(_TOO_LARGE)
    return image
