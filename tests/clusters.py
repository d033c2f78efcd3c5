"""Several real Ray nodes on this machine, as closed as the embedded Ray.

    with Cluster(tmp_path, nodes=3) as cluster:
        job.run(source, output, address=cluster.address)
        cluster.kill(cluster.nodes[2])

Entering it connects this process, in place of any embedded Ray. Other processes can join with
`cluster.environ`.
"""

import os
import shutil
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import ray
import ray.autoscaler.v2.sdk
import ray.cluster_utils

import rayreduce as rr
from rayreduce import local_ray, session
from rayreduce.runtime.driver.tracker import Tracker

QUICK_HEALTH_CHECKS = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_timeout_ms": 2000,
    "health_check_failure_threshold": 3,
}


def wait_until(condition, seconds=60):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)
    return value


class Cluster:
    """`nodes[0]` is the head, to which drivers attach. Each node has `node_id` and `home`."""

    def __init__(self, folder, nodes=3, cpus=1, head_cpus=None, config=None, **node_options):
        self.folder = Path(folder)
        self.nodes = []
        self._cpus = [cpus if head_cpus is None else head_cpus] + [cpus] * (nodes - 1)
        self._config = local_ray.LEAN_CONFIG | QUICK_HEALTH_CHECKS | (config or {})
        self._node_options = node_options
        self._made = 0

    def __enter__(self):
        session.disconnect()
        self._temp = tempfile.mkdtemp(prefix="ray")  # short, since it holds Unix sockets
        self._ray = ray.cluster_utils.Cluster(shutdown_at_exit=True)
        try:
            for cpus in self._cpus:
                self.add_node(cpus=cpus)
            session.connect(self.address)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        session.disconnect()
        for node in reversed(self.nodes[:]):
            self.kill(node)
        self._ray.head_node, self._ray.worker_nodes = None, set()
        self._ray.global_state.disconnect()
        with patch("ray._common.utils.reset_ray_address"):
            self._ray.shutdown()
        shutil.rmtree(self._temp, ignore_errors=True)

    @property
    def address(self):
        return self._ray.address

    @property
    def environ(self):
        """For a driver in another process, as if on the head."""
        return os.environ | {"RAY_ADDRESS": self.address, "RAYREDUCE_HOME": str(self.nodes[0].home)}

    def add_node(self, cpus=1, home=None, env=None, **options):
        """Pass an earlier node's `home` to bring its disk back. `labels=` goes to Ray."""
        home = Path(home or self.folder / f"node{self._made}")
        self._made += 1
        if not self.nodes:
            options |= {"_system_config": dict(self._config), "include_dashboard": False}
        # Left to itself, Ray would tell every process of this machine to join this cluster.
        with local_ray.closed_start(), patch("ray._private.utils.write_ray_address"):
            node = self._ray.add_node(
                wait=False,
                num_cpus=cpus,
                node_ip_address="127.0.0.1",
                temp_dir=self._temp,
                env_vars={"RAYREDUCE_HOME": str(home), **(env or {})},
                **self._node_options | options,
            )
        node.home = home
        self.nodes.append(node)
        return node

    def raylet_pid(self, node):
        return node.all_processes["raylet"][0].process.pid

    def kill(self, node):
        """Pull the node's plug: all its processes die at once, and its disk stays."""
        local_ray.kill_node(node)
        self.nodes.remove(node)
        self._ray.worker_nodes.discard(node)

    def wait_until_dead(self, node):
        wait_until(lambda: not any(n["Alive"] for n in ray.nodes() if n["NodeID"] == node.node_id))

    def wait_until_known(self):
        """Until the JobTracker has these nodes, all of which have slots, and no other."""
        ours = {node.node_id for node in self.nodes}
        wait_until(lambda: {node["NodeID"] for node in ray.nodes() if node["Alive"]} == ours)
        wait_until(lambda: {node.id for node in rr.Client().nodes()} == ours)


def resource_state():
    head = ray.experimental.internal_kv.internal_kv_get_gcs_client()
    return ray.autoscaler.v2.sdk.get_cluster_resource_state(head)


def demand():
    """The bundles that an autoscaler would try to find nodes for."""
    groups = resource_state().pending_gang_resource_requests
    return [dict(request.resources_bundle) for group in groups for request in group.requests]


def drain(node_id, seconds=600):
    """Give a node notice, as a cloud does before it takes a spot instance back."""
    from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION as reason

    head = ray.experimental.internal_kv.internal_kv_get_gcs_client()
    head.drain_node(node_id, reason, "spot", int(1000 * (time.time() + seconds)))


def actors(*classes):
    """The living actors of these classes, as Ray lists them."""
    table = ray._private.state.actors(actor_state_name="ALIVE").values()
    return [actor for actor in table if actor["ActorClassName"] in classes]


def in_tracker(function):
    """`function(tracker)`, called inside the JobTracker."""
    return ray.get(Tracker.of(session.current()).start().__ray_call__.remote(function))


def wait_for_every_check():
    """From now on a job is accepted only once each node has looked at its paths, however slowly."""

    def be_patient(_):
        from rayreduce.runtime.jobtracker import tracked

        assert tracked._CHECK_SECONDS
        tracked._CHECK_SECONDS = 200

    in_tracker(be_patient)


def in_tasktrackers(function):
    """`function(tasktracker)`, called inside each. Their answers."""
    if session.current().embedded:
        return [in_tracker(lambda tracker: function(tracker._tasktrackers.own))]
    handles = (ray.get_actor(each["Name"], session.NAMESPACE) for each in actors("TaskTracker"))
    return ray.get([handle.__ray_call__.remote(function) for handle in handles])
