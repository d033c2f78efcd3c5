import decimal
import os
import random
import signal
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from functools import partial

import duckdb
import pyarrow as pa
import pytest
from click.testing import CliRunner
from helpers import contents, names, put, total, write, write_lines
from marks import slow_on_s3

import rayreduce as rr
from rayreduce.cli import main
from rayreduce.cli.progress import summary
from rayreduce.fs.stores import store_of

MAPS, LINES = 4, 10


class Bench:
    """Jobs that note each task that they run, and fail in the one that `breaks` names."""

    def __init__(self, folder):
        self.folder, self.output = folder, folder / "out"
        self.source = folder / "in"
        for part in range(MAPS):
            numbers = range(part * LINES, (part + 1) * LINES)
            write_lines(self.source / f"{part}.txt", (f"{number:03}" for number in numbers))
        (folder / "ran").mkdir()

    def enter(self, name):
        folder = str(self.folder)

        def enter():
            task = f"{name}{rr.context().partition}"
            if os.path.exists(f"{folder}/breaks-{task}"):
                raise ValueError("broken")
            open(f"{folder}/ran/{task}", "w").close()
            rr.counter("calls", name).add(0.1)

        return enter

    def breaks(self, task=None):
        for path in self.folder.glob("breaks-*"):
            path.unlink()
        if task:
            write(self.folder / f"breaks-{task}", "")

    def ran(self):
        """Since last asked."""
        tasks = sorted((self.folder / "ran").iterdir())
        for path in tasks:
            path.unlink()
        return " ".join(path.name for path in tasks)

    def job(self, name, step=1, factor=1, **settings):
        in_map, in_reduce = self.enter(name), self.enter(name.upper())

        def mapper(_, value):
            in_map()
            yield int(value) % 8, int(value) + step

        def reducer(key, values):
            in_reduce()
            yield key, factor * sum(values)

        settings = {"split_size": 4 * LINES, "max_attempts": 1, "name": name} | settings
        if settings.get("reducers") == 0:
            return rr.Job(mapper, **settings)
        return rr.Job(mapper, reducer, **{"reducers": 4, "partitioner": by_key} | settings)

    def pipeline(self, steps=(1, 1, 1), **last):
        first, second = self.job("a", steps[0]), self.job("b", steps[1], split_size=None)
        return rr.Pipeline(first, second, self.job("c", steps[2], split_size=None, **last))

    def fail(self, job, task, runner="inline", **options):
        self.breaks(task)
        with pytest.raises(rr.JobFailed, match="broken") as failure:
            job.run(self.source, self.output, runner=runner, **options)
        self.breaks()
        self.ran()
        return str(failure.value)

    def resume(self, job, runner="inline", **options):
        """Check it against an unbroken run, and say which tasks it ran."""
        self.result = job.run(self.source, self.output, runner=runner, resume=True, **options)
        ran = self.ran()
        unbroken = job.run(self.source, self.folder / "unbroken", True, "inline")
        self.ran()
        assert stored(self.output) == contents(self.folder / "unbroken")
        for result in self.result, unbroken:
            del result.counters["job"]["data_local_maps"]
        assert self.result.counters == unbroken.counters
        return ran


def by_key(key, reducers):
    return key % reducers


def stored(output):
    store = store_of(str(output))
    files = store.files(str(output))
    return {name: store.read(files[name]) for name in files if not name.endswith("_files")}


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


@pytest.mark.parametrize("format", [rr.TextOutput(), rr.ParquetOutput()], ids=["text", "parquet"])
@slow_on_s3
def test_a_resume_runs_only_the_rest_on_every_store(bench, root, format):
    bench.output, job = f"{root}/out", bench.pipeline(output_format=format)
    error = bench.fail(job, "C2")
    assert "A resume would save 2 finished stages and 2 of the next one's 4 parts" in error
    assert all(name.startswith("_temporary/") for name in names(bench.output))
    assert bench.resume(job) == "C2 C3 c0"
    assert [(s.is_kept, s.kept_parts) for s in bench.result.stages] == [(1, 0), (1, 0), (0, 2)]
    told = summary(bench.result.status)
    assert "Kept stage 2 (b)" in told
    assert "Kept 2 of stage 3's 4 parts" in told


def test_what_ran_inline_is_resumed_on_ray_and_back(bench):
    job = bench.pipeline()
    bench.fail(job, "B2")
    assert "2 finished stages" in bench.fail(job, "c0", "ray", resume=True)
    assert bench.resume(job) == "C0 C1 C2 C3 c0"


def test_parts_are_kept_through_several_failures(bench, runner):
    job = bench.job("a", reducers=0)
    assert "1 of the job's 4 parts" in bench.fail(job, "a1")
    assert "3 of the job's 4 parts" in bench.fail(job, "a3", resume=True)
    assert bench.resume(job, runner) == "a3"


def test_no_upload_is_left_open(bench, s3):
    bench.output, job = f"{s3.root}/out", bench.job("a", reducers=0)
    bench.fail(job, "a2")
    assert len(s3.open_uploads()) == 2
    bench.fail(job, "a3", resume=True)
    assert len(s3.open_uploads()) == 3
    bench.fail(job, "a0")
    assert not s3.open_uploads()
    assert not names(bench.output)


@pytest.mark.parametrize(
    ("steps", "first"), [((2, 1, 1), "A0"), ((1, 2, 1), "B0"), ((1, 1, 2), "C0")]
)
def test_a_stage_runs_again_from_where_a_mapper_changed(bench, steps, first):
    bench.fail(bench.pipeline(), "C2")
    assert bench.resume(bench.pipeline(steps)).split()[0] == first


@pytest.mark.parametrize("last", [{"reducers": 3}, {"partitioner": lambda key, n: key // 2}])
def test_parts_are_written_again_if_a_setting_changed(bench, last):
    bench.fail(bench.pipeline(), "C2")
    assert bench.resume(bench.pipeline(**last)).split()[0] == "C0"


@pytest.mark.parametrize("make", [Bench.pipeline, lambda bench: bench.job("c", reducers=0)])
def test_all_runs_again_if_the_input_changed(bench, make):
    bench.fail(job := make(bench), "c2" if len(job.jobs) == 1 else "C2")
    write_lines(bench.source / "0.txt", ["100"] * LINES)
    bench.resume(job)
    assert not any(stage.is_kept or stage.kept_parts for stage in bench.result.stages)


def test_a_table_in_memory_and_a_broadcast_count_by_their_content(bench):
    def job(shift):
        enter, shared = bench.enter("a"), rr.broadcast({shift})
        mapper = lambda _, row: [(enter(), row["n"] + min(shared.value))]  # noqa: E731
        return rr.Job(mapper, reducers=0, split_size=80, max_attempts=1)

    for first, shift, ran in (0, 0, "a2 a3"), (1, 0, "a0 a1 a2 a3"), (0, 1, "a0 a1 a2 a3"):
        bench.source = pa.table({"n": range(40)})
        bench.fail(job(0), "a2", overwrite=True)
        bench.source = pa.table({"n": range(first, first + 40)})
        assert bench.resume(job(shift), overwrite=True) == ran


def test_a_database_is_read_again(bench):
    import sqlite3

    def fill(number):
        with sqlite3.connect(bench.folder / "db") as database:
            database.executescript(f"drop table if exists t; create table t as select {number} n")
        database.close()

    read = rr.Job(lambda _, row: [(0, row["n"])], input_format=rr.SqlInput("select n from t"))
    bench.source, job = f"sqlite:///{bench.folder}/db", rr.Pipeline(read, bench.job("b"))
    fill(1)
    bench.fail(job, "b0")
    fill(2)
    bench.resume(job)


def test_finished_parts_stay_though_the_reducer_was_mended(bench):
    bench.fail(bench.job("a"), "A2")
    result = bench.job("a", factor=-1).run(bench.source, bench.output, runner="inline", resume=True)
    assert sorted(int(key) for key, value in result.records() if int(value) > 0) == [0, 1, 4, 5]


def test_no_part_stays_if_the_reducer_was_replaced(bench):
    bench.fail(job := bench.job("a"), "A2")
    bench.resume(replace(job, reducer=lambda key, values: [(key, max(values))]))


def test_no_record_is_lost_or_doubled_if_the_maps_give_other_keys(bench):
    enter = bench.enter("A")
    job = rr.Job(
        lambda _, line: [(random.SystemRandom().random(), line)],
        lambda _, lines: [(line, enter()) for line in lines],
        reducers=4,
        max_attempts=1,
    )
    bench.fail(job, "A3")
    result = job.run(bench.source, bench.output, runner="inline", resume=True)
    assert sorted(int(line) for line, _ in result.records()) == list(range(MAPS * LINES))


def test_a_run_without_resume_removes_what_was_kept(bench):
    bench.fail(job := bench.pipeline(), "C2")
    assert "A resume" not in bench.fail(job, "a0")
    assert not names(str(bench.output))
    assert bench.resume(job).startswith("A0")  # with nothing to resume, it simply runs
    with pytest.raises(rr.RayReduceError, match="already exists, and is whole"):
        bench.resume(job)


def test_another_job_is_refused_and_nothing_is_lost(bench):
    bench.fail(job := bench.pipeline(), "C2")
    with pytest.raises(rr.RayReduceError, match=r"work of another job, a \| b \| c"):
        rr.Job(lambda *_: None, total).run(bench.source, bench.output, resume=True)
    with pytest.raises(rr.RayReduceError, match="matches nothing"):
        job.run(bench.folder / "missing", bench.output, runner="inline")
    with pytest.raises(rr.RayReduceError, match="resume needs an output"):
        job.run(bench.source, resume=True)
    assert bench.resume(job) == "C2 C3 c0"


def test_what_was_damaged_runs_again(bench):
    bench.fail(job := bench.job("a", reducers=0), "a3")
    parts = sorted(bench.output.rglob("part-*"), key=lambda path: path.name)
    parts[0].unlink()
    parts[1].write_text("short")
    assert bench.resume(job) == "a0 a1 a3"


def test_the_old_output_stays_and_no_glob_finds_the_kept_parts(bench):
    job = bench.job("a", output_format=rr.ParquetOutput())
    job.run(bench.source, bench.output, runner="inline")
    bench.fail(job, "A3", overwrite=True)
    assert duckdb.sql(f"select count(*) from '{bench.output}/**/*.parquet'").fetchall() == [(8,)]
    assert bench.resume(job, overwrite=True) == "A3 a0 a1 a2 a3"


def test_parts_that_the_commit_refused_are_not_kept(bench):
    def job(odd):
        mapper = lambda _, line: [(0, odd if line > "029" else 1)]  # noqa: E731
        return rr.Job(mapper, reducers=0, split_size=4 * LINES, output_format=rr.ParquetOutput())

    with pytest.raises(rr.JobFailed) as failure:
        job([1]).run(bench.source, bench.output, runner="inline")
    assert "A resume" not in str(failure.value)
    bench.resume(job(2))


def test_named_outputs_side_files_and_bad_records_are_there_once(bench):
    enter = bench.enter("a")

    def mapper(_, line):
        if line.endswith("5"):
            raise KeyError(line)
        rr.output("seen").write(line, None)
        put(f"{rr.context().output_folder}/{line}", "")
        yield line, line

    class Checked:
        setup = staticmethod(enter)

        def __call__(self, key, line):
            return mapper(key, line)

    first = replace(bench.job("a", reducers=0), mapper=Checked(), max_bad_records=4)
    first = replace(first, outputs={"seen": rr.ParquetOutput()})
    job = rr.Pipeline(first, bench.job("b", split_size=None))
    bench.fail(job, "a2")
    bench.fail(job, "B1", resume=True)
    assert bench.resume(job) == "B1 B2 B3 b0"
    assert len(bench.result.outputs["seen"].to_arrow()) == 36
    assert len(bench.result.outputs["bad_records"].to_arrow()) == 4


def test_a_lower_limit_of_bad_records_holds_for_the_kept_parts(bench):
    write_lines(bench.source / "0.txt", ["bad"] + ["000"] * 9)
    enter = bench.enter("a")

    class Mapper:
        setup = staticmethod(enter)

        def __call__(self, _, line):
            yield int(line), None

    job = rr.Job(Mapper(), reducers=0, split_size=4 * LINES, max_attempts=1, max_bad_records=1)
    bench.fail(job, "a3")
    with pytest.raises(rr.JobFailed, match="invalid literal"):
        replace(job, max_bad_records=0).run(
            bench.source, bench.output, resume=True, runner="inline"
        )


def test_parts_with_too_many_bad_records_are_written_again(bench):
    def job(divisor):
        def mapper(_, line):
            yield 1 / (int(line) % divisor - 9), None

        return rr.Job(mapper, reducers=0, split_size=4 * LINES, max_bad_records=2)

    with pytest.raises(rr.JobFailed, match="more than max_bad_records=2"):
        job(10).run(bench.source, bench.output, runner="inline")
    bench.resume(job(5))


def shift(by, enter, _, line):
    yield enter(), int(line) + by


def test_other_arguments_and_other_lambdas_keep_no_parts(bench):
    enter, job = bench.enter("a"), replace(bench.job("a", reducers=0), name=None)
    for first, second in [
        (partial(shift, 1, enter), partial(shift, 2, enter)),
        (lambda _, line: [(enter(), line)], lambda _, line: [(line, enter())]),
    ]:
        bench.fail(replace(job, mapper=first), "a2", overwrite=True)
        assert bench.resume(replace(job, mapper=second), overwrite=True) == "a0 a1 a2 a3"


def test_a_stranger_in_the_output_costs_no_part(bench):
    stranger, marker = bench.output / "notes.txt", write(bench.folder / "marker", "")

    def mapper(key, line):
        if marker.exists():
            stranger.touch()
        yield key, line

    job = replace(bench.job("a", reducers=0), mapper=mapper)
    with pytest.raises(rr.JobFailed, match="4 of the job's 4 parts"):
        job.run(bench.source, bench.output, runner="inline")
    for path in stranger, marker:
        path.unlink()
    bench.resume(job)
    assert bench.result.stages[0].kept_parts == 4


def test_a_clean_run_also_ends_what_a_killed_resume_had_taken_over(bench, monkeypatch):
    bench.fail(job := bench.job("a", reducers=0), "a2")
    with monkeypatch.context() as killed:
        killed.setattr("rayreduce.tasks.run_abort", lambda *_: False)
        bench.fail(job, "a2", resume=True)
    bench.fail(job, "a0")
    assert bench.resume(job) == "a0 a1 a2 a3"


def test_a_run_that_was_only_taken_for_dead_cannot_spoil_its_heir(bench):
    gate, enter = bench.folder / "gate", bench.enter("a")
    os.mkfifo(gate)

    def mapper(_, line):
        enter()
        if line == "020" and gate.exists():
            gate.read_text()
        yield line, None

    job = rr.Job(mapper, reducers=0, split_size=4 * LINES, max_attempts=1)
    first = job.submit(bench.source, bench.output, runner="inline")
    with gate.open("w"):
        gate.unlink()
        bench.fail(job, "a3", resume=True)
    with pytest.raises(rr.JobFailed, match="has resumed this one"):
        first.result()
    bench.ran()
    assert bench.resume(job) == "a3"


def test_the_rounds_of_a_loop_do_not_pile_up(bench):
    output = bench.output

    def count_stages(key, value):
        yield key, len(list(output.glob("_temporary/*/attempt-*/part-*")))

    rounds = rr.Pipeline(*[rr.Job(count_stages, reducers=0)] * 7)
    result = rounds.run(write(bench.folder / "one", "a\n"), output, runner="inline")
    assert list(result.records()) == [("0", "3")]  # the first, the one before, and its own


SCRIPT = """
import os, signal
import rayreduce as rr
import tools

STOP = {{"to", "be", "or", "not"}}
{padding}
def words(_, line):
    os.system("echo words >> ran")
    import late
    return [(tools.fold(word), late.ONE) for word in line.split() if word not in STOP]

def swap(word, count):
    if os.path.exists("driver"):
        driver = int(open("driver").read())
        os.remove("driver")
        os.kill(driver, signal.SIGKILL)
        os._exit(1)
    yield tools.sign() * count, word

job = rr.Pipeline(rr.Job(words, rr.Sum(), reducers=2), rr.Job(swap))
"""
TOOLS = "def fold(word): return word.{}()\ndef sign(): return {}"


@pytest.mark.long
@pytest.mark.parametrize(
    ("runner", "edit", "reruns"),
    [
        ("ray", {"job.py": SCRIPT.format(padding="\n# A comment.\n")}, False),
        ("inline", {"tools.py": TOOLS.format("lower", -1)}, False),
        ("inline", {"tools.py": TOOLS.format("upper", 1)}, True),
        ("inline", {"late.py": "ONE = 2"}, True),
        ("inline", {"job.py": SCRIPT.format(padding="STOP.add('is')")}, True),
    ],
)
def test_a_killed_run_is_resumed_from_the_command_line(tmp_path, runner, edit, reruns):
    def start(output, *more):
        command = [sys.executable, "-B", "-m", "rayreduce", "run", "job.py", "in", output, *more]
        return subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True)

    files = {"job.py": SCRIPT.format(padding=""), "tools.py": TOOLS.format("lower", 1)}
    for name, text in {**files, "late.py": "ONE = 1", "in": "That is the that\n"}.items():
        write(tmp_path / name, text)
    os.mkfifo(tmp_path / "driver")
    with start("out", "--runner", runner) as killed:
        (tmp_path / "driver").write_text(str(killed.pid))
    assert killed.returncode == -signal.SIGKILL
    for name, text in edit.items():
        write(tmp_path / name, text)
    told = start("out", "--resume").communicate()[1]
    assert ("Kept stage 1" not in told) == reruns, told
    assert Counter((tmp_path / "ran").read_text().split()) == {"words": 1 + reruns}
    start("unbroken").communicate()
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")


def test_another_param_keeps_no_parts(bench, monkeypatch):
    script = """
import os, rayreduce as rr
def job(tag):
    def mapper(_, line):
        assert line < "020" or os.path.exists("mended")
        yield tag, None
    return rr.Job(mapper, reducers=0, split_size=40, max_attempts=1)
"""
    monkeypatch.chdir(bench.folder)
    write(bench.folder / "tagging.py", script)
    command = ["run", "tagging.py", "in", "out", "--runner", "inline", "--resume", "--param"]
    assert "2 of the job's 4 parts" in CliRunner().invoke(main, [*command, "tag=a"]).output
    write(bench.folder / "mended", "")
    assert CliRunner().invoke(main, [*command, "tag=b"]).exit_code == 0
    assert set(b"".join(contents(bench.output).values()).split()) == {b"b"}


@pytest.mark.parametrize(("argv", "first"), [(["1", "--resume"], "c0"), (["2"], "a0")])
def test_a_stage_that_reads_the_command_line_runs_again_if_that_changed(
    bench, monkeypatch, argv, first
):
    enter = bench.enter("a")

    def shifted(_, value):
        enter()
        yield 0, int(value) + int(sys.argv[1])

    job = rr.Pipeline(replace(bench.job("a"), mapper=shifted), bench.job("c", split_size=None))
    monkeypatch.setattr(sys, "argv", ["script.py", "1"])
    bench.fail(job, "c0")
    monkeypatch.setattr(sys, "argv", ["script.py", *argv])
    assert min(filter(str.islower, bench.resume(job).split())) == first


def test_all_runs_again_if_the_decimal_context_changed(bench):
    bench.fail(job := bench.pipeline(), "C2")
    with decimal.localcontext(prec=3):
        assert {"a0", "C0"} <= set(bench.resume(job).split())


@pytest.mark.parametrize(("argv", "ran"), [(["1", "--resume"], "a3"), (["2"], "a0 a1 a2 a3")])
def test_parts_that_rest_on_the_command_line_are_kept_only_for_it(bench, monkeypatch, argv, ran):
    enter = bench.enter("a")

    def scaled(_, value):
        enter()
        yield 0, int(value) * int(sys.argv[1])

    job = replace(bench.job("a", reducers=0), mapper=scaled)
    monkeypatch.setattr(sys, "argv", ["script.py", "1"])
    bench.fail(job, "a3")
    monkeypatch.setattr(sys, "argv", ["script.py", *argv])
    assert bench.resume(job) == ran
