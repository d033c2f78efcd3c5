"""The shuffle at its limits: slow links, ten times the data, and thousands of tasks."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import rayreduce as rr
from benchmarks.harness import (
    Data,
    Figure,
    Goal,
    Growth,
    Probe,
    Row,
    Traffic,
    cluster,
    datasets,
    lines_grouped,
    lines_in_order,
    numbers_by_key,
)
from benchmarks.harness.web_logs import web_logs
from benchmarks.jobs import job
from rayreduce.jobs import text


def many_tasks(data: Data, scratch: Path) -> Iterator[Figure]:
    """The numbers of tasks scale with the data, so that a task's size stays the same."""
    source = datasets.records(replace(data, scale=0.24 * data.scale))
    lines = (line for path in source.iterdir() for line in path.read_bytes().splitlines(True))
    (scratch / "expected").write_bytes(b"".join(sorted(lines)))
    expected = lines_in_order(scratch / "expected")
    (scratch / "expected").unlink()
    size = sum(path.stat().st_size for path in source.iterdir())
    text.sort().run(source, scratch / "warm-up", runner="ray")

    def timed_sort(maps: int, reducers: int) -> Figure:
        output, reducers = scratch / f"sorted-{maps}", data.scaled(reducers)
        sort = replace(
            text.sort(), split_size=math.ceil(size / data.scaled(maps)), reducers=reducers
        )
        began = time.perf_counter()
        result: rr.JobResult = sort.run(source, output, runner="ray")
        seconds = time.perf_counter() - began
        if lines_in_order(output) != expected:
            raise RuntimeError(f"The output of {reducers:,} reducers is not the sorted input.")
        ran = result.counters["job"]
        return Figure(f"{ran['maps']:,} maps by {ran['reduces']:,} reducers", seconds, "s")

    fewer, more = timed_sort(1000, 500), timed_sort(4000, 2000)
    yield replace(fewer, at_most=16)
    yield more
    yield Figure("The second time over the first", more.value / fewer.value, "x", at_most=4)


ROWS = [
    Row(
        "network",
        f"Web logs by client, three hosts at {cluster.MEGABITS} Mbit/s",
        web_logs,
        {
            "rayreduce-hosts": cluster.job("ours.by_client"),
            "spark-hosts:sql": cluster.job("spark_sql.by_client"),
            "daft-hosts": cluster.job("daft_frames.by_client"),
        },
        [Goal(3, "spark-hosts:sql", "daft-hosts")],
        lines_grouped,
        traffic=Traffic(cluster.bytes_on_the_wire, 0.75, "spark-hosts:sql"),
    ),
    Row(
        "sort-10gb",
        "Total-order sort, ten times the data",
        datasets.records,
        {
            "rayreduce": job("ours.sort"),
            "spark:sql": job("spark_sql.sort"),
            "daft": job("daft_frames.sort"),
            "duckdb": job("duck.sort"),
        },
        [Goal(3, "spark:sql", "daft"), Goal(1, "duckdb")],
        lines_in_order,
        size=10,
    ),
    Row(
        "mean-10x",
        "Grouped mean, ten times the data",
        datasets.readings,
        {"rayreduce": job("ours.mean"), "duckdb": job("duck.mean")},
        answer=numbers_by_key,
        size=10,
        growth=Growth(over="mean", at_most=12),
    ),
    Probe("many-tasks", "A sort of 240 MB in many tasks", many_tasks, "rayreduce"),
]
