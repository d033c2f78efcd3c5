"""Each feature on the same rows, at two sizes. Look for one that costs much more for each row than
the plain job does, or whose cost for each row grows with the rows."""

import asyncio
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import rayreduce as rr
from benchmarks.harness import Data, Figure, Probe, datasets

SIZES = 100_000, 1_000_000
Run = Callable[..., object]


def purchases(count: int) -> pa.Table:
    rng = np.random.default_rng(0)
    return pa.table(
        {
            "user": datasets.labels("user", rng.integers(count // 10 + 1, size=count)),
            "day": rng.integers(30, size=count),
            "cents": rng.integers(100_000, size=count),
        }
    )


def by_user(_, row):
    yield row["user"], row["cents"]


def total(user, cents):
    yield user, sum(cents)


def same(key, value):
    yield key, value


async def by_user_async(_, row):
    await asyncio.sleep(0)
    yield row["user"], row["cents"]


def with_named_output(_, row):
    rr.output("copy").write(None, row)
    yield row["user"], row["cents"]


def with_rejects(_, row):
    yield row["user"], 100 // (row["cents"] % 100)


@rr.batch
def batch_with_rejects(rows):
    if (rows["cents"].to_numpy() % 10_000 == 0).any():
        raise ValueError("A price is wrong.")
    return pa.record_batch({"key": rows["user"], "value": rows["cents"]})


@rr.batch(format="pandas")
def by_frame(rows):
    return rows.rename(columns={"user": "key", "cents": "value"})[["key", "value"]]


@rr.cogroup
def difference(user, left, right):
    yield user, sum(left) - sum(right)


def features(table: pa.Table, file: Path) -> Iterator[tuple[str, Run]]:
    """Each takes the output and the runner. What comes before its `yield` is not timed."""
    job = partial(rr.Job, input_format=rr.ParquetInput())
    plain = job(by_user, total)

    def on_file(job: rr.Job | rr.Pipeline, **options: object) -> Run:
        return partial(job.run, file, **options)

    yield "Record functions", on_file(plain)
    yield "A pipeline of two such", on_file(rr.Pipeline(plain, rr.Job(same, total)))
    yield "An async mapper", on_file(job(by_user_async, total, concurrency=100))
    yield "A mapper on threads", on_file(job(by_user, total, concurrency=10))
    yield "pandas batches", on_file(job(by_frame, rr.Sum()))
    rates = rr.broadcast(dict.fromkeys(range(30), 2))
    priced = job(lambda _, row: [(row["user"], rates.value[row["day"]])], total)
    yield "A broadcast", on_file(priced)
    named = job(with_named_output, total, outputs={"copy": rr.ParquetOutput()})
    yield "A named output", on_file(named)
    yield "1% bad records", on_file(job(with_rejects, total, max_bad_records=0.5))
    yield "0.01% in batches", on_file(job(batch_with_rejects, rr.Sum(), max_bad_records=0.5))
    side = rr.Input(file, rr.ParquetInput(), by_user)
    yield "cogroup, twice the rows", partial(rr.Job(reducer=difference).run, [side, side])
    by_day = job(same, reducers=0, output_format=rr.ParquetOutput(partition_by=["day"]))
    yield "Writing 30 partitions", on_file(by_day, overwrite="partitions")
    by_day.run(file, partitioned := file.with_suffix(""))
    yield "Reading them", partial(plain.run, partitioned)
    yield "An Arrow table", partial(plain.run, table)
    yield "A DataFrame", partial(plain.run, table.to_pandas())
    pairs = list(zip(table["user"].to_pylist(), table["cents"].to_pylist(), strict=True))
    yield "Pairs", lambda output, runner: rr.Job(same, total).run(rr.Pairs(pairs), runner=runner)
    yield "to_pandas", lambda _, runner: job(same, reducers=0).run(file, runner=runner).to_pandas()


def measure(runner: str, data: Data, scratch: Path) -> Iterator[Figure]:
    for number, count in enumerate([100, *map(data.scaled, SIZES)]):  # the first is a warm-up
        table, folder = purchases(count), scratch / str(number)
        folder.mkdir()
        pq.write_table(table, file := folder / "rows.parquet", row_group_size=100_000)
        for name, run in features(table, file):
            began = time.perf_counter()
            run(folder / name, runner=runner)
            seconds = time.perf_counter() - began
            if number:
                yield Figure(f"{name}, {count:,} rows", seconds / count * 1e6, "µs a row")


ROWS = [
    Probe("features-inline", "Each feature, inline", partial(measure, "inline")),
    Probe("features-ray", "Each feature, on Ray", partial(measure, "ray"), engine="rayreduce"),
]
