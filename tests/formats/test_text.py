import io
import re
from codecs import BOM_UTF8
from datetime import date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rayreduce as rr
from rayreduce.formats.lines import read_lines
from rayreduce.records.columns import pickled_column

from .helpers import columnar, read, values, write

SIZES = st.integers(1, 12)


def model(data, terminator=rb"\r\n|\r|\n"):
    """Each line's offset and bytes."""
    lines, start = [], 0
    for match in re.finditer(terminator, data):
        lines.append((start, data[start : match.start()]))
        start = match.end()
    if data[start:] and data != BOM_UTF8:
        lines.append((start, data[start:]))
    return [(at, line if at else line.removeprefix(BOM_UTF8)) for at, line in lines]


def pieces(*choices):
    return st.lists(st.sampled_from(choices), max_size=25).map(b"".join)


@given(pieces(b"a", "é".encode(), b"\n", b"\r", b"\r\n", BOM_UTF8), SIZES)
def test_lines_are_the_same_at_every_split_size(file, data, size):
    assert read(rr.TextInput(), file(data), size) == [(at, x.decode()) for at, x in model(data)]


@given(
    pieces(b"a", b"b", b"\n", b"\r", BOM_UTF8), SIZES, st.sampled_from(["a", "ab", "\n\n", "aba"])
)
def test_delimiters_that_overlap_are_the_same_at_every_split_size(file, data, size, delimiter):
    format = rr.TextInput(encoding=None, delimiter=delimiter)
    assert read(format, file(data), size) == model(data, re.escape(delimiter.encode()))


def test_a_long_run_of_overlapping_delimiters(file):
    data = b"a" + b"\n" * 20_001 + b"b"
    format = rr.TextInput(encoding=None, delimiter="\n\n")
    assert read(format, file(data), 4999) == model(data, b"\n\n")


@given(pieces(b"a", b"\n", b"\r", BOM_UTF8), st.integers(1, 4))
def test_a_pipe_may_give_any_number_of_bytes(data, step):
    pipe = io.BytesIO(data)
    found = read_lines(lambda size: pipe.read(min(size, step)), "a pipe", skip_bom=True)
    assert [line for lines in found for line in lines] == [line for _, line in model(data)]


def test_lines_longer_than_a_block(file):
    lines = ["x" * 3_000_000, "", "y" * ((1 << 20) - 4), "z"]
    path = file("\r\n".join(lines))
    for size in 300_000, 1 << 20, 1 << 30:
        assert values(rr.TextInput(), path, size) == lines


@pytest.mark.parametrize("size", [3, 50, 1000])
@pytest.mark.parametrize("ending", ["", "\r\nlast"])
def test_a_record_past_the_limit_is_refused_with_its_place(file, size, ending):
    format = rr.TextInput(max_record_size=100)
    assert values(format, file("ab\n" + "x" * 100 + ending), size)[1] == "x" * 100
    with pytest.raises(rr.RayReduceError, match=r"offset 3 of .*input.*max_record_size"):
        read(format, file("ab\n" + "x" * 101 + ending), size)


def test_an_endless_line_is_refused_without_reading_it_all():
    with pytest.raises(rr.RayReduceError, match="larger than"):
        list(read_lines(bytes, "zeros", limit=1 << 22))


def test_undecodable_lines_are_bad_records_among_the_good(file):
    path = file(b"ok\ncaf\xe9\nfine\n")
    first, bad, last = read(rr.TextInput(), path)
    assert (first, bad.offset, last) == ((0, "ok"), 3, (8, "fine"))
    assert "encoding=" in bad.reason and "errors=" in bad.reason
    assert values(rr.TextInput("cp1252"), path, 2)[1] == "café"
    assert values(rr.TextInput(errors="replace"), path)[1] == "caf\ufffd"


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32", "utf-8-sig", "shift_jis"])
def test_other_encodings(file, encoding):
    path = file("日本語\r\nポ|ソ\n".encode(encoding))
    assert values(rr.TextInput(encoding), path, 3) == ["日本語", "ポ|ソ"]
    assert values(rr.TextInput(encoding, delimiter="|"), path, 3) == ["日本語\r\nポ", "ソ\n"]


def test_keys_and_values(file):
    path = file("a\tb\tc\nalone\n\n\tv\nk::é\n")
    expected = [("a", "b\tc"), ("alone", ""), ("", ""), ("", "v"), ("k::é", "")]
    assert read(rr.KeyValueInput(), path, 4) == expected
    assert read(rr.KeyValueInput("::", encoding=None), path)[-1] == (b"k", "é".encode())


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_n_lines_to_a_split(tmp_path, compression):
    lines = [str(n) * 40 for n in range(7)]
    path = write(rr.TextOutput(compression=compression), tmp_path, [(x, None) for x in lines])
    format = rr.NLineInput(3)
    splits = format.cut(*format.find(str(path)), 1 << 30)
    found = [[line for batch in format.reader(split) for _, line in batch] for split in splits]
    assert found == [lines[:3], lines[3:6], lines[6:]]


def test_cutting_is_lazy(file):
    splits = rr.TextInput().cut(rr.FileSplit(str(file("text")), 0, 1 << 50, is_whole=True), 1 << 10)
    assert len(splits) == 1 << 40
    assert splits[-1].end == 1 << 50


def printed(value):
    if isinstance(value, tuple):
        return b"\t".join(map(printed, value))
    return b"" if value is None else value if isinstance(value, bytes) else str(value).encode()


WORDS = st.text(st.characters(codec="utf-8", exclude_characters="\r\n"), max_size=4)
KINDS = [
    st.booleans(),
    st.integers(),
    st.floats(),
    st.floats(-1e11, 1e11),
    st.integers(-(10**11), 10**11).map(float),
    st.dates(),
    st.datetimes(),
    WORDS,
    st.sampled_from([b"", b"\xff", b"\t"]),
    st.tuples(st.integers(), st.none() | st.floats(), st.tuples(WORDS)),
    st.sampled_from([Decimal("1.50"), [1, "a"], {"a": 1}, 1, 1.0, True]),
]
COLUMNS = st.sampled_from(KINDS).flatmap(lambda k: st.lists(st.none() | k, min_size=4, max_size=4))


@given(COLUMNS, COLUMNS)
def test_output_is_what_str_gives_whatever_the_column(folder, keys, values):
    pairs = list(zip(keys, values, strict=True))
    expected = b"".join(printed(tuple(x for x in p if x is not None)) + b"\n" for p in pairs)
    for batch in columnar(pairs), rr.Batch(pickled_column(keys), pickled_column(values)):
        path = write(rr.TextOutput(), folder(), batch.slice(0, 1), batch.slice(1, 4))
        assert path.read_bytes() == expected


def test_floats_of_every_magnitude(tmp_path):
    rng = np.random.default_rng(0)
    floats = (rng.standard_normal(20_000) * 10.0 ** rng.integers(-8, 20, 20_000)).tolist()
    floats += [round(x, 2) for x in floats] + [1e-4, 1e10, 1e16, -0.0, 9999999999.999998]
    path = write(rr.TextOutput(), tmp_path, [(None, x) for x in floats])
    assert path.read_text().split() == list(map(str, floats))


@pytest.mark.parametrize(
    "column",
    [
        pa.array([0.1, 2], pa.float32()),
        pa.array([2**64 - 1], pa.uint64()),
        pa.array(["a", "b"]).dictionary_encode(),
        pa.array(["a"], pa.string_view()),
        pa.array([datetime(2020, 1, 2, 3, 4, 5, 6000)], pa.timestamp("ms")),
        pa.array([datetime(2020, 1, 2)], pa.timestamp("s", "UTC")),
        pa.array([date(5, 1, 2)]),
        pa.array([{"a": [1.0]}]),
    ],
    ids=lambda column: str(column.type),
)
def test_a_users_own_arrow_types(tmp_path, column):
    path = write(rr.TextOutput(), tmp_path, rr.Batch(pa.nulls(len(column)), column))
    assert path.read_text().splitlines() == list(map(str, column.to_pylist()))


@pytest.mark.parametrize("pair", [("a\n", 1), (1, b"a\rb"), (1, (2, "x\ny"))])
def test_a_newline_in_the_output_is_refused(tmp_path, pair):
    with pytest.raises(rr.RayReduceError, match=re.escape(repr(pair)) + " holds a newline"):
        write(rr.TextOutput(), tmp_path, [("fine", "too"), pair])


def test_output_reads_back_as_pairs_of_strings(tmp_path):
    format = rr.TextOutput(separator="|")
    write(format, tmp_path, [("a", (1, 2)), ("caf\udce9", None)], [])
    assert read(format.input_format(), tmp_path) == [("a", "1|2"), ("caf\udce9", "")]


@pytest.mark.parametrize("errors", ["strict", "replace"])
def test_utf16_is_refused_whole_since_its_later_lines_would_decode(file, errors):
    with pytest.raises(rr.RayReduceError, match='encoding="utf-16"'):
        read(rr.TextInput(errors=errors), file("ab\ncd\n".encode("utf-16")))


@pytest.mark.parametrize("text", ["plain é", "", '5" nail', "a\tb", "a,b\\", "\0"])
def test_text_beside_a_number_is_written_as_it_is(tmp_path, text):
    path = write(rr.TextOutput(), tmp_path, [(-1, text), (2, "z")])
    assert path.read_bytes().decode() == f"-1\t{text}\n2\tz\n"


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "<>"])
@pytest.mark.parametrize("size", [1 << 40, 1_500_000])
def test_lines_of_megabytes_among_short_ones(file, ending, size):
    lengths = [(2 << 20) - 1, 3 << 20, 0, 5, (1 << 20) + 7, 2, 2_500_000]
    lines = [letter * length for letter, length in zip("abcdefg", lengths, strict=True)]
    format = rr.TextInput(delimiter=ending if ending == "<>" else None)
    assert [line for _, line in read(format, file(ending.join(lines).encode()), size)] == lines
