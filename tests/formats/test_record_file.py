from datetime import date
from decimal import Decimal
from pathlib import Path

import pytest

import rayreduce as rr

from .helpers import read, table, write

BATCHES = [
    [("a", 1), ("b", None)],
    [(1.5, (b"x", True)), (-0.0, (b"", False))],
    [],
    [((1, "two"), {"set": {1}}), (None, Decimal("1.10")), (2**80, date(2020, 1, 2))],
]
PAIRS = [pair for batch in BATCHES for pair in batch]
VERSION_1 = Path(__file__).with_name("version-1.records")


@pytest.mark.parametrize("compression", [None, "zstd", "gzip"])
@pytest.mark.parametrize("size", [1, 700, 1 << 20])
def test_records_keep_their_types_at_every_split_size(tmp_path, compression, size):
    write(rr.RecordOutput(compression=compression), tmp_path, *BATCHES, table(n=[1]))
    assert repr(read(rr.RecordInput(), tmp_path, size)) == repr([*PAIRS, (None, {"n": 1})])


def test_a_large_batch_can_be_read_in_parallel(tmp_path):
    pairs = [(n, "x" * 1000) for n in range(5000)]
    path, format = write(rr.RecordOutput(), tmp_path, pairs), rr.RecordInput()
    assert len(format.cut(*format.find(str(path)), 1 << 16)) >= 4
    assert read(format, path, 1 << 16) == pairs


def test_a_file_with_no_records_can_be_cut(tmp_path):
    assert read(rr.RecordInput(), write(rr.RecordOutput(), tmp_path), 1) == []


def test_version_1_still_opens():
    assert repr(read(rr.RecordInput(), VERSION_1, 500)) == repr(PAIRS)


def test_a_newer_version_and_a_stranger_are_refused(file):
    data = VERSION_1.read_bytes()
    with pytest.raises(rr.RayReduceError, match=r"version 2.*Upgrade"):
        read(rr.RecordInput(), file(data[:8] + b"\2" + data[9:]))
    with pytest.raises(rr.RayReduceError, match="not written by RecordOutput"):
        read(rr.RecordInput(), file("a\t1\n"))


@pytest.mark.parametrize("size", [10, 1 << 20])
def test_damage_never_changes_a_record(file, size):
    data = VERSION_1.read_bytes()
    for at in range(16, len(data) - 48, 37):
        for damaged in data[:at], data[:at] + bytes([data[at] ^ 64]) + data[at + 1 :]:
            with pytest.raises(rr.RayReduceError, match="cut short or damaged"):
                read(rr.RecordInput(), file(damaged), size)
