"""Whatever one job sends, raises, prints or counts, it fails alone."""

import gc
import os
import signal
import threading
from dataclasses import dataclass

import pytest
from clusters import actors, in_tracker, wait_until
from helpers import is_cleaned_up
from tallies import assert_right, tally

import rayreduce as rr

pytestmark = pytest.mark.usefixtures("two_slots")


@pytest.fixture
def neighbour(numbers, tmp_path, gate):
    """A job that holds one slot throughout the test, and must not notice it."""
    job = tally(in_reduce=lambda _: gate.wait(), reducers=1)
    handle = job.submit(numbers, tmp_path / "neighbour", runner="ray")
    gate.arrivals()
    yield handle
    gate.open()
    assert_right(handle.result())
    assert {attempt.ending for attempt in handle.attempts()} == {"succeeded"}


def job_with_split(**fields):
    @dataclass
    class Shard:
        source: str = "shard"
        length: object = 1
        hosts: object = ()

    class Shards(rr.InputFormat):
        reads_files = False

        def find(self, source):
            return [Shard(**fields)]

        def reader(self, split):
            yield "key", 1

    return rr.Job(reducer=rr.Sum(), input_format=Shards())


def test_odd_values_from_a_format_never_reach_a_tracker(neighbour, tmp_path):
    class Name(str):
        pass

    result = job_with_split(length=12.5, hosts=[Name("a")]).run("x", tmp_path / "a", runner="ray")
    assert list(result.records()) == [("key", "1")]
    for hosts in ([7], [object()]):
        with pytest.raises(rr.JobFailed, match="wrong type"):
            job_with_split(hosts=hosts).run("x", tmp_path / "b", runner="ray")


@pytest.mark.parametrize("step", ["launch", "release", "record.printed"])
def test_a_fault_in_the_trackers_work_for_a_job_is_that_jobs_error(
    neighbour, numbers, tmp_path, step
):
    def in_map(_):
        while not (tmp_path / "go").exists():
            threading.Event().wait(0.01)
        print("hello")

    job = rr.Job(tally(in_map).mapper, reducers=0, split_size=400)
    handle = job.submit(numbers, tmp_path / "output", runner="ray")
    wait_until(lambda: handle.status().stages[0].maps.running)

    def spoil(tracker, name=handle.id):
        job = tracker._jobs[name]
        owner, method = job.record if "." in step else job, step.split(".")[-1]

        def fail_once(*_):
            delattr(owner, method)
            raise ZeroDivisionError

        setattr(owner, method, fail_once)

    in_tracker(spoil)
    (tmp_path / "go").touch()
    with pytest.raises(rr.JobFailed, match=r"(?s)could not go on.*ZeroDivisionError"):
        handle.result()
    assert is_cleaned_up(tmp_path / "output")


def test_a_call_to_ray_that_fails_is_made_again(neighbour):
    def spoil(tracker):
        def fail_once(*_):
            del tracker._surveyor.survey
            raise ConnectionError

        tracker._surveyor.survey = fail_once

    in_tracker(spoil)
    wait_until(lambda: in_tracker(lambda tracker: "survey" not in vars(tracker._surveyor)))


def test_a_disk_that_hangs_for_one_job_holds_up_no_other(numbers, tmp_path, gate):
    stuck = tally(lambda task: task.partition or gate.wait()).submit(
        numbers, tmp_path / "stuck", runner="ray"
    )
    gate.arrivals()

    def hang(tracker, name=stuck.id):
        tracker.disk_is_back = threading.Event()
        tracker._jobs[name].disk.submit(tracker.disk_is_back.wait)

    in_tracker(hang)
    gate.open()
    wait_until(lambda: stuck.status().stages[0].phase == "commit")
    assert_right(tally().run(numbers, tmp_path / "other", runner="ray"))
    assert not (tmp_path / "stuck/_SUCCESS").exists()  # the journal comes first
    in_tracker(lambda tracker: tracker.disk_is_back.set())
    assert_right(stuck.result())


@pytest.mark.parametrize("history", ["256MiB", "0"])
def test_a_finished_jobs_attempts_and_logs_leave_the_tracker(numbers, output, monkeypatch, history):
    def kept(_):
        gc.collect()
        kinds = {"JobRecord", "Transcript", "Attempt", "HostedJob", "TrackedJob"}
        return sum(type(each).__name__ in kinds for each in gc.get_objects())

    monkeypatch.setenv("RAYREDUCE_HISTORY_SIZE", history)
    handle = tally(lambda _: print("hello")).submit(numbers, output, runner="ray")
    handle.result()
    wait_until(lambda: not in_tracker(kept))
    assert list(handle.logs().values()) == ["hello\n"] * 4
    assert len(handle.attempts()) == 8
    assert (handle.id in [job.id for job in rr.Client().jobs()]) == (history != "0")


def test_a_long_job_is_remembered_by_when_it_ended(neighbour, numbers, tmp_path, gate):
    def crowd(tracker, name=neighbour.id):
        from rayreduce.runtime.jobtracker.finished import JOBS_KEPT, FinishedJob

        status = tracker._jobs[name].record.status()
        tracker._finished |= {f"old-{n}": FinishedJob(status, ()) for n in range(JOBS_KEPT)}

    in_tracker(crowd)
    gate.open()
    neighbour.result()
    assert in_tracker(lambda tracker: list(tracker._finished)[::199]) == ["old-1", neighbour.id]
    in_tracker(lambda tracker: [tracker._finished.pop(f"old-{n}") for n in range(1, 200)] and None)


def test_a_job_outlives_a_restart_that_comes_right_after_its_submission(numbers, output):
    def slow_down(tracker):
        save = tracker._journal.save
        tracker._journal.save = lambda entry: threading.Event().wait(0.5) or save(entry)
        return os.getpid()

    pid = in_tracker(slow_down)
    handle = tally().submit(numbers, output, runner="ray")
    os.kill(pid, signal.SIGKILL)
    assert_right(handle.result())


@pytest.mark.parametrize(("restarts", "left"), [(8, False), (16, True)])
def test_a_job_that_has_seen_too_many_restarts_fails_and_says_so(
    numbers, output, gate, restarts, left
):
    handle = tally(lambda _: gate.wait()).submit(numbers, output, runner="ray")
    gate.arrivals()
    in_tracker(
        lambda jt, name=handle.id: jt._journal._write(f"{name}.job", "ab", restarts=restarts)
    )
    (tracker,) = actors("JobTracker")
    os.kill(tracker["Pid"], signal.SIGKILL)
    with pytest.raises(rr.JobFailed, match=f"died {restarts + 1} times") as failure:
        handle.result()
    assert ("may remain" in str(failure.value)) == output.exists() == left
