"""What running attempts add to a job's status."""

from pytest import approx

from rayreduce.scheduler import events

from .driver import Driver, splits


def read(d):
    return d.status.counters.get("task", {}).get("map_input_records", 0)


def test_records_count_once_through_a_retry_and_a_rerun():
    d = Driver(a=1, b=1).start(maps=2, reducers=1)
    d.send(events.AttemptProgressed(d.id("m0"), 0.5, records=50))
    d.send(events.AttemptProgressed(d.id("m1"), 0.1, records=10))
    assert read(d) == 60
    d.fail("m1")
    assert read(d) == 50
    for name in ("m0", "m1"):
        d.finish(name, counters={"task": {"map_input_records": 100}})
    d.cannot_fetch("r0", "m0")
    d.send(events.AttemptProgressed(d.id("m0"), 0.5, records=50))
    assert read(d) == 200


def test_one_unfinished_task_of_many_is_not_rounded_away():
    d = Driver(a=250).start(maps=250, reducers=0)
    d.finish(*(f"m{n}" for n in range(249)))
    assert f"{d.status.stages[0].maps.fraction:.0%}" == "99%"


def test_waiting_tasks_take_their_turns_at_the_pace_so_far():
    d = Driver(a=2).start(maps=6, reducers=1)
    d.wait(5)
    assert d.status.seconds_left is None
    d.progress("m0", 0.5)
    d.progress("m1", 0.5)
    assert d.status.seconds_left == approx(25)
    d.wait(5)
    d.finish("m0", "m1")
    assert d.status.seconds_left == approx(20)
    assert d.drain().seconds_left is None


def test_the_slowest_task_decides():
    d = Driver(a=2).start(maps=2, reducers=0)
    d.wait(10)
    d.progress("m0", 0.9)
    d.progress("m1", 0.1)
    assert d.status.seconds_left == approx(90)


def test_a_small_split_needs_little_time():
    d = Driver(a=1).start(splits("", size=10**6) + splits("", size=10**5), reducers=0)
    d.wait(10)
    d.progress("m0", 0.5)
    assert d.status.seconds_left == approx(12, abs=0.01)


def test_a_stage_to_come_is_taken_to_be_like_this_one():
    d = Driver(a=1).start(maps=1, reducers=0, stages=2)
    d.wait(10)
    d.progress("m0", 0.5)
    assert d.status.seconds_left == approx(30)
