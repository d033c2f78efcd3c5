"""Jobs against moto's S3 server, on loopback."""

import logging
from itertools import count

import pyarrow.fs
import pytest
from moto.server import ThreadedMotoServer

import rayreduce as rr
from rayreduce.fs import uris
from rayreduce.fs.listing import children
from rayreduce.tasks import commit

from .helpers import read, write

PAIRS = [(f"key {n}", "value" * (n % 9)) for n in range(300)]
_buckets = count()


@pytest.fixture(scope="module")
def s3():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    settings = {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(name, value)
        yield pyarrow.fs.S3FileSystem(endpoint_override=endpoint, allow_bucket_creation=True)
    server.stop()
    uris._connect.cache_clear()


@pytest.fixture
def bucket(s3):
    s3.create_dir(name := f"bucket-{next(_buckets)}")
    return f"s3://{name}"


def names(folder):
    return [name for name, entry in children(folder, recursive=True).items() if not entry.is_folder]


@pytest.mark.parametrize(
    "format",
    [
        rr.TextOutput(),
        rr.TextOutput(compression="gzip"),
        rr.CsvOutput(compression="zstd"),
        rr.CsvOutput(),
        rr.JsonLinesOutput(),
        rr.ParquetOutput(),
        rr.SequenceFileOutput(),
        rr.RecordOutput(),
    ],
    ids=lambda format: f"{type(format).__name__}-{format.compression}",
)
def test_each_format_is_written_and_read_in_splits(bucket, tmp_path, format):
    for folder in tmp_path, f"{bucket}/a folder":
        write(format, folder, PAIRS[:100], PAIRS[100:])
    expected = read(format.input_format(), tmp_path)
    assert read(format.input_format(), f"{bucket}/a folder/part-*", 3000) == expected
    assert len(expected) == len(PAIRS)


def counting(**settings):
    def mapper(offset, line):
        for word in line.split():
            yield word, 1

    return rr.Job(mapper=mapper, reducer=rr.Sum(), **settings)


def test_commit_refusal_and_overwrite(bucket):
    write(rr.TextOutput(), f"{bucket}/in", [("a b a", None)])
    source, output = f"{bucket}/in", f"{bucket}/out"
    job = counting(reducers=3, output_format=rr.ParquetOutput(["word", "n"]))
    table = job.run(source, output, runner="inline").to_arrow()
    assert table.sort_by("word").to_pydict() == {"word": ["a", "b"], "n": [2, 1]}
    assert names(output) == ["_SUCCESS", "part-00000", "part-00001", "part-00002"]

    with pytest.raises(rr.RayReduceError, match="already exists"):
        counting().run(source, output, runner="inline")
    with pytest.raises(rr.JobFailed):
        failing = rr.Job(mapper=lambda offset, line: 1 / 0, max_attempts=1)
        failing.run(source, output, overwrite=True, runner="inline")
    assert names(output) == ["_SUCCESS", "part-00000", "part-00001", "part-00002"]

    result = counting().run(source, output, overwrite=True, runner="inline")
    assert list(result.records()) == [("a", "2"), ("b", "1")]
    assert names(output) == ["_SUCCESS", "part-00000"]


@pytest.mark.parametrize("moves", [0, 1, 2])
def test_the_next_run_finishes_or_undoes_an_interrupted_commit(bucket, file, monkeypatch, moves):
    output, calls, move = f"{bucket}/out", count(), commit._move
    counting(reducers=3).run(file("old"), output, runner="inline")

    def cut_off(source, target):
        """After some moves the store is lost, between the copy and the delete of the next."""
        if (call := next(calls)) < moves:
            return move(source, target)
        if call == moves > 0:
            filesystem, path = uris.resolve(source)
            filesystem.copy_file(path, uris.resolve(target)[1])
        raise OSError("The connection was lost.")

    with monkeypatch.context() as patch, pytest.raises(rr.JobFailed):
        patch.setattr(commit, "_move", cut_off)
        job = counting(reducers=2, max_attempts=1)
        job.run(file("a b c d"), output, overwrite=True, runner="inline")
    assert ("_SUCCESS" in names(output)) == (moves == 0)

    with pytest.raises(rr.RayReduceError, match="already exists"):
        counting().run(file("next"), output, runner="inline")
    words = sorted(word for word, _ in read(rr.KeyValueInput(), output))
    assert words == (list("abcd") if moves else ["old"])
    assert names(output) == ["_SUCCESS", *(f"part-0000{n}" for n in range(2 if moves else 3))]
