"""A cluster that has GPUs, other users, and nodes that come and go."""

import os
import subprocess
import sys
import time

import numpy as np
import pytest
import ray
from clusters import Cluster, actors, demand, drain, in_tasktrackers, in_tracker, wait_until
from gates import Gate
from helpers import is_cleaned_up
from tallies import assert_right, endings, tally, write_numbers

import rayreduce as rr
from rayreduce import session
from rayreduce.runtime.driver.tracker import Tracker
from rayreduce.scheduler.policy import Policy

pytestmark = pytest.mark.long


@pytest.fixture(scope="class")
def cluster(tmp_path_factory):
    with Cluster(
        tmp_path_factory.mktemp("cluster"), nodes=1, cpus=2, labels={"team": "a"}
    ) as cluster:
        Tracker.of(session.current()).start(Policy(node_patience=300))
        yield cluster


def seen(name):
    """Counts, in each attempt, what it has of a variable."""
    return lambda task: rr.counter(name, os.environ.get(name, "unset")).add()


def is_alive(node):
    return any(each["Alive"] for each in ray.nodes() if each["NodeID"] == node.node_id)


class TestResources:
    def test_a_need_shows_as_demand_and_each_attempt_has_its_own_gpu(
        self, cluster, numbers, output, gate, capfd
    ):
        def in_map(task):
            seen("CUDA_VISIBLE_DEVICES")(task)
            gate.wait()

        needs = {"map_resources": {"GPU": 1}, "reduce_resources": {"licence": 1}}
        handle = tally(in_map, seen("CUDA_VISIBLE_DEVICES"), **needs).submit(numbers, output)
        wait_until(lambda: demand() == [{"CPU": 1, "GPU": 1}] * 4)
        cluster.add_node(cpus=4, num_gpus=2, resources={"licence": 1})
        assert len({arrival.pid for arrival in gate.arrivals(2)}) == 2
        wait_until(lambda: len(demand()) == 2)
        gate.open()
        assert_right(result := handle.result())
        devices = result.counters["CUDA_VISIBLE_DEVICES"]
        assert devices.keys() == {"0", "1", ""} and devices[""] == 2

    def test_idle_slots_give_their_gpus_to_whoever_waits(self, cluster, numbers, output, tmp_path):
        def never_time_out(_):
            from rayreduce.runtime.tasktracker import slots

            assert slots.IDLE_SECONDS
            slots.IDLE_SECONDS = 10_000

        in_tasktrackers(never_time_out)
        job = tally(seen("CUDA_VISIBLE_DEVICES"), map_resources={"GPU": 2})
        handle = job.submit(numbers, output)
        assert [
            set(each.split(",")) for each in handle.result().counters["CUDA_VISIBLE_DEVICES"]
        ] == [{"0", "1"}]
        theirs = ray.remote(num_gpus=2, num_cpus=0)(ray.get_gpu_ids).remote()
        assert len(ray.get(theirs)) == 2

    def test_several_cpus_size_the_thread_pools(self, cluster, numbers, output):
        def in_map(task):
            import pyarrow

            assert pyarrow.cpu_count() == 3 and os.environ["OMP_NUM_THREADS"] == "3"

        assert_right(tally(in_map, map_resources={"CPU": 3}).run(numbers, output))

    def test_a_need_that_no_node_meets_fails_before_its_turn(self, cluster, numbers, output, gate):
        in_tracker(lambda tracker: setattr(tracker, "_policy", Policy(node_patience=1)))
        job = tally(lambda _: gate.wait(), reduce_resources={"GPU": 3, "memory": "1MiB"})
        words = "reduce_resources asks for: 1 CPU, 3 GPU, 1.0 MiB of memory.* is 4 CPU, 2 GPU"
        with pytest.raises(rr.JobFailed, match=words):
            job.run(numbers, output)
        assert is_cleaned_up(output)


DRIVER = """
import os, sys, numpy as np, rayreduce as rr
shared = rr.broadcast(np.arange(500_000))
def mapper(_, line):
    while not os.path.exists(sys.argv[3]):
        pass
    yield os.getpid(), int(shared.value[-1])
print(rr.Job(mapper, rr.Max()).submit(*sys.argv[1:3], detach=True).id)
"""


class TestNeighbours:
    def test_a_slot_serves_one_driver_and_a_detached_job_keeps_its_broadcast(
        self, cluster, numbers, output, tmp_path
    ):
        job = rr.Job(lambda *_: [(os.getpid(), 1)], rr.Sum())
        mine = {pid for pid, _ in job.run(numbers, tmp_path / "mine").records()}
        script = DRIVER.replace("sys.argv[3]", repr(str(tmp_path / "gone")))
        command = [sys.executable, "-c", script, numbers, output]
        told = subprocess.run(command, env=cluster.environ, capture_output=True, check=True)
        (tmp_path / "gone").touch()
        rr.Client().job(told.stdout.split()[-1].decode()).result()
        ((pid, value),) = map(str.split, (output / "part-00000").read_text().splitlines())
        assert value == "499999" and pid not in mine

    def test_a_broadcast_outlasts_the_jobtracker_and_goes_with_its_last_holder(
        self, cluster, numbers, output, gate
    ):
        def stored():
            return (
                ray.cluster_resources()["object_store_memory"]
                - ray.available_resources()["object_store_memory"]
            )

        def job_with(shared):
            return tally(lambda _: (gate.wait(), shared.value[-1]))

        job = job_with(rr.broadcast(np.ones(4_000_000)))
        handle = job.submit(numbers, output)
        gate.arrivals(2)
        os.kill(actors("JobTracker")[0]["Pid"], 9)
        gate.arrivals(4)
        gate.open()
        assert_right(handle.result())
        wait_until(lambda: 32e6 < stored() < 33e6)
        del job
        wait_until(lambda: stored() < 1e6)

    def test_tasks_that_wait_get_half_of_the_cpus_while_a_job_goes_on(self, cluster, tmp_path):
        turns = tmp_path / "turns"
        turns.mkdir()

        def in_map(task):
            wait_until(lambda: (turns / str(task.partition)).exists() or (turns / "all").exists())

        handle = tally(in_map).submit(write_numbers(tmp_path / "in", maps=10), tmp_path / "out")
        wait_until(lambda: not ray.available_resources().get("CPU"))

        @ray.remote
        def theirs():
            (turns / "began").touch()
            while not (turns / "all").exists():
                time.sleep(0.01)

        tasks = [theirs.remote() for _ in range(5)]
        wait_until(lambda: rr.Client().nodes()[0].cores == 1)
        wait_until((turns / "began").exists)
        (turns / "0").touch()
        (turns / "1").touch()
        wait_until(lambda: handle.status().stages[0].maps.done == 2)
        assert handle.status().stages[0].maps.running == 1
        (turns / "all").touch()
        ray.get(tasks)
        handle.result()
        wait_until(lambda: rr.Client().nodes()[0].cores == 2)

    def test_attempts_that_hold_every_cpu_can_wait_for_ray_tasks(
        self, cluster, numbers, output, gate
    ):
        job = tally(lambda _: (gate.wait(), ray.get(ray.remote(lambda: 1).remote())))
        handle = job.submit(numbers, output)
        wait_until(lambda: not ray.available_resources().get("CPU"))
        gate.open()
        assert_right(handle.result())

    def test_those_that_wait_in_a_group_or_for_a_label_get_their_share(self, cluster, tmp_path):
        job = tally(lambda _: time.sleep(0.2), split_size=8)
        handle = job.submit(write_numbers(tmp_path / "in", maps=1000, lines=1), tmp_path / "out")
        wait_until(lambda: not ray.available_resources().get("CPU"))
        group = ray.util.placement_group([{"CPU": 1}])
        assert group.wait(200) and not handle.done()
        ray.util.remove_placement_group(group)
        wait_until(lambda: rr.Client().nodes()[0].running == 2)
        wait_until(lambda: not ray.available_resources().get("CPU"))
        here = ray.remote(label_selector={"team": "a"})(lambda: 1)
        assert ray.get(here.remote()) and not handle.done()
        handle.cancel()


class TestLeaving:
    @pytest.mark.parametrize("is_merged", [False, True])
    def test_a_draining_node_hands_its_map_output_over(self, cluster, tmp_path, gate, is_merged):
        node, maps = cluster.add_node(cpus=2), 100 if is_merged else 8
        first = Gate(tmp_path / "first")
        job = tally(lambda _: first.wait(), lambda _: gate.wait(), reducers=250 if is_merged else 6)
        job = rr.Job(
            lambda _, line, inner=job.mapper: (*inner(_, line), (int(line) + 10, 0)),
            job.reducer,
            reducers=job.reducers,
            split_size=job.split_size,
            speculative=False,
        )
        handle = job.submit(write_numbers(tmp_path / "in", maps=maps), tmp_path / "out")
        first.arrivals(4)
        first.open()
        gate.arrivals(4)
        merges = in_tasktrackers(
            lambda it: [len(j.output(0).index._merges) for j in it._jobs.values()]
        )
        assert all(map(any, merges)) == is_merged
        drain(node.node_id)
        held = in_tasktrackers
        wait_until(
            lambda: [maps] in held(lambda it: [len(j.output(0).maps) for j in it._jobs.values()])
        )
        wait_until(
            lambda: [0] in held(lambda it: [len(j.output(0).maps) for j in it._jobs.values()])
        )
        cluster.kill(node)
        gate.open()
        records = dict(handle.result().records())
        assert (
            sum(map(int, records.values())) == sum(range(maps * 50))
            and len(records) == maps * 50 + 10
        )
        assert not endings(handle, "map")
        assert node.node_id in {a.node for a in handle.attempts() if a.id.kind == "map"}

    def test_a_draining_node_is_left_once_its_attempts_end(
        self, cluster, numbers, output, gate, tmp_path
    ):
        node, later = cluster.add_node(), Gate(tmp_path / "later")
        leaving = node.node_id

        def in_map(_):
            (gate if ray.get_runtime_context().get_node_id() == leaving else later).wait()

        handle = tally(in_map).submit(numbers, output)
        gate.arrivals(1)
        later.arrivals(2)
        drain(node.node_id)
        wait_until(lambda: (leaving, 0) in [(each.id, each.cores) for each in rr.Client().nodes()])
        gate.open()
        wait_until(lambda: not is_alive(node))
        later.open()
        assert_right(handle.result())
        assert not endings(handle, "map")
        assert [
            a.id.kind for a in handle.attempts() if a.node == node.node_id and a.id.kind != "plan"
        ] == ["map"]


def test_a_local_ray_refuses_at_once_what_it_lacks(two_slots, numbers, output):
    with pytest.raises(rr.RayReduceError, match="map_resources asks for: 1 CPU, 1 GPU"):
        tally(map_resources={"GPU": 1}).run(numbers, output)
    assert_right(tally(map_resources={"GPU": 1}).run(numbers, output, runner="inline"))
