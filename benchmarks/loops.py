"""Loops of jobs, shared data and models."""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import rayreduce as rr
from benchmarks.harness import CORES, Data, Figure, Goal, Probe, Row, datasets, numbers_by_key
from benchmarks.harness.cache import dataset
from benchmarks.jobs import job
from rayreduce import ray_internals

MB = 10**6
DIMENSIONS = 16

os.environ["HF_HUB_OFFLINE"] = "1"  # the model is downloaded beforehand: see README.md


@dataset
def points(data: Data, rng: np.random.Generator) -> None:
    """100 MB of points around ten centres."""
    centres = rng.normal(0, 2, (10, DIMENSIONS))
    for path, rows in datasets.parts(data.folder, max(data.scaled(800_000), 200), ".parquet"):
        values = rng.choice(centres, len(rows)) + rng.normal(size=(len(rows), DIMENSIONS))
        column = pa.FixedSizeListArray.from_arrays(values.ravel(), DIMENSIONS)
        pq.write_table(pa.table({"point": column}), path, use_dictionary=False)


@dataset
def sentences(data: Data, rng: np.random.Generator) -> None:
    for path, rows in datasets.parts(data.folder, data.scaled(500)):
        datasets.write_lines(path, datasets.sentences(rng, len(rows), 12))


def vectors(output: Path) -> tuple[int, str]:
    """Padding differs with the batch, and with it a vector's last digits."""
    found = pq.read_table(sorted(output.glob("*.parquet")))["vector"].combine_chunks().flatten()
    return len(found), f"{np.abs(found.to_numpy()).mean(dtype=float):.5f}"


def _slots() -> list[psutil.Process]:
    from tests.clusters import actors

    return [psutil.Process(each["Pid"]) for each in actors("MapSlot", "ReduceSlot")]


def _private_memory(process: psutil.Process) -> int:
    memory = process.memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def _round(read: Callable[[], object], scratch: Path, **settings: object) -> float:
    """A job in which each slot calls `read`. Its seconds."""

    def mapper(_, line):
        yield line, float(read())

    (source := scratch / "input").write_text("x\n" * 2 * CORES)
    job = rr.Job(mapper, rr.Sum(), input_format=rr.NLineInput(1), **settings)
    began = time.perf_counter()
    job.run(source, scratch / "output", overwrite=True, runner="ray")
    return time.perf_counter() - began


def _footprint() -> tuple[int, int]:
    """The largest slot's memory, and the bytes in Ray's folder that are not its logs."""
    time.sleep(1)  # a job is cleared away after its driver has heard of its end
    folder = Path(ray_internals.session_folder())
    files = (path for path in folder.rglob("*") if path.is_file() and "logs" not in path.parts)
    return max(map(_private_memory, _slots())), sum(path.stat().st_size for path in files)


def flat_memory(data: Data, scratch: Path) -> Iterator[Figure]:
    array = np.ones(data.scaled(100 * MB) // 8)
    np.save(scratch / "array.npy", array)

    def with_broadcast() -> float:
        shared = rr.broadcast(array)
        return _round(lambda: shared.value.sum(), scratch)

    def from_file() -> float:
        return np.load(rr.context().files["array.npy"]).sum()

    for name, run in {
        "global": lambda: _round(lambda: array.sum(), scratch),
        "files=": lambda: _round(from_file, scratch, files=[scratch / "array.npy"]),
        "new broadcast": with_broadcast,
    }.items():
        run(), run()
        memory, disk = _footprint()
        seconds = statistics.median(run() for _ in range(28))
        later_memory, later_disk = _footprint()
        yield Figure(f"{name}: a round", seconds, "s")
        yield Figure(
            f"{name}: a slot after round 30", later_memory / MB, "MB", at_most=1.1 * memory / MB
        )
        yield Figure(f"{name}: growth of TMPDIR", (later_disk - disk) / MB, "MB", at_most=1)


def large_broadcast(data: Data, scratch: Path) -> Iterator[Figure]:
    import ray

    def held() -> float:
        """By the object store, this process and the slots."""
        stored = ray.cluster_resources()["object_store_memory"]
        stored -= ray.available_resources()["object_store_memory"]
        return stored + sum(map(_private_memory, [psutil.Process(), *_slots()]))

    plain = statistics.median(_round(lambda: 1, scratch) for _ in range(15))
    size, before = data.scaled(1000 * MB), held()
    shared = rr.broadcast(np.ones(size // 8))
    yield Figure("the first round", _round(lambda: shared.value.sum(), scratch), "s")
    later = statistics.median(_round(lambda: shared.value[-1], scratch) for _ in range(15))
    yield Figure("a later round, more than with none", later - plain, "s", at_most=0.1)
    yield Figure("copies on the node", (held() - before) / size, at_most=1.1)


ROWS = [
    Probe("flat-memory", "30 rounds with 100 MB of shared data", flat_memory, "rayreduce"),
    Probe("large-broadcast", "A broadcast array of 1 GB", large_broadcast, "rayreduce"),
    *(
        Row(
            name.replace("_", "-"),
            f"20 rounds of k-means, {style}",
            points,
            {"rayreduce": job(f"learning.{name}"), "spark:rdd": job(f"learning.spark_{name}")},
            [Goal(3, "spark:rdd")],
            numbers_by_key,
            size=size,
        )
        for name, style, size in [
            ("kmeans", "in NumPy batches", 1),
            ("kmeans_by_point", "a point at a time", 0.125),
        ]
    ),
    Row(
        "embeddings",
        "Embed 500 sentences with all-MiniLM-L6-v2",
        sentences,
        {"rayreduce": job("learning.embeddings"), "ray-data": job("learning.ray_data_embeddings")},
        [Goal(1, "ray-data")],
        vectors,
    ),
]
