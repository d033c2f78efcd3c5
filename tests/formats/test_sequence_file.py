import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rayreduce as rr
from rayreduce.formats import hadoop_codecs
from rayreduce.formats.sequence_file import writables
from rayreduce.formats.sequence_file.input import read_header

from .helpers import read, write, write_parts

PAIRS = [(f"clé {n}" * (n % 40), random.Random(n).randbytes(n % 300)) for n in range(400)]
BATCHES = [PAIRS[start : start + 50] for start in range(0, len(PAIRS), 50)]
LAYOUTS = [{}] + [
    {"compression": codec, "block": block} for codec in hadoop_codecs.CLASSES for block in (1, 0)
]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_records_are_the_same_at_every_split_size(tmp_path, layout):
    write(rr.SequenceFileOutput(**layout), tmp_path, *BATCHES)
    for size in 997, 20_000, 1 << 30:
        assert read(rr.SequenceFileInput(), tmp_path, size) == PAIRS


@pytest.mark.parametrize("layout", LAYOUTS[:3], ids=str)
def test_a_cut_at_every_byte(tmp_path, layout):
    write(rr.SequenceFileOutput(**layout), tmp_path, [(1, None)], [(2, None), (3, None)])
    assert read(rr.SequenceFileInput(), tmp_path, 1) == [(1, None), (2, None), (3, None)]


def test_a_sequence_file_can_hold_another(folder):
    inner = write(rr.SequenceFileOutput(), folder(), *BATCHES).read_bytes()
    outer = write(rr.SequenceFileOutput(), folder(), [("a", inner)], [("b", inner)])
    assert read(rr.SequenceFileInput(), outer, 5000) == [("a", inner), ("b", inner)]


@given(st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(-300, 300), min_size=1))
def test_variable_length_integers(numbers):
    encoded = b"".join(writables.vints(np.array(numbers)).to_pylist())
    assert writables.read_vints(encoded, len(numbers)).tolist() == numbers


def test_classes_follow_the_values_and_reach_the_empty_parts(tmp_path):
    for part in write_parts(rr.SequenceFileOutput(), tmp_path, [], [[(True, 1.5)]]):
        with part.open("rb") as file:
            header, _ = read_header(file, str(part))
        assert (header.key_class, header.value_class) == ("BooleanWritable", "DoubleWritable")
    assert read(rr.SequenceFileInput(), tmp_path) == [(True, 1.5)]


@pytest.mark.parametrize(
    ("value_class", "parts"),
    [
        (None, [[[(0, 1)], [(0, 2.5)]]]),
        (None, [[[(0, 1)]], [[(0, "a")]]]),
        (None, [[[(0, 1), (0, None)]]]),
        (None, [[[(0, (1, 2))]]]),
        ("IntWritable", [[[(0, 2**31)]]]),
        ("LongWritable", [[[(0, 2.5)]]]),
        ("DoubleWritable", [[[(0, "1")]]]),
        ("NullWritable", [[[(0, 1)]]]),
    ],
)
def test_values_that_one_class_cannot_hold(tmp_path, value_class, parts):
    with pytest.raises(rr.RayReduceError, match="value_class="):
        write_parts(rr.SequenceFileOutput(value_class=value_class), tmp_path, *parts)


def test_a_class_that_is_given_converts_without_loss(tmp_path):
    write(rr.SequenceFileOutput("Text", "DoubleWritable"), tmp_path, [((1, "a"), 1), (2, 2.5)])
    assert repr(read(rr.SequenceFileInput(), tmp_path)) == repr([("1\ta", 1.0), ("2", 2.5)])


def test_text_that_is_not_utf8(tmp_path):
    write(rr.SequenceFileOutput("Text"), tmp_path, [(b"ok", 1), (b"\xff", 2)])
    good, bad = read(rr.SequenceFileInput(), tmp_path)
    assert good == ("ok", 1) and "errors=" in bad.reason
    assert read(rr.SequenceFileInput(as_text=True), tmp_path) == [(b"ok", b"1"), (b"\xff", b"2")]


def test_an_unknown_class_is_read_raw(tmp_path, file):
    data = write(rr.SequenceFileOutput(), tmp_path, [("a", None)]).read_bytes()
    path = file(data.replace(b"io.Text", b"io.Mine"))
    with pytest.raises(rr.RayReduceError, match=r"'Mine'.*raw=True"):
        read(rr.SequenceFileInput(), path)
    assert read(rr.SequenceFileInput(raw=True), path) == [(b"\1a", b"")]


@pytest.mark.parametrize("layout", LAYOUTS[:3], ids=str)
def test_a_file_cut_short_is_named(tmp_path, file, layout):
    data = write(rr.SequenceFileOutput(**layout), tmp_path, PAIRS).read_bytes()
    for length in 10, len(data) // 2, len(data) - 1:
        for size in 3000, 1 << 30:
            with pytest.raises(rr.RayReduceError, match="input is cut short"):
                read(rr.SequenceFileInput(), file(data[:length]), size)
    with pytest.raises(rr.RayReduceError, match="not a SequenceFile"):
        read(rr.SequenceFileInput(), file("a\tb\n"))


@pytest.mark.parametrize("layout", LAYOUTS[:3], ids=str)
def test_a_record_past_the_limit(tmp_path, layout):
    write(rr.SequenceFileOutput(**layout), tmp_path, [(1, bytes(5000))])
    with pytest.raises(rr.RayReduceError, match="max_record_size"):
        read(rr.SequenceFileInput(max_record_size=1000), tmp_path)
