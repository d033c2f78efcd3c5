"""Calls to a slow service, 100 in flight, against the time that the waits alone would take."""

import asyncio
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import rayreduce as rr
from benchmarks.harness import Data, Figure, Probe

CALLS, SECONDS, CONCURRENCY = 10_000, 0.1, 100


async def awaiting(offset, line):
    await asyncio.sleep(SECONDS)
    return [(line, offset)]


def blocking(offset, line):
    time.sleep(SECONDS)
    return [(line, offset)]


def measure(mapper, runner: str, data: Data, scratch: Path) -> Iterator[Figure]:
    count = max(data.scaled(CALLS) // CONCURRENCY, 1) * CONCURRENCY
    lines = [f"item-{number}" for number in range(count)]
    (source := scratch / "items.txt").write_text("\n".join(lines))
    job = rr.Job(mapper, concurrency=CONCURRENCY, reducers=0, split_size="1GiB")  # one task
    began = time.perf_counter()
    result = job.run(source, scratch / "output", runner=runner)
    seconds = time.perf_counter() - began
    if [key for key, _ in result.records()] != lines:
        raise ValueError("The output is not the input in its order.")
    yield Figure("whole job", seconds, "s")
    yield Figure("over the ideal", seconds / (count * SECONDS / CONCURRENCY), "x", at_most=1.2)


ROWS = [
    Probe(
        f"calls-{kind}-{runner}",
        f"10,000 calls of 100 ms, {kind}, {where}",
        partial(measure, mapper, runner),
        engine,
    )
    for kind, mapper in [("async", awaiting), ("threads", blocking)]
    for runner, where, engine in [("ray", "on Ray", "rayreduce"), ("inline", "inline", None)]
]
