"""`rayreduce stop`. The tests share a cluster whose head has no CPUs."""

import io
import os
import signal

import pytest
import ray
from blockstore.stores import replicas
from click.testing import CliRunner
from clusters import Cluster, actors, drain, wait_until
from gates import is_running
from helpers import is_cleaned_up
from tallies import assert_right, tally

import rayreduce as rr
from rayreduce import session
from rayreduce.cli import main
from rayreduce.ray_internals import draining_nodes
from rayreduce.runtime.driver import stopping


def stop(*options):
    return CliRunner().invoke(main, ["stop", *options], catch_exceptions=False)


def living():
    table = ray._private.state.actors().values()
    return [actor for actor in table if actor["State"] != "DEAD"]


def groups():
    table = ray.util.placement_group_table().values()
    return sorted(group["name"] for group in table if group["state"] != "REMOVED")


def test_with_no_cluster_there_is_nothing_to_stop(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    done = stop()
    assert done.exit_code == 0 and "no cluster" in done.output


@pytest.mark.long
class TestOnACluster:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def cluster(cls, tmp_path_factory):
        with Cluster(tmp_path_factory.mktemp("cluster"), nodes=2, head_cpus=0) as cluster:
            yield cluster

    def test_it_spares_jobs_unless_forced_and_ends_only_what_is_ours(self, numbers, output, gate):
        rr.fs.put(io.BytesIO(content := bytes(range(256)) * 4000), "/kept", block_size="256KiB")
        handle = tally(lambda _: gate.wait()).submit(numbers, output)
        gate.arrivals()
        wait_until(groups)
        pids = [actor["Pid"] for actor in living()]
        theirs = ray.remote(num_cpus=0)(type("Theirs", (), {})).options(name="JobTracker").remote()
        group = ray.util.placement_group([{"memory": 1}], name="theirs")

        refused = stop()
        assert refused.exit_code == 1 and handle.id in refused.output
        assert handle.status().state == "running"

        client = rr.Client()
        told = stop("--force").output
        assert f"Cancelled job {handle.id}." in told
        assert "1 JobTracker, 1 NameNode, 1 TaskTracker" in told and "BlockStore" in told
        with pytest.raises(rr.JobCancelled):
            handle.result()
        assert is_cleaned_up(output)
        assert [(job.id, job.state) for job in client.jobs()][-1] == (handle.id, "cancelled")
        wait_until(lambda: not any(map(is_running, filter(None, pids))))
        wait_until(lambda: [actor["ActorClassName"] for actor in living()] == ["Theirs"])
        wait_until(lambda: groups() == ["theirs"])
        assert "Nothing of rayreduce's is running" in stop().output

        assert rr.fs.cat("/kept") == content
        assert_right(tally().run(numbers, output))
        assert "1 JobTracker" in stop().output
        ray.kill(theirs)
        ray.util.remove_placement_group(group)

    def test_blocks_that_an_autoscaler_could_take_need_force(self, monkeypatch):
        workers = {node["NodeID"] for node in ray.nodes() if "CPU" in node["Resources"]}
        rr.fs.put(io.BytesIO(bytes(100_000)), "/at-risk")
        monkeypatch.setattr(stopping.services, "removable_workers", lambda: workers)
        assert "1 of the workers that the autoscaler may remove" in stop().output
        assert "1 NameNode" in stop("--force").output

    def test_a_tracker_that_does_not_answer_needs_force_and_its_leases_go(self, monkeypatch):
        @ray.remote(num_cpus=0, max_restarts=-1)
        class Frozen:
            def hold(self):
                ray.util.placement_group([{"CPU": 1}], name="rayreduce-lease-1")

            def jobs(self):
                import threading

                threading.Event().wait()

        options = {"name": "JobTracker", "namespace": session.NAMESPACE, "lifetime": "detached"}
        ray.get(Frozen.options(**options).remote().hold.remote())
        monkeypatch.setattr(stopping, "_ANSWER_SECONDS", 0.1)
        assert "use --force" in stop().output
        assert "1 JobTracker, 1 placement group" in stop("--force").output
        wait_until(lambda: not groups() and not living())

    def test_a_job_is_cancelled_with_no_worker_left(self, cluster, numbers, output, gate):
        handle = tally(in_reduce=lambda _: gate.wait()).submit(numbers, output)
        gate.arrivals()
        assert output.exists()
        cluster.kill(cluster.nodes[1])
        wait_until(lambda: not any(node.cores for node in rr.Client().nodes()))
        handle.cancel()
        with pytest.raises(rr.JobCancelled):
            handle.result()
        assert is_cleaned_up(output)
        head = cluster.nodes[0].node_id
        assert [each.id.kind for each in handle.attempts() if each.node == head] == ["abort"]
        wait_until(lambda: not rr.Client().nodes())

    def test_it_lets_a_draining_node_hand_its_blocks_over(self, cluster, monkeypatch):
        node, content = cluster.add_node(), bytes(range(256)) * 4000
        cluster.add_node(home=cluster.folder / "node1")  # the disk of the worker that was lost
        wait_until(lambda: rr.fs.fsck().stores == 3)
        rr.fs.put(io.BytesIO(content), "/sole", block_size="256KiB", replication=1)
        assert replicas(node.home)
        (store,) = (a for a in actors("BlockStore") if a["Address"]["NodeID"] == node.node_id)
        os.kill(store["Pid"], signal.SIGSTOP)  # so that the hand-over cannot end yet
        drain(node.node_id)
        wait_until(draining_nodes)
        with monkeypatch.context() as impatient:
            impatient.setattr(stopping, "_HAND_OVER_SECONDS", 0)
            refused = stop()
        os.kill(store["Pid"], signal.SIGCONT)
        assert refused.exit_code == 1 and "yet to hand over" in refused.output
        assert "1 NameNode" in stop().output
        cluster.kill(node)
        cluster.wait_until_dead(node)
        assert rr.fs.cat("/sole") == content
