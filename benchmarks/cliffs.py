"""Data unlike what the engine was tuned to, at two sizes. Look for a row whose time for a record
stands out, or grows with the size. `--only rayreduce,spark` adds PySpark at the larger size.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from operator import add
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from numpy.random import Generator

import rayreduce as rr
from benchmarks.harness import Data, Goal, Row, dataset
from benchmarks.harness.cache import Dataset
from benchmarks.harness.datasets import GCIDE, dictionary_lines, labels, parts, write_lines
from benchmarks.jobs.ours import total, words

RECORDS = 2_000_000
LARGE_VALUES = 2_000


def _write_pairs(data: Data, rng: Generator, key: Callable[[Any], Any], count: int) -> None:
    """Lines of a key and a serial number, with about ten lines to a key."""
    count = data.scaled(count)
    for path, rows in parts(data.folder, count):
        write_lines(path, key(rng.integers(1 + count // 10, size=len(rows))), rows)


@dataset
def numbers(data: Data, rng: Generator) -> None:
    _write_pairs(data, rng, lambda keys: keys, RECORDS)


@dataset
def few_numbers(data: Data, rng: Generator) -> None:
    _write_pairs(data, rng, lambda keys: keys, LARGE_VALUES)


@dataset
def urls(data: Data, rng: Generator) -> None:
    def url(keys):
        shelves = labels("https://www.example.com/catalogue/departments/", keys % 7)
        return pc.binary_join_element_wise(shelves, labels("?item=", keys), "/products/view")

    _write_pairs(data, rng, url, RECORDS)


@dataset
def non_ascii(data: Data, rng: Generator) -> None:
    stems = pa.array(["größe", "привет", "東京都", "ελπίδα", "🙂🙃"])

    def word(keys):
        return pc.binary_join_element_wise(stems.take(keys % 5), labels("é", keys), "")

    _write_pairs(data, rng, word, RECORDS)


@dataset
def ascending(data: Data, rng: Generator) -> None:
    for path, rows in parts(data.folder, data.scaled(RECORDS)):
        write_lines(path, 10**9 + rows // 10, rows)


@dataset
def dictionary(data: Data, rng: Generator) -> None:
    lines, wanted = cycle(dictionary_lines()), data.scaled(RECORDS)
    with (data.folder / "gcide.txt").open("w", encoding="utf-8") as text:
        while wanted > 0:
            text.write(line := next(lines))
            wanted -= len(line.split())


def pair(make: Callable[[str, int], tuple[Any, Any]]) -> Callable[..., Iterator[Any]]:
    def mapper(offset, line):
        key, number = line.split("\t")
        yield make(key, int(number))

    return mapper


def fold(summarise: Callable[[Iterator[Any]], Any]) -> Callable[..., Iterator[Any]]:
    def reducer(key, values):
        yield str(key), summarise(values)

    return reducer


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    data: Dataset = numbers
    mapper: Callable[..., Iterator[Any]] = field(default=pair(lambda key, n: (key, n)))
    reducer: Callable[..., Iterator[Any]] = field(default=fold(sum))
    options: dict[str, Any] = field(default_factory=dict)
    records: int = RECORDS

    def ours(self, source: Path, output: Path) -> None:
        job = rr.Job(mapper=self.mapper, reducer=self.reducer, **self.options)
        job.run(source, output, runner="ray")

    def spark(self, source: Path, output: Path) -> None:
        from benchmarks.jobs import spark_rdd

        pairs = spark_rdd.lines(source).flatMap(partial(self.mapper, None))
        count, reducer = self.options.get("reducers", spark_rdd.partitions()), self.reducer
        if "combiner" in self.options:
            return spark_rdd.save(pairs.reduceByKey(add, count), output)
        if partitioner := self.options.get("partitioner"):
            groups = pairs.groupByKey(count, lambda key: partitioner(key, count))
        else:
            groups = pairs.groupByKey(count)
        if "sort_values" in self.options:
            groups = groups.mapValues(sorted)
        return spark_rdd.save(groups.flatMap(lambda group: reducer(*group)), output)

    def rows(self) -> Iterator[Row]:
        row = partial(Row, data=self.data, records=self.records)
        name = f"cliff-{self.name}"
        yield row(
            f"{name}-small", f"{self.title}, a quarter", runs={"rayreduce": self.ours}, size=0.25
        )
        runs = {"rayreduce": self.ours, "spark:rdd": self.spark}
        yield row(name, self.title, runs=runs, goals=[Goal(2, "spark:rdd")], optional=["spark:rdd"])


def mixed(key: str) -> str | int | tuple[str, int]:
    number = int(key)
    return (key, number, (key, 0))[number % 3]


REAL_TEXT = Case("text", "Real text, combined", dictionary, words, total, {"combiner": total})

CASES = [
    Case("plain", "Short str keys and int values"),
    *([REAL_TEXT] if GCIDE.exists() else []),
    Case("urls", "Long URLs with a shared prefix", urls),
    Case("non-ascii", "Non-ASCII keys", non_ascii),
    Case("int-keys", "int keys", mapper=pair(lambda key, n: (int(key), n))),
    Case("float-keys", "float keys", mapper=pair(lambda key, n: (int(key) / 7, n))),
    Case("tuple-keys", "tuple keys", mapper=pair(lambda key, n: ((key, len(key)), n))),
    Case("mixed-keys", "Mixed keys", mapper=pair(lambda key, n: (mixed(key), n))),
    Case(
        "tuple-values",
        "tuple values",
        mapper=pair(lambda key, n: (key, (n, key, 0.5))),
        reducer=fold(lambda values: sum(value[0] for value in values)),
    ),
    Case(
        "dict-values",
        "dict values",
        mapper=pair(lambda key, n: (key, {"number": n, "name": key, "weight": 0.5})),
        reducer=fold(lambda values: sum(value["number"] for value in values)),
    ),
    Case(
        "large-values",
        "100 kB values",
        few_numbers,
        pair(lambda key, n: (key, n.to_bytes(4) * 25_000)),
        fold(lambda values: sum(value[-1] for value in values)),
        records=LARGE_VALUES,
    ),
    Case("distinct", "All keys distinct", mapper=pair(lambda key, n: (f"{key}.{n}", n))),
    Case(
        "distinct-combined",
        "All keys distinct, combined",
        mapper=pair(lambda key, n: (f"{key}.{n}", n)),
        reducer=total,
        options={"combiner": total},
    ),
    Case("one-key", "One key", mapper=pair(lambda key, n: ("all", n))),
    Case("sorted", "Sorted input", ascending),
    Case(
        "partitioner",
        "A custom partitioner",
        options={"partitioner": lambda key, reducers: int(key) % reducers},
    ),
    Case(
        "sort-values",
        "sort_values",
        mapper=pair(lambda key, n: (key, n * 7919 % 10007)),
        reducer=fold(lambda values: next(iter(values))),
        options={"sort_values": True},
    ),
    Case("reducers", "400 reducers", options={"reducers": 400}),
]

ROWS = [row for case in CASES for row in case.rows()]
