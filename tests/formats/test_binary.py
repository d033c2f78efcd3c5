import gzip

import pytest

import rayreduce as rr

from .helpers import read, write


def test_whole_files(file, tmp_path):
    big = bytes(range(256)) * 5000
    paths = [file(big, "a"), file(b"", "b"), file(gzip.compress(big), "c.gz")]
    expected = list(zip(map(str, paths), [big, b"", big], strict=True))
    assert read(rr.WholeFileInput(), tmp_path, 10) == expected


@pytest.mark.parametrize(("name", "pack"), [("a", bytes), ("a.gz", gzip.compress)])
def test_a_whole_file_past_the_limit(file, name, pack):
    with pytest.raises(rr.RayReduceError, match="max_record_size"):
        read(rr.WholeFileInput(max_record_size=9999), file(pack(bytes(10_000)), name))


@pytest.mark.parametrize("size", [1, 4, 5, 7, 1000])
@pytest.mark.parametrize("key_size", [0, 2, 5])
def test_fixed_lengths_at_every_split_size(tmp_path, size, key_size):
    records = [bytes(range(n, n + 5)) for n in range(9)]
    pairs = [(record[:key_size], record[key_size:]) for record in records]
    format = rr.FixedLengthOutput(5, key_size)
    assert write(format, tmp_path, pairs).read_bytes() == b"".join(records)
    assert read(format.input_format(), tmp_path, size) == pairs


@pytest.mark.parametrize("size", [1, 1000])
def test_a_last_record_cut_short(file, size):
    good, bad = read(rr.FixedLengthInput(4), file(b"abcdef"), size)
    assert (good, bad.offset) == ((b"", b"abcd"), 4)
    assert "2 bytes into" in bad.reason


@pytest.mark.parametrize(
    ("format", "pair", "message"),
    [
        (rr.FixedLengthOutput(), (b"a", b"bcd"), "record as 3 bytes.*has 4"),
        (rr.FixedLengthOutput(3, 1), (b"ab", b"c"), "key as 1 bytes.*has 2"),
        (rr.FixedLengthOutput(), (b"a", 12), "bytes or text, not 12"),
    ],
)
def test_a_record_that_does_not_fit(tmp_path, format, pair, message):
    with pytest.raises(rr.RayReduceError, match=message):
        write(format, tmp_path, [(b"a", "bc")], [pair])
