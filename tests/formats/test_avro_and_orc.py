"""What Avro and ORC have in common, with each other and with Parquet."""

import gzip
import random
import subprocess
import sys
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from helpers import put

import rayreduce as rr
from rayreduce.formats.orc import output as orc_output

from .helpers import items, objects, read, table, values, write, write_parts
from .test_versions import read_while

ROWS = [{"id": n, "text": f"row {n * 7919 % 10007} " * 4} for n in range(6000)]
TYPED = {
    "flag": pa.array([True, None]),
    "int": pa.array([-(2**31), None], pa.int32()),
    "long": pa.array([2**63 - 1, None]),
    "float": pa.array([0.5, None], pa.float32()),
    "double": pa.array([float("inf"), None]),
    "text": pa.array(["日本語", None]),
    "bytes": pa.array([b"\0\xff", None]),
    "day": pa.array([date(1900, 1, 1), None]),
    "local": pa.array([datetime(1960, 1, 2, 3, 4, 5), None], pa.timestamp("ns")),
    "instant": pa.array([1_700_000_000_123_456_789, None], pa.timestamp("ns", "UTC")),
    "price": pa.array([Decimal("-1.50"), None], pa.decimal128(9, 2)),
    "list": pa.array([[1, None], None], pa.list_(pa.int32())),
    "map": pa.array([[("a", 1.5), ("b", None)], None], pa.map_(pa.string(), pa.float32())),
    "struct": pa.array([{"inner": [{"x": "y"}, None]}, None]),
}


@pytest.fixture(params=[rr.AvroOutput, rr.OrcOutput], ids=["avro", "orc"])
def output(request, monkeypatch):
    monkeypatch.setattr(orc_output, "_STRIPE", 1)
    return request.param


def rows(*dicts):
    return objects([(None, each) for each in dicts])


def as_table(format, source):
    found = items(format.input_format(), source, batches=True)
    return pa.Table.from_batches(pa.RecordBatch.from_struct_array(each.values) for each in found)


@pytest.mark.parametrize(
    "output, codec",
    [(each, codec) for each in (rr.AvroOutput, rr.OrcOutput) for codec in each._codecs],
    indirect=["output"],
)
def test_the_same_records_and_offsets_at_any_split_size(tmp_path, output, codec):
    path = write(output(compression=codec), tmp_path / "a", rows(*ROWS))
    again = write(output(compression=codec), tmp_path / "b", rows(*ROWS))
    assert path.read_bytes() == again.read_bytes()
    assert path.suffix == {rr.AvroOutput: ".avro", rr.OrcOutput: ".orc"}[output]
    format, size, offsets = output().input_format(), path.stat().st_size, set()
    for split_size in size, size // 3, size // 40:
        assert values(format, path, split_size) == ROWS
        found = items(format, path, split_size, batches=True)
        offsets.add(tuple(offset for each in found for offset in each.offsets))
    assert len(offsets) == 1
    splits = format.cut(*format.find(str(path)), size // 40)
    assert sum(any(format.reader(each)) for each in splits) >= 3


def test_types_are_kept_by_both_kinds_of_mapper(tmp_path, output):
    source = write(output(), tmp_path / "in", table(**TYPED))
    assert as_table(output(), source).equals(pa.table(TYPED))
    job = rr.Job(
        lambda _, row: [(None, row)],
        input_format=output().input_format(),
        output_format=output(),
        reducers=0,
    )
    assert job.run(source, tmp_path / "out", runner="inline").to_arrow().equals(pa.table(TYPED))


def test_a_type_that_the_format_lacks_takes_the_nearest(tmp_path, output):
    columns = {
        "count": pa.array([2**64 - 1], pa.uint64()),
        "small": pa.array([[255, 1]], pa.list_(pa.uint8(), 2)),
        "half": pa.array(np.array([0.5], np.float16)),
        "category": pa.array(["a"]).dictionary_encode(),
        "zoned": pa.array([0], pa.timestamp("s", "Asia/Tokyo")),
        "nothing": pa.nulls(1),
    }
    row = {"count": 2**64 - 1, "small": [255, 1], "half": 0.5, "category": "a", "nothing": None}
    row["zoned"] = datetime(1970, 1, 1, tzinfo=UTC)
    for n, format in enumerate([output(), output(schema=pa.table(columns).schema)]):
        path = write(format, tmp_path / str(n), table(**columns))
        assert values(format.input_format(), path) == [row]


def test_a_type_with_no_equal_is_refused(tmp_path, output):
    with pytest.raises(rr.RayReduceError, match="cannot store the column 'a': it has no duration"):
        output(schema={"a": pa.list_(pa.duration("s"))})
    with pytest.raises(rr.RayReduceError, match="cannot store the column 'a'"):
        write(output(), tmp_path, table(a=pa.array([1], pa.time64("ns"))))
    with pytest.raises(rr.RayReduceError, match="compression must be one of snappy"):
        output(compression="lzo")


def test_all_parts_get_one_schema(tmp_path, output):
    parts = (
        [rows({"a": None, "b": [], "c": {"x": None}, "d": None})],
        [],
        [rows({"a": 1, "b": [{"y": 1}], "c": {"x": 2}})],
        [rows({"a": 1.5, "e": "007"})],
    )
    files = write_parts(output(), tmp_path, *parts)
    assert len({str(output().input_format().column_types(each)) for each in split(files)}) == 1
    empty = dict.fromkeys("abcde")
    assert values(output().input_format(), tmp_path) == [
        empty | {"b": [], "c": {"x": None}},
        empty | {"a": 1.0, "b": [{"y": 1}], "c": {"x": 2}},
        empty | {"a": 1.5, "e": "007"},
    ]
    before = [each.stat().st_ino for each in files]
    output().reconcile(list(map(str, files)))
    assert [each.stat().st_ino for each in files] == before


def split(files):
    return [rr.TextInput().find(str(each))[0] for each in files]


def test_a_part_whose_schema_widens_half_way(tmp_path, output):
    format = output()
    format.buffer_size = 0
    path = write(format, tmp_path, rows({"a": None}), rows({"a": 1}), rows({"a": 0.5, "b": [[]]}))
    assert values(format.input_format(), path) == [
        {"a": None, "b": None},
        {"a": 1.0, "b": None},
        {"a": 0.5, "b": [[]]},
    ]


def test_an_inherited_type_gives_way_to_the_values_of_another_part(tmp_path, output):
    format = output()
    format.inherit_types(pa.schema({"a": pa.int32(), "b": pa.date32()}))
    write_parts(format, tmp_path, [rows({"a": None, "b": None})], [rows({"a": "x", "b": None})])
    assert as_table(format, tmp_path).schema == pa.schema({"a": pa.string(), "b": pa.date32()})


def test_text_and_numbers_in_one_column_fail(tmp_path, output):
    with pytest.raises(rr.RayReduceError, match="'a' do not fit one type"):
        write_parts(output(), tmp_path, [rows({"a": "007"})], [rows({"a": 7})])


@pytest.mark.parametrize("schema", [None, {"a": int}])
def test_an_empty_output_is_read_back(file, tmp_path, output, schema):
    job = rr.Job(lambda *_: None, output_format=output(schema=schema), reducers=2)
    result = job.run(file("line"), tmp_path / "out", runner="inline")
    assert list(result.records()) == []
    assert result.to_arrow().column_names == (["a"] if schema else ["key", "value"])


def test_columns(tmp_path, output):
    path, kind = write(output(), tmp_path, rows({"a": 1, "b": 2, "c": 3})), output().input_format()
    for batches in False, True:
        (row,) = values(type(kind)(["c", "a"]), path, batches=batches)
        assert list(row.items()) == [("c", 3), ("a", 1)]
        with pytest.raises(rr.RayReduceError, match="has no column 'd'"):
            read(type(kind)(["d"]), path, batches=batches)


def test_a_file_that_is_cut_short_fails(tmp_path, file, output):
    data = write(output(), tmp_path / "whole", rows(*ROWS[:20])).read_bytes()
    header = data.find(data[-16:]) + 16  # an Avro file may end after it
    for size in {*range(1, len(data), 5), header + 1} - {header, len(data) + 1}:
        for split_size in 200, len(data):
            with pytest.raises(rr.RayReduceError, match="input is cut short"):
                read(output().input_format(), file(data[:size]), split_size)


def test_any_damage_that_is_seen_is_explained(tmp_path, file, output):
    data = write(output(compression=None), tmp_path / "whole", table(**TYPED)).read_bytes()
    draw, seen = random.Random(0), 0
    for at in draw.sample(range(len(data)), 150):
        path = file(data[:at] + draw.randbytes(1) + data[at + 1 :])
        try:
            list(items(output().input_format(), path, batches=True))
        except rr.RayReduceError as error:
            assert str(path) in str(error)
            seen += 1
    assert seen > 30


def test_another_format_is_named(tmp_path, file, output):
    path, format = write(output(), tmp_path, rows(*ROWS)), output().input_format()
    for other in rr.TextInput(), rr.CsvInput(), rr.ParquetInput(), rr.WarcInput():
        with pytest.raises(rr.RayReduceError, match=type(format).__name__):
            read(other, path)
    with pytest.raises(rr.RayReduceError, match=r"not (Avro|ORC)"):
        read(format, file("some text\n" * 9))
    assert values(format, file(gzip.compress(path.read_bytes(), 1), "a.gz"), 999) == ROWS


@pytest.mark.long
def test_every_store_and_one_version(root, tmp_path, output):
    source = write(output(), tmp_path / "local", rows(*ROWS))
    size, format = source.stat().st_size // 4, output().input_format()
    job = rr.Job(input_format=format, output_format=output(), reducers=0, split_size=size)
    result = job.run(put(f"{root}/in", source.read_bytes()), f"{root}/out", runner="inline")
    assert [row for _, row in result.records()] == ROWS
    with pytest.raises(rr.RayReduceError, match="was changed"):
        read_while(lambda: put(f"{root}/in", b"new"), f"{root}/in", format, size)


@pytest.mark.long
def test_a_shuffle_into_subfolders(tmp_path, runner, output):
    job = rr.Job(
        lambda _, row: [(row["id"] % 3, 1)],
        reducer=rr.Sum(),
        reducers=5,
        input_format=output().input_format(),
        output_format=output(["rest", "count"], directory=lambda key, _: key),
        split_size="30KiB",
    )
    source = write(output(), tmp_path / "in", rows(*ROWS))
    result = job.run(source, tmp_path / "out", runner=runner)
    assert result.to_arrow().to_pydict() == {"rest": [0, 1, 2], "count": [2000] * 3}


@pytest.mark.long
def test_a_missing_extra_is_named():
    program = """if True:
        import sys
        sys.modules.update(fastavro=None, warcio=None)
        import rayreduce as rr
        rr.OrcOutput()
        for format in rr.AvroInput, rr.AvroOutput, rr.WarcInput:
            try:
                format()
            except rr.RayReduceError as error:
                print(error)
    """
    told = subprocess.check_output(
        [sys.executable, "-c", program], text=True, cwd=Path(rr.__file__).parents[1]
    )
    assert (told.count("rayreduce[avro]"), told.count("rayreduce[warc]")) == (2, 1)
