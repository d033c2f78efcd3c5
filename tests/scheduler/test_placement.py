import random

import pytest

from rayreduce.scheduler import events
from rayreduce.scheduler.commands import Homes
from rayreduce.scheduler.status import Locality
from rayreduce.shuffle.partitions import Span

from .driver import Driver, splits


@pytest.mark.parametrize("replication", [1, 2])
@pytest.mark.parametrize("seconds", [0.3, 3, 20])
def test_maps_run_on_their_blocks(replication, seconds):
    rng = random.Random(0)
    hosts = ["abca"[block % 3 :][:replication] for block in range(90)]
    d = Driver(a=2, b=2, c=2).start(splits(*hosts), reducers=0)
    took = d.play(lambda attempt: seconds * rng.uniform(0.7, 1.3) * (attempt.kind == "map"))
    assert d.counter("data_local_maps") >= 0.95 * 90
    assert took < 1.15 * seconds * 90 / 6


def test_a_map_waits_for_its_node_then_its_rack_then_goes_anywhere():
    d = Driver()
    for node, rack in [("c", "far"), ("a", "near"), ("b", "near")]:
        d.join(node, 1, rack)
    d.start(splits("a", "a", "a"), reducers=0)
    d.wait(4)
    records = [d.record(name) for name in ("m0", "m2", "m1")]
    assert [(one.node, one.locality, one.launch_time) for one in records] == [
        ("a", Locality.NODE, 0),
        ("b", Locality.RACK, 3),
        ("c", Locality.REMOTE, 4),
    ]


def test_a_map_with_no_host_in_the_cluster_does_not_wait():
    d = Driver(a=1, b=1).start(splits("", "z"), reducers=0)
    assert [d.record(name).locality for name in d.running] == [Locality.ANY, Locality.REMOTE]


def test_work_is_spread_over_the_nodes():
    d = Driver(a=4, b=4, c=4).start(maps=3, reducers=0)
    assert {d.node(name) for name in d.running} == {"a", "b", "c"}


def test_a_large_split_goes_first():
    d = Driver(a=1).start([*splits("", ""), *splits("", size=10_000)], reducers=0)
    assert d.running == ["m2"]


def test_a_retry_waits_for_a_node_where_it_has_not_failed():
    d = Driver(a=1, b=1).start(splits("a", "b"), reducers=0)
    d.fail("m0")
    assert d.running == ["m1"]
    d.finish("m1")
    assert d.node("m0.1") == "b"


def test_a_job_that_fails_everywhere_keeps_half_of_the_nodes_and_gets_the_rest_back():
    d = Driver(a=3, b=3, c=3, d=3).start(maps=40, reducers=0, task_timeout=1000)
    for name in d.running:
        d.fail(name)
    while len({launch.node for launch in d.live.values()}) > 2:
        d.succeed(next(iter(d.live)))
    assert len(d.running) == 6
    d.wait(301)
    assert len(d.running) == 12


def test_a_job_waits_for_nodes_and_shows_as_demand():
    d = Driver()
    d.submit()
    assert d.scheduler.demand().total() == 1
    d.join("a", 2)
    d.plan(maps=10, reducers=50)
    assert d.scheduler.demand().total() == 8
    d.join("b", 3)
    assert (len(d.running), d.scheduler.demand().total()) == (5, 5)
    d.leave("a")
    assert d.scheduler.demand().total() == 7


def test_a_node_can_be_drained_by_giving_it_no_cores():
    d = Driver(a=1, b=1).start(splits("a", "b", "a"), reducers=0)
    d.join("a", 0)
    d.finish("m0", "m1")
    d.wait(3)
    assert d.node("m2") == "b"


def test_one_core_gets_through_200_reducers():
    assert Driver(a=1).start(maps=3, reducers=200).drain().counters["user"]["reduce"] == 200


def test_jobs_share_cores_equally_and_a_share_that_is_not_used_goes_to_the_others():
    d = Driver(a=6).start(maps=100, reducers=0)
    for job, maps in [("big", 100), ("small", 1)]:
        d.submit(job)
        d.succeed(next(iter(d.live)))
        d.plan(maps, 0, job)
    for _ in range(10):
        d.succeed(next(attempt for attempt in d.live if attempt.job != "small"))
    assert d.cores_by_job["small"] == 1
    assert sorted(d.cores_by_job.values()) == [1, 2, 3]
    d.finish("small:m0")
    for _ in range(10):
        d.succeed(next(iter(d.live)))
    assert d.cores_by_job == {"job": 3, "big": 3}


def test_jobs_take_turns_on_one_core():
    d = Driver(a=1).start(maps=3, reducers=0)
    d.submit("other")
    d.finish("m0")
    d.plan(3, 0, "other")
    for name in ["m1", "other:m0", "m2", "other:m1"]:
        assert d.running == [name]
        d.finish(name)


def test_the_shuffle_begins_with_the_first_map_and_reduces_run_at_home():
    d = Driver(a=1, b=3).start(maps=2, reducers=8)
    d.finish("m0")
    (prefetch,) = d.sent("Prefetch")
    assert (prefetch.source, prefetch.homes) == (d.id("m0"), Homes((0, 2), ("a", "b"), 8))
    assert prefetch.homes.of(Span(0, 2, 8)) == ("a",)
    assert prefetch.homes.of(Span(1, 3, 8)) == ("a", "b")
    assert d.running == ["m1"]
    d.finish("m1")
    assert {name: d.node(name) for name in d.running} == {
        "r0": "a",
        "r2": "b",
        "r3": "b",
        "r4": "b",
    }
    assert d.launch("r0").inputs is d.launch("r4").inputs


def test_a_reduce_leaves_home_rather_than_let_a_core_idle():
    d = Driver(a=1, b=1).start(maps=0, reducers=4)
    d.finish("r0")
    d.finish("r1")
    assert (d.node("r3"), d.record("r3").locality) == ("a", Locality.REMOTE)


def test_a_lost_home_passes_to_its_neighbour():
    d = Driver(a=1, b=1, c=1).start(splits("b", "c"), reducers=6)
    d.finish("m0")
    d.leave("a")
    d.finish("m1")
    assert d.sent("Prefetch")[-1].homes == Homes((0, 4), ("b", "c"), 6)


def test_a_node_that_joins_among_the_maps_becomes_a_home():
    d = Driver(a=1, b=1).start(maps=4, reducers=6)
    d.finish("m0")
    d.join("c", 1)
    d.finish("m1")
    assert d.sent("Prefetch")[-1].homes == Homes((0, 2, 4), ("a", "b", "c"), 6)


def test_one_node_has_nothing_to_prefetch():
    d = Driver(a=2).start(maps=2, reducers=2)
    d.drain()
    assert d.sent("Prefetch") == []


def test_lost_output_is_not_made_again_if_every_reduce_has_read_it():
    d = Driver(a=1, b=1).start(splits("a", "b"), reducers=2)
    d.finish("m0", "m1")
    d.finish("r0")
    d.leave("a")
    d.join("c", 1)
    assert d.running == ["r1"]
    status = d.drain()
    assert (status.stages[0].maps.done, status.counters["user"]["map"]) == (2, 2)


def find_unfit(d, name):
    attempt = d.id(name)
    d.send(events.NodeUnfit("job", d.node(name), "/in is not shared."))
    d.send(events.AttemptStopped(attempt))


def test_a_job_tries_any_number_of_unfit_nodes_for_free_and_never_returns_to_one():
    d = Driver(**{f"unfit{n}": 1 for n in range(20)}, fit=1)
    d.submit(max_attempts=1)
    for _ in range(20):
        find_unfit(d, "plan")
    d.plan(splits(["unfit0"], ""), reducers=4)
    assert d.drain().state == "succeeded"
    assert {launch.node for launch in d.sent("Launch")[20:]} == {"fit"}
    assert {node for sent in d.sent("Prefetch") for node in sent.homes.nodes} == {"fit"}


def test_a_job_with_no_fit_node_fails_with_the_reason():
    d = Driver(a=1)
    d.submit()
    find_unfit(d, "plan")
    assert d.drain().error == "/in is not shared."


def test_a_job_that_loses_its_last_fit_node_says_that_it_could_not_clean_up():
    d = Driver(a=1, b=1).start(splits("a", "b"), reducers=1)
    find_unfit(d, "m1")
    d.leave("a")
    assert "temporary files may remain" in d.drain().error


def test_a_runtime_env_has_time_to_install():
    d = Driver(a=1)
    d.starts_attempts = False
    d.submit(runtime_env={"pip": ["numpy"]}, task_timeout=5)
    d.wait(700)
    assert d.running == ["plan"]
