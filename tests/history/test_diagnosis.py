import pytest
from helpers import total, words, write_lines

import rayreduce as rr
from rayreduce.history.diagnosis import diagnose
from rayreduce.history.wording import gist
from rayreduce.scheduler.status import JobStatus, KeyLoad, Progress, StageStatus

PLAIN = rr.Job(words, total)


def facts(job=PLAIN, phase="done", maps=10, task=None, **figures):
    stage = StageStatus(
        "s", phase, counters={"task": task or {}}, maps=Progress(maps, maps), **figures
    )
    status = JobStatus("id", "s", "succeeded", None, (), "", 0, 1, {}, (stage,), (job.settings(),))
    return [finding.fact for finding in diagnose(status)]


def test_a_hot_key_is_named_only_when_it_skews_the_partitions():
    hot = (KeyLoad("'the'", 62_000, 3),)
    assert facts(partition_records=(9000, 9000, 9000, 100_000), heavy_keys=hot) == [
        "One key, 'the', holds 62% of partition 3."
    ]
    assert facts(partition_records=(90_000, 90_000, 90_000, 100_000), heavy_keys=hot) == []
    assert facts(partition_records=(9, 9, 9, 100), heavy_keys=(KeyLoad("'a'", 62, 3),)) == []
    assert facts(phase="reduce", partition_records=(0, 0, 0, 100_000), heavy_keys=hot) == []


def test_skew_without_a_hot_key_blames_the_partitioner():
    found = facts(partition_records=(10_000, 90_000), heavy_keys=(KeyLoad("1", 5, 1),))
    assert found == ["Partition 1 of 2 has 90% of the records."]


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
    assert facts(map_seconds={"mapper": 50, "read": 50}) == []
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


@pytest.mark.parametrize(
    ("message", "line"),
    [
        ('Traceback:\n  File "a.py"\n    x()\nKeyError: 1\nThe mapper was on a', "KeyError: 1"),
        ("It timed out.\nRaise task_timeout.", "It timed out."),
        ("", ""),
    ],
)
def test_the_gist_of_a_message(message, line):
    assert gist(message) == line
