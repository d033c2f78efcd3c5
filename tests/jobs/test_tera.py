import json
import subprocess
import sys
import zlib
from dataclasses import replace

import pytest

import rayreduce as rr
from rayreduce.jobs.tera import teragen, teravalidate


def records_in(folder):
    data = b"".join(part.read_bytes() for part in sorted(folder.glob("part-*")))
    return [data[start : start + 100] for start in range(0, len(data), 100)]


def generate(rows, output, split_size=None):
    replace(teragen(), split_size=split_size).run(str(rows), output, runner="inline")
    return records_in(output)


@pytest.mark.long
def test_a_million_rows_have_the_checksum_that_hadoop_prints(tmp_path):
    result = teragen().run("1000000", tmp_path / "rows", runner="inline")
    records = records_in(tmp_path / "rows")
    assert len(records) == 1_000_000
    assert records[0].startswith(b"JimGrayRIP")
    assert sum(map(zlib.crc32, records)) == result.counters["tera"]["checksum"] == 2148987642402270


@pytest.mark.parametrize("split_size", [1, 250, 1000])
def test_the_rows_are_the_same_at_every_split_size(tmp_path, split_size):
    assert generate(23, tmp_path / "cut", split_size) == generate(23, tmp_path / "whole")


@pytest.mark.parametrize("count", ["0", "-5", "1.5", "books/", str(10**30)])
def test_teragen_refuses_what_is_not_a_row_count(tmp_path, count):
    with pytest.raises(rr.RayReduceError, match="number of rows"):
        teragen().run(count, tmp_path / "rows", runner="inline")
    assert not list(tmp_path.rglob("part-*"))


@pytest.mark.long
def test_generate_sort_and_validate_from_the_command_line(tmp_path):
    def run(*arguments):
        command = [sys.executable, "-m", "rayreduce", "run", *arguments, "--json"]
        return json.loads(subprocess.check_output(command, cwd=tmp_path))["counters"]

    generated = run("teragen", "30000", "rows", "--runner", "inline")
    run("terasort", "rows", "sorted", "--reducers", "3")
    validated = run("teravalidate", "sorted", "report", "--runner", "inline")

    assert records_in(tmp_path / "sorted") == sorted(records_in(tmp_path / "rows"))
    assert all(part.stat().st_size > 500_000 for part in tmp_path.glob("sorted/part-*"))
    assert validated["tera"] == generated["tera"]
    report = (tmp_path / "report" / "part-00000").read_text()
    assert report == f"checksum\t{generated['tera']['checksum']:x}\nrecords\t30000\n"


def validate(tmp_path, *files):
    (tmp_path / "in").mkdir()
    for number, keys in enumerate(files):
        (tmp_path / "in" / f"part-{number}").write_bytes(b"".join(bytes([k]) * 100 for k in keys))
    return teravalidate().run(tmp_path / "in", tmp_path / "report", runner="inline")


def test_equal_keys_and_empty_parts_are_in_order(tmp_path):
    assert dict(validate(tmp_path, b"aab", b"", b"b\xff").records())["records"] == "5"


@pytest.mark.parametrize("files", [(b"a", b"acbd"), (b"ac", b"bd")], ids=["inside", "between"])
def test_a_record_out_of_order_is_named(tmp_path, files):
    with pytest.raises(rr.JobFailed, match=f"part-1, the key {'62' * 10} comes after {'63' * 10}"):
        validate(tmp_path, *files)
