import random

import pytest

from .driver import Driver, splits


def one_left(maps=2, **settings):
    """All maps but m0 took a second."""
    d = Driver(a=4).start(maps, reducers=0, **settings)
    d.wait(1)
    d.finish(*d.running[1:])
    return d


@pytest.mark.parametrize("seconds", [0.05, 1, 4, 30])
def test_a_healthy_job_gets_no_copies(seconds):
    rng = random.Random(1)
    d = Driver(a=4, b=4).start(maps=21, reducers=11)
    d.play(lambda attempt: seconds * rng.uniform(0.6, 1.4))
    assert (d.status.state, d.counter("speculative_attempts")) == ("succeeded", 0)


def test_on_a_single_node_the_copy_takes_another_slot_and_there_is_only_one():
    d = one_left()
    d.wait(3.5)
    assert d.running == ["m0"]
    d.wait(60)
    assert d.running == ["m0", "m0.1"]


def test_on_a_single_node_a_long_task_that_keeps_moving_is_not_copied():
    d = one_left()
    for step in range(1, 60):
        d.progress("m0", max(step - 20, 0) / 100)  # busy at first with nothing to show for it
        d.wait(1)
    assert d.running == ["m0"]
    d.join("b", 1)
    d.wait(1)
    assert d.node("m0.1") == "b"


def test_a_reduce_is_copied_too():
    d = Driver(a=2).start(maps=0, reducers=2)
    d.finish("r1")
    d.wait(5)
    assert d.running == ["r0", "r0.1"]


def test_it_can_be_turned_off():
    d = one_left(speculative=False)
    d.wait(60)
    assert d.running == ["m0"]


def test_a_large_split_is_not_a_straggler():
    d = one_left([*splits("", size=10_000), *splits("")])
    d.wait(60)
    assert d.running == ["m0"]


def test_an_attempt_near_its_end_is_left_alone_unless_it_hangs_there():
    d = one_left()
    d.join("b", 1)
    for step in range(10):
        d.progress("m0", 0.98 + step / 1000)
        d.wait(1)
    assert d.running == ["m0"]
    d.wait(1)
    assert d.running == ["m0", "m0.1"]


def test_copies_take_a_tenth_of_the_cores_and_the_slowest_go_first():
    d = Driver(a=10, b=10).start(maps=5, reducers=0)
    d.finish("m0")
    for name, fraction in [("m1", 0.4), ("m2", 0.1), ("m3", 0.3), ("m4", 0.2)]:
        d.progress(name, fraction)
    d.wait(20)
    assert [name for name in d.running if "." in name] == ["m2.1", "m4.1"]


def test_the_waiting_tasks_of_any_job_come_before_a_copy():
    d = one_left()
    d.start(maps=10, reducers=0, job="other")
    d.wait(10)
    d.finish("other:m0")
    d.wait(1)
    assert d.cores_by_job == {"job": 1, "other": 3}
