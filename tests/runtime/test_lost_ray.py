"""A driver whose local Ray dies, or whose JobTracker freezes or is of another release."""

import textwrap

import pytest
import ray
from clusters import Cluster, in_tracker
from drivers import passes
from tallies import assert_right, tally

import rayreduce as rr
from rayreduce import session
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
    assert not output.exists()
    assert handle.status().state == "failed"
    assert "{name}" in rr.Client().status(handle.id).error
    assert_right(tally().run(numbers, output, runner="ray"))
    """
    assert passes(KILL + textwrap.dedent(script), numbers, output, gate) == ""


@pytest.mark.parametrize("name", ["raylet", "gcs_server"])
def test_a_local_ray_that_dies_idle_is_let_go(numbers, output, gate, name):
    script = f"""
    from clusters import wait_until
    tally().run(numbers, output, runner="ray")
    kill("{name}")
    wait_until(lambda: not sys.modules["ray"].is_initialized(), 50)
    assert_right(tally().run(numbers, output, overwrite=True, runner="ray"))
    """
    assert passes(KILL + textwrap.dedent(script), numbers, output, gate) == ""


def test_a_frozen_tracker_is_restarted(numbers, output, gate):
    script = """
    with pytest.raises(rr.RayReduceError, match="not answered the request to cancel"):
        handle.cancel()
    tracker._WARN_SECONDS, tracker._FROZEN_SECONDS = 1, 8
    assert handle.status().id == handle.id
    with pytest.raises(rr.JobCancelled):
        handle.result()
    assert not output.exists()
    """
    errors = passes(FROZEN + textwrap.dedent(script), numbers, output, gate)
    assert "has not answered for" in errors and "being restarted" in errors


def test_a_frozen_tracker_does_not_keep_its_driver_from_leaving(numbers, output, gate):
    errors = passes(FROZEN, numbers, output, gate)
    assert "not answered the request to cancel" in errors and "Traceback" not in errors
    assert not output.exists()


def test_the_time_that_a_driver_is_suspended_is_not_held_against_the_tracker(monkeypatch):
    from rayreduce.runtime.driver import tracker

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

            return [SimpleNamespace(id=job, state="running") for job in running]

    class Later(First):
        def protocol(self):
            return protocol

    tracker = ray.remote(num_cpus=0, max_restarts=-1)(Later if protocol else First)
    options = {"name": "JobTracker", "namespace": session.NAMESPACE, "lifetime": "detached"}
    return tracker.options(**options).remote()


@pytest.mark.parametrize("protocol", [None, PROTOCOL - 1])
def test_an_idle_tracker_of_an_older_release_is_replaced(tmp_path, numbers, output, protocol):
    with Cluster(tmp_path, nodes=1):
        other_tracker(protocol)
        assert_right(tally().run(numbers, output))
        assert in_tracker(lambda tracker: hasattr(tracker, "submit"))


@pytest.mark.parametrize(
    ("protocol", "running", "said"),
    [(None, ["job-7"], "older .* still running job-7"), (PROTOCOL + 1, [], "newer rayreduce")],
)
def test_a_busy_or_newer_tracker_is_left_alone(tmp_path, numbers, output, protocol, running, said):
    with Cluster(tmp_path, nodes=1):
        other = other_tracker(protocol, running)
        with pytest.raises(rr.RayReduceError, match=said):
            tally().run(numbers, output)
        assert len(ray.get(other.jobs.remote())) == len(running)
    assert not output.exists() and not list(tmp_path.glob(".rayreduce*"))
