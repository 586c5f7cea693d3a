"""Checks chat messages that came from a dataset, an environment or a workflow, and brings them into one form.

A `content` is text, or a list of the parts `{"type": "text", "text": ...}` and `{"type": "image", "image": Image}`.
"""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from ding_llm._core.image_refs import replaced
from ding_llm.data.columns import normal
from ding_llm.data.image_values import image_field, is_blank, is_pixel_array, to_image
from ding_llm.data.images import Image, is_image
from ding_llm.errors import InputError, one_of

Content: TypeAlias = str | list[dict[str, Any]]

MEDIA_FIELDS = ("image", "images", "audio", "video")
"""Where other programs' messages have media, beside their content."""
_IMAGE_PARTS = ("image", "image_url", "input_image")
_PRINTED_ELEMENTS = 1000  # Of a larger array, numpy prints only the corners.
_OTHER_MEDIA = re.compile("video|audio")
_SHAREGPT_ROLES = {
    **dict.fromkeys(["human", "user"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "assistant", "bot", "bing", "bard", "model", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "tool", "function_response"], "tool"),
    "system": "system",
}


def checked_messages(messages: list[Any], where: str, open_places: bool = False) -> list[dict[str, Any]]:
    """The messages in one form. Anything but text and images is an error.

    With `open_places`, an image part may lack its image, which the row has elsewhere.
    """
    return [_checked(_from_sharegpt(message, where), where, open_places) for message in messages]


def as_content(value: Any, where: str) -> Content | None:
    """A message's content for text, an image, or a list of those or of parts. None for anything else."""
    if isinstance(value, str):
        return str(value)
    parts: list[dict[str, Any]] = []
    for item in value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, str):
            parts.append({"type": "text", "text": item})
        elif is_image(item) or is_pixel_array(item):
            parts.append({"type": "image", "image": to_image(item, f"{where}: an image").in_memory()})
        elif isinstance(item, Mapping) and "type" in item and (part := _part(item, where, open_places=False)):
            parts.append(part)
        else:
            return None
    return parts or None


def text_and_images(value: Any) -> list[Any]:
    """Any value as text, and then the images in its lists and dicts, of which the text would say nothing."""
    images: list[Any] = []

    def take_image(item: Any) -> Any:
        if not (is_image(item) or (is_pixel_array(item) and item.size > _PRINTED_ELEMENTS)):
            return item
        images.append(item)
        return f"image {len(images)}"

    rest = replaced(value, take_image)
    return images if images and isinstance(rest, str) else [str(rest), *images]


def parts_of(content: Content | None) -> list[dict[str, Any]]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content else []


def images_in(messages: Iterable[Mapping[str, Any]]) -> list[Image]:
    """Those of checked messages, in their order."""
    return [part["image"] for message in messages for part in parts_of(message.get("content")) if "image" in part]


def text_of(content: Any, with_digests: bool = False) -> str:
    """The text of a content. With digests in the places of its `Image`s, it tells checked contents apart."""
    texts = []
    for part in parts_of(content):
        if isinstance(part, Mapping):
            image = part.get("image") if with_digests else None
            texts.append(f"<image {image.digest}>" if isinstance(image, Image) else str(part.get("text") or ""))
    return "".join(texts)


def image_part(part: Any, where: str, folder: Path = Path()) -> dict[str, Any] | None:
    """The part with an `Image`, or as it is if it only marks a place. None if it is no image part."""
    if not isinstance(part, Mapping):
        return None
    kind = part.get("type")
    if kind not in _IMAGE_PARTS and (kind is not None or is_blank(part.get("image"))):
        return None
    if (held := image_field(part)) is None:
        return {"type": "image"} | ({} if part.get("index") is None else {"index": part["index"]})
    return {"type": "image", "image": to_image(held, f"{where}: an image", folder)}


def _checked(message: Any, where: str, open_places: bool) -> Any:
    if isinstance(message, Mapping) and isinstance(message.get("role"), str):
        for key in MEDIA_FIELDS:
            if not is_blank(value := message.get(key)) and (not isinstance(value, list) or value):
                raise InputError(f"{where}: a message has {key!r} beside its content. Only image parts in it are read.")
        content = message.get("content")
        if isinstance(content, str) or (content is None and message.get("tool_calls")):
            return message
        if isinstance(content, list | tuple):
            parts = [_part(part, where, open_places) for part in content]
            if message["role"] == "assistant" and any(part and "text" not in part for part in parts):
                raise InputError(f"{where}: the assistant's message has an image, which no model writes. Remove it.")
            if all(parts):
                return {**message, "content": parts}
    raise InputError(f"{where}: each message needs a `role` and text as `content`, unlike {message!r:.60}.")


def _part(part: Any, where: str, open_places: bool) -> dict[str, Any] | None:
    if is_image(part):
        part = {"type": "image", "image": part}
    if not isinstance(part, Mapping):
        return None
    if image := image_part(part, where):
        if "image" not in image and not open_places:
            raise InputError(f"{where}: an image part has no image. Give it one as `image`.")
        # A dataset's readers have made their `Image`s. A program may write its next image to the same file.
        if "image" in image and image["image"] is not part.get("image"):
            image["image"] = image["image"].in_memory()
        return image
    # Arrow gives each part the fields of all, and templates take any part with the key `image` for one.
    filled = {key: value for key, value in part.items() if key == "text" or not is_blank(value)}
    if _OTHER_MEDIA.search(str(part.get("type") or list(filled))):
        raise InputError(f"{where}: a message holds video or audio, but only text and images are supported. Remove it.")
    return filled if isinstance(part.get("text"), str) and "image" not in filled else None


def _from_sharegpt(message: Any, where: str) -> Any:
    if not isinstance(message, Mapping):
        return message
    if message.get("role") in ("human", "gpt"):
        return {**message, "role": _SHAREGPT_ROLES[message["role"]]}
    if "role" in message or "from" not in message:
        return message
    speaker = one_of(f"speaker in {where}:", normal(message["from"]), list(_SHAREGPT_ROLES))
    if speaker != "function_call":
        return {"role": _SHAREGPT_ROLES[speaker], "content": message.get("value")}
    try:
        calls = json.loads(message["value"])
        functions = [
            {"name": call["name"], "arguments": call["arguments"]}
            for call in (calls if isinstance(calls, list) else [calls])
        ]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise InputError(f"{where}: a function_call is not JSON with a `name` and `arguments`. Correct it.") from None
    return {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "function": call} for call in functions],
    }
