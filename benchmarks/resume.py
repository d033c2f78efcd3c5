"""What it costs a run to keep its work for a resume, and what a resume at 90% takes."""

import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

import rayreduce as rr
from benchmarks.harness import Data, Figure, Probe, datasets
from rayreduce.tasks.package import pack

STEPS, RUNS = 10, 5


def shuffling(broken: Path, fails):
    class Mapper:
        def __call__(self, offset, line):
            yield offset, " ".join(reversed(line.split()))

        def setup(self):
            if fails(rr.context().partition) and broken.exists():
                time.sleep(1)  # so that the task beside it finishes, and 90% is done
                raise rr.RayReduceError("It is broken.")

    return Mapper()


def in_parts(source: Path, broken: Path) -> rr.Job:
    mapper = shuffling(broken, lambda part: part >= 2 * (STEPS - 1))
    size = sum(file.stat().st_size for file in source.iterdir()) // (2 * STEPS) + 1
    return rr.Job(mapper, reducers=0, split_size=size)


def in_stages(source: Path, broken: Path) -> rr.Pipeline:
    mappers = (shuffling(broken, lambda _, last=n == STEPS - 1: last) for n in range(STEPS))
    return rr.Pipeline(*(rr.Job(mapper, reducers=0) for mapper in mappers))


def measure(make, size: int, data: Data, scratch: Path) -> Iterator[Figure]:
    (source := scratch / "input").mkdir()
    with min(datasets.words(data).iterdir()).open("rb") as file:
        lines = b"".join(file.readlines(data.scaled(size) // (2 * STEPS)))
    for number in range(2 * STEPS):
        (source / f"{number:02}.txt").write_bytes(lines)
    job = make(source, broken := scratch / "broken")

    def seconds(**options) -> float:
        began = time.perf_counter()
        job.run(source, scratch / "output", overwrite=True, runner="ray", **options)
        return time.perf_counter() - began

    def keeping_nothing() -> float:
        with patch("rayreduce.api.job.pack", lambda program, **_: pack(program)):
            return seconds()

    seconds()
    pairs = [(seconds(), keeping_nothing()) for _ in range(RUNS)]
    whole = median(keeping for keeping, _ in pairs)
    yield Figure("whole run", whole, "s")
    yield Figure("cost of keeping", median(100 * (a / b - 1) for a, b in pairs), "%", at_most=2)
    broken.touch()
    with suppress(rr.JobFailed):
        seconds()
    broken.unlink()
    yield Figure("resume at 90%", 100 * seconds(resume=True) / whole, "%", at_most=20)


ROWS = [
    Probe(f"resume-{name}", title, partial(measure, make, size), "rayreduce")
    for name, title, make, size in [
        ("parts", "Resume a map-only job of 20 parts", in_parts, 200_000_000),
        ("stages", "Resume a pipeline of 10 stages", in_stages, 20_000_000),
    ]
]
