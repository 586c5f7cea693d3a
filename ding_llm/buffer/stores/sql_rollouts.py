"""A SQL table of rollouts, as a queue that all its clients share."""

import itertools
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import sqlalchemy as sa

from ding_llm._core.log import logger
from ding_llm.buffer.config import StorageLike
from ding_llm.data import Experience
from ding_llm.errors import InputError

from .sql_client import SQLStorage, serial
from .sql_engine import process_token, take_turns
from .sql_models import ExperienceModel, restore
from .store import BufferedData, Demand

_KEYS_PER_QUERY = 500


class SQLRolloutStorage(SQLStorage):
    """Hands out the least used groups first, and among those the newest.

    Taking a group adds 1 to its `consumed` and leases it. If its reader dies before acknowledging it, that is undone.
    """

    def __init__(self, config: StorageLike) -> None:
        super().__init__(config)
        replay = self.config.replay_buffer
        if replay.priority_fn != "linear_decay" or replay.priority_fn_args or replay.reuse_cooldown_time:
            raise InputError("SQL replays the least used groups first, with no priorities or cooldown. Use a queue.")
        self.reuses = replay.enable
        self._leased: list[int] = []
        self._key_prefix = ""
        self._min_version = 0
        self._next_reclaim = 0.0

    def offer(self, items: list[BufferedData]) -> bool:
        self._check_schema(items)
        keys = [
            f"{self._key_prefix}{process_token()}{next(serial):010x}" for _ in items
        ]  # Ascending, which indexes take cheaply.
        rows = [
            row for item, key in zip(items, keys, strict=True) for row in ExperienceModel.columns_for(item.data, key)
        ]
        attempts = itertools.count()

        def insert(connection: sa.Connection) -> None:
            if not self._holds and self._closed(connection):
                raise self._closed_error()
            # An attempt that failed may have been committed all the same.
            if rows and not (
                next(attempts) and connection.scalar(sa.select(sa.exists().where(self._table.c.group_key == keys[0])))
            ):
                connection.execute(self._table.insert(), rows)

        self._transaction(insert)
        return True

    def take(self, demand: Demand) -> list[BufferedData]:
        batch, attempts = next(serial), itertools.count()
        # Once no writer is left, replay ends: what was never read is read, and that is all.
        reuse = self.reuses and not self._transaction(self._closed)

        def lease(connection: sa.Connection) -> list[BufferedData]:
            if next(attempts):
                self._give_back(connection, self._own(self._leases.c.batch == batch))
            self._reclaim(connection)
            if not (keys := self._choose(connection, demand, reuse)):
                return []
            self._use(connection, keys, +1)
            self._show_life(connection)
            connection.execute(self._leases.insert(), {"client": self._token, "batch": batch, "group_keys": keys})
            return self._load(connection, keys)

        with self._lock:
            self._min_version = demand.min_version
            if items := self._transaction(lease):
                self._leased.append(batch)
                self._counts["reused_groups"] += sum(each.data[0].info["use_count"] > 1 for each in items)
            return items

    def count(self, min_version: int = 0) -> int:
        self._min_version = min_version
        self._transaction(self._reclaim)
        return self._count(*self._available(min_version, self.reuses))

    def acknowledge(self) -> None:
        with self._lock:
            if self._leased:
                done = self._leases.delete().where(self._own(self._leases.c.batch.in_(self._leased)))
                self._transaction(lambda connection: connection.execute(done))
                self._leased = []

    def complete(self) -> bool:
        """Not while another process holds groups: it may die, and they would come back."""

        def check(connection: sa.Connection) -> bool:
            others = ~self._leases.c.client.startswith(process_token())
            return self._closed(connection) and not connection.scalar(sa.select(sa.exists().where(others)))

        return self._transaction(check)

    def disconnect(self) -> None:
        with self._lock:
            if self._leased:
                self._transaction(lambda connection: self._give_back(connection, self._own()))
                self._leased = []
        super().disconnect()

    def statistics(self) -> dict[str, int]:
        """Stale groups stay in the table, for a reader with a lower bound."""
        columns = self._table.c
        stale = columns.group_size.is_not(None), columns.consumed < 1, columns.model_version < self._min_version
        return super().statistics() | {"stale_groups": self._count(*stale) if self._min_version > 0 else 0}

    def set_rewards(self, rewards: Mapping[str, float]) -> None:
        """Fill in rewards, by the `msg_id` that each experience has in its `info` when it is read."""

        def update(connection: sa.Connection) -> None:
            for msg_id, reward in rewards.items():
                if not connection.execute(
                    self._table.update().where(self._table.c.msg_id == msg_id), {"reward": reward}
                ).rowcount:
                    raise InputError(f"{self.name} has no msg_id {msg_id!r}, so no reward was set. Check the ids.")

        self._transaction(update)

    def group_keys(self, unscored: bool = False) -> list[str]:
        """Of all groups in the order of writing, used or not; or of those that lack a reward."""
        columns = self._table.c
        wanted = [columns.group_size.is_not(None), *([self._lacks_reward()] if unscored else [])]
        query = sa.select(columns.group_key).where(*wanted).order_by(columns.id)
        return self._transaction(lambda connection: list(connection.scalars(query)))

    def peek(self, keys: Sequence[str]) -> list[list[Experience]]:
        """These groups, without using them up."""
        return [item.data for item in self._transaction(lambda connection: self._load(connection, keys))]

    def state_dict(self) -> dict[str, Any]:
        """The use counts. The groups themselves are in the table, which never loses one."""
        columns, leases = self._table.c, self._leases.c

        def uses(connection: sa.Connection) -> list[tuple[int, int]]:
            take_turns(connection, f"{self._table_name} readers")
            # What other readers hold may yet be lost with them, so it does not count as used.
            held = Counter(
                key for keys in connection.scalars(sa.select(leases.group_keys).where(~self._own())) for key in keys
            )
            heads = sa.select(columns.id, columns.consumed, columns.group_key)
            rows = connection.execute(heads.where(columns.group_size.is_not(None), columns.consumed > 0))
            return [(row.id, row.consumed - held[row.group_key]) for row in rows]

        return {"uses": np.array(self._transaction(uses), np.int64).reshape(-1, 2), "counts": dict(self._counts)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Groups that were read since the state was taken, by any reader, are offered again."""
        columns, saved = self._table.c, dict(state["uses"].tolist())

        def reset(connection: sa.Connection) -> None:
            connection.execute(self._leases.delete())
            heads = sa.select(columns.id, columns.consumed, columns.group_key).where(columns.group_size.is_not(None))
            for row in connection.execute(heads).all():
                if change := saved.get(row.id, 0) - row.consumed:
                    self._use(connection, [row.group_key], change)

        with self._lock:
            self._transaction(reset)
            self._leased = []
            self._counts.clear()
            self._counts.update(state["counts"])

    @property
    def _leases(self) -> Any:
        return self._database[1].metadata.tables[f"{self._table_name}_leases"]

    def _own(self, *conditions: Any) -> Any:
        return sa.and_(self._leases.c.client == self._token, *conditions)

    def _lacks_reward(self) -> Any:
        members = self._table.alias()
        return sa.exists().where(members.c.group_key == self._table.c.group_key, members.c.reward.is_(None))

    def _available(self, min_version: int, reuse: bool) -> list[Any]:
        columns = self._table.c
        return [
            columns.group_size.is_not(None),
            # Written so that only the index in the order of reading serves them.
            columns.model_version + 0 >= min_version,
            *([] if reuse else [columns.consumed < 1]),
            *([~self._lacks_reward()] if self.config.wait_for_rewards else []),
        ]

    def _choose(self, connection: sa.Connection, demand: Demand, reuse: bool) -> list[str]:
        # One reader at a time: two that each locked half of a batch would both find too little.
        take_turns(connection, f"{self._table_name} readers")
        columns = self._table.c
        query = sa.select(columns.group_key, columns.group_size).where(*self._available(demand.min_version, reuse))
        heads = connection.execute(query.order_by(columns.consumed, columns.id.desc()).limit(demand.size)).all()
        return [each.group_key for each in heads[: demand.items_needed(each.group_size for each in heads)]]

    def _use(self, connection: sa.Connection, keys: Sequence[str], change: int) -> None:
        for some in _chunks(keys):
            rows = self._table.update().where(self._table.c.group_key.in_(some))
            connection.execute(rows.values(consumed=self._table.c.consumed + change))

    def _load(self, connection: sa.Connection, keys: Sequence[str]) -> list[BufferedData]:
        columns, groups = self._table.c, {key: list[Experience]() for key in keys}
        query = sa.select(
            *columns["id", "group_key", "msg_id", "consumed", "experience_bytes", "reward", "model_version"]
        )
        for some in _chunks(list(groups)):
            rows = connection.execute(query.where(columns.group_key.in_(some))).all()
            for _, key, msg_id, consumed, blob, reward, version in sorted(rows, key=lambda row: row[0]):
                try:
                    groups[key].append(restore(blob, reward, version))
                except InputError as error:
                    raise InputError(f"{self.name}, group_key {key}: {error}") from None
                groups[key][-1].info |= {"msg_id": msg_id, "use_count": consumed}
        return [BufferedData(groups[key]) for key in keys]

    def _reclaim(self, connection: sa.Connection) -> None:
        if time.monotonic() >= self._next_reclaim:
            self._next_reclaim = time.monotonic() + self.config.lease_seconds / 8
            clients = self._clients.c
            living = sa.select(clients.token).where(clients.expires > time.time())
            dead = sa.and_(self._leases.c.client.not_in(living), self._leases.c.client != self._token)
            if count := self._give_back(connection, dead):
                self._counts["redelivered_groups"] += count
                logger.warning(
                    "A reader of %s has died, so the %d groups that it held are offered again.", self.name, count
                )

    def _give_back(self, connection: sa.Connection, which: Any) -> int:
        take_turns(connection, f"{self._table_name} readers")
        leases = connection.scalars(self._leases.delete().where(which).returning(self._leases.c.group_keys)).all()
        for keys in leases:
            self._use(connection, keys, -1)
        return sum(map(len, leases))


def _chunks(keys: Sequence[str]) -> Iterable[Sequence[str]]:
    return (keys[at : at + _KEYS_PER_QUERY] for at in range(0, len(keys), _KEYS_PER_QUERY))
