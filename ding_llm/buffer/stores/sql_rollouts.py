"""A SQL table of rollouts, as a queue that all its clients share."""

import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from weakref import WeakSet

import numpy as np
import sqlalchemy as sa

from ding_llm._core.log import logger
from ding_llm.config.schema import BufferConfig
from ding_llm.data import Experience
from ding_llm.data.stored_images import NamedImages
from ding_llm.errors import InputError
from ding_llm.storage.codec import Deferred

from .sql_client import SQLClient, serial
from .sql_engine import advisory_lock, process_token
from .sql_images import in_table, insert_images
from .sql_models import ExperienceModel, restore
from .store import BufferedData, Demand

_KEYS_PER_QUERY = 500


class _UseCounts(Deferred):
    """A table's use counts when a state was taken. Rather than read them all, it notes what its client changes."""

    def __init__(self, store: "SQLRolloutStore", leased: Iterable[str]) -> None:
        self.store = store
        self.later_uses: Counter[str] = Counter()
        """By group key, how many more acknowledged uses there are now than the state counts."""
        self.later_uses.subtract(leased)  # The state counts these as used, though they are not acknowledged yet.

    def resolve(self) -> np.ndarray:
        return self.store.use_counts(without=self.later_uses)


class SQLRolloutStore(SQLClient):
    """Hands out the least used groups first, and among those the newest.

    Taking a group adds 1 to its `consumed` and leases it. If its reader dies before acknowledging it, that is undone.
    Queries choose among the head rows: the one row of each group that has a `group_size`.
    """

    def __init__(self, settings: BufferConfig) -> None:
        super().__init__(settings, "experience")
        replay = settings.replay
        if replay.priority_fn != "linear_decay" or replay.priority_fn_args or replay.reuse_cooldown_time:
            raise InputError("SQL replays the least used groups first, with no priorities or cooldown. Use a queue.")
        self.reuses = replay.enable
        self._leased: dict[int, list[str]] = {}
        """The group keys of each batch that it has taken and not acknowledged."""
        self._live_states: WeakSet[_UseCounts] = WeakSet()
        self._key_prefix = ""
        self._min_version = 0
        self._next_reclaim = 0.0

    def offer(self, items: list[BufferedData]) -> bool:
        self._check_schema(items)
        # The keys ascend, which indexes take cheaply.
        keys = [f"{self._key_prefix}{process_token()}{next(serial):010x}" for _ in items]
        images = NamedImages()
        rows = [
            row
            for item, key in zip(items, keys, strict=True)
            for row in ExperienceModel.columns_for(item.data, key, images)
        ]
        attempts = itertools.count()

        def insert(connection: sa.Connection) -> None:
            self._require_open(connection)
            if not rows:
                return
            is_retry = next(attempts) > 0
            if is_retry and connection.scalar(sa.select(sa.exists().where(self._table.c.group_key == keys[0]))):
                return  # The attempt that seemed to fail was committed.
            insert_images(connection, self._table, images)
            connection.execute(self._table.insert(), rows)

        self._transaction(insert)
        return True

    def take(self, demand: Demand) -> list[BufferedData]:
        batch = next(serial)
        attempts = itertools.count()
        # Once no writer is left, replay ends: what was never read is read, and that is all.
        reuse = self.reuses and not self._transaction(self._is_closed)

        def lease(connection: sa.Connection) -> dict[str, list[Experience]]:
            if next(attempts) > 0:  # The attempt that seemed to fail may have been committed.
                self._give_back(connection, self._own_leases(self._leases.c.batch == batch))
            self._reclaim(connection)
            keys = self._choose(connection, demand, reuse)
            if not keys:
                return {}
            self._add_uses(connection, keys, +1)
            self._register(connection)
            connection.execute(self._leases.insert(), {"client": self._token, "batch": batch, "group_keys": keys})
            return self._load(connection, keys)

        with self._lock:
            self._min_version = demand.min_version
            groups = self._transaction(lease)
            if groups:
                self._leased[batch] = list(groups)
                self._counts["reused_groups"] += sum(group[0].info["use_count"] > 1 for group in groups.values())
            return [BufferedData(group) for group in groups.values()]

    def count(self, min_version: int = 0) -> int:
        self._min_version = min_version
        self._transaction(self._reclaim)
        return self._count_rows(*self._available(min_version, self.reuses))

    def acknowledge(self) -> None:
        with self._lock:
            if self._leased:
                delete = self._leases.delete().where(self._own_leases(self._leases.c.batch.in_(list(self._leased))))
                self._transaction(lambda connection: connection.execute(delete))
                self._note_uses(Counter(self._leased_keys()))
                self._leased = {}

    def complete(self) -> bool:
        """Whether it is closed and no other process holds groups, which would come back if that one died."""

        def check(connection: sa.Connection) -> bool:
            others = ~self._leases.c.client.startswith(process_token())
            return self._is_closed(connection) and not connection.scalar(sa.select(sa.exists().where(others)))

        return self._transaction(check)

    def disconnect(self) -> None:
        with self._lock:
            if self._leased:
                self._transaction(lambda connection: self._give_back(connection, self._own_leases()))
                self._leased = {}
        super().disconnect()

    def statistics(self) -> dict[str, int]:
        """The running counts. Stale groups are counted in the table, where they stay for readers with a lower bound."""
        stale = 0
        if self._min_version > 0:
            columns = self._table.c
            stale = self._count_rows(self._is_head, columns.consumed < 1, columns.model_version < self._min_version)
        return super().statistics() | {"stale_groups": stale}

    def set_rewards(self, rewards: Mapping[str, float]) -> None:
        """Fill in rewards, by the `msg_id` that each experience has in its `info` when it is read."""

        def update(connection: sa.Connection) -> None:
            for msg_id, reward in rewards.items():
                row = self._table.update().where(self._table.c.msg_id == msg_id)
                if not connection.execute(row, {"reward": reward}).rowcount:
                    raise InputError(f"{self.name} has no msg_id {msg_id!r}, so no reward was set. Check the ids.")

        self._transaction(update)

    def group_keys(self, unscored: bool = False) -> list[str]:
        """The keys of all groups, used or not, in the order of writing; or of those that lack a reward."""
        query = sa.select(self._table.c.group_key).where(self._is_head).order_by(self._table.c.id)
        if unscored:
            query = query.where(self._lacks_reward())
        return self._transaction(lambda connection: list(connection.scalars(query)))

    def peek(self, keys: Sequence[str]) -> list[list[Experience]]:
        """These groups, without using them up."""
        groups = self._transaction(lambda connection: self._load(connection, keys))
        return [groups[key] for key in keys]

    def use_counts(self, without: Counter[str]) -> np.ndarray:
        """[groups, 2]: the id of each used group's head row, and its acknowledged uses less those in `without`."""

        def read(connection: sa.Connection) -> list[tuple[int, int]]:
            self._lock_readers(connection)
            leased = Counter(itertools.chain.from_iterable(connection.scalars(sa.select(self._leases.c.group_keys))))
            heads = self._select_heads()
            if min(without.values(), default=0) >= 0:  # Otherwise a group may count as used that is not used now.
                heads = heads.where(self._table.c.consumed > 0)
            uses = [
                (row.id, row.consumed - leased[row.group_key] - without[row.group_key])
                for row in connection.execute(heads)
            ]
            return [(row_id, count) for row_id, count in uses if count > 0]

        with self._lock:
            return np.array(self._transaction(read) if self._exists() else [], np.int64).reshape(-1, 2)

    def state_dict(self) -> dict[str, Any]:
        """The use counts. The groups themselves are in the table, which never loses one.

        What this client holds counts as used. What other readers hold does not, as it may yet be lost with them.
        """
        with self._lock:
            uses = _UseCounts(self, self._leased_keys())
            self._live_states.add(uses)
            return {"uses": uses, "counts": dict(self._counts)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Offer again what was read since the state: by this client if the state is its own, and else by any reader."""
        uses = state["uses"]
        with self._lock:
            if isinstance(uses, _UseCounts) and uses.store is self:
                self._undo_uses(uses.later_uses)
            else:
                self._reset_uses(uses.resolve() if isinstance(uses, _UseCounts) else uses)
            self._leased = {}
            self._counts = Counter(state["counts"])

    def _undo_uses(self, later_uses: Counter[str]) -> None:
        changes = {key: -count for key, count in later_uses.items() if count}

        def undo(connection: sa.Connection) -> None:
            self._give_back(connection, self._own_leases())
            self._change_uses(connection, changes)

        if self._opened:
            self._transaction(undo, idempotent=False)
            self._note_uses(changes)

    def _reset_uses(self, uses: np.ndarray) -> None:
        saved = dict(uses.tolist())

        def reset(connection: sa.Connection) -> dict[str, int]:
            self._give_back(connection, sa.true())
            heads = connection.execute(self._select_heads()).all()
            changes = {row.group_key: change for row in heads if (change := saved.get(row.id, 0) - row.consumed)}
            self._change_uses(connection, changes)
            return changes

        if saved or self._exists():
            self._note_uses(self._transaction(reset))

    def _note_uses(self, changes: Mapping[str, int]) -> None:
        """Tell the states that are still in use how the acknowledged uses have changed."""
        for uses in self._live_states:
            uses.later_uses.update(changes)

    def _exists(self) -> bool:
        """Whether there may be a database to read."""
        return True

    @property
    def _leases(self) -> Any:
        return self._database.model.metadata.tables[f"{self._table_name}_leases"]

    @property
    def _is_head(self) -> Any:
        return self._table.c.group_size.is_not(None)

    def _select_heads(self) -> Any:
        return sa.select(*self._table.c["id", "consumed", "group_key"]).where(self._is_head)

    def _leased_keys(self) -> Iterable[str]:
        return itertools.chain.from_iterable(self._leased.values())

    def _own_leases(self, *conditions: Any) -> Any:
        return sa.and_(self._leases.c.client == self._token, *conditions)

    def _lacks_reward(self) -> Any:
        members = self._table.alias()
        return sa.exists().where(members.c.group_key == self._table.c.group_key, members.c.reward.is_(None))

    def _available(self, min_version: int, reuse: bool) -> list[Any]:
        """The conditions on the head rows of the groups that can be taken."""
        columns = self._table.c
        # The `+ 0` keeps the planner off the index of versions, so that it uses the one in the order of reading.
        conditions = [self._is_head, columns.model_version + 0 >= min_version]
        if not reuse:
            conditions.append(columns.consumed < 1)
        if self._settings.wait_for_rewards:
            conditions.append(~self._lacks_reward())
        return conditions

    def _lock_readers(self, connection: sa.Connection) -> None:
        """One reader at a time: two that each locked half of a batch would both find too little."""
        advisory_lock(connection, f"{self._table_name} readers")

    def _choose(self, connection: sa.Connection, demand: Demand, reuse: bool) -> list[str]:
        self._lock_readers(connection)
        columns = self._table.c
        query = sa.select(columns.group_key, columns.group_size).where(*self._available(demand.min_version, reuse))
        heads = connection.execute(query.order_by(columns.consumed, columns.id.desc()).limit(demand.size)).all()
        needed = demand.items_needed(head.group_size for head in heads)
        return [head.group_key for head in heads[:needed]]

    def _add_uses(self, connection: sa.Connection, keys: Sequence[str], change: int) -> None:
        for chunk in _chunks(keys):
            rows = self._table.update().where(self._table.c.group_key.in_(chunk))
            connection.execute(rows.values(consumed=self._table.c.consumed + change))

    def _change_uses(self, connection: sa.Connection, changes: Mapping[str, int]) -> None:
        keys_by_change = defaultdict(list)
        for key, change in changes.items():
            keys_by_change[change].append(key)
        for change, keys in keys_by_change.items():
            self._add_uses(connection, keys, change)

    def _load(self, connection: sa.Connection, keys: Sequence[str]) -> dict[str, list[Experience]]:
        """The groups by key, in the order of `keys`."""
        columns = self._table.c
        groups: dict[str, list[Experience]] = {key: [] for key in keys}
        query = sa.select(
            *columns["id", "group_key", "msg_id", "consumed", "experience_bytes", "reward", "model_version"]
        )
        find_image = in_table(connection, self._table)
        for chunk in _chunks(list(groups)):
            rows = connection.execute(query.where(columns.group_key.in_(chunk))).all()
            for _, key, msg_id, consumed, blob, reward, version in sorted(rows, key=lambda row: row[0]):
                try:
                    experience = restore(blob, reward, version, find_image)
                except InputError as error:
                    raise InputError(f"{self.name}, group_key {key}: {error}") from None
                experience.info |= {"msg_id": msg_id, "use_count": consumed}
                groups[key].append(experience)
        return groups

    def _reclaim(self, connection: sa.Connection) -> None:
        """From time to time, offer again what dead readers held."""
        if time.monotonic() < self._next_reclaim:
            return
        self._next_reclaim = time.monotonic() + self._settings.lease_seconds / 8
        clients = self._clients.c
        living = sa.select(clients.token).where(clients.expires > time.time())
        dead = sa.and_(self._leases.c.client.not_in(living), self._leases.c.client != self._token)
        if count := self._give_back(connection, dead):
            self._counts["redelivered_groups"] += count
            logger.warning(
                "A reader of %s has died, so the %d groups that it held are offered again.", self.name, count
            )

    def _give_back(self, connection: sa.Connection, which: Any) -> int:
        """End the leases that meet a condition, and take back their uses. Returns the number of groups."""
        self._lock_readers(connection)
        leases = connection.scalars(self._leases.delete().where(which).returning(self._leases.c.group_keys)).all()
        for keys in leases:
            self._add_uses(connection, keys, -1)
        return sum(map(len, leases))


def _chunks(keys: Sequence[str]) -> Iterable[Sequence[str]]:
    return (keys[start : start + _KEYS_PER_QUERY] for start in range(0, len(keys), _KEYS_PER_QUERY))
