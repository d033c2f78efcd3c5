"""Runs one job in this process, and prints how many MiB its peak memory grew by.

The argument is JSON: names from the tables below, `memory` in MiB, and `stretches`, each a number
of records and their size.
"""

import gzip
import json
import re
import sqlite3
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq

import rayreduce as rr


def texts(stretches, distinct=True):
    for count, size in stretches:
        for number in range(count):
            yield str(number * distinct).ljust(size, "x")


def lines(template, header="", opener=open):
    def write(path, stretches):
        with opener(path, "wt") as file:
            file.write(header)
            file.writelines(template % text for text in texts(stretches))

    return write


def parquet(distinct=True, kind=None, groups=False):
    def write(path, stretches):
        columns = [pa.array(texts([each], distinct), pa.string()) for each in stretches]
        table = pa.table({"text": pa.concat_arrays(columns).cast(kind or pa.string())})
        with pq.ParquetWriter(path, table.schema, write_batch_size=1) as writer:
            for column in columns if groups else [table]:
                writer.write_table(table[: len(column)])
                table = table[len(column) :]

    return write


def orc(path, stretches):
    table = pa.table({"text": pa.array(texts(stretches), pa.string())})
    pyarrow.orc.write_table(table, path, compression="zstd")


def sqlite(path, stretches):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE t (text)")
        database.executemany("INSERT INTO t VALUES (?)", zip(texts(stretches)))


def stored_by(format):
    def write(path, stretches):
        with closing(format.open(str(path))) as writer:
            for each in stretches:
                writer.write(rr.Batch.of([0] * each[0], list(texts([each]))))

    return write


def plan(path, stretches):
    path.write_text(json.dumps(stretches))


class PlannedInput(rr.FileInputFormat):
    def read(self, file, split):
        return ((None, (0, (text,))) for text in texts(json.load(file)))


def text_of(value):
    return value["text"] if type(value) is dict else value[1][0] if type(value) is tuple else value


READERS = {
    "own": (PlannedInput(), plan),
    "text": (rr.TextInput(), lines("%s\n")),
    "text.gz": (rr.TextInput(), lines("%s\r\n", opener=partial(gzip.open, compresslevel=1))),
    "csv": (rr.CsvInput(), lines('"%s"\n', "text\n")),
    "json": (rr.JsonLinesInput(), lines('{"text": "%s"}\n')),
    "json table": (rr.JsonLinesInput({"text": str}), lines('{"text": "%s"}\n')),
    "parquet": (rr.ParquetInput(), parquet()),
    "parquet groups": (rr.ParquetInput(), parquet(groups=True)),
    "parquet repeats": (rr.ParquetInput(), parquet(distinct=False)),
    "parquet categories": (
        rr.ParquetInput(),
        parquet(distinct=False, kind=pa.dictionary(pa.int32(), pa.string())),
    ),
    "orc": (rr.OrcInput(), orc),
    "records": (rr.RecordInput(), stored_by(rr.RecordOutput())),
    "sequence": (rr.SequenceFileInput(), stored_by(rr.SequenceFileOutput())),
    "sqlite": (rr.SqlInput("SELECT * FROM t"), sqlite),
}


def fields(text):
    return {f"f{n}": n for n in range(1 if len(text) < 100 else 500)}


SHAPES = {  # what the mapper makes of a text and its number
    "length": lambda n, text: (n % 7, len(text)),
    "value": lambda n, text: (n % 7, text),
    "key": lambda n, text: (text, n),
    "counted key": lambda n, text: (text, 1),
    "tuple key": lambda n, text: ((n, (text,)), 0.5),
    "counted tuple key": lambda n, text: ((text, n), 1),
    "nested value": lambda n, text: (n, (1, ("t", text))),
    "list": lambda n, text: (n, [text]),
    "vector": lambda n, text: (n, (0.5,) * (len(text) // 8 + 1)),
    "int": lambda n, text: (n, 1 << 8 * len(text)),
    "matrix": lambda n, text: (n, n if len(text) < 100 else ((0.5,) * 32,) * 32),
    "rare tuple": lambda n, text: (n, None if len(text) < 100 else ((0.5,) * 16,) * 16),
    "fields": lambda n, text: (None, fields(text)),
    "inner fields": lambda n, text: (None, {"inner": fields(text)}),
}

WRITERS = {
    "text": rr.TextOutput(),
    "csv": rr.CsvOutput(),
    "json": rr.JsonLinesOutput(),
    "parquet": rr.ParquetOutput(),
    "records": rr.RecordOutput(),
    "sequence": rr.SequenceFileOutput(compression="lz4"),
    "folders": rr.TextOutput(directory=lambda key, value: key),
}


def run(name, stretches, reader, shape, writer, memory, reducers):
    format, _ = READERS[reader]
    numbers = iter(range(1 << 62))
    job = rr.Job(
        lambda _, value: [SHAPES[shape](next(numbers), text_of(value))],
        input_format=format,
        output_format=WRITERS[writer],
        reducers=reducers,
        task_memory=memory << 20,
        split_size="1GiB",
    )
    source = f"sqlite:///{name}-{reader}" if reader == "sqlite" else f"{name}-{reader}"
    counters = job.run(source, f"{name}-{memory}", runner="inline").counters["task"]
    written = counters["reduce_output_records" if reducers else "map_output_records"]
    assert written == sum(count for count, _ in stretches)


def peak():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) >> 10


WARM_UP = [(3, 1), (2, 100)]  # which loads the libraries


def write_input(folder, reader, stretches):
    for name, some in ("warm", WARM_UP), ("real", stretches):
        READERS[reader][1](folder / f"{name}-{reader}", some)


if __name__ == "__main__":
    case = json.loads(sys.argv[1])
    run("warm", **case | {"stretches": WARM_UP})
    before = peak()
    run("real", **case)
    print(peak() - before)
