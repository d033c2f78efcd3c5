"""A reader's batches stay small when large rows come among many small ones."""

import sqlite3
from contextlib import closing

import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rayreduce as rr

from .helpers import largest_batch

MEMORY, UNLIMITED = 16 << 20, 1 << 40


def texts(sizes):
    """The small ones differ, so that a dictionary has many entries."""
    return pa.array("x" * size or str(number) for number, size in enumerate(sizes))


def lists(sizes):
    return pa.array([[0] * (size // 8) for size in sizes], pa.list_(pa.int64()))


def lists_of_text(sizes):
    return pa.array([["x" * 1000] * (size // 1000) for size in sizes], pa.list_(pa.string()))


def after_a_map(sizes):
    maps = pa.array([[(1, 2)]] * len(sizes), pa.map_(pa.int64(), pa.int64()))
    return pa.StructArray.from_arrays([maps, texts(sizes)], ["map", "text"])


def parquet(path, table):
    pq.write_table(table, path)
    return rr.ParquetInput(), path


def orc(codec):
    def write(path, table):
        pyarrow.orc.write_table(table, path, compression=codec)
        return rr.OrcInput(), path

    return write


def sqlite(path, table):
    path.unlink(missing_ok=True)
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE t (x)")
        database.executemany("INSERT INTO t VALUES (?)", zip(table["x"].to_pylist()))
    return rr.SqlInput("SELECT * FROM t"), f"sqlite:///{path}"


CASES = {
    "parquet dictionary": (parquet, texts),
    "parquet lists": (parquet, lists),
    "parquet lists of text": (parquet, lists_of_text),
    "orc lists": (orc("zstd"), lists),
    "orc struct": (orc("zstd"), after_a_map),
    **{f"orc {codec}": (orc(codec), texts) for codec in ("uncompressed", "zlib", "snappy", "lz4")},
    "sqlite": (sqlite, texts),
}


def largest(case, folder, sizes, memory):
    write, make = CASES[case]
    cells = make(sizes)
    return largest_batch(*write(folder / "table", pa.table({"x": cells})), cells, memory)


@pytest.mark.long
@pytest.mark.parametrize("case", CASES)
@settings(max_examples=3)
@given(st.integers(2000, 12_000), st.integers(200_000, 500_000), st.integers(0, 3))
def test_a_batch_is_small_whatever_came_before_it(case, tmp_path, before, size, gap):
    sizes = [0] * before + [size, *[0] * gap] * (12_000_000 // size) + [0] * 2000
    assert largest(case, tmp_path, sizes, MEMORY) < MEMORY // 4


@pytest.mark.long
@pytest.mark.parametrize("case", ["parquet lists", "orc lists", "orc snappy"])
def test_the_measure_shows_a_reader_that_has_no_limit(case, tmp_path):
    sizes = [0] * 2000 + [200_000] * 60 + [0] * 2000
    assert largest(case, tmp_path, sizes, UNLIMITED) > MEMORY // 4
