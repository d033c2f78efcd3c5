import time

import pytest
from helpers import total, words, write, write_lines
from scheduler.driver import Driver

import rayreduce as rr
from rayreduce.history.diagnosis import diagnose, time_account
from rayreduce.history.wording import gist
from rayreduce.scheduler.status import JobStatus, KeyLoad, Progress, StageStatus
from rayreduce.web.figures import culprit
from rayreduce.web.pages import report

PLAIN = rr.Job(words, total)


def facts(job=PLAIN, phase="done", maps=10, task=None, **figures):
    stage = StageStatus(
        "s", phase, counters={"task": task or {}}, maps=Progress(maps, maps), **figures
    )
    status = JobStatus(
        "id", "s", "succeeded", None, (), "", 1, 101, {}, (stage,), (job.settings(),)
    )
    return [finding.fact for finding in diagnose(status)]


def test_a_hot_key_is_named_only_when_it_skews_the_partitions():
    hot = (KeyLoad("'the'", 62_000, 3),)
    assert facts(partition_records=(9000, 9000, 9000, 100_000), heavy_keys=hot) == [
        "One key, 'the', holds 62% of partition 3, and 49% of all records."
    ]
    assert facts(partition_records=(90_000, 90_000, 90_000, 100_000), heavy_keys=hot) == []
    assert facts(partition_records=(9, 9, 9, 100), heavy_keys=(KeyLoad("'a'", 62, 3),)) == []
    partial = {"reduces": Progress(4, 1), "task": {"map_output_records": 400_000}}
    assert facts(partition_records=(0, 0, 0, 100_000), heavy_keys=hot, **partial) == []


def test_a_hot_key_after_a_combiner_says_so():
    hot, task = (KeyLoad("'the'", 62_000, 0),), {"combine_input_records": 10**7}
    assert facts(partition_records=(100_000,), heavy_keys=hot, task=task) == [
        "One key, 'the', holds 62% of the records after the combiner."
    ]


def test_skew_without_a_hot_key_blames_the_partitioner():
    found = facts(partition_records=(10_000, 90_000), heavy_keys=(KeyLoad("1", 5, 1),))
    assert found == ["Partition 1 of 2 has 90% of all records."]


def test_a_combiner_is_advised_only_where_it_would_help():
    task = {"reduce_input_records": 400_000, "reduce_input_groups": 1000}
    assert facts(task=task) == ["A combiner could shrink this shuffle about 40-fold."]
    assert facts(task=task, maps=400) == []  # each map may have each key once
    assert facts(task=task | {"reduce_output_records": 400_000}) == []
    for job in (
        rr.Job(words, total, combiner=total),
        rr.Job(words, rr.Sum()),
        rr.Job(words),
        rr.Job(words, total, sort_values=True),
    ):
        assert facts(job, task=task) == []


def test_the_advised_combiner_shrinks_the_shuffle_as_promised(tmp_path):
    lines = [" ".join(f"w{(row + n) % 500}" for n in range(100)) for row in range(1200)]
    source = write_lines(tmp_path / "in", lines)
    plain, combined = (
        rr.Job(words, total, combiner=combiner, reducers=1, split_size="200kB").run(
            source, tmp_path / name, runner="inline"
        )
        for name, combiner in (("plain", None), ("combined", total))
    )
    before, after = (r.counters["task"]["reduce_input_records"] for r in (plain, combined))
    assert before / after == pytest.approx(80, rel=0.1)
    assert "A combiner could shrink this shuffle about 80-fold." in dict(plain.diagnosis)
    assert not any("combiner could" in fact for fact, _ in combined.diagnosis)


def test_time_is_blamed_on_the_users_code_only_when_it_is_theirs_and_much():
    assert facts(map_seconds={"mapper": 90, "read": 10}) == ["90% of map time is in your mapper."]
    assert facts(map_seconds={"mapper": 0.09, "read": 0.01}) == []
    assert facts(map_seconds={"mapper": 90, "read": 10}, task={"map_input_records": 10**9}) == []
    assert facts(rr.Job(words, rr.Sum()), reduce_seconds={"reducer": 90, "sort": 10}) == []
    assert facts(map_seconds={"mapper": 3}, reduce_seconds={"write": 80, "sort": 20}) == [
        "80% of reduce time goes on writing the output."
    ]


def test_reduces_that_spill_are_told_of():
    task = {"reduce_input_records": 50_000, "reduce_input_groups": 50_000}
    seconds = {"sort": 3, "reducer": 3}
    assert facts(task=task | {"spilled_records": 50_000}, reduce_seconds=seconds) == []
    assert facts(task=task | {"spilled_records": 100_000}, reduce_seconds=seconds) == [
        "The reduces spilled 50,000 records to disk in order to sort them."
    ]


@pytest.mark.long
def test_a_real_straggler_is_named_by_its_file(tmp_path, runner):
    """It outwaits the others, and then sleeps the longer the slower the machine has been."""

    def mapper(_, line):
        write(tmp_path / "seen" / line, "")
        if line == "z":
            while len(list((tmp_path / "seen").iterdir())) < 6:
                time.sleep(0.01)
            time.sleep(3 + 3 * (time.time() - began))
        yield line, 1

    for name in "abcdez":
        write_lines(tmp_path / "in" / name, [name])
    settings = {"reducers": 0, "input_format": rr.NLineInput(1), "speculative": False}
    rr.Job(words, **settings).run(tmp_path / "in", tmp_path / "warm", runner=runner)
    job = rr.Job(mapper, **settings)
    began = time.time()
    result = job.run(tmp_path / "in", tmp_path / "out", runner=runner)
    for status in (result.status, rr.Client().status(result.id)):
        assert f"({tmp_path}/in/z) took" in diagnose(status)[0].fact
        assert next(iter(time_account(status))) == "one long task"


def hot_and_cold(*_):
    return [(key, 1) for key in ["hot"] * 30_000 + list(range(4000))]


@pytest.mark.parametrize("runner", ["inline", pytest.param("ray", marks=pytest.mark.long)])
def test_the_partition_that_fails_the_job_has_its_size_and_its_key(tmp_path, runner):
    def reducer(key, values):
        assert key != "hot"

    job = rr.Job(
        hot_and_cold,
        reducer,
        reducers=8,
        partitioner=lambda k, n: 2 if k == "hot" else k % n,
        max_attempts=1,
    )
    with pytest.raises(rr.JobFailed) as failed:
        job.run(write_lines(tmp_path / "in", "a"), tmp_path / "out", runner=runner)
    history = rr.Client().history(failed.value.job_id)
    (stage,) = history.status.stages
    assert stage.partition_records[2] == 30_500
    assert [n for n, size in enumerate(stage.partition_records) if not size] == [
        *stage.unknown_partitions
    ]
    (skew,) = [finding for finding in diagnose(history.status) if finding.cause == "skew"]
    assert skew.fact == "One key, 'hot', holds 98% of partition 2, and 88% of all records."
    assert "partial" in skew.advice
    page = report(history)
    assert page.count('class="unknown"') == len(stage.unknown_partitions)
    assert "of 8 reduces finished" in page
    assert not vars(failed.value.__cause__).keys() - {"__notes__"}


def test_the_partition_of_a_reduce_that_crashed_has_what_the_others_lack():
    d = Driver(a=3).start(maps=1, reducers=3, max_attempts=1)
    d.finish("m0", counters={"task": {"map_output_records": 100}})
    d.finish("r0", counters={"task": {"reduce_input_records": 4}})
    assert d.status.stages[0].unknown_partitions == (1, 2)
    d.finish("r2", counters={"task": {"reduce_input_records": 6}})
    d.crash("r1")
    (stage,) = d.drain().stages
    assert (stage.partition_records, stage.unknown_partitions) == ((4, 90, 6), ())


def test_keys_that_a_combiner_has_evened_out_are_not_listed_as_heavy(tmp_path):
    source = write_lines(tmp_path / "in", "a")
    plain, combined = (
        report(rr.Client().history(job.run(source, tmp_path / name, runner="inline").id))
        for name, job in (("a", rr.Job(hot_and_cold, total)), ("b", rr.Job(hot_and_cold, rr.Sum())))
    )
    assert "Heaviest keys" in plain and "after the combiner" not in plain
    assert "Heaviest keys" not in combined and "after the combiner" in combined


def test_too_many_bad_records_are_not_blamed_on_an_attempt_that_was_retried(tmp_path):
    class Mapper:
        def setup(self):
            assert rr.context().attempt

        def __call__(self, _, line):
            yield int(line), 1

    with pytest.raises(rr.JobFailed, match="max_bad_records") as failed:
        rr.Job(Mapper(), max_bad_records=0.1).run(
            write_lines(tmp_path / "in", "1x"), tmp_path / "out", runner="inline"
        )
    history = rr.Client().history(failed.value.job_id)
    assert history.status.counters["job"]["failed_attempts"] == 1
    assert culprit(history) is None


@pytest.mark.parametrize(
    ("message", "line"),
    [
        ('Traceback:\n  File "a.py"\n    x()\nKeyError: 1\nThe mapper was on a', "KeyError: 1"),
        ("It timed out.\nRaise task_timeout.", "It timed out."),
        ('KeyError: 1\n  File "a.py"\n    x()\nThe mapper was on a', "KeyError: 1"),
        ("", ""),
    ],
)
def test_the_gist_of_a_message(message, line):
    assert gist(message) == line
