from dataclasses import replace

import pytest

import rayreduce as rr
from rayreduce.history.comparison import compare, previous_run
from rayreduce.scheduler.status import JobStatus, StageStatus


def run(start=0, name="etl", stage="parse", counters=None, **seconds):
    stages = (StageStatus(stage, map_seconds=seconds),)
    counted = {"mine": counters or {}}
    return JobStatus(f"j{start}", name, "succeeded", None, ("/i",), "/o", start, 9, counted, stages)


def changes(first, second, heading):
    return {row.name: row.change for row in compare(first, second)[heading] if row.changed}


def test_a_time_is_marked_only_beyond_noise():
    first = run(read=100, mapper=2, sort=0.01, write=4)
    second = run(read=105, mapper=5, sort=0.05, write=3, spill=1)
    expected = {"map: mapper": "2.5 times", "map: write": "-25%", "map: spill": ""}
    assert changes(first, second, "Time by phase") == expected


def test_any_difference_in_a_counter_is_marked():
    nan = float("nan")
    first = run(counters={"one": 10**6, "nan": nan, "gone": 1, "huge": 1, "zero": 0, "same": 2})
    second = run(counters={"one": 10**6 + 1, "nan": nan, "huge": 10**400, "zero": 3, "same": 2.0})
    expected = {"mine: one": "+1", "mine: gone": "", "mine: huge": "", "mine: zero": ""}
    assert changes(first, second, "Counters") == expected


def test_a_job_lines_up_with_a_pipeline():
    one = replace(run(), settings=(rr.Job(reducers=2).settings(),))
    two = replace(one, settings=(*one.settings, rr.Job(reducers=3).settings()))
    changed = changes(one, two, "Settings")
    assert "stage 2: reducers" in changed
    assert "reducers" not in changed


def test_the_previous_run_is_of_the_same_job_in_its_script():
    jobs = [run(0), run(1), run(2, stage="rank"), run(3, name="other"), run(4), run(5)]
    assert [previous_run(jobs[at], jobs).id for at in (4, 2)] == ["j1", "j1"]
    with pytest.raises(rr.RayReduceError, match="No job before j3"):
        previous_run(jobs[3], jobs)
