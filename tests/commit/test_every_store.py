"""The same jobs on each kind of store."""

import os

import pyarrow as pa
import pytest
from helpers import names, put, total, values, words, write
from marks import slow_on_s3

import rayreduce as rr
from rayreduce.commit.areas import Area
from rayreduce.commit.output import Output
from rayreduce.fs.stores import store_of

MARKS = [".rayreduce/_files", "_SUCCESS"]
PAIRS = [(f"key {n:03}", "value" * (n % 9 + 1)) for n in range(300)]
COUNT = rr.Job(words, total, reducers=2, max_attempts=1)


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "text", "a b a\n")


def test_commit_refusal_and_overwrite(root):
    source, output = put(f"{root}/in/text", "a b a\n"), f"{root}/out"
    format = rr.ParquetOutput(["word", "n"], directory=lambda key, _: f"by/{key}")
    first = rr.Job(words, total, output_format=format).run(source, output, runner="inline")
    assert first.to_arrow().to_pydict() == {"word": ["a", "b"], "n": [2, 1]}
    before = [*MARKS, "by/a/part-00000.parquet", "by/b/part-00000.parquet"]
    assert names(output) == before

    with pytest.raises(rr.RayReduceError, match="already exists"):
        COUNT.run(source, output, runner="inline")
    with pytest.raises(rr.JobFailed, match="ZeroDivisionError"):
        rr.Job(words, lambda *_: 1 / 0, max_attempts=1).run(source, output, True, "inline")
    assert names(output) == before

    for _ in range(2):
        result = COUNT.run(f"{root}/in", output, overwrite=True, runner="inline")
        assert sorted(result.records()) == [("a", "2"), ("b", "1")]
        assert names(output) == [*MARKS, "part-00000", "part-00001"]


def test_a_pipeline_on_ray(root):
    source = put(f"{root}/in", "a b a\n" * 1000)
    stages = rr.Job(words, total, split_size=2000), rr.Job(reducers=2), rr.Job()
    result = rr.Pipeline(*stages).run(source, f"{root}/out", runner="ray")
    assert list(result.records()) == [("a", "2000"), ("b", "1000")]
    assert names(f"{root}/out") == [*MARKS, "part-00000"]


@pytest.mark.parametrize(
    "format",
    [
        rr.TextOutput(),
        rr.CsvOutput(compression="zstd"),
        rr.JsonLinesOutput(),
        rr.ParquetOutput(),
        rr.SequenceFileOutput(),
        rr.RecordOutput(),
    ],
    ids=lambda format: type(format).__name__,
)
@slow_on_s3
def test_each_format_gives_the_bytes_that_it_does_on_a_disk(root, source, tmp_path, format):
    job = rr.Job(lambda *_: PAIRS, reducers=2, output_format=format)
    here, there = (job.run(source, f"{at}/out", runner="inline") for at in (tmp_path / "a", root))
    stores = [store_of(at) for at in (here.location(), there.location())]
    parts = [
        [store.read(file) for name, file in sorted(store.files(at).items()) if name not in MARKS]
        for store, at in zip(stores, (here.location(), there.location()), strict=True)
    ]
    assert parts[0] == parts[1]
    assert len(values(there, split_size=5000)) == len(PAIRS)


@pytest.mark.parametrize("format", [rr.ParquetOutput(), rr.CsvOutput()], ids=["parquet", "csv"])
@slow_on_s3
def test_parts_are_given_one_schema(root, source, format):
    def reducer(key, _):
        yield None, {"a": 1}
        yield from [(None, {"a": 2, "b": "wide"})] * 3000 * (key == 0)

    job = rr.Job(
        lambda *_: [(0, 0), (1, 0)],
        reducer,
        reducers=3,
        partitioner=lambda key, _: key,
        output_format=format,
    )
    result = job.run(source, f"{root}/out", runner="inline")
    assert [list(row) for _, row in result.records()] == [["a", "b"]] * 3002
    assert len(names(f"{root}/out")) == len(MARKS) + 3


def leaving(name):
    def mapper(_, value):
        put(f"{rr.context().output_folder}/{name}", f"beside {value}\n")
        yield None, value

    return rr.Job(mapper)


def test_side_files_are_kept_replaced_and_not_read_as_records(root, source):
    output, job = f"{root}/out", leaving("notes/part-of-it.txt")
    for _ in range(2):
        result = rr.Pipeline(job, job).run(source, output, overwrite=True, runner="inline")
    beside = ["_stage-1/notes/part-of-it.txt", "notes/part-of-it.txt"]
    assert names(output) == [*MARKS, *beside, "part-00000"]
    assert list(result.records()) == [("a b a", "")]
    assert values(output) == ["a b a"]
    assert values(f"{output}/notes/*") == values(f"{output}/{beside[0]}") == ["beside a b a"]


def test_a_mapper_may_write_side_files_while_it_is_sampled(source, tmp_path):
    job = rr.Job(leaving("notes").mapper, partitioner=rr.RangePartitioner(), reducers=2)
    job.run(source, tmp_path / "out", runner="inline")
    assert (tmp_path / "out/notes").read_text() == "beside a b a\n"


@pytest.mark.parametrize("name", ["_SUCCESS", ".rayreduce/x", "part-00000", "part-00000/x"])
def test_a_side_file_cannot_take_a_name_that_the_output_needs(source, tmp_path, name):
    with pytest.raises(rr.JobFailed, match=r"one name|another name"):
        leaving(name).run(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def lose(output, what="/part-00001"):
    """As a careless clean-up might."""
    store = store_of(output)
    staged = [file for name, file in store.files(output).items() if name.startswith("_temporary")]
    store.delete_all([file.location for file in staged if what in file.location])
    if hasattr(store, "ask"):
        for upload in store.ask("list_multipart_uploads").get("Uploads", ()):
            if what in upload["Key"]:
                store.ask("abort_multipart_upload", Key=upload["Key"], UploadId=upload["UploadId"])


def before(monkeypatch, kind, method, action):
    real = getattr(kind, method)
    monkeypatch.setattr(kind, method, lambda *arguments: (action(), real(*arguments))[1])


def test_a_lost_part_fails_the_job_and_spares_the_old_output(root, source, monkeypatch):
    old = COUNT.run(source, output := f"{root}/out", runner="inline")
    before(monkeypatch, Output, "is_past_commit_point", lambda: lose(output))
    with pytest.raises(rr.JobFailed, match="part-00001 has gone"):
        COUNT.run(source, output, True, "inline")
    assert sorted(old.records()) == [("a", "2"), ("b", "1")]
    in_sight = [name for name in names(output) if not name.startswith("_temporary/")]
    assert in_sight == [*MARKS, "part-00000", "part-00001"]


def test_a_part_lost_in_mid_commit_is_not_taken_for_the_old_one(root, source, monkeypatch):
    of_the_same_size = put(f"{root}/old", "a a a b b\n")
    COUNT.run(of_the_same_size, output := f"{root}/out", runner="inline")
    with monkeypatch.context() as patch, pytest.raises(rr.JobFailed, match="has gone"):
        before(patch, Area, "place", lambda: lose(output, "/part-"))
        COUNT.run(source, output, True, "inline")
    assert "_SUCCESS" not in names(output)
    with pytest.raises(rr.RayReduceError, match=r"not the whole|matches nothing"):
        values(output)
    assert len(list(COUNT.run(source, output, True, "inline").records())) == 2


def test_a_part_that_was_cut_short_fails_the_job(source, tmp_path, monkeypatch):
    def truncate():
        for part in tmp_path.glob("out/_temporary/*/*/part-*"):
            os.truncate(part, 1)

    before(monkeypatch, Output, "is_past_commit_point", truncate)
    with pytest.raises(rr.JobFailed, match="has 1 bytes, but its task wrote"):
        COUNT.run(source, tmp_path / "out", runner="inline")


@pytest.mark.parametrize("stages", [1, 2])
def test_a_job_whose_folder_is_deleted_fails_and_does_not_make_it_again(root, source, stages):
    def reducer(key, _):
        store_of(root).delete_tree(f"{root}/out")
        yield key, 1

    format = rr.CsvOutput(directory=lambda key, _: key)
    jobs = [rr.Job(words, reducer, output_format=format), rr.Job()][:stages]
    with pytest.raises(rr.JobFailed, match="has gone"):
        rr.Pipeline(*jobs).run(source, f"{root}/out", runner="inline")
    assert names(f"{root}/out") == []


@slow_on_s3
def test_a_retry_accepts_the_parts_that_the_first_try_rewrote(root, source, monkeypatch):
    faults = [OSError("The slot was lost.")]

    def fail_once():
        if faults:
            raise faults.pop()

    before(monkeypatch, Output, "commit", fail_once)
    job = rr.Job(words, total, reducers=8, output_format=rr.ParquetOutput())
    table = job.run(source, f"{root}/out", runner="inline").to_arrow()
    assert table.schema == pa.schema({"key": pa.string(), "value": pa.int64()})
    assert len(table) == 2 and not faults


def test_a_store_that_cannot_rename_is_refused_before_any_task(source, tmp_path, monkeypatch):
    def refuse(*_):
        raise NotImplementedError("Move is not supported without a hierarchical namespace")

    monkeypatch.setattr(type(store_of("/")), "move", refuse)
    with pytest.raises(rr.RayReduceError, match=r"Cannot write the output.*hierarchical"):
        rr.Job(lambda *_: write(tmp_path / "ran", "")).run(source, tmp_path / "out")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("output", ["http://127.0.0.1:9/out", "/proc/nowhere/out"])
def test_so_is_one_that_cannot_be_written(source, output):
    with pytest.raises(rr.RayReduceError, match="Cannot write the output"):
        COUNT.run(source, output, runner="inline")


def test_a_mistyped_bucket_is_not_made(source, gcs, s3):
    for output in (gcs.replace("bucket-", "bucker-"), "s3://bucker"):
        for _ in range(2):
            with pytest.raises(rr.RayReduceError, match="There is no bucket"):
                COUNT.run(source, f"{output}/out", runner="inline")
