"""Daft's DataFrames, on its Ray runner.

Python runs in batch functions, in the worker's own process. Row functions are slower, and so is
`use_process=True`.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import daft
from daft import DataType, col
from daft.functions import find, left, to_struct

from benchmarks.jobs.logic import PAGE, REQUEST, count_sessions, spending

TEXT, INTEGER = DataType.string(), DataType.int64()

# Daft's default is 131,072 rows. Fewer suit the jobs that cut lines apart, and more suit the mean.
SMALL_BATCH, LARGE_BATCH = 1 << 14, 1 << 20


def lines(source: Path) -> daft.DataFrame:
    return daft.read_text(f"{source}/*", skip_blank_lines=False)


def each(function: Callable[[Any], Any], column: str, result: DataType) -> daft.Expression:
    """A Python function of each value in a column."""

    @daft.func.batch(return_dtype=result)
    def apply(values):
        return list(map(function, values.to_arrow().to_pylist()))

    return apply(col(column))


def count(table: daft.DataFrame, column: str) -> daft.DataFrame:
    return table.groupby(column).agg(col(column).count().alias("count"))


def save(table: daft.DataFrame, output: Path, delimiter: str = "\t", quote: str = '"') -> None:
    """Daft gives its files random names, so they are renamed in the order of their partitions."""
    written = table.write_csv(output, delimiter=delimiter, quote=quote, header=False)
    for number, path in enumerate(written.to_pydict()["path"]):
        (output / Path(path).name).rename(output / f"part-{number:05}")


@daft.execution_config_ctx(default_morsel_size=SMALL_BATCH)
def wordcount(source: Path, output: Path) -> None:
    words = lines(source).select(col("text").split(" ").alias("word")).explode("word")
    save(count(words, "word"), output)


@daft.execution_config_ctx(default_morsel_size=SMALL_BATCH)
def sessions(source: Path, output: Path) -> None:
    schema = {"user": TEXT, "time": INTEGER, "page": TEXT}
    events = daft.read_csv(
        f"{source}/*", infer_schema=False, schema=schema, has_headers=False, delimiter="\t"
    )
    users = events.groupby("user").agg(col("time").list_agg())
    save(users.select("user", each(count_sessions, "time", INTEGER)), output)


def json_lines(source: Path, output: Path) -> None:
    schema = {"user": TEXT, "product": TEXT, "quantity": INTEGER, "cents": INTEGER}
    events = daft.read_json(f"{source}/*", infer_schema=False, schema=schema)
    bought = to_struct(col("product"), col("quantity"), col("cents")).alias("bought")
    users = events.select("user", bought).groupby("user").agg(col("bought").list_agg())
    save(users.select("user", each(spending, "bought", TEXT)), output)


@daft.execution_config_ctx(default_morsel_size=SMALL_BATCH)
def gzip_logs(source: Path, output: Path) -> None:
    """Python's `re` is more than twice as fast here as Daft's own `regexp_extract`."""

    @daft.func.batch(return_dtype=TEXT)
    def page(texts):
        return [request and request[PAGE] for request in map(REQUEST.match, texts.to_pylist())]

    pages = lines(source).select(page(col("text")).alias("page"))
    save(count(pages, "page").drop_null("page"), output)


@daft.execution_config_ctx(default_morsel_size=LARGE_BATCH)
def mean(source: Path, output: Path) -> None:
    save(daft.read_parquet(f"{source}/*").groupby("sensor").agg(col("reading").mean()), output)


def sort(source: Path, output: Path) -> None:
    """Whole lines sort faster than two columns. With a tab as delimiter they would be quoted."""
    save(lines(source).sort("text"), output, delimiter=",")


@daft.execution_config_ctx(default_morsel_size=SMALL_BATCH)
def by_client(source: Path, output: Path) -> None:
    """Grouping is several times faster than a sort. No line has the quote, so none is quoted."""
    logs = lines(source).with_column("client", left(col("text"), find(col("text"), " ")))
    clients = logs.groupby("client").agg(col("text").list_agg())
    save(clients.select("text").explode("text"), output, quote="\a")
