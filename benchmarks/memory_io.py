"""A table in memory as an input, against the same rows in Parquet, and the time of a preview."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from numpy.random import Generator

import rayreduce as rr
from benchmarks.harness import Data, Figure, Goal, Probe, Row, dataset, datasets
from benchmarks.jobs import ours

PREVIEWED_BYTES = 10**10


@dataset
def orders(data: Data, rng: Generator) -> None:
    """10M rows: a user, a shop and an amount."""
    for path, rows in datasets.parts(data.folder, data.scaled(10_000_000)):
        columns = {
            "user": datasets.labels("user", rng.integers(1_000_000, size=len(rows))),
            "shop": rng.integers(1000, size=len(rows)),
            "cents": rng.integers(100_000, size=len(rows)),
        }
        pq.write_table(pa.table(columns), path.with_suffix(".parquet"))


@rr.batch
def by_batch(rows):
    return pa.record_batch({"key": rows["shop"], "value": rows["cents"]})


def by_record(_, row):
    yield row["shop"], row["cents"]


def takings(mapper, source: Path, output: Path, *, in_memory: bool) -> float:
    data = pq.read_table(source) if in_memory else source
    job = rr.Job(mapper, rr.Sum(), input_format=rr.ParquetInput())
    began = time.perf_counter()
    job.run(data, output, runner="ray")
    return time.perf_counter() - began


def preview(data: Data, scratch: Path) -> Iterator[Figure]:
    """The input is links to one file, so that it takes no room."""
    file = min(datasets.words(data).iterdir())
    for number in range(data.scaled(PREVIEWED_BYTES) // file.stat().st_size + 1):
        (scratch / f"{number}.txt").symlink_to(file)
    began = time.perf_counter()
    pairs = rr.Job(ours.words, rr.Sum()).preview(scratch)
    yield Figure("The first preview in a process", time.perf_counter() - began, "s", at_most=1)
    if sum(count for _, count in pairs) != 12 * 1000:
        raise ValueError("The preview did not count the words of 1,000 lines.")


ROWS = [
    *(
        Row(
            f"table-{kind}",
            f"Sum 10M rows of an Arrow table, by {kind}",
            orders,
            {
                "rayreduce": partial(takings, mapper, in_memory=True),
                "rayreduce:parquet": partial(takings, mapper, in_memory=False),
            },
            [Goal(1, "rayreduce:parquet")],
        )
        for kind, mapper in [("batch", by_batch), ("record", by_record)]
    ),
    Probe("preview", "Preview a word count of 10 GB", preview),
]
