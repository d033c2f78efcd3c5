import io
from datetime import UTC, datetime, time
from decimal import Decimal
from uuid import UUID

import fastavro
import pyarrow as pa
import pytest

import rayreduce as rr

from .helpers import items, read, table, values, write


def record(name="Row", **fields):
    listed = [{"name": field, "type": kind} for field, kind in fields.items()]
    return {"type": "record", "name": name, "namespace": "shop", "fields": listed}


def avro(schema, records, **options):
    fastavro.writer(data := io.BytesIO(), schema, records, sync_marker=b"S" * 16, **options)
    return data.getvalue()


NUMBERS = [{"n": n} for n in range(30)]


def test_a_cut_at_every_byte(file):
    path = file(avro(record(n="long"), NUMBERS, sync_interval=7))
    for size in range(1, 60, 2):
        assert values(rr.AvroInput(), path, size) == NUMBERS


def test_avros_own_types(file):
    uuid, point = UUID(int=7), record("Point", x="int")
    schema = record(
        colour={"type": "enum", "name": "Colour", "symbols": ["RED"]},
        code={"type": "fixed", "name": "Code", "size": 2},
        id=["null", {"type": "string", "logicalType": "uuid"}],
        ids={"type": "array", "items": {"type": "string", "logicalType": "uuid"}},
        start=point,
        end=["Point", "null"],
        number=["int", "long"],
        at={"type": "long", "logicalType": "timestamp-millis"},
        clock={"type": "int", "logicalType": "time-millis"},
        price={"type": "fixed", "name": "P", "size": 4, "logicalType": "decimal", "precision": 5},
        unknown={"type": "string", "logicalType": "varchar"},
    )
    row = {"colour": "RED", "code": b"ab", "id": uuid, "ids": [uuid], "start": {"x": 1}}
    row |= {"end": None, "number": 2**40, "at": datetime(2024, 1, 1, tzinfo=UTC)}
    row |= {"clock": time(1, 2), "price": Decimal(-12), "unknown": "u"}
    path = file(avro(schema, [row]))
    assert values(rr.AvroInput(), path) == values(rr.AvroInput(), path, batches=True) == [row]
    (batch,) = items(rr.AvroInput(), path, batches=True)
    (again,) = items(rr.AvroInput(), write(rr.AvroOutput(), path.parent, batch), batches=True)
    assert again.values.equals(batch.values)


def test_values_that_are_not_records(file):
    path = file(avro(["null", "string"], ["a", None]))
    assert read(rr.AvroInput(), path) == [(None, "a"), (None, None)]
    assert values(rr.AvroInput(), path, batches=True) == [{"value": "a"}, {"value": None}]


@pytest.mark.parametrize(
    "kind, value, told",
    [(["int", "string"], "x", "a union"), (["null", "Row"], {"a": 2, "b": None}, "a record that")],
)
def test_what_only_a_mapper_of_records_can_take(file, kind, value, told):
    path = file(avro(record(a="int", b=kind), [{"a": 1, "b": value}]))
    assert values(rr.AvroInput(), path) == [{"a": 1, "b": value}]
    assert values(rr.AvroInput(["a"]), path, batches=True) == [{"a": 1}]
    with pytest.raises(rr.RayReduceError, match=f"'b' of .* holds {told}"):
        read(rr.AvroInput(), path, batches=True)


def test_bad_values_spoil_only_their_own_records(file):
    schema = record(text="string", day={"type": "int", "logicalType": "date"})
    rows = [{"text": t, "day": d} for t, d in [("a", 0), ("BAD", 0), ("b", 10**7), ("c", 0)]]
    path = file(avro(schema, rows).replace(b"BAD", b"\xff\xff\xff"))
    texts = [getattr(e, "get", str)("text") for e in values(rr.AvroInput(), path)]
    assert texts == ["a", "text", "text", "c"]
    first, bad, rest = items(rr.AvroInput(), path, batches=True)
    assert (len(first), len(rest), type(bad)) == (1, 2, rr.BadRecord)


@pytest.mark.parametrize("codec", ["snappy", "bzip2", "xz"])
def test_damage_to_any_byte_of_a_block_is_seen(file, codec):
    data = avro(record(n="long"), NUMBERS, codec=codec, sync_interval=16)
    for at in range(data.find(b"S" * 16), len(data)):
        path = file(data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :])
        try:
            assert values(rr.AvroInput(), path, 90) == NUMBERS  # a bit of padding
        except rr.RayReduceError as error:
            assert "damaged" in str(error)


def test_files_that_were_joined_are_refused(file):
    with pytest.raises(rr.RayReduceError, match="damaged"):
        read(rr.AvroInput(), file(avro("long", [1]) * 2))


def test_an_invalid_default_is_no_obstacle_and_an_invalid_schema_is_named(file):
    schema = record(n="long")
    schema["fields"][0]["default"] = 1234
    data = avro(schema, NUMBERS)
    assert values(rr.AvroInput(), file(data.replace(b"1234", b"null"))) == NUMBERS
    with pytest.raises(rr.RayReduceError, match="schema is invalid"):
        read(rr.AvroInput(), file(data.replace(b'"long"', b'"lung"')))


def test_a_large_block_comes_in_small_batches_up_to_a_limit(file):
    path = file(avro("bytes", [bytes(50_000)] * 40, codec="deflate", sync_interval=1 << 30))
    assert [len(each) for each in items(rr.AvroInput(), path)] == [1] * 40
    with pytest.raises(rr.RayReduceError, match="max_record_size"):
        read(rr.AvroInput(max_record_size="1MiB"), path)


def test_avro_files_as_values_do_not_mislead_a_split(tmp_path):
    format = rr.AvroOutput(compression=None)
    inner = write(format, tmp_path / "inner", table(file=[b"x"])).read_bytes()
    outer = write(format, tmp_path / "outer", table(file=[inner] * 9))
    assert values(rr.AvroInput(), outer, 100) == [{"file": inner}] * 9


@pytest.mark.parametrize(
    "columns, told",
    [
        ({"unit price": [1]}, "field named 'unit price'"),
        ({"a": [{"1st": 1}]}, "field named '1st'"),
        ({"a": pa.array([[(1, 2)]], pa.map_(pa.int64(), pa.int64()))}, "it has no map"),
        ({"a": pa.array([[("k", 1)] * 2], pa.map_(pa.string(), pa.int64()))}, "a key twice"),
    ],
)
def test_what_avro_cannot_store(tmp_path, columns, told):
    with pytest.raises(rr.RayReduceError, match=told):
        write(rr.AvroOutput(), tmp_path, table(**columns))


@pytest.mark.long
@pytest.mark.parametrize("codec", ["uncompressed", "snappy", "deflate"])
def test_polars_in_both_directions(tmp_path, codec):
    import polars

    rows = [{"n": n, "text": str(n) if n % 3 else None, "list": [0.5]} for n in range(5000)]
    polars.DataFrame(rows).write_avro(tmp_path / "theirs", codec)
    assert values(rr.AvroInput(), tmp_path / "theirs", 9000) == rows
    format = rr.AvroOutput(compression=None if codec == "uncompressed" else codec)
    assert polars.read_avro(write(format, tmp_path, [(None, e) for e in rows])).to_dicts() == rows
