"""A driver whose local Ray dies, or whose JobTracker freezes or is of another release."""

import logging
import subprocess
import sys
import textwrap

import pytest
import ray
from clusters import Cluster, in_tracker
from drivers import passes, python
from helpers import is_cleaned_up
from tallies import assert_right, tally

import rayreduce as rr
from rayreduce import session
from rayreduce.runtime.driver import tracker
from rayreduce.runtime.driver.tracker import Tracker
from rayreduce.runtime.request import PROTOCOL

KILL = """
def kill(name):
    (process,) = [each for each in psutil.Process().children() if each.name() == name]
    process.kill()
"""

FROZEN = """
from clusters import in_tracker
handle = held.submit(numbers, output, runner="ray")
gate.arrivals()
from rayreduce.runtime.driver import remote, tracker
remote._CANCEL_SECONDS = 1
psutil.Process(in_tracker(lambda _: __import__("os").getpid())).suspend()
"""


@pytest.mark.parametrize("name", ["raylet", "gcs_server"])
def test_a_dead_local_ray_fails_its_job_and_is_replaced(numbers, output, gate, name):
    script = f"""
    handle = held.submit(numbers, output, runner="ray")
    gate.arrivals()
    kill("{name}")
    with pytest.raises(rr.JobFailed, match="{name} process was killed.*memory"):
        handle.result(50)
    assert is_cleaned_up(output)
    assert handle.status().state == "failed"
    assert "{name}" in rr.Client().status(handle.id).error
    assert_right(tally().run(numbers, output, runner="ray"))
    """
    assert passes(KILL + textwrap.dedent(script), numbers, output, gate) == ""


@pytest.mark.cluster
def test_a_driver_in_a_container_outlives_its_raylet(numbers, output):
    script = f"""if True:
    import psutil, rayreduce as rr
    rr.Job().run("{numbers}", "{output}", runner="ray")
    (raylet,) = (p for p in psutil.Process().children() if p.name() == "raylet")
    raylet.kill(), raylet.wait()
    rr.Job().run("{numbers}", "{output}", runner="ray", overwrite=True)
    """
    container = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    subprocess.run(
        [*container, "sh", "-c", '"$@" || exit', "init", sys.executable, "-c", script], check=True
    )


@pytest.mark.parametrize("name", ["raylet", "gcs_server"])
@pytest.mark.long
def test_a_local_ray_that_dies_idle_is_let_go(numbers, output, gate, name):
    script = f"""
    from clusters import wait_until
    tally().run(numbers, output, runner="ray")
    kill("{name}")
    wait_until(lambda: not sys.modules["ray"].is_initialized(), 50)
    assert_right(tally().run(numbers, output, overwrite=True, runner="ray"))
    """
    assert passes(KILL + textwrap.dedent(script), numbers, output, gate) == ""


@pytest.mark.long
def test_a_frozen_tracker_is_restarted(numbers, output, gate):
    script = """
    with pytest.raises(rr.RayReduceError, match="not answered the request to cancel"):
        handle.cancel()
    tracker._WARN_SECONDS, tracker._FROZEN_SECONDS = 1, 8
    assert handle.status().id == handle.id
    with pytest.raises(rr.JobCancelled):
        handle.result()
    assert is_cleaned_up(output)
    """
    errors = passes(FROZEN + textwrap.dedent(script), numbers, output, gate)
    assert "has not answered for" in errors and "being restarted" in errors


@pytest.mark.long
def test_a_frozen_tracker_does_not_keep_its_driver_from_leaving(numbers, output, gate):
    errors = passes(FROZEN, numbers, output, gate)
    assert "not answered the request to cancel" in errors and "Traceback" not in errors
    assert is_cleaned_up(output)


def test_the_time_that_a_driver_is_suspended_is_not_held_against_the_tracker(monkeypatch):
    steps, hour = [], iter(range(0, 10**9, 3600))

    def wait(answers, _):
        steps.append(_)
        return type("Waited", (), {"done": len(steps) > 5})

    answer = tracker.Future()
    answer.set_result(None)
    connection = type("Session", (), {"check": lambda _: None})()
    monkeypatch.setattr(tracker, "wait", wait)
    monkeypatch.setattr(tracker, "time", type("Time", (), {"monotonic": lambda: next(hour)}))
    assert tracker.Tracker(connection)._is_answered(answer, float("inf"))


def other_tracker(protocol, running=()):
    class First:
        def jobs(self):
            from types import SimpleNamespace

            ending = SimpleNamespace(id="ending", state="running", error="It was cancelled.")
            return [ending, *(SimpleNamespace(id=j, state="running", error=None) for j in running)]

    class Later(First):
        def protocol(self):
            return protocol

    actor = ray.remote(num_cpus=0, max_restarts=-1)(Later if protocol else First)
    options = {"name": "JobTracker", "namespace": session.NAMESPACE, "lifetime": "detached"}
    return actor.options(**options).remote()


@pytest.mark.parametrize("protocol", [None, PROTOCOL - 1])
@pytest.mark.long
def test_an_idle_tracker_of_an_older_release_is_replaced(tmp_path, numbers, output, protocol):
    with Cluster(tmp_path, nodes=1):
        other_tracker(protocol)
        assert_right(tally().run(numbers, output))
        assert in_tracker(lambda tracker: hasattr(tracker, "submit"))


@pytest.mark.parametrize(
    ("protocol", "running", "said"),
    [(None, ["job-7"], "older .* still running job-7[.]"), (PROTOCOL + 1, [], "newer rayreduce")],
)
@pytest.mark.long
def test_a_busy_or_newer_tracker_is_left_alone(tmp_path, numbers, output, protocol, running, said):
    with Cluster(tmp_path, nodes=1):
        other = other_tracker(protocol, running)
        with pytest.raises(rr.RayReduceError, match=said):
            tally().run(numbers, output)
        assert len(ray.get(other.jobs.remote())) == 1 + len(running)
    assert is_cleaned_up(output) and not list(tmp_path.glob(".rayreduce*"))


@pytest.mark.long
def test_a_tracker_whose_module_is_gone_can_still_be_called(tmp_path, caplog, monkeypatch):
    (tmp_path / "released.py").write_text("class Old:\n    def status(self, job): return job\n")
    script = f"""
import os; os.chdir({str(tmp_path)!r})
import ray, released, rayreduce.session
rayreduce.session.connect()
options = dict(name="JobTracker", namespace="rayreduce", lifetime="detached")
ray.get(ray.remote(released.Old).options(**options).remote().status.remote(""))
"""
    monkeypatch.setattr(logging.getLogger("ray"), "handlers", [caplog.handler])
    with Cluster(tmp_path, nodes=1) as cluster:
        with python("-c", script, **cluster.environ) as maker:
            assert maker.communicate() and maker.returncode == 0
        logging.getLogger("ray").handlers = [caplog.handler]
        assert Tracker.of(session.current()).call("status", "job-7") == "job-7"
    assert "Failed to load" not in caplog.text
