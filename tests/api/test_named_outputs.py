import asyncio
import datetime
import json
import threading
from dataclasses import replace

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from helpers import contents, names, put, total, values, words, write, write_lines
from marks import slow_on_s3

import rayreduce as rr

ODD = rr.output("odd")


def sift(_, line):
    if int(line) % 2:
        ODD.write(None, {"n": int(line)})
    yield int(line) % 3, int(line)


def add_up(key, numbers):
    rr.output("sums").write(f"={key}", sum(numbers))
    yield None, {"key": key}


SIFT = rr.Job(
    sift,
    add_up,
    output_format=rr.ParquetOutput(),
    outputs={"odd": rr.ParquetOutput(), "sums": rr.CsvOutput(), "unused": rr.JsonLinesOutput()},
    split_size=40,
    reducers=2,
)


def numbers(folder, count=40):
    return write_lines(folder / "in", (f"{number:03}" for number in range(count)))


def column(output, name):
    return [row[name] for _, row in output.records()]


@slow_on_s3
def test_each_output_has_its_own_format_on_every_store(root, tmp_path):
    result = SIFT.run(numbers(tmp_path), f"{root}/out", runner="inline")
    assert column(result.outputs["odd"], "n") == list(range(1, 40, 2))
    assert sorted(column(result.outputs["sums"], "key")) == ["=0", "=1", "=2"]
    assert not list(result.outputs["unused"].records())
    assert result.outputs["bad_records"].to_arrow().num_rows == 0
    assert sorted(column(result, "key")) == [0, 1, 2]
    assert "_outputs/odd/part-m-00003.parquet" in names(f"{root}/out")
    replace(SIFT, mapper=None, reducer=None, outputs=None).run(tmp_path / "in", f"{root}/out", True)
    assert not [name for name in names(f"{root}/out") if "_outputs" in name]


def test_they_are_inputs_and_out_of_the_main_outputs_sight(tmp_path, runner):
    result = SIFT.run(numbers(tmp_path), tmp_path / "out", runner=runner)
    SIFT.run(tmp_path / "in", tmp_path / "inline", runner="inline")
    assert contents(tmp_path / "out") == contents(tmp_path / "inline")
    assert len(values(tmp_path / "out", rr.ParquetInput())) == 3
    assert list(pd.read_parquet(tmp_path / "out")) == ["key"]
    odd = result.outputs["odd"]
    assert len(pd.read_parquet(odd.output)) == len(values(odd.output, rr.ParquetInput())) == 20
    assert values(odd, rr.CsvInput())[0] == {"n": 1}
    (tmp_path / "out/_outputs/odd/part-m-00001.parquet").unlink()
    with pytest.raises(rr.RayReduceError, match=r"part-m-00001\.parquet is missing"):
        odd.to_arrow()
    assert len(values(tmp_path / "out", rr.ParquetInput())) == 3


def test_stages_share_an_output_and_its_parts_agree(tmp_path):
    def stage(number):
        mapper = lambda *pair: rr.output("log").write(None, {"n": number}) or [pair]  # noqa: E731
        return rr.Job(mapper, outputs={"log": rr.ParquetOutput()})

    result = rr.Pipeline(stage(1), stage(2.5)).run(write(tmp_path / "in", "a\n"))
    assert result.outputs["log"].to_arrow().to_pydict() == {"n": [1.0, 2.5]}
    with pytest.raises(rr.RayReduceError, match="Two stages have an output called log"):
        rr.Pipeline(stage(1), rr.Job(outputs={"log": rr.CsvOutput()}))


def writes_then_fails(_, line):
    rr.output("seen").write(int(line), [line])
    yield 1 // (int(line) % 7), line


async def awaits_then_fails(key, line):
    await asyncio.sleep(int(line) % 3 / 1000)
    return list(writes_then_fails(key, line))


@rr.batch
def batch_then_fails(batch):
    keys = batch["value"].cast(pa.int64())
    rr.output("seen").write_batch(pa.table({"key": keys, "value": batch["value"]}))
    pc.divide(1, pc.subtract(keys, pc.multiply(pc.divide(keys, 7), 7)))
    return batch


@pytest.mark.parametrize("concurrency", [None, 8])
@pytest.mark.parametrize("mapper", [writes_then_fails, awaits_then_fails, batch_then_fails])
def test_a_skipped_record_writes_nothing_and_the_rest_keep_their_order(
    tmp_path, mapper, concurrency
):
    job = rr.Job(mapper, outputs={"seen": rr.RecordOutput()}, concurrency=concurrency)
    result = replace(job, max_bad_records=0.5).run(numbers(tmp_path), runner="inline")
    assert [key for key, _ in result.outputs["seen"].records()] == [n for n in range(40) if n % 7]
    assert column(result.outputs["bad_records"], "offset") == list(range(0, 160, 28))


def test_a_failed_attempt_adds_nothing(tmp_path, runner):
    class Flaky:
        def __call__(self, key, line):
            return writes_then_fails(key, line)

        def cleanup(self):
            assert rr.context().attempt

    job = rr.Job(Flaky(), outputs={"seen": rr.TextOutput()}, max_bad_records=6, task_memory="1MiB")
    result = replace(job, split_size=80).run(numbers(tmp_path), tmp_path / "out", runner=runner)
    assert result.counters["job"]["failed_attempts"] == 2
    assert [len(result.outputs[name].to_arrow()) for name in ("seen", "bad_records")] == [34, 6]


def test_a_tasks_own_threads_may_write_and_a_value_may_change_afterwards(tmp_path):
    def mapper(*_):
        def fill():
            row = {}
            for row["n"] in range(2000):
                ODD.write(None, row)

        threads = [threading.Thread(target=fill) for _ in range(3)]
        for action in threading.Thread.start, threading.Thread.join:
            list(map(action, threads))

    job = rr.Job(mapper, outputs={"odd": rr.JsonLinesOutput()}, task_memory="1MiB")
    written = job.run(write(tmp_path / "in", "a\n"), runner="inline").outputs["odd"]
    assert sorted(column(written, "n")) == sorted([*range(2000)] * 3)


def test_every_bad_record_comes_back_whole(tmp_path):
    long = "x" * 100_000
    lines = [f'{{"n": "{n}", "amount": "{"?" if n % 2 else n}"}}'.encode() for n in range(2472)]
    source = write(tmp_path / "in", b"\n".join([f"{{{long}".encode(), b"\xff\xfe", *lines]))

    def mapper(_, row):
        yield row.pop("n"), int(row["amount"])

    job = rr.Job(mapper, input_format=rr.JsonLinesInput(), max_bad_records=0.9)
    bad = job.run(source, tmp_path / "out", runner="inline").outputs["bad_records"]
    rows = [{"n": str(n), "amount": "?"} for n in range(1, 2472, 2)]
    assert column(bad, "record") == [f"{{{long}", b"\xff\xfe", *rows]
    assert values(bad)[2] == {
        "file": str(source),
        "offset": len(long) + 6 + len(lines[0]),
        "reason": f"ValueError: invalid literal for int() with base 10: '?', on the record "
        f"{rows[0]}",
        "key": None,
        "record": rows[0],
    }
    assert bad.to_pandas()["record"][1:3].tolist() == ["\\xff\\xfe", json.dumps(rows[0])]
    (file,) = (tmp_path / "out/_outputs/bad_records").iterdir()
    assert json.loads(file.read_text().splitlines()[-1])["record"] == rows[-1]


def test_a_bad_record_is_as_it_was_before_the_mapper_changed_it():
    job = rr.Job(lambda _, row: row["user"]["ids"].pop() / 0, max_bad_records=1)
    result = job.run(rr.Pairs([(None, {"user": {"ids": [1]}})]), runner="inline")
    assert column(result.outputs["bad_records"], "record") == [{"user": {"ids": [1]}}]


def test_a_bad_record_keeps_its_key_and_its_types():
    pairs = [(("a", 1), datetime.date(2024, 3, 1)), ("\udc80", {1: float("inf")}), (None, 2**70)]
    job = rr.Pipeline(rr.Job(reducers=0), rr.Job(lambda *_: 1 / 0, max_bad_records=3))
    bad = job.run(rr.Pairs(pairs), runner="inline").outputs["bad_records"]
    assert list(zip(column(bad, "key"), column(bad, "record"), strict=True)) == pairs
    assert len(bad.to_arrow()) == 3


def test_an_error_of_the_output_fails_the_job_even_if_it_is_caught(tmp_path):
    def mapper(_, line):
        try:
            ODD.write_batch(pa.table({"n": [line]}))
        except rr.RayReduceError:
            yield line, None

    job = rr.Job(mapper, outputs={"odd": rr.ParquetOutput(schema={"n": int})})
    with pytest.raises(rr.JobFailed, match="in the output odd"):
        job.run(write(tmp_path / "in", "one\n"), runner="inline")


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"mapper": lambda *pair: rr.output("od").write(*pair)}, "called 'od'. It has: odd"),
        ({"mapper": lambda *pair: rr.output("bad_records").write(*pair)}, "no output called"),
        ({"mapper": words, "combiner": lambda key, _: ODD.write(key, 1)}, "A combiner cannot"),
    ],
)
def test_misuse_is_no_bad_record(tmp_path, roles, message):
    job = rr.Job(**roles, reducer=total, outputs={"odd": rr.TextOutput()}, max_bad_records=9)
    with pytest.raises(rr.JobFailed, match=message):
        job.run(put(str(tmp_path / "in"), "a a\n"), tmp_path / "out", runner="inline")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["", "../up", "_x", "a b", "Bad_Records", 1])
def test_a_name_must_be_a_word(name):
    with pytest.raises(rr.RayReduceError, match="output"):
        rr.Job(outputs={name: rr.TextOutput()})


def test_only_a_job_has_outputs(tmp_path):
    with pytest.raises(rr.RayReduceError, match="Only a mapper or a reducer"):
        ODD.write(1, 1)
    outputs = SIFT.run(numbers(tmp_path, 2), runner="inline").outputs
    with pytest.raises(KeyError, match="It has: odd, sums, unused, bad_records"):
        outputs["even"]
    assert SIFT.apply([(0, "1")]) == [(None, {"key": 1})]
