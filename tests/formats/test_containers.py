"""Archives, codecs and binary formats, known by their first bytes."""

import bz2
import gzip
import io
import lzma
import os
import random
import struct
import tarfile
import zipfile

import lz4.frame
import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest
from backports import zstd
from helpers import put, values

import rayreduce as rr
from rayreduce.formats import compression

from .helpers import read, write

MEMBERS = {"./a.txt": b"one\ntwo\n", "d/b.txt.gz": gzip.compress(b"three\n"), "d/empty": b""}
MEMBERS |= {"_SUCCESS": b"no\n", "__MACOSX/a.txt": b"no\n", "d/._b.txt": b"no\n"}


def tar(members, mode="w", format=tarfile.PAX_FORMAT):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode=mode, format=format) as archive:
        for name, content in members.items():
            (info := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return data.getvalue()


def zipped(members):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.mkdir("d")
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


def table_as(write_table):
    write_table(pa.table({"n": range(200)}), data := pa.BufferOutputStream())
    return data.getvalue().to_pybytes()


ARCHIVES = {
    "a.tar": tar(MEMBERS),
    "gnu.tar": tar(MEMBERS, format=tarfile.GNU_FORMAT),
    "a.tgz": tar(MEMBERS, "w:gz"),
    "a.tar.bz2": tar(MEMBERS, "w:bz2"),
    "a.zip": zipped(MEMBERS),
    "joined.tar": tar({"a": b"one\ntwo\n"}) + tar({"b": b"three\n"}),
    "nested.zip": zipped({"inner.tar.xz": tar({"deep.zip": zipped(MEMBERS)}, "w:xz")}),
}


@pytest.mark.parametrize("name", ARCHIVES)
@pytest.mark.parametrize("size", [100, None])
def test_an_archives_members_are_read_as_files_whatever_its_name(file, name, size):
    for source in (file(ARCHIVES[name], name), file(ARCHIVES[name], "download")):
        assert values(source, split_size=size) == ["one", "two", "three"]


def test_archives_on_every_store(root):
    for name in ("a.tgz", "a.zip"):
        assert values(put(f"{root}/{name}", ARCHIVES[name]), split_size=300) == [
            "one",
            "two",
            "three",
        ]


def test_a_zip_file_is_shared_among_maps_and_each_record_knows_its_member(file, tmp_path):
    members = {f"{n}.txt": random.Random(n).randbytes(500).hex() for n in range(20)}
    source = file(zipped(members), "a.zip")
    job = rr.Job(lambda _, line: [(rr.context().input_file, line)], reducers=0, split_size=3000)
    result = job.run(source, tmp_path / "out", runner="inline")
    assert list(result.records()) == [(f"{source}/{n}", text) for n, text in members.items()]
    assert result.counters["job"]["maps"] > 3


@pytest.mark.parametrize("pack", [tar, zipped, lambda members: tar(members, "w:gz")])
def test_every_reader_takes_members(file, folder, pack):
    def twice(content, format, **options):
        name = {tar: "a.tar", zipped: "a.zip"}.get(pack, "a.tar.gz")
        return read(format, file(pack({"a": content, "b": content}), name), **options)

    assert twice(b"n\n1\n", rr.CsvInput()) == [(None, {"n": "1"})] * 2
    assert twice(b'{"n":1}', rr.JsonLinesInput(), batches=True) == [(None, {"n": 1})] * 2
    assert twice(b"a\nb\n", rr.NLineInput(1)) == [(0, "a"), (2, "b")] * 2
    assert twice(b"ab", rr.FixedLengthInput(2, 1)) == [(b"a", b"b")] * 2
    assert [(key[-2:], data) for key, data in twice(b"x", rr.WholeFileInput())] == [
        ("/a", b"x"),
        ("/b", b"x"),
    ]
    assert len(twice(table_as(pq.write_table), rr.ParquetInput())) == 400
    for format in (rr.RecordOutput(), rr.SequenceFileOutput()):
        content = write(format, folder(), [("k", 1)]).read_bytes()
        assert twice(content, format.input_format()) == [("k", 1)] * 2


def test_a_reader_of_bytes_gets_a_document_or_a_table_as_it_is(file):
    for name, content in {
        "a.docx": zipped(MEMBERS),
        "a.parquet": table_as(pq.write_table),
        "a.bin": gzip.compress(b"a"),
    }.items():
        assert values(file(content, name), rr.WholeFileInput()) == [content]
    for name in ("a.tar", "a.tgz"):
        source = file(ARCHIVES[name], name)
        assert values(source, rr.WholeFileInput(unpack=False)) == [ARCHIVES[name]]
        assert values(source, rr.WholeFileInput()) == [b"one\ntwo\n", b"three\n", b""]


def test_each_piece_of_a_zip_file_has_records_for_a_sampler(file):
    format = rr.TextInput()
    source = file(zipped({name: os.urandom(9000).hex() for name in "abc"}), "a.zip")
    (whole,) = format.find(str(source))
    assert [len(list(format.reader(piece))) > 1 for piece in format.cut(whole, 1000)] == [True] * 3


@pytest.mark.parametrize("size", [20, None])
@pytest.mark.parametrize("pack", [tar, zipped])
def test_two_versions_of_one_member_are_not_both_read(file, pack, size):
    source = file(pack({"a": b"old\n", "./a": b"new\n"}), "updated.zip")
    with pytest.raises(rr.RayReduceError, match="holds a more than once"):
        values(source, split_size=size)


def flipped(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


TWO = {"a": b"one\n" * 200, "b": b"two\n"}


@pytest.mark.parametrize(
    "content",
    [
        *(tar(TWO)[:size] for size in (600, 1536, 1600, 2560)),
        flipped(tar(TWO), 1536),
        tar(TWO, "w:gz")[:-4],
        zipped(TWO)[:-30],
        flipped(zipped(TWO), 68),
    ],
    ids=range(8),
)
def test_a_damaged_archive_is_named(file, content):
    with pytest.raises(rr.RayReduceError, match=r"input is cut short"):
        values(file(content), max_bad_records=1.0)


def test_what_an_archive_cannot_give_is_named(file):
    with tarfile.open(fileobj=(linked := io.BytesIO()), mode="w") as archive:
        (link := tarfile.TarInfo("link")).type = tarfile.LNKTYPE
        archive.addfile(link)
    deep = b"a"
    for _ in range(20):
        deep = gzip.compress(deep)
    hidden = tar({"_data/a": b"a"})
    for content, told in (
        (linked.getvalue(), "is a link"),
        (deep, "layers deep"),
        (hidden, "start with _"),
    ):
        with pytest.raises(rr.RayReduceError, match=told):
            values(file(content))


BINARY = {
    "ParquetInput": table_as(pq.write_table),
    "OrcInput": table_as(pa.orc.write_table),
    "AvroInput": b"Obj\x01\x04\x14avro.codec\x08null",
    "RecordInput": b"RRRECORD" + struct.pack("<Q", 1),
    "SequenceFileInput": b"SEQ\x06\x19org.apache.hadoop.io.Text",
    "SqlInput": b"SQLite format 3\0",
    "spreadsheet": zipped({"[Content_Types].xml": b"<Types/>"}),
    "7z": b"7z\xbc\xaf\x27\x1c",
}


@pytest.mark.parametrize("told", BINARY)
def test_a_text_reader_refuses_a_binary_format_by_name(file, told):
    formats = rr.TextInput(errors="replace"), rr.TextInput(None), rr.CsvInput(), rr.JsonLinesInput()
    for format in formats:
        for content in (BINARY[told], gzip.compress(BINARY[told])):
            with pytest.raises(rr.RayReduceError, match=told):
                values(file(content), format, max_bad_records=1.0, split_size=50)


@pytest.mark.parametrize(
    "content",
    [*BINARY.values(), ARCHIVES["a.tar"], gzip.compress(b"a\nb"), b"ORCHID\0ROSE\0"],
    ids=[*BINARY, "tar", "gzip", "names"],
)
def test_without_detection_any_file_is_read_as_lines(file, content):
    for source in (file(content), file(content, "a.zip"), file(gzip.compress(content), "a.gz")):
        for format in (
            rr.TextInput(None, detect=False),
            rr.NLineInput(encoding=None, detect=False),
        ):
            assert [line for _, line in read(format, source, 500)] == content.splitlines()


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("first", ["ORC\0", "SQLite format 3\0", "PK\3\4", "BZh91AY&SY"])
def test_a_text_result_is_read_back_however_it_starts(tmp_path, first, compression):
    pairs = [(first, "a"), ("b", "c")]
    job = rr.Job(reducers=0, output_format=rr.TextOutput(compression=compression))
    result = job.run(rr.Pairs(pairs), tmp_path / "out", runner="inline")
    assert list(result.records()) == pairs
    assert list(rr.Job(reducers=0).run(result, runner="inline").records()) == pairs


def test_a_refusal_names_the_way_out_only_to_a_reader_that_has_it(file):
    source = file(BINARY["ParquetInput"])
    with pytest.raises(rr.RayReduceError, match=r"ParquetInput.*detect=False"):
        values(source, rr.TextInput(None))
    with pytest.raises(rr.RayReduceError, match=r"Use rr.ParquetInput\(\).$"):
        read(rr.JsonLinesInput(), source)


@pytest.mark.parametrize(
    "word", ["ORC,Orlando", "ORC\x01a", "PAR1 gene", "SEQ 1", "BZh9", "PK", "%PDF-1.4"]
)
def test_text_may_start_with_a_formats_name(file, word):
    assert values(file(f"{word}\nustar\n")) == [word, "ustar"]


PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": zstd.compress,
    "lz4": lz4.frame.compress,
}


@pytest.mark.parametrize("extension", PACKERS)
def test_members_padding_and_a_wrong_or_missing_extension(file, extension):
    pack, long = PACKERS[extension], "x" * 3_000_000
    content = pack(b"one\n") + bytes(4) + pack(b"") + pack(long.encode()) + bytes(200_000)
    for name in (f"a.{extension}", "a.gz", "a.log"):
        assert values(file(content, name), split_size=1000) == ["one", long]
    with pytest.raises(rr.RayReduceError, match="damaged"):
        values(file(content + b"more", f"a.{extension}"))


def test_zstd_with_the_longest_window(file):
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    assert values(file(packer.compress(b"one\n") + packer.flush(), "a.zst")) == ["one"]


@pytest.mark.parametrize(("name", "codec"), [("a.snappy", "snappy"), ("a.lz4", "lz4_raw")])
def test_hadoops_own_framing(file, name, codec):
    def block(*chunks):
        packed = [pa.compress(chunk, codec, asbytes=True) for chunk in chunks]
        sized = b"".join(struct.pack(">I", len(each)) + each for each in packed)
        return struct.pack(">I", sum(map(len, chunks))) + sized

    content = block(b"one\nt") + block(b"wo\n", b"three\n") + block()
    assert values(file(content, name), split_size=5) == ["one", "two", "three"]
    for size in (3, 6, 10, len(content) - 6):
        with pytest.raises(rr.RayReduceError, match="cut short"):
            values(file(content[:size], name))


RAW_SNAPPY = pa.compress(b"one\ntwo\n" * 50, "snappy", asbytes=True)
HADOOP_SNAPPY = struct.pack(">II", 400, len(RAW_SNAPPY)) + RAW_SNAPPY
OTHER_SNAPPY = {
    "raw": RAW_SNAPPY,
    "raw and empty": b"\0",
    "raw numbers": pa.compress(struct.pack(">99I", *range(99)), "snappy", asbytes=True),
    "snappy-java": b"\x82SNAPPY\0" + struct.pack(">III", 1, 1, len(RAW_SNAPPY)) + RAW_SNAPPY,
    "framed": b"\xff\6\0\0sNaPpY",
    "gzip": gzip.compress(b"a"),
}


@pytest.mark.parametrize("framing", OTHER_SNAPPY)
def test_a_reader_of_bytes_gets_snappy_that_is_not_hadoops_as_it_is(file, framing):
    content = OTHER_SNAPPY[framing]
    for source in (file(content, "a.snappy"), file(tar({"a.snappy": content}), "a.tar")):
        assert values(source, rr.WholeFileInput()) == [content]
        assert b"".join(values(source, rr.FixedLengthInput(1), split_size=20)) == content


def test_a_reader_of_bytes_gets_the_content_of_hadoops_snappy(file):
    empty, format = bytes(4), rr.WholeFileInput()
    assert values(file(empty, "a.snappy"), format) == [b""]
    assert values(file(empty + HADOOP_SNAPPY, "a.snappy"), format) == [b"one\ntwo\n" * 50]
    assert values(file(gzip.compress(HADOOP_SNAPPY), "a.snappy.gz"), format)[0][:3] == b"one"
    with pytest.raises(rr.RayReduceError, match="cut short"):
        values(file(HADOOP_SNAPPY[:-5], "a.snappy"), format)


def test_a_text_reader_refuses_snappy_that_is_not_hadoops(file):
    with pytest.raises(rr.RayReduceError, match="not snappy data"):
        values(file(RAW_SNAPPY, "a.snappy"), rr.TextInput(None))


def test_without_unpack_only_the_codec_of_the_last_extension_is_undone(file):
    format = rr.WholeFileInput(unpack=False)
    inner = {"a.snappy": HADOOP_SNAPPY, "a.gz": gzip.compress(b"a"), "a.zip": zipped(MEMBERS)}
    for name, content in inner.items():
        assert values(file(gzip.compress(content), f"{name}.gz"), format) == [content]
    assert values(file(HADOOP_SNAPPY, "a.snappy"), format) == [HADOOP_SNAPPY]


@pytest.mark.parametrize("codec", compression.EXTENSIONS)
def test_no_flipped_bit_in_a_compressed_part_gives_other_data(folder, codec):
    chance = random.Random(1)
    pairs = [(str(number), str(chance.random())) for number in range(3000)]
    part = write(format := rr.TextOutput(compression=codec), folder(), pairs)
    data = part.read_bytes()
    for _ in range(15):
        part.write_bytes(flipped(data, chance.randrange(100, len(data) - 20)))
        with pytest.raises(rr.RayReduceError, match="damaged"):
            assert read(format.input_format(), part) == pairs
            raise rr.RayReduceError("The damaged bit had no meaning.")


def test_a_format_can_tell_and_seek_in_compressed_input(file):
    class Offsets(rr.FileInputFormat):
        def read(self, file, split):
            for _ in range(2):
                file.seek(split.start)
                while (offset := file.tell(), line := file.readline())[1]:
                    yield offset, len(line)

    source = file(gzip.compress(b"one\n" + b"x" * 3_000_000 + b"\nz"), "a.gz")
    assert read(Offsets(), source) == [(0, 4), (4, 3_000_001), (3_000_005, 1)] * 2


def test_n_lines_of_a_compressed_file_are_decompressed_once(file, monkeypatch):
    text = "".join(f"{'x' * (n % 999)}\r\n" for n in range(5000))
    source, passes, content = file(gzip.compress(text.encode()), "a.gz"), [], compression._content
    monkeypatch.setattr(compression, "_content", lambda *each: passes.append(1) or content(*each))
    assert read(rr.NLineInput(7), source) == read(rr.NLineInput(7), file(text))
    assert len(passes) == 1
    assert len(list(rr.NLineInput(7).cut(*rr.TextInput().find(str(source)), 1))) == 715


@pytest.mark.parametrize(
    ("name", "mode"), [("a.tar", "w"), ("a.tgz", "w:gz"), ("a.tar.xz", "w:xz")]
)
def test_an_empty_tar_has_no_records(file, name, mode):
    assert values(file(tar({}, mode), name)) == []


@pytest.mark.parametrize(
    "content",
    [
        lzma.compress(b"a\n", lzma.FORMAT_ALONE),
        b"\x50\x2a\x4d\x18\4\0\0\0size" + zstd.compress(b"a\n"),
    ],
    ids=["lzma", "pzstd"],
)
def test_a_codecs_rarer_start(file, content):
    assert values(file(content)) == ["a"]


@pytest.mark.parametrize("size", [100, None])
@pytest.mark.parametrize(
    ("content", "told"),
    [
        (zipped({"a": b"a"}) + zipped({"b": b"b"}), "several zip files joined"),
        (b"PK\7\x08" + zipped({"a": b"a"}), "zip -s"),
        (b"\2\x21\x4c\x18\3\0\0\0\x20a\n", "lz4 -l"),
        (zipped({"t/a": b"a", "t/_delta_log/0.json": b"{}"}), "Delta Lake"),
        (tar({"t/a": b"a", "t/_delta_log/0.json": b"{}"}), "Delta Lake"),
    ],
    ids=range(5),
)
def test_what_would_give_wrong_records_is_refused(file, content, told, size):
    with pytest.raises(rr.RayReduceError, match=told):
        values(file(content, "a.zip"), split_size=size)


def test_hives_separators_do_not_make_text_an_orc_file(file):
    assert values(file(b"ORCL\1x\5y\n")) == ["ORCL\1x\5y"]
