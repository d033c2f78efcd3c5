from contextlib import closing

import psutil
import pyarrow.parquet as pq
import pytest

import rayreduce as rr
from rayreduce.formats import spool

from .helpers import columnar, read, write


def by_key(key, value):
    return key


def written(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}


def test_many_folders_get_one_part_each_in_order_with_few_files_open(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "_BUFFER", 4000)
    process, open_files = psutil.Process(), []

    class Watched(rr.TextOutput):
        def write(self, file, batch):
            open_files.append(process.num_fds())
            super().write(file, batch)

    before = process.num_fds()
    with closing(Watched(directory=by_key).writer(str(tmp_path), "part-00000")) as writer:
        for value in 1, "two", 3.0:
            writer.write(columnar([(n, value) for n in range(300)]))
    assert max(open_files) <= before + 2
    assert written(tmp_path) == {
        f"{n}/part-00000": f"{n}\t1\n{n}\ttwo\n{n}\t3.0\n" for n in range(300)
    }


@pytest.mark.parametrize(
    ("name", "folder"),
    [
        ("year=2024/month=1/", "year=2024/month=1/"),
        ((2024, "é"), "2024/é/"),
        (None, ""),
        ("./a//b", "a/b/"),
        ("_SUCCESS", "%5FSUCCESS/"),
        ("_temporary/.git", "%5Ftemporary/%2Egit/"),
        ("part-00000", "%70art-00000/"),
        ("a\0\n..\\b", "a%00%0A..%5Cb/"),
    ],
)
def test_a_name_is_never_hidden_and_never_collides(tmp_path, name, folder):
    format = rr.TextOutput(directory=lambda key, value: name if key else None)
    write(format, tmp_path, [(1, "a"), (0, "b")])
    assert set(written(tmp_path)) == {folder + "part-00000", "part-00000"}
    assert sorted(read(format.input_format(), tmp_path)) == [("0", "b"), ("1", "a")]


@pytest.mark.parametrize("name", ["..", "a/../../b", ("a", ".."), "x" * 256, "a/" * 400, [1]])
def test_a_name_that_would_leave_the_folder_or_cannot_be_one(tmp_path, name):
    for each in name, str(tmp_path / "elsewhere"):
        with pytest.raises(rr.RayReduceError, match="directory="):
            write(rr.TextOutput(directory=by_key), tmp_path / "a/b/out", [(each, 1)])
    assert not written(tmp_path)


def test_a_job_commits_all_its_folders_with_one_schema(tmp_path, file):
    def mapper(offset, line):
        yield line, {line: 1}

    output = rr.ParquetOutput(directory=by_key)
    job = rr.Job(mapper=mapper, output_format=output, reducers=2)
    result = job.run(file("a\n_b\nc\na\n"), tmp_path / "out", runner="inline")
    assert len({pq.read_schema(part) for part in (tmp_path / "out").glob("*/part-*")}) == 1
    assert sorted(row["key"] for _, row in result.records()) == ["_b", "a", "a", "c"]
    job.run(file("d\n"), tmp_path / "out", runner="inline", overwrite=True)
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"d", "_SUCCESS", ".rayreduce"}
