"""Rows that pass through a job keep their values and their types."""

import json
import re
import subprocess
import sys
from datetime import date, datetime, time, timedelta
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import values, write, write_lines
from hypothesis import given, settings
from hypothesis import strategies as st

import rayreduce as rr
from rayreduce.formats.json_lines import objects as json_lines

from .helpers import WHOLE, items

NANOS = 1_700_000_000_000_000_123
COLUMNS = {
    "int16": pa.array([1, None], pa.int16()),
    "uint64": pa.array([2**64 - 1, 0], pa.uint64()),
    "float32": pa.array([0.1, float("inf")], pa.float32()),
    "decimal": pa.array([Decimal("1.50"), None], pa.decimal128(5, 2)),
    "wide decimal": pa.array([Decimal(10**50), None], pa.decimal256(60, 2)),
    "ms": pa.array([1, 2], pa.timestamp("ms", "Europe/Paris")),
    "ns": pa.array([NANOS, 1000], pa.timestamp("ns")),
    "span": pa.array([1001, None], pa.duration("ns")),
    "clock": pa.array([time(1, 2), None], pa.time32("ms")),
    "hash": pa.array([b"ab", None], pa.binary(2)),
    "vector": pa.array([[0.1, 2], [3, 4]], pa.list_(pa.float32(), 2)),
    "list": pa.array([[1], []], pa.list_(pa.int8())),
    "map": pa.array([[("a", 1), ("a", 2)], []], pa.map_(pa.string(), pa.int32())),
    "texts": pa.array([[("a", "b")], None], pa.map_(pa.string(), pa.string())),
    "deep": pa.array(
        [[{"m": [(1, 0.5)]}], None], pa.list_(pa.struct([("m", pa.map_(pa.int8(), pa.float32()))]))
    ),
    "never set": pa.array([None, None], pa.string()),
}


def passing(**settings):
    defaults = {"input_format": rr.ParquetInput(), "output_format": rr.ParquetOutput()}
    return rr.Job(**{"mapper": lambda _, row: [(None, row)], **defaults, **settings})


@pytest.mark.parametrize(
    "job",
    [
        passing(reducers=0),
        passing(reducers=3),
        passing(output_format=rr.ParquetOutput(schema=pa.table(COLUMNS).schema)),
        rr.Pipeline(passing(), passing()),
    ],
    ids=["map-only", "shuffled", "with a schema", "a pipeline"],
)
def test_every_type_of_column(tmp_path, job):
    pq.write_table(pa.table(COLUMNS), source := tmp_path / "in")
    job.run(source, tmp_path / "out", runner="inline")
    assert pq.read_table(tmp_path / "out").equals(pq.read_table(source))


def test_a_value_that_outgrows_its_columns_type_is_not_made_to_fit(tmp_path):
    table = pa.table(
        {"n": pa.array([1, 2], pa.int8()), "x": pa.array([1, 2], pa.float32()), "age": [None, "7"]}
    )
    pq.write_table(table, source := tmp_path / "in", row_group_size=1)

    def mapper(_, row):
        yield None, {"n": row["n"] * 100, "x": row["x"] / 20, "age": row["age"] and int(row["age"])}

    result = passing(mapper=mapper, reducers=0, split_size=100).run(
        source, tmp_path / "out", runner="inline"
    )
    assert result.counters["job"]["maps"] == 2
    assert result.to_arrow().equals(pa.table({"n": [100, 200], "x": [0.05, 0.1], "age": [None, 7]}))


FAR, NEAR = datetime(9999, 12, 31), datetime(2024, 1, 1)


@pytest.mark.parametrize("reducers", [0, 1])
@pytest.mark.parametrize(
    ("kind", "cells"),
    [
        (pa.timestamp("ns"), [NEAR, FAR, NEAR]),
        (pa.struct([("until", pa.timestamp("ns"))]), [{"until": NEAR}, {"until": FAR}]),
        (pa.duration("ns"), [FAR - NEAR, timedelta(1)]),
        (pa.map_(pa.string(), pa.int8()), [[], ["a"], []]),
        (pa.uint64(), [2**63 + 5, -1]),
        (pa.float32(), [0.5, 2**24 + 1]),
        (pa.decimal32(5, 2), [Decimal("1.5"), 10**9, Decimal("0.125")]),
        (pa.binary(2), [b"ab", b"abc"]),
        (pa.list_(pa.int8(), 2), [[1, 2], [1000]]),
    ],
    ids=str,
)
def test_a_type_that_fits_some_parts_does_not_shut_out_the_others(tmp_path, kind, cells, reducers):
    table = pa.table({"n": range(len(cells)), "x": pa.nulls(len(cells), kind)})
    pq.write_table(table, source := tmp_path / "in", row_group_size=1)
    job = passing(
        mapper=lambda _, row: [(row["n"], {"x": cells[row["n"]]})], reducers=reducers, split_size=50
    )
    result = job.run(source, tmp_path / "out", runner="inline")
    assert result.counters["job"]["maps"] == len(cells)
    assert result.to_arrow()["x"].to_pylist() == cells


def test_a_pipelines_input_may_go_once_the_first_stage_has_read_it(tmp_path):
    pq.write_table(table := pa.table({"n": pa.array([1], pa.int8())}), source := tmp_path / "in")
    second = passing(mapper=lambda _, row: source.unlink(missing_ok=True) or [(None, row)])
    rr.Pipeline(passing(), second, passing()).run(source, tmp_path / "out", runner="inline")
    assert pq.read_table(tmp_path / "out").equals(table)


def test_numpy_keeps_its_types(tmp_path):
    row = {
        "n": np.int16(1),
        "v": np.ones(2, np.float32),
        "m": np.ones((1, 1), np.uint8),
        "t": np.datetime64(NANOS, "ns"),
    }
    job = rr.Job(lambda *_: [(None, row)], output_format=rr.ParquetOutput())
    table = job.run(write(tmp_path / "in", "x"), tmp_path / "out").to_arrow()
    lists = [pa.list_(pa.float32()), pa.list_(pa.list_(pa.uint8()))]
    assert table.schema.types == [pa.int16(), *lists, pa.timestamp("ns")]
    assert table["t"][0].value == NANOS


def int96(path, column):
    pq.write_table(
        pa.table({"t": column}), path, use_deprecated_int96_timestamps=True, store_schema=False
    )
    return [row["t"] for row in values(path, rr.ParquetInput())]


def test_int96_times_keep_their_range_and_their_digits(tmp_path):
    far = [datetime(9999, 12, 31), datetime(1, 1, 1), None]
    assert int96(tmp_path / "far", far) == far
    assert int96(tmp_path / "nested", [far]) == [far]
    assert int96(tmp_path / "fine", pa.array([NANOS, -1], pa.timestamp("ns"))) == [
        pd.Timestamp(NANOS),
        pd.Timestamp(-1),
    ]


@pytest.mark.parametrize(
    "column",
    [pa.array([0, 3_000_000, 1], pa.date32()), pa.array([0, 1, 1000], pa.time64("ns"))],
    ids=["a far date", "a fine time"],
)
@pytest.mark.parametrize("name", ["c", "0"])
def test_a_cell_with_no_python_value_is_a_bad_record(tmp_path, column, name):
    pq.write_table(pa.table({name: column}), source := tmp_path / "in")
    with pytest.raises(rr.JobFailed, match=r"offset 1: A value has no Python form"):
        values(source, rr.ParquetInput())
    assert values(source, rr.ParquetInput(), max_bad_records=1) == [
        {name: column[n].as_py()} for n in (0, 2)
    ]


def typed_rows(source, size):
    found = items(rr.JsonLinesInput(), source, size, batches=True)
    return [(str(batch.values.type), str(row)) for batch in found for _, row in batch]


cells = st.sampled_from([1, 0.5, 2**63, -1, "a", None, [], [1], [0.5], {"x": 1}, {"y": None}])


@settings(max_examples=40)
@given(
    st.lists(st.dictionaries(st.sampled_from("abc"), cells, min_size=1), max_size=30),
    st.integers(5, 150),
)
def test_the_types_of_json_batches_do_not_depend_on_the_split_size(tmp_path, rows, size):
    source = write_lines(tmp_path / "in", map(json.dumps, rows))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_lines, "_SAMPLE", 30), patch.setattr(json_lines, "_BLOCK", 100)
        assert typed_rows(source, size) == typed_rows(source, WHOLE)


def test_nor_do_they_in_a_large_file(tmp_path):
    odd = {20_000: {"v": 0.5}, 150_000: {"v": 1, "late": True}}
    source = write_lines(
        tmp_path / "in", (json.dumps(odd.get(n, {"v": n})) for n in range(200_000))
    )
    assert typed_rows(source, 700_000) == typed_rows(source, 1 << 20) == typed_rows(source, WHOLE)


def test_a_large_json_integer_leaves_its_neighbours_numbers(tmp_path):
    text = '{"id":7}\n{"id":12345678901234567890}\n{"id":-1}\n'
    same = rr.batch(
        lambda rows: pa.record_batch({"key": pa.nulls(len(rows)), "value": rows.to_struct_array()})
    )
    job = rr.Job(
        same, reducers=0, input_format=rr.JsonLinesInput(), output_format=rr.JsonLinesOutput()
    )
    job.run(write(tmp_path / "in", text), tmp_path / "out")
    assert (tmp_path / "out/part-00000.jsonl").read_text() == text
    with pytest.raises(rr.JobFailed, match=r"more than 64 bits.*schema="):
        job.run(
            write(tmp_path / "in", '{"id":7}\n{"id":100000000000000000000}'), tmp_path / "other"
        )


def test_our_readers_give_back_the_cells_that_a_spreadsheet_guard_changed(tmp_path):
    cells = ["-O2", "-1/2", "=)", "'=1", "'plain", "-5"]
    job = write(
        tmp_path / "job.py",
        f"""import rayreduce as rr
job = rr.Job(lambda *_: [(None, {{"c": c}}) for c in {cells}], output_format=rr.CsvOutput())""",
    )
    command = [sys.executable, "-m", "rayreduce", "run", job, job, output := tmp_path / "out"]
    summary = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    lines = len(job.read_text().splitlines())
    assert f"{4 * lines} cells" in summary
    for source in (output, output / "*.csv", output / "part-00000.csv"):
        assert [row["c"] for row in values(source, rr.CsvInput())] == cells * lines
    assert values(write(tmp_path / "theirs.csv", "c\n'=1\n"), rr.CsvInput()) == [{"c": "'=1"}]


def test_headers_that_are_replaced_need_not_agree(tmp_path):
    write(tmp_path / "in/a", "name,price\nx,1\n"), write(tmp_path / "in/b", "nom,prix\ny,2\n")
    assert [row["n"] for row in values(tmp_path / "in", rr.CsvInput(names=["n", "p"]))] == [
        "x",
        "y",
    ]


@pytest.mark.parametrize("format", [rr.CsvInput(), rr.CsvInput(names=["a", "b"])])
def test_a_piece_of_csv_with_no_header_is_not_robbed_of_a_row(tmp_path, format):
    pieces = [
        write(tmp_path / "in/xaa", "id,name\n1,Ann\n"),
        write(tmp_path / "in/xab", "2,Bob\n3,Cy\n"),
    ]
    for source in (tmp_path / "in", pieces):
        with pytest.raises(rr.JobFailed, match="xab, '2,Bob', shares no name with the header"):
            values(source, format)
    write(pieces[1], "ID,Name\n2,Bob\n" if format.layout.names else "Name,ID\nBob,2\n")
    other = write(tmp_path / "other", "city,size\nRome,3\n")
    assert len(values([tmp_path / "in", other], format)) == 3


ROWS = [{"day": date(2024, 1, 1) + timedelta(n), "n": n} for n in range(6)]
TABLES = {"parquet": rr.ParquetOutput(), "csv": rr.CsvOutput(), "jsonl": rr.JsonLinesOutput()}


@pytest.fixture
def tables(tmp_path):
    for name, format in TABLES.items():
        job = rr.Job(
            lambda *_: [(n, row) for n, row in enumerate(ROWS)], reducers=2, output_format=format
        )
        job.run(write(tmp_path / "in", "x"), tmp_path / name, runner="inline")
    return tmp_path


def test_duckdb_and_pandas_find_the_parts(tables):
    for name in TABLES:
        assert duckdb.sql(f"select sum(n) from '{tables}/{name}/*.{name}'").fetchall() == [(15,)]
    assert pd.read_parquet(tables / "parquet").n.sum() == 15
    assert sum(pd.read_csv(part).n.sum() for part in (tables / "csv").glob("*.csv")) == 15
    assert sum(pd.read_json(part, lines=True).n.sum() for part in tables.glob("*/*.jsonl")) == 15


@pytest.mark.long
def test_ray_data_finds_them(tables):
    script = f"""
import rayreduce.session, ray.data as data
rayreduce.session.connect(None)
for name, read in dict(parquet=data.read_parquet, csv=data.read_csv, jsonl=data.read_json).items():
    print(name, sum(row["n"] for row in read("{tables}/" + name).take_all()))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert {f"{name} 15" for name in TABLES} <= set(done.stdout.splitlines()), done.stderr


@pytest.mark.parametrize("wrap", [lambda array: array, lambda array: [array]])
def test_a_long_numpy_array_is_written_whole_as_text(tmp_path, wrap):
    job = rr.Job(reducers=0, output_format=rr.TextOutput())
    result = job.run(rr.Pairs([("k", wrap(np.arange(2000)))]), tmp_path / "out", runner="inline")
    [(_, text)] = result.records()
    assert list(map(int, re.findall(r"\d+", text))) == list(range(2000))


def test_a_numpy_array_in_a_csv_cell_is_json_with_every_digit(tmp_path):
    vector = np.arange(1536) / 7
    job = rr.Job(reducers=0, output_format=rr.CsvOutput())
    [(_, row)] = job.run(
        rr.Pairs([(None, {"v": vector})]), tmp_path / "out", runner="inline"
    ).records()
    assert json.loads(row["v"]) == vector.tolist()


def test_a_series_in_a_csv_cell_is_refused_and_not_cut_short(tmp_path):
    job = rr.Job(reducers=0, output_format=rr.CsvOutput(), max_attempts=1)
    with pytest.raises(rr.JobFailed, match="no form for Series"):
        job.run(rr.Pairs([(None, {"v": pd.Series(range(100))})]), tmp_path / "out", runner="inline")


def test_a_schema_does_not_turn_a_large_float_into_infinity(tmp_path):
    job = rr.Job(reducers=0, output_format=rr.ParquetOutput(schema={"x": pa.float32()}))
    with pytest.raises(rr.JobFailed, match="too large for float"):
        job.run(rr.Pairs([(None, {"x": 1e300})]), tmp_path / "out", runner="inline")
    result = job.run(rr.Pairs([(None, {"x": float("inf")})]), tmp_path / "inf", runner="inline")
    assert result.to_arrow()["x"].to_pylist() == [float("inf")]


MOMENT = datetime(2020, 1, 1, 12)


@pytest.mark.parametrize(
    ("column", "kind"),
    [
        (pa.array([100_000]), pa.float16()),
        (pa.array([1e300]).dictionary_encode(), pa.float32()),
        (pa.array([[1e300]], pa.list_(pa.float64(), 1)), pa.list_(pa.float32())),
        (pa.array([[MOMENT]]), pa.large_list(pa.date32())),
        (
            pa.array([[("k", MOMENT)]], pa.map_(pa.string(), pa.timestamp("us"))),
            pa.map_(pa.string(), pa.date32()),
        ),
        (
            pa.array([[("k", (1, 2))]], pa.map_(pa.string(), pa.struct({"x": "i1", "y": "i1"}))),
            pa.map_(pa.string(), pa.struct({"x": "i1"})),
        ),
    ],
    ids=lambda each: str(getattr(each, "type", each)),
)
def test_a_schema_loses_nothing_in_any_kind_of_column(tmp_path, column, kind):
    output = rr.ParquetOutput(schema={"x": kind})
    job = rr.Job(rr.batch(lambda rows: rows), reducers=0, output_format=output)
    with pytest.raises(rr.JobFailed, match=r"too large|would lose|has no field"):
        job.run(pa.table({"x": column}), tmp_path / "out", runner="inline")


@pytest.mark.parametrize("output", [rr.CsvOutput(), rr.JsonLinesOutput()])
def test_numpy_nanoseconds_are_written_as_times(tmp_path, output):
    times = np.array(["2020-01-01T00:00:00.000000001", "NaT"], "M8[ns]")
    job = rr.Job(reducers=0, output_format=output)
    job.run(rr.Pairs([(None, {"t": times})]), tmp_path / "out", runner="inline")
    [part] = (tmp_path / "out").glob("part-*")
    assert re.search(r'"2020-01-01T00:00:00.000000001"+,null', part.read_text())
