"""Several inputs, pipelines, and results as inputs."""

from datetime import date

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import contents, gather, is_cleaned_up, total, words, write

import rayreduce as rr


@pytest.fixture
def tables(tmp_path):
    pq.write_table(pa.table({"id": [42, 7], "total": [9.5, 1.0]}), orders := tmp_path / "o.parquet")
    return write(tmp_path / "people.csv", "id,name\n42,Ada\n"), orders


def join(tables, tmp_path, runner, person_key, order_key=lambda id: id, **options):
    people = rr.Input(tables[0], rr.CsvInput(), lambda _, r: [(person_key(r["id"]), r["name"])])
    orders = rr.Input(tables[1], rr.ParquetInput(), lambda _, r: [(order_key(r["id"]), r["total"])])
    job = rr.Job(reducer=gather, output_format=rr.RecordOutput(), **options)
    return dict(job.run([people, orders], tmp_path / "out", runner=runner).records())


def test_each_input_has_its_own_format_and_mapper(tables, tmp_path, runner):
    assert join(tables, tmp_path, runner, int, reducers=2) == {7: [1.0], 42: ["Ada", 9.5]}


@pytest.mark.parametrize("reducers", [1, 5])
def test_keys_that_can_never_meet_are_reported(tables, tmp_path, runner, reducers):
    with pytest.raises(rr.JobFailed, match=r"keys from .*people.csv are str.* are numbers"):
        join(tables, tmp_path, runner, str, reducers=reducers)
    assert not (tmp_path / "out").exists()


def test_only_the_fields_that_are_partitioned_on_must_meet(tables, tmp_path):
    by_first = {"partitioner": rr.HashPartitioner(fields=1)}
    with pytest.raises(rr.JobFailed, match=r"keys\[0\] from"):
        join(tables, tmp_path, "inline", lambda id: (id, 0), lambda id: (id, 1), **by_first)
    assert join(tables, tmp_path, "inline", lambda i: (int(i), "a"), lambda i: (i, 1), **by_first)


def test_keys_that_are_tagged_to_stay_apart_are_no_mistake(tables, tmp_path):
    joined = join(tables, tmp_path, "inline", lambda id: ("person", id), lambda id: ("order", id))
    assert list(joined) == [("order", 7), ("order", 42), ("person", "42")]


def test_records_keep_their_types_between_stages(tmp_path, runner):
    source = write(tmp_path / "in", "a b a\nc a b\n")
    pipeline = rr.Pipeline(
        rr.Job(words, total, reducers=2),
        rr.Job(lambda word, count: [(date(2020, 1, count), {word})], reducers=0),
        rr.Job(lambda day, names: [(-day.day, names.pop())]),
    )
    result = pipeline.run(source, tmp_path / "out", runner=runner)
    assert contents(tmp_path / "out") == {"_SUCCESS": b"", "part-00000": b"-3\ta\n-2\tb\n-1\tc\n"}
    assert [stage.counters["task"]["map_input_records"] for stage in result.stages] == [2, 3, 3]
    assert pipeline.apply([(0, "x x")]) == [(-2, "x")]


def test_a_failure_in_a_later_stage_leaves_nothing_in_sight(tmp_path, runner):
    pipeline = rr.Pipeline(rr.Job(words, total), rr.Job(lambda *_: 1 / 0, max_attempts=1))
    with pytest.raises(rr.JobFailed, match="ZeroDivisionError"):
        pipeline.run(write(tmp_path / "in", "a\n"), tmp_path / "out", runner=runner)
    assert is_cleaned_up(tmp_path / "out")


def test_a_result_is_the_next_input(tmp_path, runner):
    records = rr.RecordOutput()
    result = rr.Job(words, total, output_format=records).run(
        write(tmp_path / "in", "a a"), tmp_path / "0"
    )
    double = rr.Job(lambda word, count: [(word, 2 * count)], output_format=records)
    for round in "123":
        result = double.run(result, tmp_path / round, runner=runner)
    assert list(result.records()) == [("a", 16)]
