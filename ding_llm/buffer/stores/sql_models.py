"""The columns of the four kinds of table: problems, rollouts, examples and pairs."""

import datetime
from base64 import b64encode
from collections.abc import Mapping, Sequence
from typing import Any, Self
from uuid import uuid4

from sqlalchemy import JSON, BigInteger, Integer, LargeBinary, String, func, inspect
from sqlalchemy.orm import Mapped, mapped_column, object_session

from ding_llm._core.image_refs import replaced
from ding_llm.data import Experience, Problem
from ding_llm.data.image_values import to_image
from ding_llm.data.images import is_image
from ding_llm.data.records import from_bytes, to_bytes
from ding_llm.data.stored_images import FindImage, NamedImages
from ding_llm.storage.run_folder import to_json

from .sql_images import in_table

# SQLite counts up by itself only in a column that is declared INTEGER.
ID = BigInteger().with_variant(Integer, "sqlite")


class Model:
    """`init_engine` makes a mapped subclass of a model for each table."""

    id: Mapped[int] = mapped_column(ID, primary_key=True, autoincrement=True, sort_order=-1)

    def __init__(self, **columns: Any) -> None:
        for name, value in columns.items():
            setattr(self, name, value)

    def _find_image(self) -> FindImage | None:
        session = object_session(self)
        return in_table(session, inspect(type(self)).local_table) if session else None


def _plain(value: Any, images: NamedImages | None) -> Any:
    """A JSON column's value. A row that is made outside a store has no table for its images, and holds them itself."""
    if images is None:
        value = replaced(value, lambda item: _data_url(item) if is_image(item) else item)
    return to_json(value, images)


def _data_url(image: Any) -> str:
    image = to_image(image, "An image that is to be stored")
    return f"data:image/{image.file_name.partition('.')[2] or 'unknown'};base64,{b64encode(image.data).decode()}"


class TaskModel(Model):
    raw_task: Mapped[Any] = mapped_column(JSON, nullable=False)

    @classmethod
    def from_dict(cls, row: Mapping[str, Any]) -> Self:
        return cls(**cls.columns_for(row))

    @staticmethod
    def columns_for(row: Mapping[str, Any] | Problem, images: NamedImages | None = None) -> dict[str, Any]:
        if isinstance(row, Problem):
            row = row.row or {"prompt": row.prompt, "answer": row.answer}
        return {"raw_task": _plain(row, images)}


class ExperienceModel(Model):
    """One row for each experience. `reward` and `model_version` override what the blob says."""

    timestamp: Mapped[datetime.datetime] = mapped_column(server_default=func.now())
    task_id: Mapped[str] = mapped_column(String(64), index=True)
    run_id: Mapped[int] = mapped_column(BigInteger, index=True)
    msg_id: Mapped[str] = mapped_column(String(64), index=True)
    model_version: Mapped[int] = mapped_column(BigInteger, index=True)
    reward: Mapped[float | None]
    consumed: Mapped[int] = mapped_column(server_default="0")
    group_key: Mapped[str] = mapped_column(String(48), index=True)
    """Unique to one written group, whereas `task_id` may come again."""
    group_size: Mapped[int | None]
    """Set only on the head row of each group, its oldest, which stands for the group when readers choose."""
    experience_bytes: Mapped[bytes] = mapped_column(LargeBinary)

    @classmethod
    def from_experience(cls, experience: Experience) -> Self:
        """The row of a group that has only this experience."""
        return cls(**cls.columns_for([experience], uuid4().hex)[0])

    def to_experience(self) -> Experience:
        return restore(self.experience_bytes, self.reward, self.model_version, self._find_image())

    @staticmethod
    def columns_for(group: Sequence[Experience], key: str, images: NamedImages | None = None) -> list[dict[str, Any]]:
        versions = [experience.model_version for experience in group]
        oldest = versions.index(min(versions))
        return [
            {
                "task_id": ascii(str(experience.group))[1:-1][:64],
                "run_id": int(experience.episode),
                "msg_id": f"{key}-{place}",
                "model_version": versions[place],
                "reward": float(experience.reward or 0) if experience.scored else None,
                "group_key": key,
                "group_size": len(group) if place == oldest else None,
                "experience_bytes": to_bytes([experience], images),
            }
            for place, experience in enumerate(group)
        ]


def restore(blob: bytes, reward: float | None, model_version: int, find_image: FindImage | None) -> Experience:
    """The experience of a row, with the reward and the version that its columns hold."""
    (experience,) = from_bytes(blob, find_image)
    if reward != experience.reward:
        experience.reward = reward
        for earlier in ("raw_reward", "unshaped_reward"):
            experience.info.pop(earlier, None)
    if model_version != experience.model_version:
        experience.info["model_version"] = model_version
    return experience


def _messages(row: Experience) -> Any:
    """For people to read. The images that it refers to are stored with the blob."""
    return to_json(row.info.get("messages"), NamedImages())


class SFTDataModel(Model):
    message_list: Mapped[Any] = mapped_column(JSON, nullable=True)
    experience_bytes: Mapped[bytes] = mapped_column(LargeBinary)

    @classmethod
    def from_experience(cls, experience: Experience) -> Self:
        return cls(**cls.columns_for([experience]))

    def to_experience(self) -> Experience:
        return from_bytes(self.experience_bytes, self._find_image())[-1]

    @staticmethod
    def columns_for(rows: Sequence[Experience], images: NamedImages | None = None) -> dict[str, Any]:
        return {"message_list": _messages(rows[-1]), "experience_bytes": to_bytes(rows, images)}


class DPODataModel(Model):
    chosen_message_list: Mapped[Any] = mapped_column(JSON, nullable=True)
    rejected_message_list: Mapped[Any] = mapped_column(JSON, nullable=True)
    experience_bytes: Mapped[bytes] = mapped_column(LargeBinary)

    @classmethod
    def from_experience(cls, pair: Sequence[Experience]) -> Self:
        return cls(**cls.columns_for(pair))

    def to_experience(self) -> list[Experience]:
        """The chosen row and the rejected one."""
        return from_bytes(self.experience_bytes, self._find_image())

    @staticmethod
    def columns_for(pair: Sequence[Experience], images: NamedImages | None = None) -> dict[str, Any]:
        chosen, rejected = map(_messages, pair)
        return {
            "chosen_message_list": chosen,
            "rejected_message_list": rejected,
            "experience_bytes": to_bytes(pair, images),
        }


MODELS: dict[str | None, type[Model]] = {
    None: TaskModel,
    "experience": ExperienceModel,
    "sft": SFTDataModel,
    "dpo": DPODataModel,
}
