"""Nodes whose memory is used up, under Ray's real monitor.

No node is really filled. A node runs in a mount namespace in which the files of its container's
memory are the test's own, so nothing else on the machine moves its figures.
"""

import ctypes
import io
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import patch

import pytest
from clusters import Cluster, actors, in_tracker, wait_until
from drivers import passes
from gates import is_running
from helpers import is_cleaned_up
from tallies import assert_right, endings, tally

import rayreduce as rr

pytestmark = pytest.mark.cluster

TOTAL = 4 * 2**30
ROOMY, TIGHT, NEARLY_FULL, OVERFULL = 0.3, 0.935, 0.945, 0.99  # Ray's monitor acts at 0.95
CLONE_NEWNS = 0x20000
DATA = bytes(range(256)) * 4000


def use(folder, share):
    (folder / "next").write_text(f"{int(share * TOTAL)}\n")
    (folder / "next").replace(folder / "memory.current")


@contextmanager
def container(folder):
    """Gives a function that makes a call in it. The processes which that starts stay there."""
    folder.mkdir()
    (folder / "memory.max").write_text(f"{TOTAL}\n")
    (folder / "memory.stat").write_text("anon 0\nshmem 0\ninactive_file 0\nactive_file 0\n")
    use(folder, ROOMY)

    def enter():
        assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0  # for this thread alone
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["mount", "--bind", folder, "/sys/fs/cgroup"], check=True)

    def inside(call, *args, **options):
        with patch("ray._private.utils.set_sigterm_handler"):  # which only a main thread can do
            return thread.submit(call, *args, **options).result()

    with ThreadPoolExecutor(1, initializer=enter) as thread:
        yield inside


def pids(*classes):
    return {actor["Pid"] for actor in actors(*classes)}


def says(capsys, words):
    told = []
    wait_until(lambda: told.append(capsys.readouterr().err) or words in "".join(told), 120)


class TestAWorker:
    @pytest.fixture(scope="class")
    @classmethod
    def worker(cls, tmp_path_factory):
        """The one node with slots, and the folder of its memory's files."""
        folder = tmp_path_factory.mktemp("cluster")
        with container(folder / "memory") as inside, Cluster(folder, 1, head_cpus=0) as cluster:
            node = inside(cluster.add_node, object_store_memory=100e6)
            rr.fs.put(io.BytesIO(DATA), "/kept", block_size="256KiB", replication=1)
            assert list(node.home.glob("**/data/*/*"))
            yield folder / "memory"

    @pytest.fixture
    def reducing(self, worker, numbers, output, gate):
        """A job with its map output and one reduce on the worker."""
        use(worker, ROOMY)
        handle = tally(in_reduce=lambda _: gate.wait()).submit(numbers, output)
        gate.arrivals()
        return handle

    def test_it_gives_up_its_slots_and_keeps_its_services(self, worker, reducing, gate, capsys):
        services = pids("JobTracker", "TaskTracker", "NameNodeActor", "BlockStore")
        use(worker, NEARLY_FULL)
        says(capsys, "The memory of 127.0.0.1 is used up")
        assert not is_running(gate.arrivals()[0].pid)
        use(worker, TIGHT)  # which may be how it always is
        gate.open()
        assert_right(result := reducing.result())
        assert result.counters["job"]["failed_attempts"] == 0
        assert not endings(reducing, "map")
        assert endings(reducing, "reduce") == {0: ["interrupted", "succeeded"]}
        assert pids("JobTracker", "TaskTracker", "NameNodeActor", "BlockStore") == services

    def test_when_ray_kills_all_that_runs_there_nothing_is_lost(
        self, worker, reducing, gate, capsys
    ):
        (tasktracker,), stores = pids("TaskTracker"), pids("BlockStore")
        use(worker, OVERFULL)
        wait_until(lambda: not is_running(tasktracker) and not all(map(is_running, stores)))
        says(capsys, "The memory of 127.0.0.1 is used up")
        assert not [attempt for attempt in reducing.attempts() if attempt.ending is None]
        use(worker, ROOMY)
        gate.open()
        assert_right(reducing.result())
        assert rr.fs.cat("/kept") == DATA and rr.fs.fsck().healthy

    def test_a_job_that_finds_it_full_waits(self, worker, numbers, output, capsys):
        use(worker, OVERFULL)
        wait_until(lambda: not actors("TaskTracker"))
        handle = tally(max_attempts=1).submit(numbers, output)
        says(capsys, "The memory of 127.0.0.1 is used up")
        use(worker, ROOMY)
        assert_right(handle.result())

    def test_a_job_does_not_wait_for_memory_for_ever(self, worker, reducing, output):
        def be_impatient(_):
            from rayreduce.runtime.jobtracker import shortage

            shortage._FULL_PATIENCE = 0

        in_tracker(be_impatient)
        use(worker, OVERFULL)
        with pytest.raises(rr.JobFailed, match=r"memory of 127.0.0.1 was used up, and not by its"):
            reducing.result()
        assert is_cleaned_up(output)


def test_the_task_that_grew_is_killed_for_memory_and_nothing_else(numbers, output, gate, tmp_path):
    def in_reduce(task):
        """The one that grows has the older slot, and Ray would begin with the newer."""
        (tmp_path / f"pid-{os.getpid()}").touch()
        while len(found := list(tmp_path.glob("pid-*"))) < 2:
            time.sleep(0.01)
        is_older = os.getpid() == min(int(path.name[4:]) for path in found)
        held = b"x" * (400_000_000 if is_older else 1)
        gate.wait()
        assert held

    folder = tmp_path / "memory"
    with container(folder) as inside, Cluster(tmp_path, nodes=1, head_cpus=0) as cluster:
        inside(cluster.add_node, cpus=2, object_store_memory=100e6)
        handle = tally(in_reduce=in_reduce, max_attempts=1).submit(numbers, output)
        grown = min(gate.arrivals(2), key=lambda arrival: arrival.pid)
        trackers = pids("JobTracker", "TaskTracker")
        use(folder, TIGHT)
        with pytest.raises(rr.JobFailed, match=r"(?s)having the most.*memory at [3-9]\S+ MiB"):
            handle.result()
        reduces = {a.id.task: a.ending for a in handle.attempts() if a.id.kind == "reduce"}
        assert reduces == {grown.task: "out of memory", 1 - grown.task: "cancelled"}
        assert pids("JobTracker", "TaskTracker") == trackers


def test_a_job_outlasts_a_full_head(tmp_path, numbers, output, gate):
    folder, cluster = tmp_path / "memory", Cluster(tmp_path, nodes=0, head_cpus=0)
    with container(folder) as inside:
        add_node = cluster.add_node
        cluster.add_node = lambda cpus: inside(add_node, cpus, object_store_memory=100e6)
        with cluster:
            add_node()
            rr.fs.put(io.BytesIO(DATA), "/kept", block_size="256KiB", replication=1)
            handle = tally(in_reduce=lambda _: gate.wait()).submit(numbers, output)
            gate.arrivals()
            services = pids("JobTracker", "NameNodeActor")
            use(folder, OVERFULL)
            wait_until(lambda: not any(map(is_running, services)))
            use(folder, ROOMY)
            gate.open()
            assert_right(handle.result())
            assert not endings(handle, "map")
            assert rr.fs.cat("/kept") == DATA


def test_a_local_ray_loses_only_slots(tmp_path, numbers, output, gate):
    script = f"""
    import ray, time
    from clusters import actors, wait_until
    from runtime.test_full_nodes import NEARLY_FULL, OVERFULL, ROOMY, use
    from tallies import endings
    folder = Path({str(tmp_path / "memory")!r})
    session.connect()
    use(folder, NEARLY_FULL)  # as a laptop often is
    handle = held.submit(numbers, output, runner="ray")
    gate.arrivals()
    (tracker,) = actors("JobTracker")
    use(folder, OVERFULL)
    wait_until(lambda: "interrupted" in [attempt.ending for attempt in handle.attempts()])
    wait_until(lambda: not rr.Client().nodes()[0].cores)
    assert ray.get(ray.remote(max_retries=0)(lambda: time.sleep(1) or 'spared').remote())
    use(folder, ROOMY)
    gate.open()
    assert_right(handle.result())
    assert not endings(handle, "map") and actors("JobTracker")[0]["Pid"] == tracker["Pid"]
    """
    with container(tmp_path / "memory") as inside:
        inside(passes, script, numbers, output, gate, RAYREDUCE_SLOTS="1")
