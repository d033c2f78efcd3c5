"""Several nodes and several drivers. The quicker tests share a cluster of two."""

import os
import signal
import subprocess
import sys
import time
from contextlib import chdir

import pytest
import ray
from clusters import (
    Cluster,
    actors,
    demand,
    in_tasktrackers,
    in_tracker,
    resource_state,
    wait_for_every_check,
    wait_until,
)
from gates import Gate, is_running
from helpers import is_cleaned_up
from ray.autoscaler.sdk import request_resources
from sabotage import segments_of
from tallies import (
    assert_each_once,
    assert_merged,
    assert_right,
    endings,
    overfull,
    tally,
    write_numbers,
)

import rayreduce as rr
from rayreduce import session
from rayreduce.runtime.driver.tracker import Tracker
from rayreduce.scheduler.policy import Policy

DRIVER = """
import sys, ray, rayreduce as rr
source, output, gate, mode = sys.argv[1:]
if mode == "detach":
    ray.init(runtime_env={"working_dir": ".", "env_vars": {"WHOSE": "theirs"}})

def mapper(offset, line):
    import os, time
    open(f"{gate}/0-0-{os.getpid()}", "w").close()
    while not os.path.exists(f"{gate}/open"):
        time.sleep(0.01)
    import flavour
    yield flavour.NAME + os.environ.get("WHOSE", ""), 1

handle = rr.Job(mapper, rr.Sum()).submit(source, output, detach=mode == "detach")
print(handle.id, flush=True)
mode == "detach" or handle.result()
"""


@pytest.fixture(scope="class")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), nodes=1) as cluster:
        cluster.add_node(labels={"zone": "b"})
        yield cluster


def other_driver(cluster, folder, flavour, *args):
    folder.mkdir()
    (folder / "flavour.py").write_text(f"NAME = {flavour!r}")
    (folder / "main.py").write_text(DRIVER)
    return subprocess.Popen(
        [sys.executable, "main.py", *args],
        cwd=folder,
        env=cluster.environ,
        stdout=subprocess.PIPE,
        text=True,
    )


def requested():
    """What `request_resources` has stored, for either version of the autoscaler."""
    first = ray.experimental.internal_kv._internal_kv_get("autoscaler_resource_request")
    return first, str(resource_state().cluster_resource_constraints or "")


def nodes_of(handle):
    return {attempt.node for attempt in handle.attempts() if attempt.ending == "succeeded"}


@pytest.mark.usefixtures("cluster")
class TestTwoNodes:
    def test_a_detached_job_keeps_its_code_and_lends_it_to_nobody(
        self, cluster, numbers, output, gate, tmp_path
    ):
        args = (numbers, output, gate.folder, "detach")
        with other_driver(cluster, tmp_path / "code", "lime", *args) as driver:
            job = driver.communicate()[0].split()[-1]
        (tmp_path / "code" / "flavour.py").unlink()
        gate.open()
        rr.Client().job(job).result()
        assert (output / "part-00000").read_text() == "limetheirs\t200\n"

        def look(_):
            import importlib.util

            assert not importlib.util.find_spec("flavour") and "WHOSE" not in os.environ

        assert_right(tally(look).run(numbers, tmp_path / "mine"))

    def test_idle_nodes_start_slots_for_the_next_driver(self, numbers, output):
        tally().run(numbers, output)
        spares = lambda it: any(not kind.owner for kind in it._slots.pools)  # noqa: E731
        wait_until(lambda: any(in_tasktrackers(spares)))

    def test_work_holds_cpus_and_asks_for_more_until_it_is_done(
        self, cluster, numbers, output, gate
    ):
        request_resources(num_cpus=7)
        owners = requested()
        handle = tally(lambda _: gate.wait()).submit(numbers, output)
        gate.arrivals(2)
        wait_until(
            lambda: not ray.available_resources().get("CPU") and demand() == [{"CPU": 1}] * 2
        )
        gate.open()
        assert_right(handle.result())
        assert nodes_of(handle) == {node.node_id for node in cluster.nodes}
        wait_until(lambda: ray.available_resources().get("CPU") == 2 and not demand())
        assert requested() == owners and any(owners)
        assert actors("MapSlot")
        assert sorted(node.rack for node in rr.Client().nodes()) == ["", "b"]
        assert sorted(os.listdir(output.parent)) == ["gate", "numbers", "output"]

    def test_segments_travel_to_their_reducers_ahead_of_time(self, cluster, numbers, output, gate):
        def mapper(offset, line):
            if rr.context().partition == 3:
                gate.wait()
            yield int(line), os.urandom(500)

        def copies(tasktracker):
            places = [segment.data for segment in segments_of(tasktracker)]
            found = ray.experimental.get_local_object_locations(places)
            return [len(each["node_ids"]) for each in found.values()]

        job = rr.Job(
            mapper, lambda key, _: [(key, 1)], reducers=2, split_size=400, speculative=False
        )
        handle = job.submit(numbers, output)
        wait_until(lambda: [n for some in in_tasktrackers(copies) for n in some] == [2, 2, 2])
        gate.open()
        assert len(list(handle.result().records())) == 200

    def test_a_drivers_death_cancels_its_job_and_no_other(
        self, cluster, numbers, output, gate, tmp_path
    ):
        args = (numbers, output, gate.folder, "stay")
        with other_driver(cluster, tmp_path / "code", "plum", *args) as driver:
            job = driver.stdout.readline().strip()
            gate.arrivals()
            mine = tally().submit(numbers, tmp_path / "mine")
            driver.kill()
        with pytest.raises(rr.JobCancelled, match="driver left"):
            rr.Client().job(job).result()
        assert is_cleaned_up(output)
        assert_right(mine.result())

    def test_a_restarted_jobtracker_runs_no_finished_map_again(
        self, numbers, output, gate, tmp_path
    ):
        def note(task):
            with open(tmp_path / "maps", "a") as file:
                file.write(f"{task.partition}")

        job = tally(note, lambda task: task.partition % 2 and gate.wait(), True, reducers=6)
        handle = job.submit(numbers, output)
        held = gate.arrivals(2)
        (tracker,) = actors("JobTracker")
        os.kill(tracker["Pid"], signal.SIGKILL)
        wait_until(lambda: not any(is_running(each.pid) for each in held))
        gate.open()
        assert_each_once(result := handle.result())
        assert sorted((tmp_path / "maps").read_text()) == list("0123")
        assert result.counters["test"]["mapped"] == 200
        maps = [each for each in handle.attempts() if each.id.kind == "map"]
        assert sorted((m.id.task, m.ending) for m in maps) == [(n, "succeeded") for n in range(4)]
        wait_until(lambda: in_tasktrackers(segments_of) == [[], []])

    def test_segments_that_cross_nodes_are_compressed_and_merged(self, tmp_path, output, gate):
        def mapper(_, line):
            yield int(line), "text " * 1000

        def reducer(key, values):
            gate.wait()
            yield key, len(next(values))

        numbers = write_numbers(tmp_path / "numbers", maps=200, lines=2)
        job = rr.Job(mapper, reducer, reducers=120, split_size=16, speculative=False)
        handle = job.submit(numbers, output)
        gate.arrivals(2)
        sizes = in_tasktrackers(lambda tasktracker: [s.size for s in segments_of(tasktracker)])
        gate.open()
        assert sorted(handle.result().records()) == sorted((str(n), "5000") for n in range(400))
        assert min(map(len, sizes)) == 1 and sum(map(sum, sizes)) < 400 * 5000 / 10

    def test_a_wrong_token_is_refused(self, cluster):
        script = "import rayreduce as rr; rr.Client()"
        environ = cluster.environ | {"RAY_AUTH_TOKEN": "wrong"}
        done = subprocess.run([sys.executable, "-c", script], env=environ, capture_output=True)
        assert b"RayReduceError: The Ray cluster at" in done.stderr
        assert b"needs its token" in done.stderr

    def test_unshared_paths_are_refused_and_a_late_node_is_left_out(
        self, cluster, numbers, tmp_path, gate, capsys
    ):
        """/proc/self/cwd stands in for a disk: the new node has another than everyone else."""
        (private := tmp_path / "private").symlink_to(f"/proc/self/cwd/{os.path.relpath(tmp_path)}")
        elsewhere = tmp_path.joinpath("elsewhere", *os.getcwd().split("/"))
        elsewhere.mkdir(parents=True)
        handle = tally(lambda _: gate.wait()).submit(numbers, f"{private}/output")
        gate.arrivals(2)
        with chdir(elsewhere):
            late = cluster.add_node()
        wait_until(lambda: any("does not share" in each.message for each in handle.attempts()))
        gate.open()
        assert_right(handle.result())
        assert late.node_id not in nodes_of(handle)
        assert "A node is left out" in capsys.readouterr().err

        wait_for_every_check()
        for paths in [(f"{private}/numbers", tmp_path / "no"), (numbers, f"{private}/no")]:
            with pytest.raises(rr.RayReduceError, match=r"does not share the path .*private.*rrfs"):
                tally().submit(*paths)
        assert sorted(os.listdir(tmp_path)) == ["elsewhere", "gate", "numbers", "output", "private"]
        cluster.kill(late)


@pytest.mark.cluster
class TestLosingNodes:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def _eager_speculation(cls, cluster):
        Tracker.of(session.current()).start(Policy(straggler_age=0.5, tracker_wait=5))

    def test_a_straggler_is_overtaken_on_another_node(self, numbers, output, gate):
        def in_map(task):
            if (task.partition, task.attempt) == (0, 0):
                gate.wait()
            elif task.partition == 0:
                gate.arrivals()

        handle = tally(in_map, speculative=True).submit(numbers, output)
        assert_right(handle.result())
        assert endings(handle, "map")[0] == ["superseded", "succeeded"]
        assert len({each.node for each in handle.attempts() if each.id[2:4] == ("map", 0)}) == 2
        wait_until(lambda: not is_running(gate.arrivals()[0].pid))

    def test_a_node_joins_and_takes_the_slots_that_its_label_gives(
        self, cluster, tmp_path, output, gate
    ):
        source = write_numbers(tmp_path / "five", maps=5)
        handle = tally(lambda _: gate.wait()).submit(source, output)
        gate.arrivals(2)
        node = cluster.add_node(labels={"rayreduce/slots": "3"})
        gate.arrivals(5)
        gate.open()
        handle.result()
        assert node.node_id in nodes_of(handle)
        cluster.kill(node)
        cluster.wait_until_known()

    def test_cpus_that_others_hold_are_left_to_them(self, cluster):
        node = cluster.add_node(cpus=3)
        group = ray.util.placement_group([{"CPU": 2}])

        def cores():
            return {each.id: each.cores for each in rr.Client().nodes()}.get(node.node_id)

        wait_until(lambda: cores() == 1)
        ray.util.remove_placement_group(group)
        wait_until(lambda: cores() == 3)
        cluster.kill(node)
        cluster.wait_until_known()

    def test_a_reduce_starts_again_if_it_loses_segments_in_mid_merge(
        self, cluster, numbers, output, gate, tmp_path
    ):
        mapping = Gate(tmp_path / "mapping")
        handle = overfull(mapping.wait, gate.wait, reducers=2).submit(numbers, output)
        mapping.arrivals(2)  # one on each node
        in_tracker(
            lambda jt: [setattr(job, "prefetch", lambda *_: None) for job in jt._jobs.values()]
        )
        mapping.open()
        gate.arrivals(2)
        cluster.kill(cluster.nodes[1])
        gate.open()
        assert_merged(result := handle.result())
        assert "input lost" in [ends[0] for ends in endings(handle, "reduce").values()]
        assert result.counters["job"]["failed_attempts"] == 0
        cluster.add_node()
        cluster.wait_until_known()

    @pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
    def test_a_lost_tasktracker_is_replaced_and_only_its_maps_run_again(
        self, numbers, output, gate, tmp_path, how
    ):
        mapping = Gate(tmp_path / "mapping")
        job = tally(lambda _: mapping.wait(), lambda _: gate.wait(), scatter=True, reducers=6)
        handle = job.submit(numbers, output)
        mapping.arrivals(2)
        mapping.open()
        gate.arrivals(2)
        lost = actors("TaskTracker")[0]
        node = lost["Address"]["NodeID"]
        there = {a.id.task for a in handle.attempts() if a.id.kind == "map" and a.node == node}
        os.kill(lost["Pid"], how)
        gate.open()
        assert_each_once(result := handle.result())
        assert endings(handle, "map").keys() == there
        assert result.counters["job"]["failed_attempts"] == 0
        wait_until(lambda: not is_running(lost["Pid"]) and len(rr.Client().nodes()) == 2)

    def test_idle_tasktrackers_leave_and_come_back(self, numbers, tmp_path):
        def be_impatient(_):
            from rayreduce.runtime.tasktracker import slots

            assert slots.IDLE_SECONDS
            slots.IDLE_SECONDS = 0

        assert_right(tally().run(numbers, tmp_path / "first"))
        in_tasktrackers(be_impatient)
        wait_until(lambda: not actors("TaskTracker", "MapSlot", "ReduceSlot"))
        assert_right(tally().run(numbers, tmp_path / "second"))

    def test_a_node_whose_tasktracker_cannot_start_costs_a_job_no_attempt(
        self, cluster, tmp_path, output
    ):
        (tmp_path / "broken").mkdir()
        (tmp_path / "broken/lazy_loader.py").write_text("raise ImportError('not installed')")
        node = cluster.add_node(env={"PYTHONPATH": str(tmp_path / "broken")})
        wait_until(lambda: len(rr.Client().nodes()) == 3)
        source = write_numbers(tmp_path / "many", maps=20, lines=10)
        handle = tally(lambda _: time.sleep(0.2), split_size=80).submit(source, output)
        assert_right(result := handle.result())
        assert result.counters["job"]["failed_attempts"] == 0
        assert node.node_id not in nodes_of(handle)
        cluster.kill(node)
        cluster.wait_until_known()

    def test_two_jobs_share_the_slots(self, tmp_path, gate):
        source = write_numbers(tmp_path / "many", maps=60)
        job = tally(lambda _: (gate.wait(), time.sleep(0.05)))
        long = job.submit(source, tmp_path / "a")
        gate.arrivals(2)
        short = job.submit(write_numbers(tmp_path / "few"), tmp_path / "b")
        gate.open()
        assert short.result().status.end_time < long.result().status.end_time

    @pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
    def test_a_lost_node_rolls_back_what_read_its_random_output(
        self, cluster, numbers, output, gate, how
    ):
        def in_map(task):
            if task.attempt == 0 and task.partition < 2:  # one on each node
                (gate.folder / f"map{task.partition}").touch()
                while len(list(gate.folder.glob("map*"))) < 2:
                    time.sleep(0.01)

        def in_reduce(task):
            if task.partition > 1:
                gate.wait()

        handle = tally(in_map, in_reduce, scatter=True, reducers=8).submit(numbers, output)
        gate.arrivals(2)
        node = cluster.nodes[1]
        os.kill(cluster.raylet_pid(node), how)
        wait_until(lambda: len(rr.Client().nodes()) == 1)
        gate.open()
        result = handle.result()
        assert_each_once(result)
        assert result.counters["job"]["failed_attempts"] == 0
        assert "rolled back" in [each.ending for each in handle.attempts()]
        cluster.kill(node)
        cluster.add_node()
        cluster.wait_until_known()
