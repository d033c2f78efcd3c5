"""The actors, on real Ray nodes."""

import io
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from contextlib import suppress

import psutil
import pytest
import ray
from blockstore.stores import Stores, check_delete_if_empty, content, flip, replicas, tree
from clusters import Cluster, wait_until

import rayreduce as rr
from rayreduce import session
from rayreduce.blockstore.connection import connection
from rayreduce.fs.listing import block_locations
from rayreduce.runtime.driver.tracker import Tracker
from rayreduce.scheduler.policy import Policy

DATA = content(600_000)


def put(path, data=DATA, **settings):
    rr.fs.put(io.BytesIO(data), path, **{"block_size": 100_000} | settings)


def hosts(path):
    return [set(block.hosts) for block in block_locations([f"rrfs://{path}"])[0]]


def actors(cluster, node, name):
    found = []
    for worker in psutil.Process(cluster.raylet_pid(node)).children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # an idle worker may end at any time
            if f"ray::{name}" in "".join(worker.cmdline()):
                found.append(worker)
    return found


def bytes_of(path):
    with suppress(FileNotFoundError):
        return path.read_bytes()


def driver(cluster, code, **environment):
    command = [sys.executable, "-c", f"import ray, rayreduce as rr\n{code}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=cluster.environ | environment, **pipes)


@pytest.mark.long
class TestOneCluster:
    @pytest.fixture(scope="class")
    @staticmethod
    def cluster(tmp_path_factory):
        with Cluster(tmp_path_factory.mktemp("cluster"), nodes=3) as cluster:
            yield cluster

    @pytest.fixture(autouse=True)
    def _leaves_no_block(self, cluster):
        yield
        rr.fs.delete_dir_contents("/", accept_root_dir=True)
        wait_until(lambda: not replicas(cluster.folder))

    def test_actors_that_a_task_starts_outlive_it_and_take_none_of_its_environment(self, cluster):
        code = """
from rayreduce import session
session.connect()
@ray.remote(runtime_env={"env_vars": {"RAYREDUCE_HOME": "/nonexistent"}})
def first_use():
    with rr.fs.open_output_stream("/f", metadata={"replication": "1"}) as file:
        file.write(b"from a task")
    return ray.get_runtime_context().get_node_id()
print(ray.get(first_use.remote()))
"""
        node = driver(cluster, code).communicate()[0].strip()
        assert rr.fs.cat("/f") == b"from a task"
        assert hosts("/f") == [{node}]
        assert len(replicas(cluster.folder)) == 1

    def test_a_damaged_replica_is_bypassed_and_repaired(self, cluster):
        put("/f")
        block = replicas(cluster.nodes[0].home)[2]
        sound = block.read_bytes()
        flip(block)
        assert rr.fs.cat("/f") == DATA
        wait_until(lambda: bytes_of(block) == sound)
        wait_until(lambda: rr.fs.fsck().healthy)

    def test_delete_if_empty(self):
        check_delete_if_empty(connection().service)

    def test_errors_keep_their_types(self):
        with pytest.raises(FileNotFoundError, match="rrfs:///missing") as caught:
            rr.fs.open_input_file("/missing")
        assert type(caught.value) is FileNotFoundError

    def test_a_killed_writers_blocks_are_collected_and_a_slow_ones_are_not(self, cluster):
        slow = rr.fs.open_output_stream("/slow", metadata={"block_size": "100000"})
        slow.write(DATA)
        code = """
file = rr.fs.open_output_stream("/half", metadata={"block_size": "1000"})
file.write(bytes(5500))
print(flush=True)
input()
"""
        # With no address, it finds the cluster that holds this machine's store.
        with driver(cluster, code, RAY_ADDRESS="") as writer:
            writer.stdout.readline()
            wait_until(lambda: len(replicas(cluster.folder)) > 18 + 12)
            writer.kill()
        wait_until(lambda: len(replicas(cluster.folder)) == 18)
        slow.close()
        assert [entry.location for entry in rr.fs.ls()] == ["rrfs:///slow"]
        assert rr.fs.cat("/slow") == DATA

    def test_a_killed_put_is_collected_and_can_be_typed_again(self, cluster, tmp_path):
        for number in range(20):
            (tmp_path / str(number)).write_text("x")
        code = f"""
def pause(copied, total):
    if copied == total:
        print(flush=True)
        input()
rr.fs.put("{tmp_path}", "/books", progress=pause)
"""
        with driver(cluster, code) as writer:
            writer.stdout.readline()
            wait_until(lambda: len(replicas(cluster.folder)) >= 19 * 3)
            writer.kill()
        assert rr.fs.ls() == []
        wait_until(lambda: not replicas(cluster.folder))
        rr.fs.put(tmp_path, "/books")
        assert rr.fs.cat("/books/*") == b"x" * 20

    @pytest.mark.parametrize("name", ["BlockStore", "NameNode"])
    def test_killed_actors_come_back(self, cluster, name):
        put("/f", replication=1)
        victims = [each for node in cluster.nodes for each in actors(cluster, node, name)]
        assert victims
        for victim in victims:
            os.kill(victim.pid, signal.SIGKILL)
        assert rr.fs.cat("/f") == DATA
        wait_until(lambda: rr.fs.fsck().stores == 3)

    @pytest.mark.parametrize("replication", [1, 2])
    def test_maps_run_on_their_blocks(self, replication):
        Tracker.of(session.current()).start(Policy(node_wait=200))  # a node may be slow to start
        put(
            "/in",
            b"".join(b"%07d\n" % n for n in range(12_000)),
            block_size=8000,
            replication=replication,
        )
        job = rr.Job(mapper=lambda _, line: [(line[-1], 1)], reducer=rr.Sum(), reducers=2)
        result = job.run("rrfs:///in", "rrfs:///out")
        assert dict(result.records()) == dict.fromkeys("0123456789", "1200")
        assert result.counters["job"]["maps"] == 12
        assert result.counters["job"]["data_local_maps"] == 12


def test_nodes_pass_over_the_backups_in_their_home(tmp_path):
    root = tmp_path / "node0/blocks"
    Stores(root, "store-0").write("/f", b"data")
    backups = [shutil.copytree(root / "store-0", root / n) for n in ("store-0.bak", "store-1")]
    before = list(map(tree, backups))
    (root / "store-0.tar").touch(), (root / "store-2").touch()
    with Cluster(tmp_path, nodes=1) as cluster:
        cluster.add_node(home=root.parent)
        assert rr.fs.cat("/f") == b"data"
        wait_until(lambda: replicas(root / "store-3"))
        with driver(cluster, "rr.fs.rm('/f')", RAY_ADDRESS="") as remover:
            assert remover.wait() == 0
        wait_until(lambda: not replicas(root / "store-0"))
    assert list(map(tree, backups)) == before


@pytest.mark.long
def test_files_outlast_the_head_and_a_restart_and_a_new_node_takes_its_share(tmp_path):
    with Cluster(tmp_path / "first", nodes=3) as cluster:
        _, second, third = cluster.nodes
        put("/kept", replication=2), put("/deleted")
        cluster.kill(third)
        assert rr.fs.cat("/deleted") == DATA
        rr.fs.rm("/deleted")
        wait_until(lambda: hosts("/kept") == [{node.node_id for node in cluster.nodes}] * 6)

    with Cluster(tmp_path / "again", nodes=1) as cluster:
        cluster.add_node(home=third.home), cluster.add_node(home=second.home)
        wait_until(lambda: sum(node["Alive"] for node in ray.nodes()) == 3)
        assert [entry.location for entry in rr.fs.ls()] == ["rrfs:///kept"]
        assert rr.fs.cat("/kept") == DATA
        new = cluster.add_node(home=second.home)  # two nodes of one machine
        # The others' shares depend on the order in which they came back.
        wait_until(lambda: Counter(h for b in hosts("/kept") for h in b)[new.node_id] == 3)
        wait_until(lambda: sum(len(replicas(node.home)) for node in cluster.nodes[:3]) == 12)
