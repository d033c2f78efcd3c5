"""The history of a cluster's jobs, and its metrics."""

import os
import socket
import subprocess
import sys
import urllib.request
from contextlib import contextmanager, suppress
from unittest.mock import patch

import pytest
import ray
from clusters import Cluster, wait_until
from helpers import contents
from ray._private import services
from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled
from ray._private.node import Node
from tallies import LINES, MAPS, tally, write_numbers

import rayreduce as rr
from rayreduce import local_ray, session
from rayreduce.runtime.driver.tracker import Tracker


@pytest.mark.long
def test_the_heads_history_is_read_from_elsewhere_and_outlives_the_tracker(home, tmp_path):
    def leaky(_):
        print("using", os.environ["NODE_PASSWORD"])

    numbers = write_numbers(tmp_path / "numbers")
    with Cluster(tmp_path, nodes=1, head_cpus=0) as cluster:
        worker = cluster.add_node(env={"NODE_PASSWORD": "only-on-the-worker"})
        result = tally(leaky).run(numbers, tmp_path / "out", address=cluster.address)
        ray.kill(Tracker.of(session.current()).start())
        Tracker.of.cache_clear()
        client = rr.Client(cluster.address)
        history = client.history("last")
        assert history.status == result.status
        assert history.summary.addresses == {worker.node_id: "127.0.0.1"}
        assert [text for _, text in client.follow_logs(result.id)] == ["using ***\n"] * MAPS
        assert client.cancel(result.id).state == "succeeded"
    assert not (home / "history").exists()
    on_head = cluster.folder / "node0"
    assert b"only-on-the-worker" not in b"".join(contents(on_head / "history").values())
    script = "import rayreduce as rr, sys; print(rr.Client().jobs()[0].id, 'ray' in sys.modules)"
    environ = {"RAYREDUCE_HOME": str(on_head), "RAY_ADDRESS": "local"}
    told = subprocess.check_output([sys.executable, "-c", script], env=environ, text=True)
    assert told.split() == [result.id, "False"]


@contextmanager
def start_with_agent(closed_start=local_ray.closed_start):
    """With the agent that serves the metrics. It listens on the node's address, which is loopback,
    and calls nowhere. What asks the cloud is the dashboard's head, which still never starts."""
    start_process, start_raylet = services.start_ray_process, Node.start_raylet
    with (
        closed_start(),
        patch.object(services, "start_ray_process", start_process),
        patch.object(Node, "start_raylet", start_raylet),
    ):
        yield


@pytest.mark.long
def test_prometheus_can_scrape_the_metrics(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def scraped(name, *labels):
        token = get_auth_headers_if_auth_enabled({})  # the cluster's, as Prometheus would send it
        request = urllib.request.Request(f"http://127.0.0.1:{port}/metrics", headers=token)
        with suppress(OSError), direct.open(request) as page:
            lines = page.read().decode().splitlines()
            ours = [line for line in lines if line.startswith(f"ray_rayreduce_{name}{{")]
            return [float(line.split()[-1]) for line in ours if all(x in line for x in labels)]

    def flaky(task):
        assert task.partition or task.attempt

    monkeypatch.setattr(local_ray, "closed_start", start_with_agent)
    config = {"enable_metrics_collection": True, "metrics_report_interval_ms": 500}
    numbers = write_numbers(tmp_path / "numbers")
    with Cluster(tmp_path, nodes=1, config=config, metrics_export_port=port) as cluster:
        tally(flaky).run(numbers, tmp_path / "out", address=cluster.address)
        wait_until(lambda: scraped("jobs_total", 'state="succeeded"') == [1])
        for expected, *series in [
            (MAPS, "attempts_total", 'kind="map"', 'ending="succeeded"'),
            (1, "attempts_total", 'kind="map"', 'ending="error"'),
            (MAPS + 1, "attempt_seconds_count", 'kind="map"'),
            (MAPS * LINES, "map_input_records_total"),
            (0, "running_jobs"),
            (1, "slots", 'state="idle"'),
        ]:
            wait_until(lambda: scraped(*series) == [expected], 30)  # noqa: B023
