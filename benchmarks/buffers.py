"""Times each store's puts and gets, and the loading of each file format, at two sizes."""

import argparse
import asyncio
import csv
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from math import ceil
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow
import pyarrow.parquet

from ding_llm import middleware as mw
from ding_llm.buffer import ExperienceBufferConfig, get_buffer_reader, get_buffer_writer
from ding_llm.data import Experience, Problem
from ding_llm.policies import LLMPolicy

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import postgres

TOKENS, GROUP, BATCH = 512, 8, 256
STORES = ["queue", "priority", "file", "sqlite", "postgres"]
FORMATS = ["jsonl", "json", "csv", "parquet"]
QUESTION = (
    "A shop sold {} clips in April, and half as many in May. It sold twice as many pens as clips in both months. " * 2
)


def make_batch(number: int, rng: np.random.Generator) -> list[Experience]:
    """Every field is filled: half prompt, half reply."""
    mask = np.arange(TOKENS) >= TOKENS // 2
    problem = Problem(QUESTION, "72", {"question": QUESTION, "answer": "72"})
    return [
        Experience(
            rng.integers(50_000, size=TOKENS),
            mask,
            -rng.random(TOKENS) * mask,
            np.where(mask, number, -1),
            group=f"{number}/{index // GROUP}",
            reward=rng.random(),
            advantages=mask * rng.normal(),
            problem=problem,
            completion="word " * 200,
        )
        for index in range(BATCH)
    ]


def time_store(settings: dict, size: int) -> tuple[float, float]:
    """Experiences a second: to fill the store, and then to empty it."""
    config = ExperienceBufferConfig(capacity=size, batch_size=BATCH, **settings)
    writer, reader = get_buffer_writer(config), get_buffer_reader(config)
    rng = np.random.default_rng(0)
    asyncio.run(writer.acquire())
    batches = ceil(size / BATCH)
    putting = 0.0
    for number in range(batches):
        batch = make_batch(number, rng)
        began = time.perf_counter()
        writer.write(batch)
        putting += time.perf_counter() - began
    began = time.perf_counter()
    count = sum(len(reader.read()) for _ in range(batches))
    getting = time.perf_counter() - began
    assert count == batches * BATCH and reader.store.count() == 0
    return count / putting, count / getting


def write_rows(path: Path, size: int) -> None:
    rows = [
        {"question": QUESTION.format(count, count), "answer": f"Half of {count} is sold in May.\n#### {3 * count}"}
        for count in range(size)
    ]
    if path.suffix == ".parquet":
        return pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([rows[0], *map(dict.values, rows)])
        elif path.suffix == ".json":
            json.dump(rows, file)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def time_load(path: Path, model: str) -> tuple[float, float]:
    """Seconds and peak bytes to read and check a file, and to draw from it."""
    cfg = {"model.path": model}
    policy = LLMPolicy(cfg)  # Keeps the tokenizer loaded, as in a run.
    policy.tokenizer.encode("warm")
    mw.problem_fetcher(cfg, [{"prompt": "warm"}])
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    began = time.perf_counter()
    mw.problem_fetcher(cfg, path).scheduler.draw(8)
    seconds = time.perf_counter() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return seconds, peak * (1 if sys.platform == "darwin" else 1024)


def in_new_process(function, *arguments):
    """Call a function in a process of its own, so that no run inherits the memory of another."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["ding_llm.middleware", "transformers.models.auto.modeling_auto"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def store_table(kinds: list[str], repeats: int) -> None:
    print("| store | puts/s at 10,000 | at 100,000 | gets/s at 10,000 | at 100,000 | growth of cost: put, get |")
    print("|---" * 6 + "|")
    for kind in kinds:
        results: dict[int, list] = {10_000: [], 100_000: []}
        for size in [10_000, 100_000] * repeats:
            with ExitStack() as stack:
                folder = stack.enter_context(tempfile.TemporaryDirectory())
                settings = {
                    "priority": {"replay_buffer": {"enable": True}},
                    "file": {"storage_type": "file", "path": f"{folder}/buffer.jsonl"},
                    "sqlite": {"storage_type": "sql", "path": f"sqlite:///{folder}/buffer.db"},
                }.get(kind, {})
                if kind == "postgres":
                    settings = {"storage_type": "sql", "path": stack.enter_context(postgres.server())}
                results[size].append(in_new_process(time_store, settings, size))
        (put, get), (big_put, big_get) = (map(median, zip(*runs, strict=True)) for runs in results.values())
        rates = " | ".join(f"{rate:,.0f}" for rate in (put, big_put, get, big_get))
        print(f"| {kind} | {rates} | {put / big_put:.2f}, {get / big_get:.2f} |", flush=True)


def load_table(formats: list[str], model: str) -> None:
    print("| format | s for 100,000 rows | for 1,000,000 | MB for 100,000 | for 1,000,000 | growth per row: s, MB |")
    print("|---" * 6 + "|")
    for name in formats:
        results = []
        for size in (100_000, 1_000_000):
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"rows.{name}")
                in_new_process(write_rows, path, size)
                results.append(in_new_process(time_load, path, model))
        (seconds, memory), (big_seconds, big_memory) = results
        growth = f"{big_seconds / seconds / 10:.2f}, {big_memory / memory / 10:.2f}"
        megabytes = f"{memory / 1e6:,.0f} | {big_memory / 1e6:,.0f}"
        print(f"| {name} | {seconds:.1f} | {big_seconds:.1f} | {megabytes} | {growth} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help=f"some of {', '.join(STORES + FORMATS)}")
    parser.add_argument(
        "--repeats", type=int, default=3, help="runs of each store at each size, of which the median counts"
    )
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="whose tokenizer checks the prompts"
    )
    args = parser.parse_args()
    chosen = args.only or [name for name in STORES + FORMATS if name != "postgres" or postgres.programs()]
    store_table([name for name in STORES if name in chosen], args.repeats)
    print()
    load_table([name for name in FORMATS if name in chosen], args.model)


if __name__ == "__main__":
    main()
