"""What all formats share: arguments, empty files, compression, and a user's own format."""

import bz2
import gzip
import lzma
import pickle
import random
import subprocess
import sys
import zlib

import pyarrow as pa
import pytest

import rayreduce as rr
from rayreduce.formats import files
from rayreduce.fs.stores.base import BlockLocation

from .helpers import read, values, write

COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "deflate": zlib.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
}
READERS = [
    rr.TextInput(),
    rr.NLineInput(2),
    rr.KeyValueInput(),
    rr.FixedLengthInput(4),
    rr.CsvInput(),
    rr.JsonLinesInput(),
    rr.ParquetInput(),
    rr.SequenceFileInput(),
    rr.RecordInput(),
    rr.AvroInput(),
    rr.OrcInput(),
    rr.WarcInput(),
]


@pytest.mark.parametrize("format", READERS, ids=lambda format: type(format).__name__)
@pytest.mark.parametrize("name", ["empty", "empty.gz", "empty.xz"])
def test_an_empty_file_has_no_records(file, format, name):
    format = pickle.loads(pickle.dumps(format))
    assert read(format, file(b"", name)) == read(format, file(b"", name), batches=True) == []


@pytest.mark.parametrize("extension", COMPRESSORS)
def test_all_the_members_of_a_compressed_file_are_read(file, extension):
    data = b"".join(map(COMPRESSORS[extension], [b"one\ntw", b"", b"o\nthree\n"]))
    assert values(rr.TextInput(), file(data, f"a.{extension}"), 5) == ["one", "two", "three"]


@pytest.mark.parametrize("extension", COMPRESSORS)
@pytest.mark.parametrize("damage", ["half", "last byte", "plain", "second member"])
def test_a_damaged_compressed_file_is_named(file, extension, damage):
    data = COMPRESSORS[extension](random.Random(0).randbytes(5000).hex().encode())
    data = {
        "half": data[: len(data) // 2],
        "last byte": data[:-1],
        "plain": b"this was never compressed\n",
        "second member": data + data[:40],
    }[damage]
    with pytest.raises(rr.RayReduceError, match=rf"logs\.{extension} is cut short"):
        read(rr.TextInput(), file(data, f"logs.{extension}"))


@pytest.mark.parametrize("extension", COMPRESSORS)
@pytest.mark.parametrize(
    "output",
    [rr.TextOutput, rr.CsvOutput, rr.JsonLinesOutput, rr.RecordOutput],
)
def test_compressed_output_reads_back(folder, output, extension):
    format, pairs = output(compression=extension), [(f"k{n}", "v" * 50) for n in range(200)]
    plain, packed = write(output(), folder(), pairs), write(format, folder(), pairs)
    write(format, packed.parent, name="part-00001")
    assert packed.stat().st_size < plain.stat().st_size / 2
    assert read(format.input_format(), packed.parent) == read(format.input_format(), plain)


def test_other_tools_read_compressed_output(folder):
    for codec, module in {"gzip": gzip, "bzip2": bz2, "xz": lzma, "deflate": zlib}.items():
        path = write(rr.TextOutput(compression=codec), folder(), [("a", 1)])
        assert module.decompress(path.read_bytes()) == b"a\t1\n"


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda: rr.TextInput("klingon"), "encoding"),
        (lambda: rr.TextInput("hex"), "encoding"),
        (lambda: rr.TextInput(errors="skip"), "errors"),
        (lambda: rr.TextInput(delimiter=""), "delimiter"),
        (lambda: rr.NLineInput(0), "number of lines"),
        (lambda: rr.TextOutput("\n"), "separator"),
        (lambda: rr.TextOutput(compression="rar"), "gzip, bzip2"),
        (lambda: rr.TextOutput(directory="year"), "function"),
        (lambda: rr.FixedLengthInput(4, key_size=5), "key_size"),
        (lambda: rr.CsvInput(delimiter="::"), "delimiter"),
        (lambda: rr.CsvInput({"a": "integer-ish"}), "schema"),
        (lambda: rr.CsvInput(names=["a", "a"]), "twice"),
        (lambda: rr.CsvOutput(header=False), "columns="),
        (lambda: rr.ParquetInput(columns="name"), "list"),
        (lambda: rr.ParquetOutput(columns=[]), "list"),
        (lambda: rr.ParquetOutput(compression="xz"), "snappy"),
        (lambda: rr.SequenceFileOutput("Txt"), "key_class"),
        (lambda: rr.SequenceFileOutput(compression="xz"), "snappy"),
        (lambda: rr.SqlInput(" ;"), "query"),
    ],
)
def test_a_wrong_argument_is_refused_when_the_format_is_built(build, named):
    with pytest.raises(rr.RayReduceError, match=named):
        build()


def test_building_a_format_loads_no_parser():
    script = (
        "import sys, rayreduce as rr\n"
        "rr.CsvInput(), rr.CsvOutput(), rr.JsonLinesInput(), rr.ParquetOutput(), rr.SqlInput('q')\n"
        "print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    heavy = {"pyarrow.parquet", "pyarrow.csv", "pyarrow.json", "sqlalchemy", "msgspec", "pandas"}
    assert not heavy.intersection(loaded)


def test_splits_know_the_nodes_that_hold_them(file, monkeypatch):
    blocks = [BlockLocation(100 * n, 100, (f"node{n}", "all")) for n in range(3)]
    monkeypatch.setattr(files, "block_locations", lambda _: [blocks])
    (whole,) = rr.TextInput().find(str(file("x" * 300)))
    assert whole.block_size == 100
    found = [set(split.hosts) for split in rr.TextInput().cut(whole, 110)]
    assert found == [{"node0", "all"}, {"node1", "all"}, {"node2", "all"}]


class Words(rr.FileInputFormat):
    def read(self, file, split):
        for number, line in enumerate(file):
            yield number, line.split()


class Numbered(rr.FileOutputFormat):
    def write(self, file, batch):
        for key, words in batch:
            file.write(b"%d: %s\n" % (key, b"+".join(words)))


def test_a_users_own_formats_get_compression_and_folders(file, tmp_path):
    output = Numbered(compression="gzip", directory=lambda key, words: f"width={len(words)}")
    job = rr.Job(input_format=Words(), output_format=output)
    job.run(file(gzip.compress(b"a b\nc\nd e\n"), "in.gz"), tmp_path / "out", runner="inline")
    written = (tmp_path / "out/width=2/part-00000.gz").read_bytes()
    assert gzip.decompress(written) == b"0: a+b\n2: d+e\n"
