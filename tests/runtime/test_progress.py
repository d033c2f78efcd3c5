"""A task is held at a known record, and the job's status must say where that is."""

import gzip
import io
import json
import subprocess
import sys
import tarfile
import zipfile
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest
from clusters import wait_until
from gates import Gate
from helpers import write, write_lines
from scheduler.driver import Driver, splits

import rayreduce as rr
from rayreduce.history import wording
from rayreduce.scheduler import events
from rayreduce.scheduler.plain import to_plain
from rayreduce.scheduler.status import StageStatus
from rayreduce.spec.work import KeptPart, StagePlan, TaskReport
from rayreduce.tasks.counting import FETCH_SHARE

COUNT, HELD = 1000, 400
LINES = [f"{n:04}" for n in range(COUNT)]
RUNNERS = ["inline", pytest.param("ray", marks=pytest.mark.long)]


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path / "gate")


@pytest.fixture
def lines(tmp_path):
    write_lines(tmp_path / "lines", LINES)
    return tmp_path / "lines"


def read(status, kind):
    return status.counters.get("task", {}).get(f"{kind}_input_records", 0)


@pytest.fixture
def held(tmp_path, gate):
    @contextmanager
    def held(job, source, kind="map", records=HELD, total=COUNT, runner="inline"):
        """The status once it shows at least so many records, with the task at the gate."""
        handle = job.submit(source, tmp_path / "out", runner=runner)
        try:
            gate.arrivals()
            wait_until(lambda: read(handle.status(), kind) >= records, 30)
            yield handle.status()
        finally:
            gate.open()
            status = handle.result().status
        assert (read(status, kind), status.seconds_left) == (total, None)

    return held


def assert_at(status, kind, records=HELD, total=COUNT, within=0.01):
    share, stage = records / total, status.stages[0]
    assert read(status, kind) == records
    if kind == "map":
        assert stage.maps.fraction == pytest.approx(share, abs=within)
    else:
        assert stage.reduces.fraction == pytest.approx(share, abs=within + FETCH_SHARE)
    assert status.seconds_left > 0


def waits_at(gate, number):
    def mapper(_, value):
        if int(value["n"] if isinstance(value, dict) else value[:7]) == number:
            gate.wait()

    return mapper


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_mapper_within_one_batch(held, gate, lines, runner):
    with held(rr.Job(waits_at(gate, HELD)), lines, runner=runner) as status:
        assert_at(status, "map")
        recorded = wait_until(lambda: read(s := rr.Client().status(status.id), "map") == HELD and s)
        assert_at(recorded, "map")


def test_the_last_record_is_not_the_end(held, gate, lines):
    with held(rr.Job(waits_at(gate, COUNT - 1), reducers=0), lines, records=COUNT - 1) as status:
        assert f"{status.stages[0].maps.fraction:.0%} {wording.fraction(status):.0%}" == "99% 99%"


def test_skipped_records_count(held, gate, lines):
    def mapper(key, line):
        waits_at(gate, HELD)(key, line)
        assert int(line) % 2

    with held(rr.Job(mapper, max_bad_records=COUNT), lines) as status:
        assert_at(status, "map")


def test_a_failed_attempts_records_are_taken_back(tmp_path, gate, lines):
    def mapper(key, line):
        waits_at(gate, HELD)(key, line)
        assert int(line) < HELD

    handle = rr.Job(mapper, max_attempts=1).submit(lines, tmp_path / "out", runner="inline")
    wait_until(lambda: read(handle.status(), "map") == HELD)
    gate.open()
    with pytest.raises(rr.JobFailed):
        handle.result()
    assert read(handle.status(), "map") == 0


def tarred(data):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        for number, half in enumerate((data[: len(data) // 2], data[len(data) // 2 :])):
            member = tarfile.TarInfo(f"{number}.txt")
            member.size = len(half)
            archive.addfile(member, io.BytesIO(half))
    return packed.getvalue()


def zipped(data):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("all.txt", data)
    return packed.getvalue()


@pytest.mark.parametrize(
    ("name", "pack"),
    [("in.txt", bytes), ("in.gz", gzip.compress), ("in.tar.gz", tarred), ("in.zip", zipped)],
)
def test_a_file_of_several_batches(held, gate, tmp_path, name, pack):
    text = "".join(f"{n:07}{' ' * 392}\n" for n in range(10_000))
    (tmp_path / name).write_bytes(pack(text.encode()))
    job = rr.Job(waits_at(gate, 4000), split_size="1GiB")
    with held(job, tmp_path / name, records=4000, total=10_000) as status:
        assert_at(status, "map", 4000, 10_000, within=0.1)


def test_a_task_of_many_small_files(held, gate, tmp_path):
    for first in range(0, COUNT, 4):
        write_lines(tmp_path / f"in/{first:04}", LINES[first : first + 4])
    with held(rr.Job(waits_at(gate, HELD), split_size="1GiB"), tmp_path / "in") as status:
        assert_at(status, "map")


@pytest.mark.parametrize("kind", ["parquet", "orc", "csv", "memory"])
def test_a_tables_rows(held, gate, tmp_path, kind):
    table, path = pa.table({"n": range(COUNT)}), tmp_path / "in"
    format = {"parquet": rr.ParquetInput(), "orc": rr.OrcInput(), "csv": rr.CsvInput()}.get(kind)
    if kind == "parquet":
        pq.write_table(table, path, row_group_size=300)
    elif kind == "orc":
        pyarrow.orc.write_table(table, path)
    else:
        write_lines(path, ["n", *LINES])
    job = rr.Job(waits_at(gate, HELD), input_format=format, split_size="1GiB")
    with held(job, path if format else table) as status:
        assert_at(status, "map")


@pytest.mark.parametrize("concurrency", [1, 4])
def test_a_batch_mapper(held, gate, concurrency):
    @rr.batch(size=100)
    def mapper(rows):
        if rows["n"][0].as_py() == HELD:
            gate.wait()

    records = HELD if concurrency == 1 else COUNT - 100
    job = rr.Job(mapper, concurrency=concurrency, split_size="1GiB")
    with held(job, pa.table({"n": range(COUNT)}), records=records) as status:
        assert_at(status, "map", records)


def test_calls_that_overtake_a_slow_one_count(held, gate, lines):
    def mapper(_, line):
        if int(line) in (0, HELD + 1):
            gate.wait()

    with held(rr.Job(mapper, concurrency=2), lines) as status:
        assert_at(status, "map")


def by(size):
    return lambda _, line: [(int(line) // size, int(line))]


@pytest.mark.parametrize("size", [1, 7, COUNT])
@pytest.mark.parametrize("runner", RUNNERS)
def test_a_reducer_among_its_groups_and_within_one(held, gate, lines, size, runner):
    def reducer(_, numbers):
        for number in numbers:
            if number == HELD:
                gate.wait()

    with held(rr.Job(by(size), reducer, reducers=1), lines, "reduce", runner=runner) as status:
        assert_at(status, "reduce")
        assert read(status, "map") == COUNT


@pytest.mark.parametrize("style", ["plain", "cogroup", "concurrent"])
def test_a_group_of_many_batches(held, gate, style):
    def reducer(_, numbers):
        for number in numbers:
            if number == 20_000:
                gate.wait()

    role = rr.cogroup(reducer) if style == "cogroup" else reducer
    job = rr.Job(None, role, reducers=1, concurrency=2 if style == "concurrent" else None)
    with held(job, rr.Pairs([(0, n) for n in range(50_000)]), "reduce", 20_000, 50_000) as status:
        assert_at(status, "reduce", 20_000, 50_000)


@pytest.mark.parametrize("takes_values", [False, True])
def test_a_reducer_that_has_all_its_work_to_do(held, gate, lines, takes_values):
    def reducer(key, numbers):
        if key == 1:
            assert not takes_values or list(numbers)
            gate.wait()

    job = rr.Job(lambda _, line: [(int(int(line) >= HELD), 1)], reducer, reducers=1)
    with held(job, lines, "reduce") as status:
        assert read(status, "reduce") < COUNT
        assert takes_values or read(status, "reduce") == HELD


# It reads no further than it must, and waits at the gate after so many lines.
SCRIPT = """
import os, sys, time
gate, left = sys.argv[1], int(sys.argv[2])
while left:
    left -= os.read(0, left).count(b"\\n")
open(f"{gate}/0-0-0", "w").close()
while not os.path.exists(f"{gate}/open"):
    time.sleep(0.005)
sys.stdin.read()
"""


@pytest.mark.parametrize("kind", ["map", "reduce"])
@pytest.mark.parametrize("runner", RUNNERS)
def test_a_command_is_as_far_as_it_has_read(held, gate, tmp_path, kind, runner):
    write_lines(tmp_path / "in", (f"{n:019}" for n in range(20_000)))
    command = rr.Command([sys.executable, "-Sc", SCRIPT, gate.folder, "8000"])
    job = (
        rr.Job(command) if kind == "map" else rr.Job(lambda _, v: [(v, None)], command, reducers=1)
    )
    with held(job, tmp_path / "in", kind, 4000, 20_000, runner) as status:
        assert read(status, kind) <= 8000
        assert_at(status, kind, read(status, kind), 20_000)


def test_a_command_is_not_given_all_of_a_small_input_to_buffer(held, gate, lines, tmp_path):
    script = SCRIPT.replace('os.read(0, left).count(b"\\n")', "bool(sys.stdin.readline())")
    write(tmp_path / "script.py", script)
    job = rr.Job(rr.Command([sys.executable, "-S", tmp_path / "script.py", gate.folder, "20"]))
    with held(job, lines, records=1) as status:
        assert read(status, "map") <= 20


MRJOB = """
import os, time
from mrjob.job import MRJob

class Job(MRJob):
    def mapper(self, _, line):
        yield "key", 1

    def reducer(self, key, ones):
        for count, _ in enumerate(ones):
            if count == 40_000:
                open("{gate}/0-0-0", "w").close()
                while not os.path.exists("{gate}/open"):
                    time.sleep(0.005)

if __name__ == "__main__":
    Job.run()
"""


@pytest.mark.long
@pytest.mark.parametrize("front", ["streaming", "mrjob"])
def test_a_script_that_reduces_many_equal_lines(gate, tmp_path, monkeypatch, front):
    monkeypatch.setenv("RAYREDUCE_HOME", str(tmp_path / "home"))
    write_lines(tmp_path / "in", ["a key\t1"] * 100_000)
    if front == "mrjob":
        write(tmp_path / "job.py", MRJOB.format(gate=gate.folder))
        arguments = ["job.py", "--no-conf", "in", "-o", "out"]
    else:
        write(tmp_path / "job.py", SCRIPT)
        reducer = f"{sys.executable} {tmp_path}/job.py {gate.folder} 40000"
        arguments = ["-input", "in", "-output", "out", "-mapper", "cat", "-reducer", reducer]
    command = [sys.executable, "-m", "rayreduce", front, "--runner", "inline", *arguments]

    def reducing():
        status = rr.Client().status("last")
        return read(status, "reduce") >= 25_000 and status

    with subprocess.Popen(command, cwd=tmp_path) as driver:
        try:
            gate.arrivals()
            status = wait_until(reducing)
        finally:
            gate.open()
    assert driver.returncode == 0
    assert read(status, "reduce") <= 42_000
    assert 0.25 < status.stages[-1].reduces.fraction < 0.46


def test_what_a_resume_has_kept_takes_no_time():
    d = Driver(a=1)
    d.submit(stages=3)
    done = json.dumps(to_plain(StageStatus("first"))).encode()
    d.send(events.AttemptSucceeded(d.id("plan"), StagePlan((), 0, finished=done)))
    kept = tuple(KeptPart(task, 0, TaskReport({})) for task in range(8))
    plan = StagePlan(tuple(splits(*[""] * 10)), 0, kept=kept)
    *_, launch = d.scheduler.handle(events.AttemptSucceeded(d.id("plan"), plan), 0)
    d.scheduler.handle(events.AttemptStarted(launch.attempt), 0)
    d.scheduler.handle(events.AttemptProgressed(launch.attempt, 0.5), 5)
    assert d.status.seconds_left == pytest.approx(15 + 20)  # and the last stage is like this one
