"""overwrite="partitions"."""

import json
import os
import shutil
from contextlib import contextmanager
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import contents, names, values, write, write_lines
from marks import slow_on_s3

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


@slow_on_s3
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


@slow_on_s3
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


def test_one_days_kept_parts_never_go_to_another_days_run(tmp_path, load):
    def job(day):
        def pick(_, line):
            assert line != "x 2" or not (tmp_path / "broken").exists()
            yield None, {"day": day, "n": int(line[2:])}

        return replace(LOAD, mapper=pick, split_size=4, max_bad_records=0)

    load(output := tmp_path / "table", "x 1", "x 2", job=job("a"))
    write(tmp_path / "broken", "")
    with pytest.raises(rr.JobFailed, match="1 of the job's 2 parts"):
        job("a").run(tmp_path / "in-x", output, "partitions", "inline")
    (tmp_path / "broken").unlink()
    job("b").run(tmp_path / "in-x", output, "partitions", "inline", resume=True)
    assert table(output) == [("a", 1), ("a", 2), ("b", 1), ("b", 2)]


@pytest.mark.parametrize("format", [rr.ParquetOutput, rr.OrcOutput, rr.AvroOutput])
def test_a_columns_type_does_not_drift_from_day_to_day(tmp_path, format):
    def load(day, schema=None, **row):
        job = rr.Job(output_format=format(schema=schema, partition_by=["day"]))
        rows = rr.Pairs([(None, {"day": day, **row})])
        return job.run(rows, tmp_path / "table", "partitions", "inline").to_arrow().schema.types

    load("a", price=0.5, count=1)
    assert load("b", price=1, count=None)[:2] == [pa.float64(), pa.int64()]
    for count in 0.4, "many":
        with pytest.raises(rr.JobFailed, match="'count' is int64 in the table's other partitions"):
            load("c", price=1, count=count)
    with pytest.raises(rr.JobFailed, match="'count' is int64"):
        load("c", {"day": str, "price": float, "count": float}, price=1, count=1)
    load("c", {"day": str, "price": float, "count": int}, price=1, count=1)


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


def test_a_lost_part_is_not_forgiven_by_another_days_run(tmp_path, load):
    load(output := tmp_path / "table", "a 1", "a 2", job=replace(LOAD, split_size=4))
    (output / "day=a/part-00001.parquet").unlink()
    load(output, "b 3")
    with pytest.raises(rr.RayReduceError, match="parquet is missing"):
        table(output)
    load(output, "a 4")
    assert table(output) == [("a", 4), ("b", 3)]


def test_a_named_output_with_the_same_partitions_is_replaced_with_them(tmp_path, load):
    def twice(*record):
        rr.output("copy").write(*(pair := next(parse(*record))))
        yield pair

    job = replace(LOAD, mapper=twice, outputs={"copy": LOAD.output_format})
    load(output := tmp_path / "table", "a 1", "b 2", job=job)
    load(output, "b 3", job=job)
    assert table(output / "_outputs/copy") == table(output) == [("a", 1), ("b", 3)]


def test_another_tools_table_and_days_deleted_by_hand(tmp_path, load):
    output = tmp_path / "table"
    for folder in ("day=a", "day=b%20b", "day=c%2D", "day=01"):
        (output / folder).mkdir(parents=True)
        name = "part-00000-0f8fad5b-d9cb-469f-a165-70867728950e.c000.snappy.parquet"
        pq.write_table(pa.table({"n": [0]}), output / folder / name)
        write(output / folder / f".{name}.crc", "")
    write(output / "_SUCCESS", "")
    with pytest.raises(rr.JobFailed, match="another program wrote day=01"):
        load(output, "1 1")
    shutil.rmtree(output / "day=01")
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


def set_aside(*record):
    [(key, row)] = parse(*record)
    if row["n"] < 0:
        rr.output("refunds").write(key, row)
    else:
        yield key, row


WITH_REFUNDS = replace(LOAD, mapper=set_aside, outputs={"refunds": LOAD.output_format})


def test_a_day_that_only_a_named_output_has_is_replaced_too(tmp_path, load):
    load(output := tmp_path / "table", "a 1", "b 2", job=WITH_REFUNDS)
    for refund in -9, -9, -7:
        load(output, f"b {refund}", job=WITH_REFUNDS)
        assert table(output / "_outputs/refunds") == [("b", refund)]
    assert table(output) == [("a", 1), ("b", 2)]


def test_such_a_day_stays_when_the_others_of_its_run_are_replaced(tmp_path, load):
    load(output := tmp_path / "table", "a 1", "b -2", "b oops", job=WITH_REFUNDS)
    load(output, "a 3", job=WITH_REFUNDS)
    assert table(output / "_outputs/refunds") == [("b", -2)]
    assert any("bad_records" in name for name in names(str(output)))

    load(output, "b -4", job=WITH_REFUNDS)
    assert table(output / "_outputs/refunds") == [("b", -4)]
    assert not any("bad_records" in name for name in names(str(output)))


def with_amounts(partition_by):
    def mapper(_, line):
        day, amount = line.split()
        rr.output("amounts").write(None, {"day": day, "amount": json.loads(amount)})
        yield None, {"day": day, "n": 1}

    outputs = {"amounts": rr.ParquetOutput(partition_by=partition_by)}
    return replace(LOAD, mapper=mapper, outputs=outputs)


def test_a_named_output_with_the_tables_partitions_keeps_its_types(tmp_path, load):
    load(output := tmp_path / "table", "a 1.5", job=(job := with_amounts(["day"])))
    load(output, "b 1", job=job)
    files = (output / "_outputs").rglob("*.parquet")
    assert [pq.read_schema(file).field("amount").type for file in files] == [pa.float64()] * 2
    with pytest.raises(rr.JobFailed, match="in the output amounts"):
        load(output, 'c "none"', job=job)


def test_any_other_named_output_may_change_its_types(tmp_path, load):
    load(output := tmp_path / "table", "a 1", job=(job := with_amounts(None)))
    load(output, 'b "none"', job=job)
    assert table(output) == [("a", 1), ("b", 1)]
