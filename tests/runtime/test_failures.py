"""Failures on real processes, on one node."""

import ctypes
import errno
import os
import random
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
import ray
from clusters import actors, in_tasktrackers, in_tracker, wait_until
from gates import Gate, is_running
from helpers import is_cleaned_up
from sabotage import replace_data, segments_of, with_a_bit_flipped
from tallies import assert_each_once, assert_right, endings, overfull, tally, write_numbers

import rayreduce as rr
from rayreduce import session
from rayreduce.runtime.jobtracker.journal import Journal

pytestmark = pytest.mark.usefixtures("two_slots")


def first(task, partition=0):
    return (task.partition, task.attempt) == (partition, 0)


def is_first_to_come(task, gate):
    """Under a short timeout, attempt 0 of the first task may be over before it gets this far."""
    return task.partition == 0 and not any(gate.folder.glob("*-*"))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def padded(job):
    """The same job with segments too large to be kept in the tracker's heap."""

    def mapper(offset, line):
        yield from job.mapper(offset, line)
        if offset == 0:
            yield -1, random.Random(0).randbytes(100_000)

    def reducer(key, values):
        return job.reducer(key, values) if key >= 0 else None

    return rr.Job(mapper, reducer, reducers=job.reducers, split_size=400, speculative=False)


def is_lost(place):
    return isinstance(place.future().exception(), ray.exceptions.ObjectLostError)


def lose_output(task):
    """Swap a map's segments for an object that Ray has lost."""

    @ray.remote(num_cpus=0)
    class Owner:
        def put(self):
            return [ray.put(bytes(50_000))]

    owner = Owner.remote()
    (lost,) = ray.get(owner.put.remote())
    ray.kill(owner)

    in_tasktrackers(lambda tasktracker: replace_data(tasktracker, lambda _: lost, task))
    return lost


@pytest.mark.parametrize("scatter", [False, True])
def test_vanished_map_output_is_made_again(numbers, output, gate, scatter):
    def in_reduce(task):
        if task.partition > 0:
            gate.wait()

    job = padded(tally(in_reduce=in_reduce, scatter=scatter, reducers=5))
    handle = job.submit(numbers, output, runner="ray")
    gate.arrivals(2)  # one reduce is done, and two have yet to fetch
    lost = lose_output(task=2)
    wait_until(lambda: is_lost(lost))
    gate.open()
    result = handle.result()
    assert list(endings(handle, "map")) == [2]
    assert result.counters["job"]["failed_attempts"] == 0
    assert (0 in endings(handle, "reduce")) == scatter  # only different output is rolled back
    (assert_each_once if scatter else assert_right)(result)


def test_a_reduce_waits_for_a_slow_fetch_past_its_timeout(numbers, output, gate, tmp_path):
    @ray.remote(num_cpus=0)
    def slowly(data):
        while not (tmp_path / "deliver").exists():
            time.sleep(0.01)
        return data

    def in_map(task):
        while first(task, partition=3) and not (gate.folder / "open").exists():
            task.set_status("held")
            time.sleep(0.01)

    handle = tally(in_map, reducers=1, task_timeout=2).submit(numbers, output, runner="ray")
    wait_until(lambda: handle.status().stages[0].maps.done == 3)
    in_tasktrackers(lambda tasktracker: replace_data(tasktracker, slowly.remote, task=0))
    gate.open()
    wait_until(lambda: (last := handle.attempts()[-1]).id.kind == "reduce" and last.start_time)
    wait_until(lambda: time.time() > handle.attempts()[-1].start_time + 3)
    (tmp_path / "deliver").touch()
    assert_right(handle.result())
    assert not endings(handle, "reduce")


@pytest.mark.parametrize("is_merged", [False, True])
def test_damaged_map_output_is_made_again(tmp_path, output, gate, is_merged):
    def in_reduce(task):
        if task.attempt == 0:
            gate.wait()

    numbers = write_numbers(tmp_path / "numbers", maps=50, lines=4)
    job = tally(in_reduce=in_reduce, reducers=100 if is_merged else 10, split_size=32)
    handle = job.submit(numbers, output, runner="ray")
    gate.arrivals(2)
    (held,) = in_tasktrackers(lambda tasktracker: len(segments_of(tasktracker)))
    assert held == (1 if is_merged else 50)
    task = None if is_merged else 7
    in_tasktrackers(lambda tasktracker: replace_data(tasktracker, with_a_bit_flipped, task))
    gate.open()
    assert_right(result := handle.result())
    assert sorted(endings(handle, "map")) == (list(range(50)) if is_merged else [7])
    assert any("damaged" in attempt.message for attempt in handle.attempts())
    assert result.counters["job"]["failed_attempts"] == 0


def test_any_number_of_dead_idle_slots_cost_a_job_nothing(numbers, output, tmp_path):
    tally().run(numbers, tmp_path / "warm", runner="ray")

    def fill_with_dead_slots(tasktracker):
        pool = next(iter(tasktracker._slots.pools.values()))
        dead = pool.idle[0]
        ray.kill(dead.actor)
        pool.idle += [replace(dead, sent=type(dead.sent)()) for _ in range(15)]
        return dead.process.pid

    (pid,) = in_tasktrackers(fill_with_dead_slots)
    wait_until(lambda: not is_running(pid))
    handle = tally(max_attempts=1).submit(numbers, output, runner="ray")
    assert_right(handle.result())
    assert {attempt.ending for attempt in handle.attempts()} == {"succeeded"}


def test_map_output_outlives_its_slot_and_an_idle_slot_dies_for_free(numbers, tmp_path, gate):
    job = padded(tally(in_reduce=lambda _: gate.wait(), reducers=1))
    handle = job.submit(numbers, tmp_path / "first", runner="ray")
    (reduce,) = gate.arrivals()
    for slot in actors("MapSlot", "ReduceSlot"):
        with suppress(ProcessLookupError):  # Ray hears of a death a little later
            os.kill(slot["Pid"], signal.SIGKILL)
    wait_until(lambda: not is_running(reduce.pid))
    gate.open()
    result = handle.result()
    assert_right(result)
    assert not endings(handle, "map")
    assert result.counters["job"]["failed_attempts"] == 1


def test_an_attempt_that_dies_after_writing_is_replaced(numbers, output):
    class Reducer:
        def __call__(self, key, values):
            yield key, sum(values)

        def cleanup(self):
            if first(rr.context()):
                yield from (("stray", "x" * 1000) for _ in range(20_000))
                die()

    job = rr.Job(tally().mapper, Reducer(), reducers=2, split_size=400)
    assert_right(job.run(numbers, output, runner="ray"))
    assert sorted(os.listdir(output)) == [".rayreduce", "_SUCCESS", "part-00000", "part-00001"]


def test_a_segfault_is_named_with_its_line(numbers, output):
    def crashing_hook(task):
        if task.partition == 1:
            Path(tempfile.gettempdir(), "litter").touch()
            print("litter in", tempfile.gettempdir())
            ctypes.string_at(1)

    handle = tally(crashing_hook, max_attempts=2).submit(numbers, output, runner="ray")
    with pytest.raises(rr.JobFailed, match=r"(?s)Map task 1 .*Segmentation fault.*crashing_hook"):
        handle.result()
    assert endings(handle, "map")[1] == ["crashed", "crashed"]
    assert is_cleaned_up(output)
    for log in handle.logs().values():
        assert not Path(log.split()[2]).exists()


def out_of_memory():
    bytearray(1 << 60)


def out_of_disk():
    with open("/dev/full", "w") as full:
        full.write("x")


@pytest.mark.parametrize(
    ("fault", "tries", "told"),
    [
        (die, 2, "killed.*task_memory"),
        (out_of_memory, 4, "out of memory.*task_memory"),
        (out_of_disk, 2, f"{os.strerror(errno.ENOSPC)}.*TMPDIR"),
        (lambda: 1 / 0, 4, "ZeroDivisionError"),
        (lambda: rr.counter("a", "b").add("hopeless"), 1, "adds an int"),
    ],
)
def test_a_task_that_always_fails_stops_with_its_cause(numbers, output, fault, tries, told):
    job = tally(in_reduce=lambda _: fault(), reducers=1, max_attempts=2 if fault is die else 4)
    handle = job.submit(numbers, output, runner="ray")
    with pytest.raises(rr.JobFailed, match=f"(?s)Reduce task 0 .*{told}"):
        handle.result()
    assert handle.status().counters["job"]["failed_attempts"] == tries
    assert is_cleaned_up(output)


@pytest.mark.parametrize(
    "silence",
    [
        lambda: time.sleep(1000),
        lambda: ctypes.PyDLL(None).sleep(1000),  # holds the GIL
        lambda: os.kill(os.getpid(), signal.SIGSTOP),
    ],
    ids=["asleep", "in C", "stopped"],
)
def test_a_silent_attempt_times_out_and_loses_its_slot(numbers, output, gate, silence):
    def in_map(task):
        if is_first_to_come(task, gate):
            gate.wait()
            silence()

    gate.open()
    handle = tally(in_map, task_timeout=1, max_attempts=20).submit(numbers, output, runner="ray")
    assert_right(handle.result())
    (silent,) = gate.arrivals()
    assert endings(handle, "map")[0][silent.attempt] == "timed out"
    wait_until(lambda: not is_running(silent.pid))


def test_a_slow_attempt_that_shows_life_is_left_alone(numbers, output):
    def in_map(task):
        for _ in range(300 * (task.partition == 0)):
            task.set_status("thinking")
            time.sleep(0.01)

    handle = tally(in_map, task_timeout=2).submit(numbers, output, runner="ray")
    assert_right(handle.result())
    assert 0 not in endings(handle, "map")


def test_a_written_off_attempt_that_wakes_up_changes_nothing(numbers, output, gate, tmp_path):
    retry = Gate(tmp_path / "retry")

    def in_reduce(task):
        if not is_first_to_come(task, gate):
            retry.wait()
        else:
            gate.wait()
            os.kill(os.getpid(), signal.SIGSTOP)

    gate.open()
    job = tally(in_reduce=in_reduce, reducers=1, task_timeout=1, max_attempts=20)
    handle = job.submit(numbers, output, runner="ray")
    (zombie,) = gate.arrivals()
    name = "reduce", 0, zombie.attempt
    wait_until(lambda: (name, "timed out") in [(a.id[2:], a.ending) for a in handle.attempts()])
    with suppress(ProcessLookupError):
        os.kill(zombie.pid, signal.SIGCONT)
    retry.arrivals()
    retry.open()
    result = handle.result()
    assert_right(result)
    assert result.counters["task"]["reduce_output_records"] == 10
    assert sorted(os.listdir(output)) == [".rayreduce", "_SUCCESS", "part-00000"]


def test_a_commit_cut_at_each_step_is_finished_by_its_retry(numbers, output, tmp_path):
    old = write_numbers(tmp_path / "old", maps=1)
    tally(reducers=3).run(old, output)

    class Fatal(rr.TextOutput):
        """Each try of the commit gets one rename further than the one before."""

        def reconcile(self, files):
            self.arm()

        def __setstate__(self, state):
            vars(self).update(state)
            if (output / "_temporary").is_dir() and list(output.glob("_temporary/*.manifest")):
                self.arm()

        def arm(self):
            def move(source, target, real=os.replace):
                real(source, target)
                if target.endswith(".manifest") or target.startswith(f"{output}/part-"):
                    die()

            os.replace = move

    handle = tally(output_format=Fatal()).submit(numbers, output, overwrite=True, runner="ray")
    assert_right(handle.result())
    assert endings(handle, "commit")[0] == ["crashed"] * 3 + ["succeeded"]
    assert sorted(os.listdir(output)) == [".rayreduce", "_SUCCESS", "part-00000", "part-00001"]


@pytest.mark.parametrize("role", ["in_map", "in_reduce"])
def test_cancel_leaves_no_child_file_or_object(numbers, output, gate, role):
    def hook(_):
        child = subprocess.Popen(["sleep", "1000"], start_new_session=True)
        (gate.folder / f"child{child.pid}").touch()
        gate.wait()

    handle = padded(tally(**{role: hook})).submit(numbers, output, runner="ray")
    gate.arrivals(2)
    handle.cancel()
    assert handle.status().state == "cancelled" and is_cleaned_up(output)
    children = [int(path.name[5:]) for path in gate.folder.glob("child*")]
    wait_until(lambda: not any(map(is_running, children)))
    wait_until(lambda: not objects_held())


def objects_held():
    """How many large objects the tracker or a slot still refers to."""

    def count(_):
        references = ray._private.worker.global_worker.core_worker.get_all_reference_counts()
        places = [ray.ObjectRef(bytes.fromhex(name.decode())) for name in references]
        found = ray.experimental.get_local_object_locations(places).values()
        return sum((each["object_size"] or 0) > 100_000 for each in found)

    return in_tracker(count)


def test_a_finished_job_leaves_nothing_in_the_object_store(numbers, output, gate):
    handle = padded(tally(in_reduce=lambda _: gate.wait())).submit(numbers, output, runner="ray")
    gate.arrivals()
    assert objects_held() >= 4
    gate.open()
    assert_right(handle.result())
    wait_until(lambda: not objects_held())


def test_a_reduce_that_fails_in_mid_merge_leaves_nothing_in_the_object_store(numbers, output):
    job = overfull(in_reduce=lambda: 1 / 0, reducers=1, max_attempts=2)
    with pytest.raises(rr.JobFailed, match="ZeroDivisionError"):
        job.run(numbers, output, runner="ray")
    wait_until(lambda: not objects_held())


def test_a_restarted_tracker_finishes_its_jobs_and_keeps_finished_stages(numbers, tmp_path, gate):
    earlier = tally().submit(numbers, tmp_path / "earlier", runner="ray")
    earlier.result()

    def note(task):
        with open(tmp_path / "maps", "a") as file:
            file.write(f"{task.partition}")

    def hold(key, value):
        gate.wait()
        yield key, value

    pipeline = rr.Pipeline(tally(note), rr.Job(hold, speculative=False))
    handle = pipeline.submit(numbers, tmp_path / "output", runner="ray")
    held = gate.arrivals()
    (tracker,) = actors("JobTracker")
    os.kill(tracker["Pid"], signal.SIGKILL)
    assert handle.status().state == "running"
    wait_until(lambda: not is_running(held[0].pid))
    gate.open()
    assert_right(handle.result())
    assert sorted((tmp_path / "maps").read_text()) == list("0123")
    assert rr.Client().status(earlier.id).state == "succeeded"


def test_a_tracker_that_was_replaced_does_not_commit(numbers, output, gate):
    handle = tally(in_reduce=lambda _: gate.wait()).submit(numbers, output, runner="ray")
    gate.arrivals(2)
    (tracker,) = actors("JobTracker")
    journal = in_tracker(lambda tracker: tracker._journal._folder)
    Journal(journal.parent)  # as its successor would
    gate.open()
    assert_right(handle.result())
    assert not is_running(tracker["Pid"])
    assert [attempt.id.kind for attempt in handle.attempts()].count("commit") == 1


def test_one_slot_runs_two_hundred_reducers(numbers, output, monkeypatch):
    session.disconnect()
    monkeypatch.setenv("RAYREDUCE_SLOTS", "1")
    assert_right(tally(reducers=200).run(numbers, output, runner="ray"))
    assert [node.cores for node in rr.Client().nodes()] == [1]
    assert len(list(output.glob("part-*"))) == 200
