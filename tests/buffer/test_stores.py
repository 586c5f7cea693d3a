"""One contract for every store, and then what is each one's own."""

import asyncio
import gc
import itertools
import json
import pickle
import sqlite3
import threading
import time
from collections import Counter
from pathlib import Path
from uuid import uuid4

import numpy as np
import pytest
import sqlalchemy as sa
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from sqlalchemy.orm import sessionmaker

from ding_llm import InputError, buffer
from ding_llm.buffer import AsyncPriorityQueue, AsyncQueue, ExperienceBufferConfig, get_buffer_reader, get_buffer_writer
from ding_llm.data import Experience, Problem, group_experiences
from ding_llm.data.records import from_bytes, to_bytes
from ding_llm.storage import load_state, save_state

run = asyncio.run
SHARED = ["queue", "priority", "sqlite", "postgres"]
every_store = pytest.mark.parametrize("kind", ["file", *SHARED])
every_database = pytest.mark.parametrize("kind", ["sqlite", "postgres"])


def group(name, size=2, version=0, reward=1.0):
    return [
        Experience([1, 2, 3], [0, 1, 1], versions=[-1, version, version + 1], group=name, episode=index, reward=reward)
        for index in range(size)
    ]


def names(experiences):
    return Counter(row.group for row in experiences)


def drain(reader, size=1, **bound):
    rows = []
    while True:
        try:
            rows += reader.read(size, **bound)
        except StopIteration:
            return rows


@pytest.fixture
def new_config(kind, request, tmp_path):
    def make(**more):
        name = f"t{uuid4().hex[:12]}"
        where = {
            "file": lambda: {"storage_type": "file", "path": tmp_path / "deep" / f"{name}.jsonl"},
            "queue": dict,
            "priority": lambda: {"replay_buffer": {"enable": True}},
            "sqlite": lambda: {"storage_type": "sql", "path": f"sqlite:///{tmp_path}/deep/{name}.db"},
            "postgres": lambda: {"storage_type": "sql", "path": request.getfixturevalue("postgres_url")},
        }
        return ExperienceBufferConfig(**{"name": name, "max_read_timeout": 0, **where[kind](), **more})

    return make


@pytest.fixture
def opened(new_config):
    def open_both(**more):
        config = new_config(**more)
        writer = get_buffer_writer(config)
        assert run(writer.acquire()) == 1
        return writer, get_buffer_reader(config)

    return open_both


@every_store
def test_experience_comes_back_whole(opened):
    text = "'); DROP TABLE x; --\0\u2028\ud83d \U0001f600"
    problem = Problem([{"role": "user", "content": text}], "007", {"row": [1, None]}, 3, "here", 9, 1, "be brief")
    written = [
        Experience(
            [5, 2**31 - 1],
            [0, 1],
            [0, -0.1],
            [-1, 7],
            name,
            2,
            3,
            reward,
            "length",
            [0, 1 / 3],
            problem,
            text,
            {"a": text},
            0.7,
            {"b": 1.5},
        )
        for name, reward in ((12, 0.1), ("12", None), (text, -1.0))
    ]
    writer, reader = opened()
    writer.write(written)
    taken = {row.group: row for row in reader.read(3)}
    for expected in written:
        actual = taken[expected.group].state_dict()
        actual["info"] = {key: value for key, value in actual["info"].items() if key not in ("use_count", "msg_id")}
        np.testing.assert_equal(actual, expected.state_dict())


@every_store
def test_timeout_loses_nothing_and_readers_drain_a_closed_store(opened):
    writer, reader = opened()
    writer.write(group("a") + group("b", 1))
    writer.write([])
    with pytest.raises(TimeoutError, match="still there"):
        reader.read(4)
    assert run(writer.release()) == 0
    assert names(reader.read(4)) == {"a": 2, "b": 1}
    with pytest.raises(StopIteration):
        reader.read(4)
    with pytest.raises(StopAsyncIteration):
        run(reader.read_async(4))


@every_store
def test_groups_are_never_split(opened):
    writer, reader = opened(batch_size=4)
    writer.write([row for members in zip(*(group(name, 3) for name in "abcd"), strict=True) for row in members])
    assert [list(names(reader.read()).values()) for _ in range(2)] == [[3, 3]] * 2


@every_store
def test_store_closes_with_its_last_writer(opened):
    first, reader = opened()
    second, bystander = (get_buffer_writer(first.config) for _ in range(2))
    assert (run(second.acquire()), run(first.release())) == (2, 1)
    with pytest.raises(RuntimeError, match="released"):
        first.write(group("a"))
    bystander.write(group("b"))
    assert run(second.release()) == 0
    with pytest.raises(RuntimeError, match="closed"):
        bystander.write(group("c"))
    assert run(bystander.acquire()) == 1
    bystander.write(group("d"))
    assert names(reader.read(4)) == {"b": 2, "d": 2}


@every_store
def test_waiting_blocks_no_event_loop_and_a_cancelled_read_loses_nothing(opened):
    writer, reader = opened(max_read_timeout=60)

    async def main():
        waiting = asyncio.create_task(reader.read_async(2))
        await asyncio.sleep(0.02)
        await writer.write_async(group("a"))
        first = await waiting
        await writer.write_async(group("b"))
        cancelled = asyncio.create_task(reader.read_async(2))
        await asyncio.sleep(0)
        assert cancelled.cancel()
        return first + await reader.read_async(2)

    assert names(run(main())) == {"a": 2, "b": 2}


@every_store
def test_stale_groups_are_left_out_whole_and_counted(opened):
    writer, reader = opened()
    writer.write(group("old", version=1) + group("new", version=5) + group("mixed", 1, 9) + group("mixed", 1, 4))
    run(writer.release())
    assert names(drain(reader, min_model_version=5)) == {"new": 2}
    assert reader.store.statistics()["stale_groups"] == 2


@every_store
def test_state_brings_back_what_was_unread(opened):
    writer, reader = opened()
    writer.write([row for name in "abcd" for row in group(name)])
    run(writer.release())
    first = reader.read(2)
    save_state(reader.state_dict(), "state")
    rest = drain(reader)
    restored = get_buffer_reader(reader.config)
    restored.load_state_dict(load_state("state"))
    assert [row.group for row in drain(restored)] == [row.group for row in rest]
    assert names(first + rest) == dict.fromkeys("abcd", 2)


@pytest.mark.parametrize("kind", SHARED)
def test_threads_get_each_group_once(opened):
    keeper, _ = opened(max_read_timeout=60, capacity=1000)
    seen = []

    def write(number):
        writer = get_buffer_writer(keeper.config)
        for index in range(15):
            writer.write(group(f"{number}/{index}"))

    readers = [
        threading.Thread(target=lambda: seen.extend(drain(get_buffer_reader(keeper.config), 3))) for _ in range(2)
    ]
    writers = [threading.Thread(target=write, args=[number]) for number in range(3)]
    for thread in readers + writers:
        thread.start()
    for thread in writers:
        thread.join(60)
    run(keeper.release())
    for thread in readers:
        thread.join(60)
    assert names(seen) == {f"{number}/{index}": 2 for number in range(3) for index in range(15)}


@every_store
@pytest.mark.slow
def test_no_group_is_lost_doubled_or_split(kind, opened):
    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.writer, self.reader = opened()
            self.numbers, self.waiting, self.last, self.floor, self.stale = itertools.count(), {}, {}, 0, set()

        def fresh(self):
            return {name: size for name, (size, version) in self.waiting.items() if version >= self.floor}

        @rule(groups=st.lists(st.tuples(st.integers(1, 4), st.integers(0, 3)), max_size=4))
        def write(self, groups):
            new = {next(self.numbers): shape for shape in groups}
            self.writer.write([row for name, (size, version) in new.items() for row in group(name, size, version)])
            self.waiting |= new

        @rule(size=st.integers(1, 8))
        def read(self, size):
            self.last = {}
            if sum(self.fresh().values()) < size:
                with pytest.raises(TimeoutError):
                    self.reader.read(size, self.floor)
                return
            batch = self.reader.read(size, self.floor)
            assert size <= len(batch) < size + len(group_experiences(batch)[-1])
            assert names(batch).items() <= self.fresh().items()
            self.last = {name: self.waiting.pop(name) for name in names(batch)}

        @rule()
        def age(self):
            self.floor = min(self.floor + 1, 2)

        @rule()
        def restart_from_state(self):
            state = self.reader.state_dict()
            self.reader.close()
            self.reader, self.last = get_buffer_reader(self.reader.config), {}
            self.reader.load_state_dict(state)

        @precondition(lambda self: kind in ("sqlite", "postgres"))
        @rule()
        def fail_while_training(self):
            self.reader.close(failed=True)
            self.reader, self.waiting, self.last = get_buffer_reader(self.reader.config), self.waiting | self.last, {}

        @invariant()
        def counts_agree(self):
            assert self.reader.store.count(self.floor) == len(self.fresh())

        def teardown(self):
            run(self.writer.release())
            assert names(drain(self.reader, 3, min_model_version=self.floor)) == self.fresh()
            self.reader.close()
            self.writer.store.disconnect()

    run_state_machine_as_test(Machine, settings=settings(max_examples=12, stateful_step_count=20))


@pytest.mark.parametrize("kind", SHARED)
def test_reader_that_closes_after_a_cancelled_read_gives_the_batch_back(opened):
    writer, reader = opened()
    writer.write(group("a"))
    reader._fetch(buffer.Demand(1))  # What the thread of a cancelled read goes on to do.
    reader.close()
    assert names(get_buffer_reader(writer.config).read(1)) == {"a": 2}


# Queues


@pytest.mark.parametrize("kind", ["queue"])
def test_full_queue_makes_a_writer_wait_and_keeps_its_order(opened):
    writer, reader = opened(capacity=2)
    writer.write(group("a") + group("b"))
    with pytest.raises(TimeoutError, match="stayed full"):
        writer.write(group("c"))
    with pytest.raises(InputError, match="never fit"):
        writer.write(group("c") + group("d") + group("e"))
    with pytest.raises(InputError, match="another capacity"):
        get_buffer_reader(writer.config.model_copy(update={"capacity": 3}))
    assert [reader.read(1)[0].group for _ in range(2)] == ["a", "b"]


@pytest.mark.parametrize("make", [AsyncQueue, AsyncPriorityQueue])
def test_async_queue_interface(make):
    async def main():
        queue = make(5)
        for item in (group("old"), [], group("new", version=3)):
            await queue.put(item)
        await queue.set_min_model_version(2)
        assert (queue.qsize(), (await queue.get())[0].group) == (2, "new")
        waiter = asyncio.create_task(queue.get())
        await asyncio.sleep(0)
        await queue.close()
        with pytest.raises(StopAsyncIteration):
            await waiter
        with pytest.raises(RuntimeError, match="closed"):
            await queue.put(group("late"))
        return queue.stopped()

    assert run(main())


def order(queue, count):
    return "".join(queue.sample(1)[0].data[0].group for _ in range(count))


def test_priority_order_and_eviction(caplog):
    queue = AsyncPriorityQueue(3)
    for name, version in zip("abcdef", (1, 1, 2, 0, 1, 2), strict=True):
        queue.push(group(name, version=version))
    assert order(queue, 3) == "cfe" and queue.count() == 0 and "never used" in caplog.text
    assert queue.statistics()["evicted_unused_groups"] == 3


def test_replay_decays_retires_and_hands_out_copies():
    queue = AsyncPriorityQueue(9, 0, "decay_limit_randomization", {"decay": 2, "use_count_limit": 2})
    queue.push(group("a", version=3))
    queue.push(group("b", version=2))
    first = queue.sample(1)[0].data[0]
    first.tokens[:], first.reward = 0, 9
    assert order(queue, 1) == "b"
    again = queue.sample(1)[0].data[0]
    assert (again.group, again.tokens[0], again.reward, first.info["use_count"], again.info["use_count"]) == (
        "a",
        1,
        1,
        1,
        2,
    )
    assert order(queue, 1) == "b" and queue.count() == 0
    assert queue.statistics() == {"reused_groups": 2, "retired_groups": 2}


def test_cooldown_holds_a_group_back_and_ends_with_the_queue(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(buffer.stores.replay, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    queue = AsyncPriorityQueue(9, reuse_cooldown_time=5)
    queue.push(group("a"))
    for later, waiting in ((4.9, 0), (5, 1)):
        if queue.count():
            queue.sample(1)
        now[0] = later
        assert queue.count() == waiting
    queue.sample(1)
    run(queue.close())
    now[0] = 99
    assert queue.stopped()


def test_noisy_replay_continues_exactly_from_its_state():
    first, second = (
        AsyncPriorityQueue(9, 0, "decay_limit_randomization", {"sigma": 2, "use_count_limit": 0}) for _ in "12"
    )
    for name in "abcde":
        first.push(group(name))
    order(first, 7)
    save_state(first.state_dict(), "state")
    second.load_state_dict(load_state("state"))
    assert order(first, 30) == order(second, 30) and first.statistics() == second.statistics()


@pytest.mark.parametrize("path", ["copy.jsonl", "sqlite:///copy.db"])
def test_queue_mirrors_what_it_is_given(path):
    storage = buffer.QueueStorage({"storage_type": "queue", "path": path})
    run(storage.put_batch(group("a") + group("b")))
    with pytest.raises(InputError, match="cannot be stored"):
        run(storage.put_batch([Experience([1], [0], info={"odd": object()})]))
    assert (storage.length(), names(run(storage.get_batch(1, timeout=1))), storage.length()) == (2, {"a": 2}, 1)
    assert [stored[0].group for stored in buffer.StoredRollouts(path)] == ["a", "b"]


# Files


@pytest.mark.parametrize("kind", ["file"])
@pytest.mark.parametrize("cut", [1, 30, 1.5, 2.0])
def test_torn_write_spoils_no_other_group(cut, opened, caplog):
    writer, reader = opened()
    writer.write(group("a", 3))
    file = Path(writer.config.path)
    text = file.read_text()
    with file.open("a") as handle:
        handle.write(text[: cut if isinstance(cut, int) else int(cut * len(text) / 3)])
    writer.write(group("b", 3))
    run(writer.release())
    assert [row.group for row in drain(reader)] == list("aaabbb") and "unfinished writes" in caplog.text


def test_file_store_takes_rows_and_checks_its_path():
    get_buffer_writer({"path": "rows.json"}).write([{"prompt": "caf\u00e9"}, Problem("b", 2)])
    assert [problem.prompt for problem in get_buffer_reader({"path": "rows.json"}).read(2)] == ["caf\u00e9", "b"]
    with pytest.raises(ValueError, match="ends in"):
        get_buffer_writer({"path": "rows.csv"})
    with pytest.raises(ValueError, match="storage_type"):
        get_buffer_reader({"storage_type": "redis"})
    with pytest.raises(InputError, match="does not exist"):
        get_buffer_reader({"path": "gone.jsonl", "schema_type": "experience"}).read(1)


# SQL


@every_database
def test_rewards_can_be_filled_in_later(opened):
    writer, reader = opened(wait_for_rewards=True)
    writer.write(group("a", reward=None))
    store = writer.store
    ((first, second),) = store.peek(store.group_keys(unscored=True))
    store.set_rewards({first.info["msg_id"]: 0.5})
    with pytest.raises(TimeoutError):
        reader.read(1)
    with pytest.raises(InputError, match="no msg_id"):
        store.set_rewards({first.info["msg_id"]: 9, "nothing": 1})
    engine, model = buffer.init_engine(writer.config.path, writer.config.name, "experience")
    with buffer.retry_session(sessionmaker(engine)) as session:
        row = session.scalars(sa.select(model).filter_by(msg_id=second.info["msg_id"])).one()
        row.reward, row.model_version = 0.25, 8
        assert row.to_experience().reward == 0.25
    assert [(row.reward, row.model_version) for row in reader.read(1)] == [(0.5, 0), (0.25, 8)]
    engine.dispose()


@every_database
def test_sql_replays_the_least_used_and_newest_first(opened):
    writer, reader = opened(replay_buffer={"enable": True})
    writer.write(group("a") + group("b"))
    assert [(row.group, row.info["use_count"]) for row in (reader.read(1)[0] for _ in range(3))] == [
        ("b", 1),
        ("a", 1),
        ("b", 2),
    ]
    writer.write(group("c"))
    run(writer.release())
    assert names(drain(reader)) == {"c": 2}


@every_database
def test_state_does_not_count_what_another_reader_still_holds(opened):
    writer, first = opened()
    writer.write(group("a") + group("b"))
    second = get_buffer_reader(writer.config)
    assert (first.read(1)[0].group, second.read(1)[0].group) == ("b", "a")
    first.load_state_dict(first.state_dict())
    run(writer.release())
    assert names(drain(first)) == {"a": 2}


@every_database
def test_death_of_the_only_writer_is_no_end_of_data(opened):
    writer, reader = opened(lease_seconds=0.3, max_read_timeout=60)
    writer.write(group("a"))
    del writer
    gc.collect()
    assert names(reader.read(9)) == {"a": 2}
    with pytest.raises(ConnectionError, match="writers died"):
        reader.read(9)


def test_reading_a_table_that_is_not_there_creates_none():
    get_buffer_writer(ExperienceBufferConfig(storage_type="sql", path="sqlite:///x.db")).write(group("a"))
    with pytest.raises(InputError, match="Did you mean 'experiences'"):
        buffer.StoredRollouts("sqlite:///x.db", "experience")
    with pytest.raises(InputError, match="does not exist"):
        get_buffer_reader({"storage_type": "sql", "path": "sqlite:///y.db"})
    with pytest.raises(InputError, match="'mysql://me:<hidden-secret>@localhost/x'"):
        buffer.StoredRollouts("mysql://me:secret@localhost/x")
    assert not Path("y.db").exists()


@every_database
@pytest.mark.slow
def test_living_reader_keeps_its_lease(opened):
    writer, slow = opened(lease_seconds=2)
    writer.write(group("a"))
    slow.read(1)
    time.sleep(2.5)
    with pytest.raises(TimeoutError):
        get_buffer_reader(writer.config).read(1)


@every_database
def test_commit_whose_answer_is_lost_neither_doubles_nor_loses_a_group(opened, monkeypatch):
    writer, reader = opened(max_retry_interval=0)

    def lose_one_answer(store):
        dialect, pending = store._database[0].dialect, [True]
        commit = dialect.do_commit

        def flaky(connection):
            commit(connection)
            if pending and pending.pop():
                raise dialect.loaded_dbapi.OperationalError("the connection broke")

        monkeypatch.setattr(dialect, "do_commit", flaky)
        return pending

    unused = lose_one_answer(writer.store), lose_one_answer(reader.store)
    writer.write(group("a"))
    assert names(reader.read(1)) == {"a": 2} and unused == ([], [])
    run(writer.release())
    assert drain(reader) == []


@every_database
@pytest.mark.parametrize(
    ("settings", "sizes"),
    [({}, [2, 2]), ({"is_eval": True}, [2, 2, 1]), ({"total_steps": 1}, [2]), ({"index": 3}, [2])],
)
def test_problems_in_sql(settings, sizes, new_config):
    config = buffer.StorageConfig(**new_config(batch_size=2, **settings).model_dump() | {"schema_type": None})
    buffer.SQLTaskStorage.load_from_dataset([{"question": "q", "answer": f"00{index}"} for index in range(5)], config)
    batches = list(get_buffer_reader(config))
    assert list(map(len, batches)) == sizes
    assert [problem.answer for problem in batches[0]] == [f"00{problem.index}" for problem in batches[0]] and batches[
        0
    ][0].index == config.index


@every_database
@pytest.mark.parametrize(("schema", "rows"), [("sft", 1), ("dpo", 2)])
def test_examples_and_pairs_in_sql(schema, rows, new_config, model_dir):
    config = new_config(schema_type=schema, tokenizer_path=model_dir(), batch_size=2)
    data = [{"prompt": letter, "response": "1", "chosen": "1", "rejected": "2"} for letter in "abc"]
    buffer.SQLExperienceStorage.load_from_dataset(data, config)
    batches = list(get_buffer_reader(config))
    assert [len(batch) for batch in batches] == [2 * rows, rows]
    assert [row.info["messages"][-1]["content"] for row in batches[1]] == ["1", "2"][:rows]
    engine, model = buffer.init_engine(config.path, config.name, schema)
    with buffer.retry_session(sessionmaker(engine)) as session:
        session.add(model.from_experience(batches[1] if rows == 2 else batches[1][0]))
        last = session.scalars(sa.select(model).order_by(model.id.desc())).first()
        assert last.id == 4 and (last.chosen_message_list if rows == 2 else last.message_list)[0]["content"] == "c"
    engine.dispose()


@given(st.lists(st.tuples(st.floats(allow_nan=False), st.integers(-1, 3), st.integers(1, 60)), max_size=5))
def test_bytes_keep_every_value_whether_it_repeats_or_not(runs):
    advantages, versions = ([run[field] for run in [(0.0, -1, 1), *runs] for _ in range(run[2])] for field in (0, 1))
    experience = Experience(range(len(versions)), np.array(versions) >= 0, versions=versions, advantages=advantages)
    np.testing.assert_equal(
        [row.state_dict() for row in from_bytes(to_bytes([experience] * 2))], [experience.state_dict()] * 2
    )


def test_retry_session_rolls_back_and_raises_the_real_error():
    engine, model = buffer.init_engine("sqlite:///tasks.db", "tasks", None)
    with pytest.raises(KeyError), buffer.retry_session(sessionmaker(engine)) as session:
        session.add(model.from_dict({"prompt": "a"}))
        session.flush()
        raise KeyError
    assert sqlite3.connect("tasks.db").execute("SELECT count(*) FROM tasks").fetchone() == (0,)


def test_pickle_in_a_table_is_refused_and_uses_nothing_up():
    config = ExperienceBufferConfig(storage_type="sql", path="sqlite:///x.db", max_read_timeout=0)
    get_buffer_writer(config).write(group("a"))
    with sqlite3.connect("x.db") as connection:
        connection.execute("UPDATE experiences SET experience_bytes = ?", [pickle.dumps(group("a")[0])])
    with pytest.raises(InputError, match="Pickles are never read"):
        get_buffer_reader(config).read(1)
    assert connection.execute("SELECT sum(consumed) FROM experiences").fetchone() == (0,)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"path": None}, "needs a path"),
        ({"path": "buffer.db"}, "sqlite:///FILE"),
        (
            {"path": "mysql://me:secret@localhost/x"},
            "'mysql://me:<hidden-secret>@localhost/x' is no URL that is supported",
        ),
        ({"path": "sqlite:///notes.txt"}, "not a database"),
        ({"name": "x; DROP TABLE y"}, "cannot name a table"),
        ({"name": "mine"}, "not one of ding_llm's"),
    ],
)
def test_bad_database_is_explained(settings, words):
    Path("notes.txt").write_text(json.dumps(list(range(999))))
    sqlite3.connect("x.db").execute("CREATE TABLE mine (id INTEGER)")
    with pytest.raises(InputError, match=words):
        get_buffer_reader(ExperienceBufferConfig(**{"storage_type": "sql", "path": "sqlite:///x.db"} | settings))


@pytest.mark.parametrize("kind", [buffer.SQLStorage, buffer.SQLTaskStorage])
def test_a_store_that_cannot_hold_rollouts_refuses_them(kind, tmp_path):
    storage = kind(ExperienceBufferConfig(storage_type="sql", path=f"sqlite:///{tmp_path}/buffer.db"))
    with pytest.raises(InputError, match="Use SQLRolloutStorage"):
        storage.write([Experience([1, 2], [0, 1], group="a", reward=1.0)])
