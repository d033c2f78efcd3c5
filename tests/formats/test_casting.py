import json
from decimal import Decimal
from uuid import UUID

import fastavro
import pyarrow as pa
import pytest
from helpers import write_lines

import rayreduce as rr
from rayreduce.formats.casting import cast, concat_widened
from rayreduce.records.arrays import items_of

from .helpers import values

ROWS = [
    {"a": [None, None], "s": {"x": [None, None, None], "y": None}},
    {"a": [None, None, None], "s": {"x": [None, None], "y": 1}},
]


def test_json_batches_keep_every_item_of_a_list_of_nulls(tmp_path):
    source = write_lines(tmp_path / "in", map(json.dumps, ROWS))
    assert values(rr.JsonLinesInput(), str(source), 1000, batches=True) == ROWS


def test_parquet_parts_that_widen_keep_them_too(tmp_path):
    source = write_lines(tmp_path / "in", map(json.dumps, ROWS))
    formats = {"input_format": rr.JsonLinesInput(), "output_format": rr.ParquetOutput()}
    job = rr.Job(lambda _, row: [(None, row)], reducers=0, split_size=20, **formats)
    assert job.run(source, tmp_path / "out", runner="inline").to_arrow().to_pylist() == ROWS


@pytest.mark.parametrize("output", [rr.AvroOutput, rr.JsonLinesOutput, rr.ParquetOutput])
def test_parts_of_different_types_join_in_one_table(tmp_path, output):
    def row(number, _):
        yield None, ROWS[number]

    job = rr.Job(reducer=row, reducers=2, partitioner=lambda n, _: n, output_format=output())
    result = job.run(rr.Pairs(enumerate(ROWS)), tmp_path / "out", runner="inline")
    assert result.to_arrow().to_pylist() == ROWS

    same = rr.Job(rr.batch(size=10)(lambda rows: [rows, rows]), reducers=0)
    assert same.run(result, runner="inline").to_arrow().to_pylist() == ROWS * 2


def test_avro_batches_keep_a_field_that_is_always_none(tmp_path):
    rows = [{"items": [{"id": UUID(int=n), "note": None} for n in range(3)]}]
    job = rr.Job(reducers=0, output_format=rr.AvroOutput())
    result = job.run(rr.Pairs([(None, rows[0])]), tmp_path / "out", runner="inline")
    result.to_arrow().validate()
    assert result.to_arrow().to_pylist() == rows


@pytest.mark.parametrize("directory", [None, lambda key, row: "folder"])
def test_a_table_with_views_keeps_its_lists_of_nulls(tmp_path, directory):
    table = pa.table({"a": [[None] * 3] * 2, "text": pa.array(["x", "y"], pa.string_view())})
    output = rr.ParquetOutput(schema=table.schema, directory=directory)
    job = rr.Job(rr.batch(lambda rows: rows), reducers=0, output_format=output)
    result = job.run(table, tmp_path / "out", runner="inline")
    assert result.to_arrow().to_pylist() == table.to_pylist()


def test_the_items_of_a_map_whose_values_are_all_none():
    maps = [[("a", None), ("b", None), (last, None)] for last in "xyz"]
    column = pa.array(maps, pa.map_(pa.string(), pa.null()))
    items_of(column).validate()  # Arrow aborts the process on a slice of invalid items
    assert items_of(column[2:]).to_pylist() == [{"key": key, "value": None} for key in "abz"]


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"a": 1, "b": x}, lambda x: [{"b": [x]}]])
def test_text_in_one_part_does_not_become_the_bytes_of_another(wrap):
    job = rr.Job(lambda *pair: [pair], reducers=2, partitioner=lambda key, _: key)
    result = job.run(rr.Pairs([(0, wrap("a")), (1, wrap(b"a"))]), runner="inline")
    with pytest.raises(rr.RayReduceError, match="'value' holds both text and bytes"):
        result.to_arrow()


@pytest.mark.parametrize(
    "column",
    [pa.array([[1]], pa.list_view(pa.int8())), pa.RunEndEncodedArray.from_arrays([1], ["a"])],
)
def test_a_column_of_nulls_joins_a_type_that_arrow_cannot_cast_it_to(column):
    joined = concat_widened([pa.table({"a": pa.nulls(2)}), pa.table({"a": column})])
    assert joined["a"].to_pylist() == [None, None, *column.to_pylist()]


def test_tuples_in_one_part_and_none_in_another_reach_pandas():
    parts = [rr.Pairs([(0, (1, "a"))]), rr.Pairs([(1, None)])]
    frame = rr.Job(reducers=0).run(parts, runner="inline").to_pandas()
    assert frame["value"].tolist() == [(1, "a"), None]


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"a": 1, "b": x}, lambda x: [{"b": [x]}]])
def test_a_decimal_in_one_part_is_not_rounded_to_the_floats_of_another(wrap):
    parts = [rr.Pairs([(0, wrap(each))]) for each in (Decimal("12345678901234567.89"), 1.5)]
    result = rr.Job(reducers=0).run(parts, runner="inline")
    with pytest.raises(rr.RayReduceError, match="'value' holds both decimals and floats"):
        result.to_arrow()


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"a": x}])
@pytest.mark.parametrize("lists", [[[2**53 + 1, None]], [[2**53 + 1], [None]]])
def test_integers_in_a_list_with_none_reach_pandas_unrounded(wrap, lists):
    values = list(map(wrap, lists))
    parts = [rr.Pairs([(0, value)]) for value in values]
    frame = rr.Job(reducers=0).run(parts, runner="inline").to_pandas()
    assert frame["value"].tolist() == values


def test_parts_widen_whatever_their_fields_are_named():
    values = [{"page_views": 1}, {"page_views": 1.5}]
    result = rr.Job(reducers=0).run([rr.Pairs([(0, each)]) for each in values], runner="inline")
    assert result.to_arrow()["value"].to_pylist() == values


def test_tables_widen_beside_a_view_of_short_strings():
    kind = pa.struct({"text": pa.string_view()})
    texts = [{"text": "x"}, {"text": None}]
    tables = [pa.table({"a": pa.array(texts[:1], kind)}), pa.table({"a": texts[1:]})]
    assert concat_widened(tables)["a"].to_pylist() == texts


def test_avro_batches_keep_a_map_of_uuids(tmp_path):
    kind = {"type": "map", "values": {"type": "string", "logicalType": "uuid"}}
    schema = {"type": "record", "name": "row", "fields": [{"name": "ids", "type": kind}]}
    with open(source := tmp_path / "ids.avro", "wb") as file:
        fastavro.writer(file, schema, [{"ids": {"a": UUID(int=5)}}, {"ids": {}}])
    job = rr.Job(rr.batch(lambda rows: rows), reducers=0, input_format=rr.AvroInput())
    table = job.run(source, runner="inline").to_arrow()
    assert table["ids"].to_pylist() == [[("a", UUID(int=5))], []]


NESTS = {
    "struct": lambda rows: rows,
    "list": lambda rows: pa.ListArray.from_arrays([0, 1, None, 3], rows),
    "large list": lambda rows: pa.LargeListArray.from_arrays([0, 0, 2, 3], rows),
    "map": lambda rows: pa.MapArray.from_arrays([0, 1, None, 3], ["a", "b", "c"], rows),
}


@pytest.mark.parametrize("nest", NESTS.values(), ids=NESTS)
@pytest.mark.parametrize(
    "exact",
    [
        pa.array([1, 1001, 2002], pa.time64("ns")),
        pa.array([1, 2**62, 2], pa.timestamp("us")),
        pa.array([bytes(16)] * 3, pa.uuid()),
    ],
    ids=["nanoseconds", "far future", "UUID"],
)
def test_a_cast_leaves_the_fields_beside_nulls_and_views_as_they_are(nest, exact):
    def column(number, text):
        fields = {
            "nulls": pa.array([[None] * 3] * 3),
            "exact": exact,
            "number": pa.array([1, 2, 3], number),
            "text": pa.array("xyz", text),
        }
        mask = pa.array([False, False, True])
        return nest(pa.StructArray.from_arrays(fields.values(), list(fields), mask=mask))[1:]

    wanted = column(pa.float64(), pa.string_view())
    result = cast(column(pa.int8(), pa.string()), wanted.type)
    result.validate(full=True)
    assert result.equals(wanted)
