"""Ray Data, in Arrow throughout. Its CSV reader is far faster than `read_text`."""

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import ray.data
from pyarrow import csv


def read(source: Path, *columns: str) -> ray.data.Dataset:
    return ray.data.read_csv(
        str(source),
        file_extensions=None,
        read_options=csv.ReadOptions(column_names=columns, block_size=16 << 20),
        parse_options=csv.ParseOptions(delimiter="\t", quote_char=False),
        convert_options=csv.ConvertOptions(column_types=dict.fromkeys(columns, pa.string())),
    )


def save(table: ray.data.Dataset, output: Path) -> None:
    def plain():
        options = csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
        return {"write_options": options}

    table.write_csv(str(output), arrow_csv_args_fn=plain)


def wordcount(source: Path, output: Path) -> None:
    def count(lines):
        counts = pc.value_counts(pc.list_flatten(pc.ascii_split_whitespace(lines["line"])))
        return pa.table(counts.flatten(), names=["word", "count"])

    counts = read(source, "line").map_batches(count, batch_format="pyarrow", batch_size=None)
    save(counts.groupby("word").sum("count"), output)


def mean(source: Path, output: Path) -> None:
    save(ray.data.read_parquet(str(source)).groupby("sensor").mean("reading"), output)


def sort(source: Path, output: Path) -> None:
    table = read(source, "key", "payload").sort("key")
    table.context.execution_options.preserve_order = True  # or the files' names are not in order
    save(table, output)
