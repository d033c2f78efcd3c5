"""Draining, idleness and decommissioning, as Ray itself sees them."""

import gc
import os
import signal
import time

import pytest
import ray
from blockstore.stores import content, replicas
from blockstore.test_on_ray import driver, hosts, put
from click.testing import CliRunner
from clusters import Cluster, actors, wait_until
from ray.autoscaler.v2.sdk import get_cluster_resource_state
from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

import rayreduce as rr
from rayreduce.blockstore import roster
from rayreduce.blockstore.handover import has_sole_replicas
from rayreduce.cli import main
from rayreduce.ray_internals import this_node
from rayreduce.session import NAMESPACE

pytestmark = pytest.mark.long

DATA = content(900_000)
BLOCK = 150_000  # too large to travel inside a call


def is_idle(node):
    states = get_cluster_resource_state(this_node().get_gcs_client()).node_states
    return any(each.idle_duration_ms for each in states if each.node_id.hex() == node.node_id)


def fs(*arguments, code=0):
    result = CliRunner().invoke(main, ["fs", *arguments], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def kill_name_node():
    [old] = actors("NameNodeActor")
    os.kill(old["Pid"], signal.SIGKILL)
    wait_until(lambda: [each for each in actors("NameNodeActor") if each["Pid"] != old["Pid"]])


def on(node, function):
    task = ray.remote(num_cpus=0, label_selector={"ray.io/node-id": node.node_id})(function)
    return ray.get(task.remote())


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), nodes=2) as cluster:
        assert not has_sole_replicas(cluster.nodes[1].node_id)
        assert not actors("NameNodeActor")
        yield cluster


@pytest.fixture(autouse=True)
def _empty(cluster):
    yield
    rr.fs.delete_dir_contents("/", accept_root_dir=True)


def test_a_node_is_busy_only_while_it_has_blocks(cluster):
    worker = cluster.nodes[1]
    put("/f", DATA, block_size=BLOCK, replication=1)

    def hurry(actor):
        gc.disable()
        roster.AWAKE = 1
        for member in actor._service._roster.members.values():
            member.due["sleep"] = 0

    ray.get(ray.get_actor("NameNode", NAMESPACE).__ray_call__.remote(hurry))
    held = rr.fs.open_input_file("/f")
    assert held.read() == DATA

    def write():
        gc.disable()  # an idle process never collects, so no cycle may hold an object
        with rr.fs.open_output_stream("/from-task") as file:
            file.write(DATA)
            time.sleep(4.5)  # for the NameNode to look whether it is alive
        with pytest.raises(IsADirectoryError):
            rr.fs.open_output_stream("/")

    on(worker, write)
    assert not is_idle(worker)
    rr.fs.rm(["/f", "/from-task"])
    wait_until(lambda: is_idle(worker))

    # With no address and no BlockStore on its node, a process still finds the cluster.
    code = "import io; rr.fs.put(io.BytesIO(b'x'), '/g')"
    with driver(cluster, code, RAY_ADDRESS="", RAYREDUCE_HOME=str(worker.home)) as writer:
        assert writer.wait() == 0
    assert hosts("/g") == [{node.node_id for node in cluster.nodes}]


def test_no_actor_is_of_the_kind_that_the_memory_monitor_kills_first(cluster):
    put("/f")
    table = ray._private.state.state._connect_and_get_accessor().get_actor_table(None, "ALIVE")
    found = [ray.core.generated.gcs_pb2.ActorTableData.FromString(each) for each in table]
    kinds = {(actor.class_name, actor.max_restarts) for actor in found}
    assert kinds == {("NameNodeActor", 0), ("BlockStore", 0)}


def test_stores_outlive_the_name_node_start_another_and_obey_it_alone(cluster):
    put("/f", DATA)
    [old], before = actors("NameNodeActor"), actors("BlockStore")
    kill_name_node()
    wait_until(lambda: rr.fs.fsck().stores == 2)
    assert {each["Pid"] for each in actors("BlockStore")} == {each["Pid"] for each in before}
    store = ray.get_actor(before[0]["Name"], NAMESPACE)
    with pytest.raises(ConnectionError, match="another NameNode"):
        ray.get(store.obey.remote(old["ActorID"], "discard_log"))


def test_the_store_starts_again_whole_after_it_is_stopped(cluster):
    put("/f", DATA, replication=1)
    ray.kill(ray.get_actor("NameNode", NAMESPACE))
    wait_until(lambda: not actors("NameNodeActor", "BlockStore"))
    assert rr.fs.cat("/f") == DATA
    names = [actor["Name"] for actor in actors("NameNodeActor", "BlockStore")]
    for actor in [ray.get_actor(name, NAMESPACE) for name in names]:
        ray.kill(actor)
    assert rr.fs.cat("/f") == DATA


def test_decommission_and_undo(cluster):
    head, worker = cluster.nodes
    put("/f", DATA, block_size=BLOCK, replication=1), put("/g", b"x")
    assert worker.node_id in fs("decommission", "127.0.0.1", code=1)
    assert "No live node" in fs("decommission", "nowhere", code=1)
    assert "safe to remove" in fs("decommission", worker.node_id[:8])
    assert not replicas(worker.home)
    assert "only one that takes blocks" in fs("decommission", head.node_id, code=1)
    wait_until(lambda: is_idle(worker))
    kill_name_node()
    assert "is decommissioned" in fs("fsck")
    assert rr.fs.cat("/f") == DATA
    fs("recommission", worker.node_id)
    wait_until(lambda: hosts("/g") == [{head.node_id, worker.node_id}])


def test_an_autoscalers_workers_take_blocks_only_if_marked_and_hand_them_over(cluster):
    scaled = {"RAY_NODE_TYPE_NAME": "worker"}
    compute = cluster.add_node(env=scaled)
    marked = cluster.add_node(env=scaled, labels={"rayreduce/storage": "true"})
    wait_until(lambda: rr.fs.fsck().stores == 3)
    put("/f", DATA, block_size=BLOCK, replication=1)
    assert not replicas(compute.home)
    wait_until(lambda: has_sole_replicas(marked.node_id))  # it says no if the answer is slow
    wait_until(lambda: is_idle(compute))

    file = rr.fs.open_output_stream(
        "/open", metadata={"block_size": str(BLOCK), "replication": "1"}
    )
    file.write(DATA)
    this_node().get_gcs_client().drain_node(marked.node_id, DRAIN_NODE_REASON_PREEMPTION, "", 0)
    wait_until(lambda: not has_sole_replicas(marked.node_id))
    file.close()
    kill_name_node()
    cluster.wait_until_dead(marked)  # Ray ends it, since its store has left
    assert rr.fs.cat("/f") == rr.fs.cat("/open") == DATA
    assert not replicas(compute.home)
