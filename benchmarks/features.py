"""Each feature on the same rows, at two sizes. Look for one that costs much more for each row than
the plain job does, or whose cost for each row grows with the rows."""

import shlex
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import rayreduce as rr
from benchmarks.harness import Data, Figure, Probe, datasets
from benchmarks.jobs import features
from benchmarks.jobs.features import PARTITIONS, PLAIN, by_user, difference, on_parquet, same, total
from benchmarks.streaming import RAYREDUCE, shell

SIZES = 100_000, 1_000_000
Run = Callable[..., Any]
"""Takes the output."""
Runs = Callable[[pa.Table, Path], Iterator[tuple[str, Run]]]


def purchases(count: int) -> pa.Table:
    rng = np.random.default_rng(0)
    return pa.table(
        {
            "user": datasets.labels("user", rng.integers(count // 10 + 1, size=count)),
            "day": rng.integers(30, size=count),
            "cents": rng.integers(100_000, size=count),
        }
    )


def calls(runner: str, table: pa.Table, file: Path) -> Iterator[tuple[str, Run]]:
    """What comes before each `yield` is not timed."""

    def on(source: object, job: rr.Job | rr.Pipeline, **options: object) -> Run:
        return partial(job.run, source, runner=runner, **options)

    jobs = features.jobs()
    for name, job in jobs.items():
        yield name, on(file, job, overwrite="partitions" if name == PARTITIONS else False)
    on(file, jobs[PARTITIONS])(partitioned := file.with_suffix(""))
    yield "Reading them", on(partitioned, jobs[PLAIN])
    side = rr.Input(file, rr.ParquetInput(), by_user)
    yield "cogroup, twice the rows", on([side, side], rr.Job(reducer=difference))
    yield "An Arrow table", on(table, jobs[PLAIN])
    yield "A DataFrame", on(table.to_pandas(), jobs[PLAIN])
    pairs = list(zip(table["user"].to_pylist(), table["cents"].to_pylist(), strict=True))
    yield "Pairs", lambda _: on(rr.Pairs(pairs), rr.Job(same, total))()
    yield "to_pandas", lambda _: on(file, on_parquet(same, reducers=0))().to_pandas()


def commands(_: pa.Table, file: Path) -> Iterator[tuple[str, Run]]:
    """Each includes its start-up, and that of Ray if the job is large enough to need it."""
    for name in features.jobs():
        flags = ["--overwrite-partitions"] if name == PARTITIONS else []
        arguments = shlex.join([features.__file__, "--param", f"name={name}", *flags])
        yield name, partial(shell(f'{RAYREDUCE} run {arguments} "$IN" "$OUT"'), file)


def measure(runs: Runs, data: Data, scratch: Path) -> Iterator[Figure]:
    for number, count in enumerate([100, *map(data.scaled, SIZES)]):  # the first is a warm-up
        table, folder = purchases(count), scratch / str(number)
        folder.mkdir()
        pq.write_table(table, file := folder / "rows.parquet", row_group_size=100_000)
        for name, run in runs(table, file):
            began = time.perf_counter()
            run(folder / name)
            seconds = time.perf_counter() - began
            if number:
                yield Figure(f"{name}, {count:,} rows", seconds / count * 1e6, "µs a row")


ROWS = [
    Probe("features-inline", "Each feature, inline", partial(measure, partial(calls, "inline"))),
    Probe(
        "features-ray", "Each feature, on Ray", partial(measure, partial(calls, "ray")), "rayreduce"
    ),
    Probe("features-cli", "Each feature, as a command", partial(measure, commands)),
]
