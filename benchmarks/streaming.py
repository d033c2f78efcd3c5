"""Existing Streaming and mrjob jobs, as whole commands: start-up is included."""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from numpy.random import Generator

from benchmarks.harness import CORES, Data, Goal, Row, dataset, datasets, lines_in_order
from benchmarks.harness.rows import Run

MAPPER = r"""
import sys

def main(write=sys.stdout.buffer.write):
    for line in sys.stdin.buffer:
        for word in line.split():
            write(word + b"\t1\n")

main()
"""

REDUCER = r"""
import sys

def main(write=sys.stdout.buffer.write):
    current, total = None, 0
    for line in sys.stdin.buffer:
        word, _, count = line.partition(b"\t")
        if word != current:
            if current is not None:
                write(b"%b\t%d\n" % (current, total))
            current, total = word, 0
        total += int(count)
    if current is not None:
        write(b"%b\t%d\n" % (current, total))

main()
"""

MRJOB = """
from mrjob.job import MRJob

class WordCount(MRJob):
    def mapper(self, _, line):
        for word in line.split():
            yield word, 1

    def combiner(self, word, counts):
        yield word, sum(counts)

    def reducer(self, word, counts):
        yield word, sum(counts)

if __name__ == "__main__":
    WordCount.run()
"""

PYTHON = shlex.quote(sys.executable)
RAYREDUCE = f"{PYTHON} -m rayreduce"
SORT = f"LC_ALL=C sort --parallel={CORES}"
COUNT = f"{PYTHON} mapper.py", f"{PYTHON} reducer.py"


def text(data: Data, rng: Generator, lines: int) -> None:
    for path, rows in datasets.parts(data.folder, data.scaled(lines)):
        datasets.write_lines(path, datasets.sentences(rng, len(rows), 12))


@dataset
def words_200mb(data: Data, rng: Generator) -> None:
    """Twelve words a line, Zipf over a million words."""
    text(data, rng, 2_200_000)


@dataset
def words_100mb(data: Data, rng: Generator) -> None:
    """The same, at half the size."""
    text(data, rng, 1_100_000)


def shell(command: str, job: str = MRJOB) -> Run:
    """A command that reads the folder $IN and writes $OUT, in a folder of the scripts."""

    def run(source: Path, output: Path) -> None:
        env = os.environ | {"IN": str(source), "OUT": str(output)}
        env.pop("PYTHONUNBUFFERED", None)
        with tempfile.TemporaryDirectory() as folder:
            for name, script in {"mapper": MAPPER, "reducer": REDUCER, "job": job}.items():
                Path(folder, f"{name}.py").write_text(script)
            bash = ["bash", "-o", "pipefail", "-c", command]
            done = subprocess.run(bash, cwd=folder, env=env, capture_output=True)
        if done.returncode:
            raise RuntimeError(done.stderr.decode(errors="replace")[-2000:])

    return run


def streaming(mapper: str, reducer: str, *flags: str) -> Run:
    roles = shlex.join(["-mapper", mapper, "-reducer", reducer, *flags])
    return shell(f'{RAYREDUCE} streaming -input "$IN" -output "$OUT" {roles}')


def pipeline(sort: str) -> Run:
    return shell(f'cat "$IN"/part* | {COUNT[0]} | {sort} | {COUNT[1]} >"$OUT"')


ROWS = [
    Row(
        "streaming-wordcount",
        "Streaming word count with Python scripts, 200 MB",
        words_200mb,
        {
            "cli": streaming(*COUNT),
            "cli:a reducer per core": streaming(*COUNT, "-numReduceTasks", str(CORES)),
            "pipeline": pipeline(SORT),
            "pipeline:sort -S 25%": pipeline(f"{SORT} -S 25%"),
        },
        [Goal(1.5, "pipeline")],
    ),
    Row(
        "streaming-wordcount-1gb",
        "The same, 1 GB",
        words_200mb,
        {"cli": streaming(*COUNT), "pipeline": pipeline(SORT)},
        [Goal(1.5, "pipeline")],
        size=5,
    ),
    Row(
        "streaming-sort",
        "Streaming with cat as mapper and reducer, 1 GB",
        datasets.records,
        {"cli": streaming("cat", "cat"), "gnu-sort": shell(f'{SORT} -S 25% "$IN"/part* -o "$OUT"')},
        [Goal(1, "gnu-sort")],
        lines_in_order,
    ),
    Row(
        "mrjob-wordcount",
        "mrjob word count, 100 MB",
        words_100mb,
        {
            "cli": shell(f'{RAYREDUCE} mrjob job.py "$IN"/part* -o "$OUT"'),
            "mrjob-local": shell(
                f'{PYTHON} job.py -r local --num-cores {CORES} "$IN"/part* -o "$OUT"'
            ),
        },
        [Goal(5, "mrjob-local")],
        lines_in_order,
    ),
]
