"""Each reader and writer in a map-only job, beside its library on a warm pool of processes.

A reader's job counts the records and writes none. A writer's job copies from Arrow files. The
fastest formats get more data, so that a job's fixed cost, which `tiny` measures, is not the result.
"""

import csv
import gzip
import io
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.json
import pyarrow.orc
import pyarrow.parquet as pq
from numpy.random import Generator

import rayreduce as rr
from benchmarks.harness import CORES, Data, Figure, Goal, Probe, Row, dataset, datasets
from benchmarks.harness.cache import Dataset
from benchmarks.harness.datasets import labels, parts
from benchmarks.jobs.ours import total, words

ORDERS = 8_000_000
PAGES = 40_000
SMALL_FILES = 10_000
SCHEMA = pa.schema(
    {"id": pa.int64(), "customer": pa.string(), "price": pa.float64(), "note": pa.string()}
)
AVRO_SCHEMA = {
    "type": "record",
    "name": "Order",
    "fields": [
        {"name": name, "type": ["null", kind]}
        for name, kind in zip(SCHEMA.names, ["long", "string", "double", "string"], strict=True)
    ],
}
WITHIN = [Goal(1 / 1.5, "library")]


def _orders(data: Data, rng: Generator, suffix: str = "") -> Iterator[tuple[Path, pa.Table]]:
    notes = pa.array(["left at the door", "gift, wrap it", 'the 12" one', "ring twice", "none"])
    for path, ids in parts(data.folder, data.scaled(ORDERS), suffix):
        customers = labels("customer-", rng.integers(500_000, size=len(ids)))
        prices = rng.gamma(2, 20, len(ids)).round(2)
        chosen = notes.take(rng.choice(5, len(ids), p=[0.4, 0.05, 0.01, 0.14, 0.4]))
        yield path, pa.table([ids, customers, prices, chosen], SCHEMA.names).cast(SCHEMA)


def _rows(table: pa.Table) -> Iterator[rr.Batch]:
    return map(rr.Batch.of_table, table.to_batches(20_000))


def _pairs(table: pa.Table) -> Iterator[rr.Batch]:
    return (rr.Batch(rows["id"], rows["customer"]) for rows in table.to_batches(50_000))


def _fixed_pairs(table: pa.Table) -> Iterator[rr.Batch]:
    for rows in table.to_batches(10_000):
        ids = pc.ascii_lpad(rows["id"].cast(pa.large_string()), 10, "0")
        notes = pc.ascii_rpad(rows["note"].cast(pa.large_string()), 90)
        yield rr.Batch(ids.view(pa.large_binary()), notes.view(pa.large_binary()))


def _saved(name: str, format: Any, batches: Callable[..., Iterable[rr.Batch]] = _rows) -> Dataset:
    def write(data: Data, rng: Generator) -> None:
        for path, table in _orders(data, rng):
            with closing(format().writer(str(path.parent), path.name)) as writer:
                for batch in batches(table):
                    writer.write(batch)

    write.__name__ = f"orders_{name}"
    return dataset(write)


csv_files = _saved("csv", rr.CsvOutput)
gzip_files = _saved("gzip", partial(rr.CsvOutput, compression="gzip"))
json_files = _saved("json", rr.JsonLinesOutput)
parquet_files = _saved("parquet", rr.ParquetOutput)
orc_files = _saved("orc", rr.OrcOutput)
avro_files = _saved("avro", rr.AvroOutput)
row_files = _saved("rows", rr.RecordOutput)
pair_files = _saved("pairs", rr.RecordOutput, _pairs)
fixed_files = _saved("fixed", rr.RecordOutput, _fixed_pairs)
sequence_files = _saved("sequence", rr.SequenceFileOutput, _pairs)


@dataset
def orders_database(data: Data, rng: Generator) -> None:
    with closing(sqlite3.connect(data.folder / "shop.db")) as database, database:
        database.execute("CREATE TABLE orders (id INTEGER PRIMARY KEY, customer, price, note)")
        for _, table in _orders(data, rng):
            rows = zip(*table.to_pydict().values(), strict=True)
            database.executemany("INSERT INTO orders VALUES (?, ?, ?, ?)", rows)


@dataset
def crawl(data: Data, rng: Generator) -> None:
    """Pages of 3,000 words, each gzipped by itself, as Common Crawl's are."""
    from warcio import StatusAndHeaders, WARCWriter

    for path, ids in parts(data.folder, data.scaled(PAGES), ".warc.gz"):
        with path.open("wb") as file:
            writer = WARCWriter(file)
            for number, text in zip(ids, datasets.sentences(rng, len(ids), 3000), strict=True):
                record = writer.create_warc_record(
                    f"http://example.com/{number}",
                    "response",
                    io.BytesIO(text.as_buffer()),
                    http_headers=StatusAndHeaders("200 OK", [("Server", "any")], "HTTP/1.1"),
                )
                writer.write_record(record)


@dataset
def small_files(data: Data, rng: Generator) -> None:
    """The same lines as many files of about 2 kB, and as one."""
    count = data.scaled(SMALL_FILES)
    datasets.write_lines(one := data.folder / "one.txt", datasets.sentences(rng, 25 * count, 12))
    lines = one.read_bytes().splitlines(keepends=True)
    (many := data.folder / "many").mkdir()
    for number in range(count):
        (many / f"{number:05}.txt").write_bytes(b"".join(lines[25 * number : 25 * number + 25]))


@cache
def _pool() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(CORES, get_context("spawn"))


def _files(source: Path) -> list[Path]:
    return sorted(source.iterdir())


# Reading


def ignore_record(key, value):
    return None


@rr.batch
def ignore_batch(rows):
    return None


def _our_read(format, mapper, source: Path, output: Path) -> None:
    location = f"sqlite:///{source}/shop.db" if isinstance(format, rr.SqlInput) else source
    job = rr.Job(input_format=format, mapper=mapper, reducers=0)
    result = job.run(location, output.with_name("nothing"), runner="ray")
    output.write_text(str(result.counters["task"]["map_input_records"]))


def _library_read(count, source: Path, output: Path) -> None:
    shares = _files(source)
    if count is sql_records:
        shares = [(shares[0], share) for share in range(CORES)]
    output.write_text(str(sum(_pool().map(count, shares))))


def _each(records: Iterable[Any]) -> int:
    """Call the mapper on each record, as a job must."""
    count = 0
    for count, record in enumerate(records, 1):
        ignore_record(count, record)
    return count


def text_records(path):
    with gzip.open(path, "rt") if path.suffix == ".gz" else path.open() as file:
        return _each(line.rstrip("\n") for line in file)


def text_batches(path):
    options = pa.csv.ReadOptions(use_threads=False, column_names=["line"])
    return sum(
        map(
            len,
            pa.csv.open_csv(path, options, pa.csv.ParseOptions(delimiter="\1", quote_char=False)),
        )
    )


def csv_records(path):
    with path.open(newline="") as file:
        return _each(csv.DictReader(file))


def csv_batches(path):
    options = (
        pa.csv.ReadOptions(use_threads=False),
        pa.csv.ParseOptions(newlines_in_values=True),
        pa.csv.ConvertOptions(column_types=SCHEMA),
    )
    return sum(map(len, pa.csv.open_csv(path, *options)))


def json_records(path):
    import msgspec

    with path.open("rb") as file:
        return _each(map(msgspec.json.Decoder().decode, file))


def json_batches(path):
    return sum(map(len, pa.json.open_json(path, pa.json.ReadOptions(use_threads=False))))


def parquet_records(path):
    batches = pq.ParquetFile(path).iter_batches(8192, use_threads=False)
    return _each(row for batch in batches for row in batch.to_pylist())


def parquet_batches(path):
    return sum(map(len, pq.ParquetFile(path).iter_batches(use_threads=False)))


def orc_records(path):
    batches = pa.orc.ORCFile(path).iter_batches(8192)
    return _each(row for batch in batches for row in batch.to_pylist())


def orc_batches(path):
    return sum(map(len, pa.orc.ORCFile(path).iter_batches()))


def avro_records(path):
    import fastavro

    with path.open("rb") as file:
        return _each(fastavro.reader(file))


def avro_batches(path):
    import fastavro

    with path.open("rb") as file:
        blocks = fastavro.block_reader(file)
        return sum(len(pa.array(list(block), pa.struct(SCHEMA))) for block in blocks)


def warc_records(path):
    from warcio import ArchiveIterator

    with path.open("rb") as file:
        return _each(record.content_stream().read() for record in ArchiveIterator(file))


def fixed_batches(path):
    count = 0
    with path.open("rb") as file:
        while len(rows := np.fromfile(file, np.uint8, 1_000_000).reshape(-1, 100)):
            keys, _ = rows[:, :10].copy(), rows[:, 10:].copy()
            count += len(keys)
    return count


def whole_records(path):
    return _each([path.read_bytes()])


def sql_records(share):
    import sqlalchemy

    path, number = share
    with sqlalchemy.create_engine(f"sqlite:///{path}").connect() as connection:
        step = connection.scalar(sqlalchemy.text("SELECT MAX(id) FROM orders")) // CORES + 1
        query = sqlalchemy.text("SELECT * FROM orders WHERE id >= :low AND id < :low + :step")
        result = connection.execute(query, {"low": number * step, "step": step})
        names = list(result.keys())
        return _each(dict(zip(names, row, strict=False)) for row in result.yield_per(4096))


def reading(name: str, title: str, data: Dataset, format, count=None, size: float = 1) -> Row:
    mapper = ignore_record if name.endswith("records") else ignore_batch
    runs = {"rayreduce": partial(_our_read, format, mapper)}
    runs |= {"library": partial(_library_read, count)} if count else {}
    return Row(f"read-{name}", f"Read {title}", data, runs, WITHIN if count else (), size=size)


# Writing


def _our_write(format, source: Path, output: Path) -> None:
    job = rr.Job(input_format=rr.RecordInput(), output_format=format, reducers=0)
    job.run(source, output, runner="ray")


def _library_write(write, source: Path, output: Path) -> None:
    output.mkdir()
    list(_pool().map(partial(_copy, write, output), _files(source)))


def _copy(write, output: Path, path: Path) -> None:
    format = rr.RecordInput()
    write((b for split in format.find(str(path)) for b in format.reader(split)), output / path.name)


def _tables(batches: Iterable[rr.Batch]) -> Iterator[pa.RecordBatch]:
    return (pa.RecordBatch.from_struct_array(batch.values) for batch in batches)


def write_text(batches, path, codec=None):
    options = pa.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    with gzip.open(f"{path}.gz", "wb", 6) if codec else pa.OSFile(str(path), "wb") as file:
        for batch in batches:
            pa.csv.write_csv(pa.table([batch.keys, batch.values], ["key", "value"]), file, options)


def write_csv(batches, path):
    with pa.csv.CSVWriter(path, SCHEMA) as writer:
        for rows in _tables(batches):
            writer.write(rows)


def write_json(batches, path):
    import msgspec

    with path.open("wb") as file:
        for rows in _tables(batches):
            file.write(msgspec.json.Encoder().encode_lines(rows.to_pylist()))


def write_parquet(batches, path):
    pq.write_table(pa.Table.from_batches(_tables(batches)), path)


def write_orc(batches, path):
    pa.orc.write_table(pa.Table.from_batches(_tables(batches)), path, compression="snappy")


def write_avro(batches, path):
    import fastavro

    with path.open("wb") as file:
        rows = (row for table in _tables(batches) for row in table.to_pylist())
        fastavro.writer(file, AVRO_SCHEMA, rows, "snappy")


def write_fixed(batches, path):
    with path.open("wb") as file:
        for batch in batches:
            sides = (pc.cast(batch.keys, pa.binary(10)), pc.cast(batch.values, pa.binary(90)))
            rows = [np.frombuffer(side.buffers()[1], np.uint8) for side in sides]
            np.hstack([each.reshape(len(batch), -1) for each in rows]).tofile(file)


def write_arrow(batches, path):
    with pa.ipc.new_stream(path, SCHEMA) as writer:
        for rows in _tables(batches):
            writer.write(rows)


def _read_back(format, output: Path) -> tuple[int, int]:
    """The number of records, and the sum of their ids."""
    count = ids = 0
    for split in format.find(str(output)):
        for batch in format.batch_reader(split):
            column = batch.values.field("id") if batch.keys.null_count else batch.keys
            count, ids = count + len(batch), ids + pc.sum(column.cast(pa.int64())).as_py()
    return count, ids


def writing(name: str, title: str, data: Dataset, format, write=None, size: float = 1) -> Row:
    runs = {"rayreduce": partial(_our_write, format)}
    runs |= {"library": partial(_library_write, write)} if write else {}
    return Row(
        f"write-{name}",
        f"Write {title}",
        data,
        runs,
        WITHIN if write else (),
        partial(_read_back, format.input_format()),
        unchecked=["library"] if write is write_arrow else (),
        size=size,
    )


def many_files(data: Data, scratch: Path) -> Iterator[Figure]:
    job, seconds = rr.Job(mapper=words, combiner=total, reducer=total), {}
    for name in ("one.txt", "many") * 2:  # the second round counts
        source, began = small_files(data) / name, time.perf_counter()
        job.run(source, scratch / "output", runner="ray")
        seconds[name] = time.perf_counter() - began
        shutil.rmtree(scratch / "output")
    yield Figure("in one file", seconds["one.txt"], "s")
    yield Figure("more in 10,000 files", seconds["many"] - seconds["one.txt"], "s", at_most=3)


_TEXT, _SQL = rr.TextInput(), rr.SqlInput("SELECT * FROM orders", "id")
_GZIP, _FIXED = rr.TextOutput(compression="gzip"), rr.FixedLengthInput(100, 10)

ROWS = [
    reading("text-records", "text as records", datasets.records, _TEXT, text_records),
    reading("text", "text as batches", datasets.records, _TEXT, text_batches),
    reading("gzip", "gzipped text as batches", gzip_files, _TEXT, text_batches),
    reading("csv-records", "CSV as records", csv_files, rr.CsvInput(), csv_records, 0.5),
    reading("csv", "CSV as batches", csv_files, rr.CsvInput(SCHEMA), csv_batches, 4),
    reading("json-records", "JSON as records", json_files, rr.JsonLinesInput(), json_records, 0.5),
    reading("json", "JSON as batches", json_files, rr.JsonLinesInput(), json_batches, 0.5),
    reading(
        "parquet-records",
        "Parquet as records",
        parquet_files,
        rr.ParquetInput(),
        parquet_records,
        0.5,
    ),
    reading("parquet", "Parquet as batches", datasets.readings, rr.ParquetInput(), parquet_batches),
    reading("orc-records", "ORC as records", orc_files, rr.OrcInput(), orc_records, 0.5),
    reading("orc", "ORC as batches", orc_files, rr.OrcInput(), orc_batches, 4),
    reading("avro-records", "Avro as records", avro_files, rr.AvroInput(), avro_records, 0.25),
    reading("avro", "Avro as batches", avro_files, rr.AvroInput(), avro_batches, 0.25),
    reading("warc-records", "gzipped WARC as records", crawl, rr.WarcInput(), warc_records),
    reading("fixed", "fixed lengths as batches", datasets.records, _FIXED, fixed_batches),
    reading("whole-records", "whole files", datasets.records, rr.WholeFileInput(), whole_records),
    reading("sql-records", "SQLite as records", orders_database, _SQL, sql_records, 0.25),
    reading("record-files", "record files as batches", row_files, rr.RecordInput()),
    reading("sequence", "SequenceFiles as batches", sequence_files, rr.SequenceFileInput()),
    writing("text", "text", pair_files, rr.TextOutput(), write_text, 4),
    writing("gzip", "gzipped text", pair_files, _GZIP, partial(write_text, codec="gzip"), 0.25),
    writing("csv", "CSV", row_files, rr.CsvOutput(), write_csv),
    writing("json", "JSON", row_files, rr.JsonLinesOutput(), write_json),
    writing("parquet", "Parquet", row_files, rr.ParquetOutput(), write_parquet),
    writing("orc", "ORC", row_files, rr.OrcOutput(), write_orc),
    writing("avro", "Avro", row_files, rr.AvroOutput(), write_avro, 0.25),
    writing("fixed", "fixed lengths", fixed_files, rr.FixedLengthOutput(100, 10), write_fixed),
    writing("records", "record files", row_files, rr.RecordOutput(), write_arrow, 4),
    writing("sequence", "SequenceFiles", pair_files, rr.SequenceFileOutput()),
    Probe("small-files", "A word count of many small files", many_files, "rayreduce"),
]
