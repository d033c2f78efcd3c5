"""A large gzip or bzip2 file is shared among maps, with the same records and offsets."""

import bz2
import gzip
import io
import json
import os
import random
import struct
import tarfile
import zlib
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest

import rayreduce as rr
from rayreduce.commit.areas import area_of
from rayreduce.context import TaskContext, running_task
from rayreduce.formats import files
from rayreduce.formats.compression import Members
from rayreduce.formats.seeking import bzip2, deflate
from rayreduce.fs.stores.s3 import S3Store

from .helpers import read

SIZE = 20_000


def lines(count, ending=b"\n"):
    numbers = random.Random(count)
    return b"".join(b"%d\tpage %x%s" % (n, numbers.getrandbits(24), ending) for n in range(count))


TEXT = lines(25_000)


def gzipped(data, level=6):
    """In small blocks."""
    packer = zlib.compressobj(level, wbits=31, memLevel=5)
    return packer.compress(data) + packer.flush()


def bzipped(data):
    return bz2.compress(data, 1)


def in_members(pack, data, size, padding=b""):
    return b"".join(pack(data[at : at + size]) + padding for at in range(0, len(data), size))


def member_with(flags, data):
    """With the header's optional fields: a checksum (2), BGZF's extra, a name, a comment."""
    packed = gzip.compress(data)
    header = packed[:3] + bytes([flags]) + packed[4:10]
    for flag, field in ((4, b"\6\0BC\2\0ab"), (8, b"name\0"), (16, b"comment\0")):
        header += field if flags & flag else b""
    return (
        header
        + (struct.pack("<H", zlib.crc32(header) & 0xFFFF) if flags & 2 else b"")
        + packed[10:]
    )


def flushed(data):
    """As pigz writes it: with empty blocks that are aligned to a byte."""
    packer = zlib.compressobj(wbits=31)
    return (
        in_members(lambda some: packer.compress(some) + packer.flush(zlib.Z_SYNC_FLUSH), data, 9000)
        + packer.flush()
    )


def pieces_of(format, path, size=SIZE, share=1.0):
    area = area_of(str(path.parent / "out"), "job")
    os.makedirs(area.folder, exist_ok=True)
    return format.cut_compressed(*format.find(str(path)), size, share, area)


def records_in(format, splits, batches=False):
    reader = format.batch_reader if batches else format.reader
    return [
        (int(offset), pair)
        for split in splits
        for batch in reader(split)
        for offset, pair in zip(batch.offsets, batch, strict=True)
    ]


def check_same(format, file, data, pack, size=SIZE, batches=False):
    splits = pieces_of(format, file(pack(data), "packed"), size)
    assert len(splits) > 2
    plain = format.find(str(file(data, "plain")))
    assert records_in(format, splits, batches) == records_in(format, plain, batches)


PACKINGS = {
    "gzip": gzipped,
    "gzip -1": lambda data: gzipped(data, 1),
    "pigz": flushed,
    "members": lambda data: in_members(gzipped, data, 150_001, padding=bytes(9)) + gzipped(b""),
    "bgzf": lambda data: in_members(lambda some: member_with(4, some), data, 65_280),
    "tiny members": lambda data: in_members(gzipped, data, 500),
    "bzip2": bzipped,
    "pbzip2": lambda data: bzipped(b"") + in_members(bzipped, data, 120_001, padding=bytes(3)),
}


@pytest.mark.parametrize("packing", PACKINGS)
def test_the_pieces_hold_the_records_and_offsets_of_the_plain_file(file, packing):
    check_same(rr.TextInput(), file, TEXT, PACKINGS[packing])


@pytest.mark.parametrize(
    ("format", "data"),
    [
        (rr.TextInput(), b"\xef\xbb\xbf" + lines(20_000, b"\r\n").rstrip()),
        (rr.TextInput("cp1252"), lines(20_000, b"\xe9\r")),
        (rr.TextInput(delimiter="\n\n"), lines(20_000, b"\n\n\n")),
        (rr.TextInput(delimiter="\n\n"), TEXT + b"\n" * 200_001 + TEXT),
        (rr.TextInput(), b"a\n" + TEXT.replace(b"\n", b" ") + b"\nb"),
        (rr.KeyValueInput(), TEXT),
    ],
    ids=["BOM and CRLF", "cp1252", "delimiter", "run of delimiters", "long line", "pairs"],
)
def test_lines_may_span_a_cut(file, format, data):
    check_same(format, file, data, gzipped)


@pytest.mark.long
@pytest.mark.parametrize("note", ["x" * 400, '"' + "x,\n" * 130 + '"'], ids=["bare", "quoted"])
def test_csv_has_its_header_and_its_quotes_in_every_piece(file, note):
    rows = "".join(f"{n * 7919},{note}\n" for n in range(24_000))
    format = rr.CsvInput(max_record_size="64KiB")
    check_same(format, file, f"id,note\n{rows}".encode(), gzipped, 5000)


@pytest.mark.parametrize("batches", [False, True])
def test_json_has_the_same_types_in_every_piece(file, batches):
    rows = ({"n": n * 7919 if n % 5000 else 0.5, "note": "x" * 400} for n in range(12_000))
    data = "\n".join(map(json.dumps, rows)).encode()
    check_same(rr.JsonLinesInput(), file, data, gzipped, 5000, batches)


def test_a_block_can_be_entered_at_every_bit(file):
    splits = pieces_of(rr.TextInput(), file(gzipped(data := lines(130_000))), 1)
    assert {split.section.first.bit % 8 for split in splits} == set(range(8))
    assert sum(len(batch) for s in splits for batch in rr.TextInput().reader(s)) == data.count(
        b"\n"
    )


def test_a_deflate_stream_inside_the_content_is_not_taken_for_the_file_s_own(file):
    inner = gzipped(TEXT)
    data = TEXT + inner + TEXT
    packed = gzipped(TEXT) + gzipped(inner, 0) + gzipped(TEXT)
    assert deflate.likely_blocks(packed[len(inner) + 1000 :], 20_000)
    check_same(rr.TextInput(None), file, data, lambda _: packed)


@pytest.mark.parametrize("size", [61, 64])
def test_a_bzip2_mark_may_span_two_reads(file, monkeypatch, size):
    monkeypatch.setattr(bzip2, "_READ", size)
    check_same(rr.TextInput(), file, TEXT, lambda data: in_members(bzipped, data, 5000))


@pytest.mark.parametrize("flags", range(0, 32, 2))
def test_a_gzip_member_may_arrive_in_any_two_pieces(flags):
    packed = 2 * member_with(flags, TEXT[:300])
    for at in range(len(packed)):
        members = Members("gzip")
        assert b"".join([*members.feed(packed[:at]), *members.feed(packed[at:])]) == 2 * TEXT[:300]
        members.finish()


def flipped(data, at):
    changed = bytearray(data)
    changed[at] ^= 0x10
    return bytes(changed)


DAMAGE = {
    "cut in half": lambda packed: packed[: len(packed) // 2],
    "last byte lost": lambda packed: packed[:-1],
    "bit in the middle": lambda packed: flipped(packed, len(packed) // 2),
    "checksum": lambda packed: flipped(packed, -3),
    "trailing garbage": lambda packed: packed + b"garbage",
    "garbage between": lambda packed: packed + b"garbage" + packed,
    "second header": lambda packed: packed + flipped(packed, 1),
    "second header alone": lambda packed: packed + packed[:4],
}


@pytest.mark.parametrize("pack", [gzipped, bzipped])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_left_to_one_reader_which_fails(file, pack, damage):
    path = file(DAMAGE[damage](pack(TEXT)))
    assert pieces_of(rr.TextInput(), path) == []
    with pytest.raises(rr.RayReduceError, match="input is cut short, damaged"):
        read(rr.TextInput(), path)


@pytest.mark.parametrize("pack", [gzipped, bzipped])
def test_each_map_checks_the_bytes_that_it_gets(file, pack):
    format = rr.TextInput(None)
    splits = pieces_of(format, file(pack(lines(100_000))), 100_000)
    packed = Path(splits[0].section.file.location).read_bytes()
    for split in splits:
        middle = (split.section.first.bit + split.section.last.bit) // 16
        [copy] = format.find(str(file(flipped(packed, middle), "copy")))
        with pytest.raises(rr.RayReduceError, match="copy is cut short, damaged"):
            list(format.reader(replace(split, section=split.section._replace(file=copy.file))))


def test_a_file_may_grow_after_planning_but_not_change(file):
    format, path = rr.TextInput(), file(gzipped(TEXT))
    splits = pieces_of(format, path)
    with path.open("ab") as log:
        log.write(gzipped(b"later\n"))
    assert len(records_in(format, splits)) == TEXT.count(b"\n")
    path.write_bytes(gzipped(TEXT.upper()))
    with pytest.raises(rr.RayReduceError, match="changed"):
        records_in(format, splits[1:])


def tarred(data):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as archive:
        (info := tarfile.TarInfo("member")).size = len(data)
        archive.addfile(info, io.BytesIO(data))
    return out.getvalue()


class WholeReader(rr.TextInput):
    def read(self, file, split):
        yield from enumerate(file)


class Uncut(rr.TextInput):
    def cut(self, whole, size):
        return [whole]


@pytest.mark.parametrize(
    ("format", "packed", "share"),
    [
        (rr.TextInput(), gzipped(TEXT), 0.25),
        (rr.TextInput(), bzipped(TEXT), 0.25),
        (rr.TextInput(), gzipped(tarred(TEXT)), 1),
        (rr.TextInput(), gzipped(TEXT, 0), 1),
        (rr.TextInput("utf-16"), gzipped(TEXT.decode().encode("utf-16")), 1),
        (rr.NLineInput(100), gzipped(TEXT), 1),
        (Uncut(), gzipped(TEXT), 1),
        (WholeReader(), gzipped(TEXT), 1),
        (rr.TextInput(), gzipped(b"WARC/1.0\r\nWARC-Type: conversion\r\n\r\n" + TEXT), 1),
    ],
    ids=[
        "small share",
        "small bzip2",
        "tar",
        "stored",
        "UTF-16",
        "NLineInput",
        "own cut",
        "own read",
        "WARC",
    ],
)
def test_what_stays_whole(file, format, packed, share):
    assert pieces_of(format, file(packed), share=share) == []


@pytest.mark.parametrize("pack", [gzipped, bzipped])
def test_planning_can_be_cancelled(file, pack):
    task, path = TaskContext(), file(pack(TEXT))
    task.cancel()
    with task.active(), pytest.raises(rr.JobCancelled):
        pieces_of(rr.TextInput(), path)


def test_planning_in_threads_reports_to_its_task_though_another_runs(file, monkeypatch):
    """Or it could not be cancelled, and would not keep to its task's memory."""
    reported_to = set()
    monkeypatch.setattr("rayreduce.tasks.plan.threads_for", lambda *_: 2)  # as for a remote file
    monkeypatch.setattr(bzip2, "tick", lambda: reported_to.add(running_task()))
    with (other := TaskContext()).active():
        rr.Job(split_size=SIZE, reducers=0).run(file(bzipped(TEXT)), runner="inline")
    [planner] = reported_to
    assert planner not in (None, other)


def test_the_cuts_do_not_follow_the_number_of_threads(file, monkeypatch):
    path = file(bzipped(TEXT))
    monkeypatch.setattr("os.cpu_count", lambda: 1)
    alone = [split.start for split in pieces_of(rr.TextInput(), path)]
    monkeypatch.setattr("os.cpu_count", lambda: 7)
    assert [split.start for split in pieces_of(rr.TextInput(), path)] == alone != []


@pytest.mark.parametrize("pack", [gzipped, bzipped])
def test_a_job_gives_one_file_to_many_maps(file, tmp_path, pack):
    job, path = rr.Job(split_size=SIZE, reducers=0), file(pack(TEXT))
    result = job.run(path, tmp_path / "out", runner="inline")
    assert result.counters["job"]["maps"] > 2
    expected = read(rr.TextInput(), path)
    assert list(result.records()) == [(str(offset), line) for offset, line in expected]
    assert not (tmp_path / "out" / "_temporary").exists()
    assert job.preview(path, records=3) == expected[:3]


@pytest.mark.parametrize("pack", [gzipped, bzipped])
def test_a_resume_keeps_the_pieces_that_were_done(file, tmp_path, pack):
    broken, path = file("", "broken"), file(pack(TEXT))

    def mapper(offset, line):
        if line.startswith("24999\t") and os.path.exists(marker):
            raise ValueError("not yet")
        yield None, line

    marker, job = str(broken), rr.Job(mapper, split_size=SIZE, reducers=0, max_attempts=1)
    with pytest.raises(rr.JobFailed):
        job.run(path, tmp_path / "out", runner="inline")
    [first] = (tmp_path / "out").rglob("part-00000*")
    kept = first.stat().st_ino
    assert not list((tmp_path / "out").rglob("*.zst"))
    broken.unlink()
    job.run(path, tmp_path / "out", runner="inline", resume=True)
    parts = sorted((tmp_path / "out").glob("part-*"))
    assert parts[0].stat().st_ino == kept
    assert b"".join(map(Path.read_bytes, parts)) == TEXT


@pytest.mark.parametrize("pack", [gzipped, bzipped])
def test_a_resume_does_not_cut_the_input_of_a_stage_that_it_skips(
    file, tmp_path, monkeypatch, pack
):
    first = rr.Job(lambda _, line: [(None, 1)], rr.Sum(), split_size=SIZE)
    broken = rr.Job(lambda *_: 1 / 0, name="second", max_attempts=1)
    path, output = file(pack(TEXT)), tmp_path / "out"
    monkeypatch.setattr(files, "cut_sections", cut := Mock(wraps=files.cut_sections))
    with pytest.raises(rr.JobFailed):
        rr.Pipeline(first, broken).run(path, output, runner="inline")
    assert cut.call_count == 1
    fixed = rr.Job(lambda _, count: [("lines", count)], name="second")
    result = rr.Pipeline(first, fixed).run(path, output, runner="inline", resume=True)
    assert result.stages[0].is_kept
    assert list(result.records()) == [("lines", "25000")]
    assert cut.call_count == 1


@pytest.mark.long
def test_the_copy_of_a_bzip2_file_can_wait_on_s3(s3):
    s3.put("in.bz2", bzipped(TEXT))
    job = rr.Job(lambda _, line: [(None, line)], split_size=SIZE, reducers=0)
    result = job.run(f"{s3.root}/in.bz2", f"{s3.root}/out", runner="inline")
    assert result.counters["job"]["maps"] > 2
    assert ["\t".join(pair) for pair in result.records()] == TEXT.decode().splitlines()


@pytest.mark.long
def test_an_object_is_fetched_about_twice(s3, monkeypatch):
    data = random.Random(0).randbytes(4_000_000).hex("\n", 50).encode()
    s3.put("in.gz", packed := gzip.compress(data, 1))
    fetched, fetch = [], S3Store._fetch

    def counted(*arguments):
        fetched.append(len(answer := fetch(*arguments)))
        return answer

    monkeypatch.setattr(S3Store, "_fetch", counted)
    result = rr.Job(split_size="1MiB", reducers=0).run(f"{s3.root}/in.gz", runner="inline")
    assert result.counters["job"]["maps"] >= 4
    assert [line for _, line in result.records()] == data.decode().split()
    assert sum(fetched) < 2.5 * len(packed)
