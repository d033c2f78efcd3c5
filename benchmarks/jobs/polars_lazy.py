"""Polars' lazy frames, which run on one machine and run no Python."""

from pathlib import Path

import polars as pl


def read(source: Path, *columns: str) -> pl.LazyFrame:
    schema = dict.fromkeys(columns, pl.String)
    return pl.scan_csv(
        source / "*", has_header=False, separator="\t", quote_char=None, schema=schema
    )


def save(table: pl.LazyFrame, output: Path) -> None:
    table.sink_csv(output, include_header=False, separator="\t", quote_style="never")


def wordcount(source: Path, output: Path) -> None:
    words = read(source, "line").select(word=pl.col("line").str.split(" ")).explode("word")
    save(words.group_by("word").len(), output)


def mean(source: Path, output: Path) -> None:
    save(pl.scan_parquet(source / "*").group_by("sensor").agg(pl.mean("reading")), output)


def sort(source: Path, output: Path) -> None:
    save(read(source, "key", "payload").sort("key"), output)
