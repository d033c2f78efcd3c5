"""A word count of 100 kB, where all the time is overhead."""

import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from numpy.random import Generator

from benchmarks.harness import Data, Goal, Row, dataset, datasets
from benchmarks.harness.rows import Run
from benchmarks.jobs import job


@dataset
def page(data: Data, rng: Generator) -> None:
    datasets.write_lines(data.folder / "page.txt", datasets.sentences(rng, 1100, 12))


def command(runner: str, source: Path, output: Path) -> None:
    _python("rayreduce", "run", "wordcount", source, output, "--runner", runner)


def pyspark_script(source: Path, output: Path) -> None:
    _python("benchmarks.jobs.spark_script", source, output)


def _python(module: str, *arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", module, *arguments], check=True, capture_output=True)


def typical(run: Run, source: Path, output: Path) -> float:
    """The median of several runs, as one is too short to trust."""
    seconds = []
    for each in [*(output.with_suffix(f".{number}") for number in range(6)), output]:
        began = time.perf_counter()
        run(source, each)
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


ROWS = [
    *(
        Row(
            f"tiny-{runner}",
            f"A tiny job, whole process, {how}",
            page,
            {"rayreduce-cold": partial(command, runner), "spark-cold": pyspark_script},
            [Goal(times, "spark-cold")],
            warm_up=False,
        )
        for runner, how, times in [("inline", "inline", 10), ("ray", "starting Ray", 3)]
    ),
    Row(
        "tiny-warm",
        "A tiny job, engine already up",
        page,
        {
            "rayreduce": partial(typical, job("ours.wordcount")),
            "spark:rdd": partial(typical, job("spark_script.wordcount")),
        },
        [Goal(1, "spark:rdd")],
    ),
]
