import json
import math
from collections import namedtuple
from datetime import date, datetime
from decimal import Decimal
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rayreduce as rr
from rayreduce.context import TaskContext

from .helpers import items, objects, table, values, write

TEXT = st.text(st.characters(codec="utf-8"), max_size=4)
FINITE = st.floats(allow_nan=False, allow_infinity=False)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | FINITE | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=5,
)
ROWS = st.lists(st.dictionaries(st.sampled_from("abc"), JSON), max_size=5)
both_readers = pytest.mark.parametrize("batches", [False, True])


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@given(ROWS, st.integers(5, 50))
def test_records_are_exact_at_every_split_size(file, rows, size):
    assert repr(values(rr.JsonLinesInput(), file(lines(rows)), size)) == repr(rows)


def without_nulls(value):
    if isinstance(value, dict):
        return {k: without_nulls(v) for k, v in value.items() if v is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


@given(ROWS, st.integers(20, 200))
def test_a_table_holds_each_object_or_says_that_it_cannot(file, rows, size):
    found = values(rr.JsonLinesInput(), file(lines(rows)), size, batches=True)
    for row, expected in zip(found, rows, strict=True):
        assert isinstance(row, rr.BadRecord) or without_nulls(row) == without_nulls(expected)


def test_a_table_keeps_text_and_large_integers_and_has_the_usual_fields(file):
    rows = [{"at": "2020-01-02", "n": 1.5}, {"n": 2**53 + 1}, {"n": 2**64 - 1}]
    first, second, third = values(
        rr.JsonLinesInput(), file(lines(rows[:1] * 2 + rows[1:])), 35, batches=True
    )[1:]
    assert first == rows[0]
    assert second == {"at": None, "n": 2**53 + 1}
    late = values(rr.JsonLinesInput(), file(lines([rows[0], {"n": 2}])), 30, batches=True)[1]
    assert repr(late) == repr({"at": None, "n": 2.0})
    assert third["n"] == 2**64 - 1


def test_regular_lines_make_large_batches(file):
    path = file(lines({"n": n, "tags": ["a"]} for n in range(20_000)))
    batches = list(items(rr.JsonLinesInput(), path, batches=True))
    assert len(batches) <= 3 and sum(map(len, batches)) == 20_000


def test_an_object_that_no_table_can_hold(file):
    good, bad = values(rr.JsonLinesInput(), file('{"a": {}}\n{"b": [1, "x"]}'), batches=True)
    assert good == {"a": {}} and "mapper of records" in bad.reason


@both_readers
def test_a_schema_chooses_fields_and_types(file, batches):
    path = file('{"n": 18446744073709551615, "x": [1, "a"]}\n{"n": "no"}\n{}')
    good, bad, empty = values(rr.JsonLinesInput({"n": pa.uint64()}), path, batches=batches)
    assert (good, bad.offset, empty) == ({"n": 2**64 - 1}, 43, {"n": None})


@both_readers
def test_files_as_people_save_them(file, batches):
    text = '\ufeff{"a": "é"}\r\n\r\n  \n {"a": "b"} '
    for encoding in "utf-8", "utf-16-le":
        found = values(
            rr.JsonLinesInput(encoding=encoding), file(text.encode(encoding)), 4, batches=batches
        )
        assert found == [{"a": "é"}, {"a": "b"}]
    (row,) = values(rr.JsonLinesInput(), file('{"a": NaN}'), batches=batches)
    assert math.isnan(row["a"])


@both_readers
@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"a": 1', "not JSON"),
        (b'{"a": 1} {"a": 2}', "not JSON"),
        (b'[{"a": 1}]', "not an object"),
        (b"null", "not an object"),
        (b'{"a": "\xe9"}', "encoding="),
        (b'{"a":' + b"[" * 100_000 + b"]" * 100_000 + b"}", "200 levels"),
    ],
    ids=range(6),
)
def test_a_bad_line_keeps_its_place(file, batches, line, message):
    path = file(b'{"n": 1}\n' + line + b'\n{"n": 2}\n')
    first, bad, last = values(rr.JsonLinesInput(), path, batches=batches)
    assert (first["n"], bad.offset, last["n"]) == (1, 9, 2)
    assert message in bad.reason


def test_brackets_in_text_and_side_by_side_are_not_nesting(file):
    row = {"text": '\\"' + "[{" * 500, "list": [[1]] * 500}
    assert values(rr.JsonLinesInput(), file(lines([row]))) == [row]


KINDS = [
    (pa.string(), TEXT),
    (pa.float64(), st.floats()),
    (pa.int64(), st.integers(-(2**63), 2**63 - 1)),
    (pa.bool_(), st.booleans()),
    (pa.date32(), st.dates()),
    (pa.timestamp("us"), st.datetimes()),
    (pa.binary(), st.binary(max_size=3)),
    (pa.list_(pa.string()), st.lists(st.none() | TEXT, max_size=3)),
    (pa.struct({"a": pa.string()}), st.fixed_dictionaries({"a": st.none() | TEXT})),
]


@given(st.sampled_from(KINDS), st.data())
def test_columns_and_objects_give_the_same_bytes(folder, kind, data):
    cells = data.draw(st.lists(st.none() | kind[1], min_size=2, max_size=5))
    arrow = table(x=pa.array(cells, kind[0])).slice(1, 5)
    python = objects([(None, {"x": cell}) for cell in cells[1:]])
    one, other = (write(rr.JsonLinesOutput(), folder(), b).read_bytes() for b in (arrow, python))
    assert one == other
    assert len([json.loads(line) for line in one.splitlines()]) == len(cells) - 1


def test_values_that_json_lacks(tmp_path):
    row = {"d": date(2020, 1, 2), "t": datetime(2020, 1, 2, 3), "m": Decimal("1.10")}
    row |= {"np": np.arange(2), "f": np.float64(1.5), "nan": math.nan, "big": 2**70}
    assert json.loads(write(rr.JsonLinesOutput(), tmp_path, [(None, row)]).read_text()) == {
        "d": "2020-01-02",
        "t": "2020-01-02T03:00:00",
        "m": "1.10",
        "np": [0, 1],
        "f": 1.5,
        "nan": None,
        "big": 2**70,
    }
    with pytest.raises(rr.RayReduceError, match=r"1j.*cannot be written as JSON"):
        write(rr.JsonLinesOutput(), tmp_path, [(None, {"z": 1j})])


Point = namedtuple("Point", "x y")


@pytest.mark.parametrize(
    ("columns", "pair", "row"),
    [
        (None, ("k", 1), {"key": "k", "value": 1}),
        (None, (None, {"a": 1}), {"a": 1}),
        (None, ("k", {"a": 1}), {"key": "k", "a": 1}),
        (None, (("k", 2), None), {"key_0": "k", "key_1": 2}),
        (None, (None, Point(1, 2)), {"x": 1, "y": 2}),
        ("abcd", (("k", 2), (3, (4,))), {"a": "k", "b": 2, "c": 3, "d": 4}),
        ("ab", (None, (1, 2)), {"a": 1, "b": 2}),
        ("ab", (None, 2), {"a": None, "b": 2}),
        ("abc", (1, None), {"a": 1, "b": None, "c": None}),
        ("ab", ((1, 2), None), {"a": 1, "b": 2}),
        ("abc", (1, {"c": 3}), {"a": 1, "b": None, "c": 3}),
        ("ab", (1, {"b": 2, "a": 1}), {"a": 1, "b": 2}),
        ("ab", (1, (2, 3)), "has 3 fields"),
        ("ab", ((1, 2, 3), None), "has 3 fields"),
        ("ab", (None, {"c": 1}), "field 'c'"),
        (None, (1, {"key": 2}), "both fill the column 'key'"),
    ],
)
def test_how_a_record_becomes_a_row(folder, columns, pair, row):
    format = rr.JsonLinesOutput(columns and list(columns))
    for batch in [pair], objects([pair]):
        if isinstance(row, str):
            with pytest.raises(rr.RayReduceError, match=row):
                write(format, folder(), batch)
        else:
            assert repr(json.loads(write(format, folder(), batch).read_text())) == repr(row)


@pytest.mark.parametrize("size", [16, 1 << 20])
def test_the_first_batch_has_the_fields_of_later_lines(file, size):
    path = file('{"a":1}\n' * 600 + '{"b":2}\n')
    whole = rr.JsonLinesInput().find(str(path))[0]
    first = next(iter(rr.JsonLinesInput().cut(whole, size)))
    assert next(rr.JsonLinesInput().batch_reader(first)).values.type.names == ["a", "b"]


def test_many_named_columns_are_filled_for_a_few_rows_at_a_time():
    names, written, task = [f"c{n}" for n in range(1000)], [], TaskContext()
    task.memory = 16 << 20
    batch = rr.Batch.of([None] * 200, [{"c1": n} for n in range(200)])
    with task.active():
        rr.JsonLinesOutput(names).write(SimpleNamespace(write=written.append), batch)
    assert max(data.count(b"\n") for data in written) < 100
    assert [json.loads(line)["c1"] for line in b"".join(written).splitlines()] == list(range(200))
