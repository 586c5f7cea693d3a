"""Puts a row's images into its messages, and refuses those that nothing would use."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from ding_llm.config.schema import DataConfig
from ding_llm.data.chat.messages import images_in, parts_of
from ding_llm.data.columns import IMAGE_KEYS, NO_IMAGES, USUAL_NAMES, find_column, matching, normal
from ding_llm.data.images import Image, is_image
from ding_llm.data.problems import Problem
from ding_llm.data.readers.image_cells import image_cell
from ding_llm.errors import InputError

_TAG = "<image>"
_MEDIA_FILE = re.compile(r"\.(png|jpe?g|webp|gif|bmp|tiff?|mp4|mov|webm|mkv|avi|wav|mp3|flac|ogg)$", re.IGNORECASE)


class RowImages:
    """The column of a dataset's images, if it has one.

    Images in other columns are refused, unless `data.image_key` has chosen among them or the rows `are_played` by an
    environment or workflow. They are then left to that, and to the reward.
    """

    def __init__(self, data: DataConfig, name: str, columns: Sequence[str], are_played: bool = False) -> None:
        self._columns = matching(columns, IMAGE_KEYS) if data.image_key is None else []  # Rows may use either name.
        if data.image_key not in (None, NO_IMAGES):
            self._columns = [str(find_column(name, columns, "data.image_key", data.image_key))]
        may_leave_out = are_played or data.image_key is not None
        self._others = [] if may_leave_out else [column for column in columns if column not in self._columns]
        self._may_name_files = {column for column in self._others if normal(column) not in USUAL_NAMES}

    def place(self, problem: Problem, replies: Sequence[Any] = (), plain: bool = False) -> list[Any]:
        """Put the row's images into the problem's prompt, and into the replies, which it returns."""
        images = self._images(problem)
        replies = list(replies)
        shown = images
        if self._columns or any(map(_has_parts, [problem.prompt, *replies])):
            if images and plain:
                raise InputError(f"{problem.where}: plain text cannot hold images. Give a prompt and a reply.")
            if not plain and (problem.prompt or replies):
                replies, shown = self._fill(problem, replies, images)
        for image in shown:
            image.check_file()
        self._refuse_others(problem, shown)
        return replies

    def _images(self, problem: Problem) -> list[Image]:
        found: list[Image] = []
        for column in self._columns:
            cell = image_cell(problem.row.get(column), f"{problem.where}: the image in {column!r}")
            if not cell:
                continue
            if cell is not problem.row[column]:
                problem.row = problem.row | {column: cell}
            images = cell if isinstance(cell, list) else [cell]
            if found and images != found:
                raise InputError(f"{problem.where}: each of {self._columns} holds images. Set data.image_key to one.")
            found = images
        return found

    def _fill(self, problem: Problem, replies: list[Any], images: list[Image]) -> tuple[list[Any], list[Image]]:
        """The replies with their images, and all images of the conversations."""
        prompt = problem.prompt
        asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        filled_replies, shown = [], []
        for reply in replies or [[]]:
            conversation = [*asked, *(reply if isinstance(reply, list) else [])]
            conversation = _filled(conversation, images, problem.where, reads_tags=bool(self._columns))
            filled_replies.append(conversation[len(asked) :] if isinstance(reply, list) else reply)
            shown += images_in(conversation)
        if isinstance(prompt, list) or images_in(conversation[:1]):
            problem.prompt = conversation[: len(asked)]
            if isinstance(prompt, str):
                problem.text_prompt = prompt
        return filled_replies[: len(replies)], shown

    def _refuse_others(self, problem: Problem, shown: list[Image]) -> None:
        for column in self._others:
            cell = problem.row.get(column)
            first = cell[0] if isinstance(cell, list) and cell else cell
            if isinstance(first, str):
                # Beside an image, such a name is as a rule that of its file. One in `image_2` is another image.
                is_numbered = re.fullmatch(r"(image|img)_?\d+", normal(column)) is not None
                may_be_file = (is_numbered or not (shown or self._columns)) and column in self._may_name_files
                is_unused = may_be_file and _names_media(column, first)
            else:
                is_unused = any(image not in shown for image in _images_within(cell))
            if is_unused:
                raise InputError(
                    f"{problem.where}: {column!r} holds images or other media, which the model would not see. Set "
                    f"data.image_key={column} to show it these images. If they are not for the model, set "
                    f"data.image_key to the column of those that are, or to {NO_IMAGES}."
                )


def _names_media(column: str, text: str) -> bool:
    """Whether a cell is the name of a media file, or a URL in a column that is named for images."""
    if "\n" in text:
        return False
    if text.startswith(("http://", "https://")):
        return bool(re.search("image|img", normal(column)) or _MEDIA_FILE.search(text.partition("?")[0]))
    return bool(_MEDIA_FILE.search(text[-5:]))


def _images_within(cell: Any) -> Iterator[Any]:
    if isinstance(cell, dict | list):
        for item in cell.values() if isinstance(cell, dict) else cell:
            yield from _images_within(item)
    elif is_image(cell):
        yield cell


def _has_parts(turns: Any) -> bool:
    return isinstance(turns, list) and any(isinstance(message.get("content"), list) for message in turns)


def _filled(messages: list[dict[str, Any]], images: list[Image], where: str, reads_tags: bool) -> list[dict[str, Any]]:
    """The messages with an image in each marked place. Without any, the images begin the first user message."""
    if reads_tags and not images_in(messages) and not _open_places(messages):
        messages = list(map(_tags_as_parts, messages))
    places = _open_places(messages)
    if not places and (not images or images == images_in(messages)):
        return messages
    first_user = next((message for message in messages if message["role"] == "user"), None)
    if not places and first_user and not images_in(messages):
        opening = [{"type": "image", "image": image} for image in images]
        changed = {**first_user, "content": [*opening, *parts_of(first_user["content"])]}
        position = next(index for index, message in enumerate(messages) if message is first_user)
        return [*messages[:position], changed, *messages[position + 1 :]]
    if len(places) != len(images):
        raise InputError(
            f"{where}: the number of its images is {len(images)}, but its messages have places for {len(places)}. Give "
            f"each image one {_TAG} or one part of type image, and name their column `images` or in data.image_key."
        )
    if any(place.get("index", number) != number for number, place in enumerate(places)):
        raise InputError(f"{where}: the `index` of its image parts does not count up from 0. Put the images in order.")
    remaining = iter(images)
    return [_with_next_images(message, remaining) for message in messages]


def _open_places(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [part for message in messages for part in parts_of(message.get("content")) if _is_open(part)]


def _is_open(part: dict[str, Any]) -> bool:
    return part.get("type") == "image" and "image" not in part


def _tags_as_parts(message: dict[str, Any]) -> dict[str, Any]:
    parts = parts_of(message.get("content"))
    if message["role"] == "assistant" or not any(_TAG in part["text"] for part in parts):
        return message
    pieces = [piece for part in parts for piece in re.split(f"({_TAG})", part["text"]) if piece]
    return {
        **message,
        "content": [{"type": "image"} if piece == _TAG else {"type": "text", "text": piece} for piece in pieces],
    }


def _with_next_images(message: dict[str, Any], images: Iterator[Image]) -> dict[str, Any]:
    if not isinstance(parts := message.get("content"), list):
        return message
    return {
        **message,
        "content": [{"type": "image", "image": next(images)} if _is_open(part) else part for part in parts],
    }
