"""A store's state is cheap to take, and loading it undoes exactly what the store has done since."""

import copy

import numpy as np
import pytest

from ding_llm.buffer import experience_buffer
from ding_llm.buffer.stores.jsonl import JsonlStore
from ding_llm.buffer.stores.store import EVERYTHING
from ding_llm.data import Experience
from ding_llm.storage import load_state, save_state

SQL = {"storage_type": "sql", "path": "sqlite:///shared.db"}
NOISY = {"enable": True, "priority_fn": "decay_limit_randomization", "priority_fn_args": {"sigma": 2}}
BUFFERS = {
    "queue": {},
    "mirrored": {"path": "copy.jsonl"},
    "replay": {"replay": NOISY, "capacity_groups": 4},
    "priority": {"replay": {"enable": True, "reuse_cooldown_time": None}},
    "sql": SQL,
    "sql replay": SQL | {"replay": {"enable": True}},
}


@pytest.fixture
def open_store():
    stores = []

    def make(settings):
        stores.append(experience_buffer({"buffer": settings}))
        return stores[-1]

    yield make
    for store in stores:
        store.disconnect()


def push(store, names):
    for name in names:
        store.push([Experience([1, 2], [0, 1], group=name, reward=1.0)])


def read(store, count):
    """Read as a fetcher does, which acknowledges each batch when it takes the next."""
    seen = []
    for _ in range(count):
        store.acknowledge()
        (row,) = store.sample(1)[0].data
        seen.append((row.group, row.info.get("use_count")))
    return seen


@pytest.mark.parametrize("kind", BUFFERS)
def test_a_step_goes_the_same_way_after_it_is_undone(kind, open_store):
    store = open_store(BUFFERS[kind])
    push(store, "abcd")
    read(store, 1)

    def step():
        push(store, "ef")
        return read(store, 3), store.count(), store.statistics()

    state = store.state_dict()
    first = step()
    for _ in range(2):
        store.load_state_dict(state)
        assert step() == first


@pytest.mark.parametrize("kind", BUFFERS)
def test_a_state_that_is_saved_later_is_still_of_its_own_time(kind, open_store):
    store = open_store(BUFFERS[kind])
    push(store, "abcd")
    read(store, 1)
    state = store.state_dict()
    copied = copy.deepcopy(state)
    read(store, 2)
    store.disconnect()
    save_state(state, "state")
    np.testing.assert_equal(load_state("state"), copied)


@pytest.mark.parametrize("kind", ["queue", "replay"])
def test_a_queues_state_copies_no_group_and_is_equal_until_the_queue_changes(kind, open_store, monkeypatch):
    monkeypatch.delattr(Experience, "state_dict")
    store = open_store(BUFFERS[kind])
    push(store, "ab")
    state = store.state_dict()
    assert store.state_dict() == state
    read(store, 1)
    assert store.state_dict() != state
    store.load_state_dict(state)
    assert store.state_dict() == state


def test_undoing_leaves_the_reads_and_writes_of_other_clients_alone(open_store):
    ours, theirs = open_store(SQL), open_store(SQL)
    push(ours, "abcde")
    assert read(ours, 1) == [("e", 1)]
    state = ours.state_dict()
    assert read(theirs, 2) == [("d", 1), ("c", 1)]
    push(theirs, "x")
    push(ours, "y")
    assert [name for name, _ in read(ours, 3)] == ["y", "x", "b"]
    ours.load_state_dict(state)
    ours.disconnect()
    assert ours.count() == 3
    theirs.disconnect()  # It still held the lease of c.
    assert [item.data[0].group for item in ours.take(EVERYTHING)] == ["x", "c", "b", "a"]


def test_a_file_store_takes_back_only_its_own_writes():
    writer, reader = JsonlStore("store.jsonl"), JsonlStore("store.jsonl")
    push(writer, "a")
    written, unread = writer.state_dict(), reader.state_dict()
    push(writer, "b")
    read(reader, 2)
    reader.load_state_dict(unread)
    assert reader.count() == 2
    writer.load_state_dict(written)
    assert reader.count() == 1
