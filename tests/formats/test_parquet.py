import io
import pickle
from datetime import UTC, date, datetime
from decimal import Decimal
from itertools import product
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rayreduce as rr
from rayreduce.context import TaskContext
from rayreduce.formats.parquet.lists import fitting_rows
from rayreduce.formats.parquet.pages import longest_entry, pages_of

from .helpers import items, read, table, values, write, write_parts

ROWS = pa.table({"n": range(1000), "text": [f"row {n}" for n in range(1000)]})


@pytest.fixture
def source(tmp_path):
    pq.write_table(ROWS, path := tmp_path / "rows.parquet.gzip", row_group_size=100)
    return path


@pytest.mark.parametrize("size", [1, 3000, 1 << 30])
def test_rows_are_the_same_at_every_split_size(source, size):
    assert read(rr.ParquetInput(), source, size) == [(None, row) for row in ROWS.to_pylist()]


def test_a_split_is_a_row_group_and_a_batch_the_columns_asked_for(source):
    format = rr.ParquetInput(["text"])
    assert len(format.cut(*format.find(str(source)), 1)) == 10
    assert all(b.is_table and b.values.type.names == ["text"] for b in items(format, source))
    assert list(values(rr.ParquetInput(["text", "n"]), source)[0]) == ["text", "n"]
    with pytest.raises(rr.RayReduceError, match=r"no column 'txt'.*\['n', 'text'\]"):
        read(rr.ParquetInput(["txt"]), source)


def test_batches_stay_small_when_the_file_compresses_well(tmp_path):
    pq.write_table(pa.table({"x": ["x" * 10_000] * 3000}), tmp_path / "a")
    assert max(batch.nbytes for batch in items(rr.ParquetInput(), tmp_path)) < 3 << 20


def test_a_file_with_no_rows(tmp_path):
    pq.write_table(ROWS.slice(0, 0), tmp_path / "a")
    assert read(rr.ParquetInput(), write(rr.ParquetOutput(), tmp_path).parent, 1) == []


def test_damage_is_named(tmp_path, file):
    data = write(rr.ParquetOutput(), tmp_path / "good", table(n=range(1000))).read_bytes()
    for damaged in data[:-9], b"n\n1\n", data[:200] + b"\xff\xff" + data[202:]:
        with pytest.raises(rr.RayReduceError, match="input is cut short, damaged or not Parquet"):
            read(rr.ParquetInput(), file(damaged))


def rows(*cells):
    return [(None, {"x": cell}) for cell in cells]


@pytest.mark.parametrize(
    "cells",
    [
        [None, 1, 2.5],
        [1, 2**70],
        [Decimal("1.5"), 2, Decimal("-0.125")],
        [[], None, [None], ["a"]],
        [None, {"a": 1, "b": [{"c": b"x"}]}],
        [date(2020, 1, 2), None],
        [datetime(2020, 1, 2, 3, tzinfo=UTC)],
        [UUID(int=5), None],
        [np.float32(0.5), np.int64(3)],
    ],
    ids=str,
)
@pytest.mark.parametrize("spread", ["one batch", "batches", "row groups", "parts"])
def test_types_widen_and_values_stay(tmp_path, cells, spread):
    format, batches = rr.ParquetOutput(), [rows(cell) for cell in cells]
    if spread == "row groups":
        format.buffer_size = 0
    parts = {"one batch": [[rows(*cells)]], "parts": [[b] for b in batches]}.get(spread, [batches])
    files = write_parts(format, tmp_path, [], *parts)
    assert len({pq.read_schema(part) for part in files}) == 1
    assert sorted(tmp_path.iterdir()) == files
    assert pq.read_table(tmp_path)["x"].to_pylist() == cells


@pytest.mark.parametrize(
    "cells",
    [
        [1, "a"],
        ["a", b"a"],
        [True, 1],
        [1.5, True],
        [2**53 + 1, 0.5],
        [Decimal(1), 0.5],
        [date(2020, 1, 2), datetime(2020, 1, 2, 3)],
        [datetime(2020, 1, 2), datetime(2020, 1, 2, tzinfo=UTC)],
        [[1], ["a"]],
        [1j],
    ],
    ids=str,
)
def test_values_are_never_coerced_to_share_a_column(folder, cells):
    for parts in [[rows(*cells)]], [[rows(cell)] for cell in cells]:
        with pytest.raises(rr.RayReduceError, match="column 'x' do not fit one type"):
            write_parts(rr.ParquetOutput(), folder(), *parts)


def test_new_fields_become_columns_of_every_part(tmp_path):
    format = rr.ParquetOutput()
    first, second = [(None, {"a": {"p": 1}})], [(None, {"b": "x", "a": {"q": 2}})]
    files = write_parts(format, tmp_path, [first], [second])
    before = [part.read_bytes() for part in files]
    format.reconcile(list(map(str, files)))
    assert [part.read_bytes() for part in files] == before
    assert values(format.input_format(), tmp_path) == [
        {"a": {"p": 1, "q": None}, "b": None},
        {"a": {"p": None, "q": 2}, "b": "x"},
    ]


def test_dicts_that_are_always_empty(tmp_path):
    path = write(rr.ParquetOutput(), tmp_path, rows({"a": {}, "b": [{}]}, None))
    assert pq.read_table(path)["x"].to_pylist() == [{"a": None, "b": [None]}, None]


def test_a_batchs_own_types_are_kept(tmp_path):
    columns = {
        "small": pa.array([1], pa.int8()),
        "at": pa.array([1], pa.timestamp("ns", "Europe/Paris")),
        "map": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int32())),
    }
    write_parts(rr.ParquetOutput(), tmp_path, [], [table(**columns)])
    assert pq.read_table(tmp_path).equals(pa.table(columns))


def test_a_schema_names_and_types_the_columns(folder):
    schema = pa.schema({"n": pa.int16(), "counts": pa.map_(pa.string(), pa.int64())})
    format = rr.ParquetOutput(schema=schema)
    assert pq.read_schema(write(format, folder())) == schema
    path = write(format, folder(), [(None, {"n": 1, "counts": {"a": 2}})])
    assert pq.read_table(path).to_pylist() == [{"n": 1, "counts": [("a", 2)]}]
    with pytest.raises(rr.RayReduceError, match="column 'n'"):
        write(format, folder(), [(2.5, None)])


def test_limits(folder):
    deep = 1
    for _ in range(32):
        deep = [deep]
    assert values(rr.ParquetInput(), write(rr.ParquetOutput(), folder(), rows(deep))) == [
        {"x": deep}
    ]
    with pytest.raises(rr.RayReduceError, match="32 deep"):
        write(rr.ParquetOutput(), folder(), rows([deep]))
    with pytest.raises(rr.RayReduceError, match="10,000 different fields"):
        write(rr.ParquetOutput(), folder(), [(None, {str(n): n}) for n in range(10_001)])


@pytest.mark.parametrize("name", ["pickled object", "mixed 0"])
def test_no_name_makes_a_column_pass_for_the_engines_own(tmp_path, name):
    column = pa.array([pickle.dumps(5)], pa.large_binary())
    pq.write_table(pa.table({name: column}), tmp_path / "a")
    assert values(rr.ParquetInput(), tmp_path / "a") == [{name: pickle.dumps(5)}]


@pytest.mark.parametrize(
    ("kind", "kept", "lost"),
    [
        (date, datetime(2020, 1, 2), datetime(2020, 1, 2, 5)),
        (bool, 1, 7),
        (pa.list_(pa.struct({"x": pa.int32()})), [{"x": 1}], [{"x": 1, "y": 2}]),
    ],
)
def test_a_schema_never_drops_part_of_a_value(folder, kind, kept, lost):
    format = rr.ParquetOutput(schema={"a": kind})
    assert len(pq.read_table(write(format, folder(), [(None, {"a": kept})]))) == 1
    with pytest.raises(rr.RayReduceError, match="column 'a'"):
        write(format, folder(), [(None, {"a": lost})])


@pytest.mark.parametrize(
    "options",
    [{}, {"data_page_version": "2.0"}, {"use_dictionary": False, "write_page_checksum": True}],
    ids=str,
)
def test_the_pages_of_a_column_add_up_to_its_footer(options, tmp_path):
    texts = [f"{n:0{3000 if n < 20 else 5}}" for n in range(30_000)]  # long statistics, then short
    rows, path = pa.table({"text": texts}), tmp_path / "a"
    pq.write_table(rows, path, data_page_size=9000, write_batch_size=10, **options)
    chunk = pq.read_metadata(path).row_group(0).column(0)
    with path.open("rb") as file:
        pages = list(pages_of(file, chunk))
    assert pages[0].is_dictionary == pages[1].uses_dictionary == chunk.has_dictionary_page
    assert sum(page.values for page in pages if not page.is_dictionary) == len(texts)
    assert 0.9 < sum(page.size for page in pages) / chunk.total_uncompressed_size < 1


@pytest.mark.parametrize("value", [lambda n: "x" * 100_000, lambda n: f"{n:0100000}"])
@pytest.mark.parametrize("wrap", [lambda text: text, lambda text: {"inner": text}])
def test_large_rows_after_many_small_ones_come_in_small_batches(value, wrap, tmp_path):
    cells = [None] * 100_000 + [wrap(value(n)) for n in range(200)]
    pq.write_table(pa.table({"x": cells}), tmp_path / "a", write_batch_size=1)
    task = TaskContext()
    task.memory = 16 << 20
    with task.active():
        batches = list(items(rr.ParquetInput(), tmp_path, batches=True))
    assert max(batch.nbytes for batch in batches) < task.memory // 4
    assert [row["x"] for batch in batches for _, row in batch] == cells


def test_row_groups_may_have_more_categories_than_their_indices_can_number(tmp_path):
    kind, texts = pa.dictionary(pa.int8(), pa.string()), list(map(str, range(300)))
    with pq.ParquetWriter(tmp_path / "a", pa.schema({"x": kind})) as writer:
        for start in range(0, 300, 100):
            writer.write_table(pa.table({"x": pa.array(texts[start : start + 100], kind)}))
    assert [row["x"] for row in values(rr.ParquetInput(), tmp_path)] == texts


def test_any_damage_to_a_page_header_is_named_or_harmless(tmp_path, file):
    pq.write_table(ROWS.select(["text"]), path := tmp_path / "good")
    data, named = path.read_bytes(), 0
    for place, byte in product(range(4, 24), [b"\0", b"\x1c", b"\xff"]):
        try:
            read(rr.ParquetInput(), file(data[:place] + byte + data[place + 1 :]))
        except rr.RayReduceError:
            named += 1
    assert named > 20


CODECS = ["none", "snappy", "gzip", "zstd", "brotli", "lz4"]


def stored(cells, **options):
    """A file of one column, its chunk and its pages."""
    pq.write_table(pa.table({"x": cells}), file := io.BytesIO(), **options)
    chunk = pq.read_metadata(file).row_group(0).column(0)
    return file, chunk, list(pages_of(file, chunk))


@settings(max_examples=30)
@given(
    st.lists(st.tuples(st.integers(1, 200), st.integers(0, 40)), min_size=1, max_size=5),
    st.integers(1, 3),
    st.sampled_from(CODECS),
    st.sampled_from(["1.0", "2.0"]),
    st.integers(200, 3000),
)
def test_the_rows_of_lists_that_are_said_to_fit_do(stretches, depth, codec, version, room):
    lengths = [length for count, length in stretches for _ in range(count)]
    cells, kind = [[1] * length for length in lengths], pa.list_(pa.int8())
    for _ in range(depth - 1):
        cells, kind = (
            [[cell[:1], cell[1:]] if cell[1:] else [cell] for cell in cells],
            pa.list_(kind),
        )
    options = {"data_page_size": 500, "write_batch_size": 50, "use_dictionary": False}
    file, chunk, pages = stored(
        pa.array(cells, kind), compression=codec, data_page_version=version, **options
    )
    count = fitting_rows(file, chunk, depth, [(page, page.values) for page in pages], room)
    assert np.convolve(np.maximum(lengths, 1), np.ones(count)).max() <= room
    assert count >= min(room // 400, len(lengths))


@settings(max_examples=30)
@given(st.lists(st.binary(max_size=5) | st.text("aé\0").map(str.encode), min_size=1))
def test_the_longest_entry_of_a_dictionary_is_right_or_unknown(entries):
    file, chunk, pages = stored(entries)
    assert longest_entry(file, chunk, pages[0]) in (None, max(map(len, entries)))


@pytest.mark.parametrize("codec", CODECS)
def test_the_longest_entry_of_plain_text_is_known(codec):
    file, chunk, pages = stored(["a", "x" * 256, "", "b" * 3000, "é"], compression=codec)
    assert longest_entry(file, chunk, pages[0]) == 3000
