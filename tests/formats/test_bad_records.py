"""Each reader gives a bad record whole, however long it is."""

from datetime import date

import pyarrow as pa
import pytest

import rayreduce as rr
from rayreduce.formats.rows import with_objects

from .helpers import items, table, write
from .test_avro import avro, record
from .test_warc import PAGE
from .test_warc import record as warc_record

LONG = "é" * 500
NOT_UTF8 = b" \xff" + LONG.encode()


def bad(format, path, **options):
    return [e.record for e in items(format, path, **options) if isinstance(e, rr.BadRecord)]


@pytest.mark.parametrize("format", [rr.TextInput(), rr.KeyValueInput(), rr.NLineInput(2)])
def test_lines(file, format):
    assert bad(format, file(b"a\r\nk\t" + NOT_UTF8 + b"\r\nb")) == [b"k\t" + NOT_UTF8]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_csv_rows(file, encoding):
    rows = [f"x,{LONG} ", '1,"two\r\nlines",3', '2,"swallows\r\n3,b\r\n4,c"d']
    path = file("\r\n".join(["n,text", "0,a", *rows, "5,e"]).encode(encoding))
    assert bad(rr.CsvInput({"n": int}, encoding=encoding), path) == rows


@pytest.mark.parametrize("errors", ["strict", "replace"])
def test_a_csv_row_that_does_not_decode(file, errors):
    path = file(b"n,text\n0,a\nx," + NOT_UTF8)
    assert bad(rr.CsvInput({"n": int}, errors=errors), path) == [b"x," + NOT_UTF8]


@pytest.mark.parametrize("batches", [False, True])
@pytest.mark.parametrize("errors", ["strict", "replace"])
def test_json_lines(file, batches, errors):
    lines = [f' {{"a": "{LONG}" ', "[1]", '{"a":' + "[" * 300 + "]" * 300 + "}"]
    path = file("\r\n".join(['{"a": 1}', *lines, ""]).encode() + NOT_UTF8)
    assert bad(rr.JsonLinesInput(errors=errors), path, batches=batches) == [*lines, NOT_UTF8]


def test_a_json_line_that_does_not_fit_the_schema(file):
    line = f'{{"a": "x",  "unread": "{LONG}"}}'
    assert bad(rr.JsonLinesInput({"a": int}), file(f'{{"a": 1}}\n{line}\n')) == [line]


def test_the_end_of_a_file_of_fixed_lengths(file):
    assert bad(rr.FixedLengthInput(4), file(b"abcdefg")) == [b"efg"]


def test_sequence_file(tmp_path, file):
    part = write(rr.SequenceFileOutput(), tmp_path / "out", [("a", "b"), (LONG, "BAD")])
    path = file(part.read_bytes().replace(b"BAD", b"B\xffD"))
    assert bad(rr.SequenceFileInput(), path) == [(LONG, b"B\xffD")]


def test_warc(file):
    damaged = warc_record(PAGE).replace(b"page", b"cage")
    assert bad(rr.WarcInput(), file(damaged)) == [damaged.removesuffix(b"\r\n\r\n")]


def test_avro(file):
    day = {"type": "int", "logicalType": "date"}
    schema = record(texts={"type": "array", "items": "string"}, day=day)
    rows = [{"texts": [LONG, "BAD"], "day": 0}, {"texts": [], "day": 10**7}]
    path = file(avro(schema, rows).replace(b"BAD", b"B\xffD"))
    first = {"texts": [LONG, b"B\xffD"], "day": 0}
    assert bad(rr.AvroInput(), path) == [first, rows[1]]
    assert bad(rr.AvroInput(), path, batches=True) == [first]


@pytest.mark.parametrize("output", [rr.ParquetOutput(), rr.OrcOutput()])
def test_a_row_that_python_cannot_hold(tmp_path, output):
    days = pa.array([[0], [0, 3_000_000]], pa.list_(pa.date32()))
    part = write(output, tmp_path, table(text=["a", LONG], days=days))
    (batch,) = output.input_format().reader(*output.input_format().find(str(part)))
    _, item = with_objects(batch, rr.Batch.objects)
    assert item.record == {"text": LONG, "days": [date(1970, 1, 1), "10183-09-21"]}


def test_a_pair_that_python_cannot_hold():
    batch = rr.Batch(pa.array(["k"]), pa.array([1], pa.time64("ns")))
    (item,) = with_objects(batch, rr.Batch.objects)
    assert item.record == ("k", "00:00:00.000000001")
