"""One word count of real text through each way in, at three sizes. Look for a way that is slower
than the others, or whose time grows faster than the text. Commands include their start-up.
"""

from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice

from numpy.random import Generator

from benchmarks.harness import Data, Row, dataset, datasets
from benchmarks.jobs import job
from benchmarks.streaming import COUNT, MRJOB, RAYREDUCE, SORT, pipeline, shell, streaming

LINES = 3_000_000  # about 100 MB
SIZES = {"1mb": 0.01, "100mb": 1, "1gb": 10}

JOB = """
import rayreduce as rr

def words(offset, line):
    for word in line.split():
        yield word, 1

def total(word, counts):
    yield word, sum(counts)

job = rr.Job(mapper=words, combiner=total, reducer=total)
"""

# It prints what the others do, and not JSON.
PLAIN_MRJOB = MRJOB.replace(
    "    def mapper",
    "    class OUTPUT_PROTOCOL:\n"
    "        def write(self, word, count):\n"
    '            return f"{word}\\t{count}".encode()\n'
    "        read = None\n\n"
    "    def mapper",
)


@dataset
def prose(data: Data, rng: Generator) -> None:
    """The dictionary, over and over. In ASCII, so that text and bytes split alike."""
    lines = cycle(line.encode("ascii", "ignore") for line in datasets.dictionary_lines())
    for path, rows in datasets.parts(data.folder, data.scaled(LINES)):
        with path.open("wb") as file:
            file.writelines(islice(lines, len(rows)))


def rows(name: str, size: float) -> Iterator[Row]:
    row = partial(Row, data=prose, size=size)
    counts = {
        "rayreduce": job("ours.wordcount"),
        "three-nodes": job("ours.wordcount"),
        "cli:run job.py": shell(f'{RAYREDUCE} run job.py "$IN" "$OUT"', job=JOB),
        "cli:run wordcount": shell(f'{RAYREDUCE} run wordcount "$IN" "$OUT"'),
        "cli:streaming": streaming(*COUNT),
        "cli:mrjob": shell(f'{RAYREDUCE} mrjob job.py "$IN"/part* -o "$OUT"', job=PLAIN_MRJOB),
        "pipeline": pipeline(SORT),
    }
    yield row(f"ways-{name}", f"Word count, {name.upper()}", runs=counts)

    fs = f"{RAYREDUCE} fs"
    copies = {
        "cli": shell(f'{fs} put "$IN" /in && {fs} get /in "$OUT" && {fs} rm -r /in'),
        "cp": shell('cp -r "$IN" in && sync in/* && cp -r in "$OUT" && rm -r in'),
    }
    yield row(f"fs-{name}", f"Put, get and remove, {name.upper()}", runs=copies)


ROWS = [row for each in SIZES.items() for row in rows(*each)] if datasets.GCIDE.exists() else []
