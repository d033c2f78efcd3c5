import pytest

from rayreduce.scheduler import events
from rayreduce.scheduler.cluster import Node
from rayreduce.scheduler.needs import Need

from .driver import Driver


def test_attempts_go_only_where_their_resources_are_and_the_rest_is_demand():
    d = Driver(plain=8)
    d.join("gpus", 8, GPU=2, memory=100)
    d.start(5, 4, map_resources={"CPU": 1, "GPU": 1}, reduce_resources={"CPU": 1, "memory": 30})
    assert [d.node(name) for name in d.running] == ["gpus", "gpus"]
    assert d.scheduler.demand() == {Need(1, (("GPU", 1),)): 3}
    assert d.scheduler.used()["gpus"] == {"CPU": 2, "GPU": 2}
    for _ in range(5):
        d.finish(d.running[0])
    assert [d.node(name) for name in d.running] == ["gpus"] * 3
    assert d.launch("r0").resources == {"CPU": 1, "memory": 30}
    assert d.drain().state == "succeeded" and d.launch("commit").resources == {}


def test_fractions_add_up_exactly_and_a_share_of_a_gpu_is_of_one():
    assert len(Driver(a=1).start(20, 0, map_resources={"CPU": 0.1}).running) == 10
    assert len(Driver(a=1).start(20, 0, map_resources={"CPU": 1 / 3}).running) == 3
    assert len(Driver(a=1).start(20, 0, map_resources={"CPU": 0}).running) == 16
    d = Driver()
    d.join("a", 8, GPU=2)
    assert len(d.start(20, 0, map_resources={"GPU": 0.6}).running) == 2


def test_a_plan_that_samples_the_mapper_has_its_resources():
    d = Driver(plain=1)
    d.join("gpus", 1, GPU=1)
    d.submit(samples=True, map_resources={"GPU": 1})
    assert d.node("plan") == "gpus"


def test_one_wide_attempt_runs_though_others_hold_some_of_its_cpus():
    d = Driver()
    d.join("a", 2, slots=4)
    assert d.start(3, 0, map_resources={"CPU": 4}).running == ["m0"]


def test_small_attempts_do_not_starve_a_wide_one():
    d = Driver(a=4).start(50, 0, job="other")
    d.submit(map_resources={"CPU": 3})
    d.finish("other:m0")
    d.plan(2, 0)
    d.finish("other:m1", "other:m2")
    assert d.cores_by_job == {"job": 1, "other": 1}


def test_a_job_that_waits_for_its_own_gpu_keeps_no_core_from_others():
    d = Driver()
    d.join("a", 4, GPU=1)
    d.start(5, 0, map_resources={"GPU": 1}).start(9, 0, job="other")
    assert d.cores_by_job == {"job": 1, "other": 3}


def test_a_draining_node_finishes_what_it_has_begun_and_gets_no_more():
    d = Driver(a=2)
    d.submit()
    d.starts_attempts = False
    d.plan(3, 1)
    d.send(events.AttemptStarted(d.id("m0")))
    d.send(events.NodeDraining("a"))
    assert d.running == ["m0"]
    d.finish("m0")
    assert d.running == [] and d.scheduler.waiting("job") == Need()
    d.join("b", 2)
    assert d.drain().counters["job"]["failed_attempts"] == 0


def test_output_that_has_moved_outlives_its_maker_and_not_its_holder():
    d = Driver(a=1).start(1, 2)
    d.finish("m0")
    d.join("b", 1)
    d.wait(1)
    d.send(events.NodeDraining("a"))
    d.send(events.OutputMoved((d.id("m0"),), "b"))
    d.cannot_fetch("r1", "m0")  # it looked in the old place
    d.leave("a")
    assert d.running == ["r1.1"] and d.launch("r1").inputs is not d.launch("r1.0").inputs
    d.join("c", 1)
    d.finish("r0")
    d.leave("b")
    assert d.running == ["m0.1"]


@pytest.mark.parametrize("other", [{"GPU": 1}, {}])
def test_an_ending_costs_no_look_at_every_node_while_tasks_wait_for_gpus(monkeypatch, other):
    d, looks = Driver(), []
    for name in range(200):
        d.join(str(name), 4, GPU=1)
    d.start(100, 0, job="other", map_resources=other).start(300, 0, map_resources={"GPU": 1})
    real = Node.has_room
    monkeypatch.setattr(Node, "has_room", lambda *args: looks.append(1) or real(*args))
    d.finish("m0", "other:m0", "m1")
    assert len(looks) < 50


def test_only_tasks_that_have_no_place_yet_have_needs_that_can_fail_the_job():
    d = Driver()
    d.join("a", 1, GPU=1)
    d.start(2, 1, map_resources={"GPU": 1}, reduce_resources={"CPU": 1})
    assert [name for name, _ in d.scheduler.needs("job")] == ["map_resources", "reduce_resources"]
    d.finish("m0")
    assert [name for name, _ in d.scheduler.needs("job")] == ["reduce_resources"]
    d.send(events.NeedUnmet("job", "No node has it."))
    status = d.drain()
    assert (status.state, status.error, status.stages[0].maps.done) == (
        "failed",
        "No node has it.",
        1,
    )
