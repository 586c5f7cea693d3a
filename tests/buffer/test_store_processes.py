"""Processes share a database, and some are killed."""

import asyncio
import itertools
import os
import random
import signal
import time
from collections import Counter
from pathlib import Path

import pytest
from kills import forks

from ding_llm.buffer import ExperienceBufferConfig, get_buffer_reader, get_buffer_writer
from ding_llm.data import Experience

pytestmark = pytest.mark.faults

SIZE, WRITES = 4, 60


def note(path, names):
    """One system call, so that a kill leaves whole lines."""
    with open(path, "ab", 0) as file:
        file.write("".join(f"{name}\n" for name in names).encode())


def notes(*paths):
    return [line for path in paths if Path(path).exists() for line in Path(path).read_text().split()]


def write(config, folder, number, ready):
    writer = get_buffer_writer(config)
    asyncio.run(writer.acquire())
    ready.wait(60)
    for index in itertools.count() if number == 0 else range(WRITES):  # The first writes until it is killed.
        names = [f"{number}/{index}/{part}" for part in "ab"]
        writer.write([Experience(range(512), [0] + [1] * 511, group=name) for name in names for _ in range(SIZE)])
        note(f"{folder}/written{number}", names)
    asyncio.run(writer.release())


def read(config, folder, number, ready):
    reader = get_buffer_reader(config)
    ready.wait(60)
    for count, batch in enumerate(reader):
        if number == 0 and count == 3:  # The worst moment: it has the batch, and has done nothing with it.
            note(f"{folder}/held", {row.group for row in batch})
            os.kill(os.getpid(), signal.SIGKILL)
        assert set(Counter(row.group for row in batch).values()) == {SIZE}
        note(f"{folder}/read{number}", {row.group for row in batch})
        # So that the other reader gets its turns.
        while number == 1 and not Path(folder, "held").exists():
            time.sleep(0.01)


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_every_acknowledged_write_is_delivered_though_a_writer_and_a_reader_are_killed(kind, request, tmp_path):
    url = f"sqlite:///{tmp_path}/shared.db" if kind == "sqlite" else request.getfixturevalue("postgres_url")
    config = ExperienceBufferConfig(
        name="killed", storage_type="sql", path=url, batch_size=10, lease_seconds=4, max_read_timeout=90
    )
    ready = forks.Barrier(6)
    jobs = [(write, number) for number in range(4)] + [(read, number) for number in range(2)]
    processes = [forks.Process(target=job, args=(config, tmp_path, number, ready), daemon=True) for job, number in jobs]
    try:
        for process in processes:
            process.start()
        deadline = time.monotonic() + 90
        while len(notes("written0")) < 20:
            assert time.monotonic() < deadline and processes[0].is_alive()
            time.sleep(0.005)
        time.sleep(random.Random(kind).random() * 0.02)
        processes[0].kill()
        for process in processes:
            process.join(120)
        assert [process.exitcode for process in processes] == [-9, 0, 0, 0, -9, 0]
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
    written, delivered = notes(*(f"written{number}" for number in range(4))), Counter(notes("read0", "read1"))
    assert len(written) >= 6 * WRITES + 20 and set(written) <= delivered.keys() and set(delivered.values()) == {1}
    assert len(notes("held")) == 3 and set(notes("held")) <= set(notes("read1"))
    # The write that the kill cut short is there whole, or not at all.
    assert len(delivered) - len(written) in (0, 2)
