"""overwrite="partitions"."""

import os
import shutil
from contextlib import contextmanager
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import contents, names, values, write, write_lines

import rayreduce as rr
from rayreduce.commit.areas import Area
from rayreduce.commit.output import Output


def parse(_, line):
    day, number = line.split()
    if number.startswith("/"):
        with open(number) as gate:
            number = gate.read()
    yield None, {"day": day, "n": int(number)}


LOAD = rr.Job(
    parse,
    reducers=0,
    output_format=rr.ParquetOutput(partition_by=["day"]),
    max_bad_records=5,
    max_attempts=1,
)


@pytest.fixture
def load(tmp_path):
    def load(output, *lines, job=LOAD, start=rr.Job.run, **options):
        source = write_lines(tmp_path / f"in-{lines[0].split()[0]}", lines)
        return start(job, source, output, "partitions", "inline", **options)

    return load


@pytest.fixture
def running(load, tmp_path):
    @contextmanager
    def running(output, day, number):
        """A run that is in its map for the length of the block."""
        os.mkfifo(gate := tmp_path / f"gate-{number}")
        handle = load(output, f"{day} {gate}", start=rr.Job.submit)
        with gate.open("w") as file:
            yield handle
            file.write(str(number))

    return running


def table(output):
    return sorted((row["day"], row["n"]) for row in values(output, rr.ParquetInput()))


def rejects(output):
    job = rr.Job(lambda _, line: [(line.split('"record": ')[1][1:-2], None)])
    return [line for line, _ in job.preview(f"{output}/_outputs/bad_records")]


def test_only_the_partitions_that_are_written_are_replaced(root, load):
    output = f"{root}/table"
    first = load(output, "a 1", "b 2", "b bad", job=replace(LOAD, split_size=4))
    second = load(output, "c 3", "c worse")
    assert first.to_arrow().to_pydict() == {"n": [1, 2], "day": ["a", "b"]}
    load(output, "b 4")
    assert table(output) == [("a", 1), ("b", 4), ("c", 3)]
    assert rejects(output) == ["b bad", "c worse"]
    assert second.outputs["bad_records"].to_arrow()["record"].to_pylist() == ["c worse"]
    with pytest.raises(rr.RayReduceError, match="has replaced it"):
        first.to_arrow()
    load(output, "a 5", "c 6", "c worst")
    assert table(output) == [("a", 5), ("b", 4), ("c", 6)]
    assert rejects(output) == ["c worst"]
    assert len(names(output)) == 6


def test_runs_overlap_and_of_two_for_one_partition_the_first_wins(root, load, running):
    output = f"{root}/table"
    with running(output, "a", 1) as apart, running(output, "b", 2) as rival:
        load(output, "c 3", "b 4")
    apart.result()
    with pytest.raises(rr.JobFailed, match="which this one would replace"):
        rival.result()
    assert table(output) == [("a", 1), ("b", 4), ("c", 3)]
    assert not [name for name in names(output) if name.startswith("_temporary")]


def test_a_failed_day_is_resumed_after_other_days_have_run(tmp_path, load):
    def reducer(key, rows):
        assert key or (tmp_path / "mended").exists()
        return ((None, row) for row in rows)

    job = replace(
        LOAD,
        mapper=lambda *record: ((row["n"] % 2, row) for _, row in parse(*record)),
        reducer=reducer,
        reducers=2,
        partitioner=lambda key, _: 1 - key,
    )
    output = tmp_path / "table"
    with pytest.raises(rr.JobFailed, match="1 of the job's 2 parts"):
        load(output, "a 1", "a 2", job=job)
    load(output, "b 3", job=job, resume=True)
    load(output, "c 5", job=job)
    write(tmp_path / "mended", "")
    assert load(output, "a 1", "a 2", job=job, resume=True).stages[0].kept_parts == 1
    assert table(output) == [("a", 1), ("a", 2), ("b", 3), ("c", 5)]
    assert not (output / "_temporary").exists()


def test_a_commit_that_was_cut_short_is_finished_by_the_next(tmp_path, load, monkeypatch):
    load(output := tmp_path / "table", "a 1", "b 2")
    with monkeypatch.context() as patch:
        patch.setattr(Area, "place", lambda *_: 1 / 0)
        with pytest.raises(rr.JobFailed):
            load(output, "b 3")
    with pytest.raises(rr.RayReduceError, match="not the whole"):
        table(output)
    load(output, "c 4")
    assert table(output) == [("a", 1), ("b", 3), ("c", 4)]


def test_a_commit_is_known_to_be_done_after_another_has_followed(tmp_path, load):
    first = load(output := tmp_path / "table", "a 1")
    load(output, "b 2")
    assert Output(str(output), first.id).is_past_commit_point()


def test_another_tools_table_and_days_deleted_by_hand(tmp_path, load):
    output = tmp_path / "table"
    for folder in ("day=a", "day=b%20b", "day=c%2D"):
        (output / folder).mkdir(parents=True)
        name = "part-00000-0f8fad5b-d9cb-469f-a165-70867728950e.c000.snappy.parquet"
        pq.write_table(pa.table({"n": [0]}), output / folder / name)
        write(output / folder / f".{name}.crc", "")
    write(output / "_SUCCESS", "")
    load(output, "c- 1")
    assert table(output) == [("a", 0), ("b b", 0), ("c-", 1)]
    assert not (output / "day=c%2D").exists()
    shutil.rmtree(output / "day=a")
    load(output, "d 2")
    assert table(output) == [("b b", 0), ("c-", 1), ("d", 2)]


@pytest.mark.parametrize(
    ("format", "message"),
    [
        (rr.ParquetOutput(), "needs an output format that has partition_by"),
        (rr.ParquetOutput(partition_by=["n"]), r"it is partitioned by \['day'\]"),
        (rr.ParquetOutput(partition_by=["day", "hour"]), "partitioned by"),
        (rr.CsvOutput(partition_by=["day"]), "both CSV and Parquet"),
    ],
)
def test_a_table_of_another_shape_is_refused_and_stays(tmp_path, load, format, message):
    load(output := tmp_path / "table", "a 1")
    before = contents(output)
    with pytest.raises(rr.RayReduceError, match=message):
        load(output, "b 2", job=replace(LOAD, output_format=format))
    assert contents(output) == before


def test_a_misspelt_mode_replaces_nothing(tmp_path):
    with pytest.raises(rr.RayReduceError, match="overwrite must be True, False or"):
        LOAD.run(tmp_path, tmp_path / "table", overwrite="partition")
