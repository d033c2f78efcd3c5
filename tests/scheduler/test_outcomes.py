"""What a job's owner is told: states, errors, counters and records."""

import itertools
import json

import msgpack
import pytest

from rayreduce.scheduler import events
from rayreduce.scheduler.plain import from_plain, to_plain
from rayreduce.scheduler.status import AttemptRecord, Ending, Locality, Progress
from rayreduce.sizes import GiB, MiB
from rayreduce.spec.work import Cause, HeavyKey, MapPlan, StagePlan

from .driver import Driver, splits


def read(records, bad=0, where=""):
    counters = {"task": {"map_input_records": records, "bad_records": bad}}
    return {"counters": counters, "bad_records": (f"{where} at 7: not a number",) * bool(bad)}


@pytest.mark.parametrize(
    ("maps", "reducers", "files"),
    [(0, 0, ()), (0, 2, ("r0.0", "r1.0")), (2, 0, ("m0.0", "m1.0")), (2, 1, ("r0.0",))],
)
def test_the_last_wave_is_committed_even_if_it_is_empty(maps, reducers, files):
    d = Driver(a=1).start(maps, reducers)
    status = d.drain()
    assert (status.state, status.stages[0].phase) == ("succeeded", "done")
    assert d.launch("commit").files == files
    assert status.counters["job"] == {
        "maps": maps,
        "reduces": reducers,
        "data_local_maps": 0,
        "failed_attempts": 0,
        "speculative_attempts": 0,
    }
    assert d.sent("Finish")[0].status == status


def test_the_side_files_of_winning_maps_are_committed_with_the_parts():
    d = Driver(a=1).start(maps=1, reducers=1)
    d.finish("m0", files=("first",))
    d.cannot_fetch("r0", "m0")
    d.finish("m0", files=("second",))
    d.finish("r0")
    assert d.launch("commit").files == ("second", "r0.1")


def test_what_a_map_only_job_wrote_outlives_the_node():
    d = Driver(a=1, b=1).start(splits("a", "b"), reducers=0)
    d.finish("m0")
    d.leave("a")
    d.finish("m1")
    assert d.running == ["commit"]


def test_a_cancel_loses_to_the_final_commit():
    d = Driver(a=1).start(maps=1, reducers=0)
    d.finish("m0")
    d.cancel()
    after = d.restart(a=1)
    after.cancel()
    assert d.drain().state == after.drain().state == "succeeded"


def test_a_job_cancelled_before_it_ran_needs_no_node():
    d = Driver()
    d.submit()
    d.cancel()
    assert (d.status.state, d.status.error) == ("cancelled", "The job was cancelled.")


def test_a_running_job_cannot_be_forgotten_or_submitted_again():
    d = Driver(a=2).start(maps=1, reducers=0)
    d.submit()
    assert d.running == ["m0"]
    with pytest.raises(ValueError, match="still running"):
        d.scheduler.forget("job")


def test_a_refusal_from_planning_is_passed_on_as_it_is():
    d = Driver(a=1)
    d.submit()
    d.fail("plan", "/out exists.", Cause.HOPELESS)
    assert d.drain().error == "/out exists."


def test_an_error_in_a_pipeline_names_the_stage():
    d = Driver(a=1).start(maps=0, reducers=0, stages=3, max_attempts=1)
    d.finish("commit")
    d.plan(maps=1, reducers=0)
    d.fail("m0")
    status = d.drain()
    assert status.error == "In stage 2 (step1): Map task 0 (in/0.txt) failed: boom"
    assert [stage.phase for stage in status.stages] == ["done", "map", "waiting"]


def test_an_abort_that_hangs_ends_the_job_with_its_first_error_and_frees_the_core():
    d = Driver(a=1).start(maps=1, reducers=0, max_attempts=1, task_timeout=1)
    d.obeys_kills = False
    d.fail("m0")
    d.wait(300)
    assert d.drain().error.startswith(
        "Map task 0 (in/0.txt) failed: boom\n\nThe job's temporary files may remain."
    )


def test_after_running_out_of_memory_a_task_has_a_node_to_itself_and_its_peers_thin_out():
    d = Driver(a=4).start(maps=12, reducers=0)
    d.fail("m0", cause=Cause.MEMORY)
    d.finish("m1", "m2", "m3")
    assert d.running == ["m0.1"]
    d.finish("m0")
    assert d.running == ["m4", "m5"]


def test_running_out_of_memory_every_time_names_the_setting():
    d = Driver(a=2).start(maps=0, reducers=1, max_attempts=2, task_memory=256 * MiB)
    for _ in range(2):
        d.fail("r0", "MemoryError", Cause.MEMORY, peak_memory=3 * GiB)
    error = d.drain().error
    assert error.startswith("Reduce task 0 failed after 2 attempts: MemoryError")
    assert "out of memory at 3.0 GiB on node a. Lower task_memory (now 256.0 MiB)" in error
    assert "raise reducers" in error


def test_crashing_every_time_names_the_likely_causes():
    d = Driver(a=1).start(maps=1, reducers=0)
    for _ in range(4):
        d.crash("m0")
    error = d.drain().error
    assert "(in/0.txt) failed after 4 attempts: its slot died. Signal 11." in error
    assert "task_memory" in error


@pytest.mark.parametrize(("nodes", "tries"), [("a", 2), ("abc", 3)])
def test_a_full_disk_is_retried_only_while_that_can_help(nodes, tries):
    d = Driver(**dict.fromkeys(nodes, 1)).start(maps=1, reducers=0, max_attempts=9)
    for _ in range(tries):
        d.fail("m0", "No space left on device", Cause.DISK_FULL)
    assert d.running == ["abort"]
    assert "A disk is full on node" in d.drain().error


def test_a_task_that_takes_down_every_node_is_stopped():
    d = Driver(a=1).start(maps=1, reducers=0)
    for _ in range(10):
        d.leave("a")
        d.join("a", 1)
    assert "lost 10 times, the last because node a was lost" in d.drain().error


def test_a_count_of_bad_records_is_judged_over_all_maps_as_they_finish():
    d = Driver(a=3).start(maps=3, reducers=1, max_bad_records=3)
    d.finish("m2", **read(10, bad=3, where="two"))
    assert d.running == ["m0", "m1"]
    d.finish("m0", **read(10, bad=1, where="zero"))
    headline, *samples = d.drain().error.splitlines()
    assert headline.startswith("4 of the 20 records read so far were bad (20.00%)")
    assert "max_bad_records=3" in headline
    assert samples == ["  zero at 7: not a number", "  two at 7: not a number"]


@pytest.mark.parametrize("reducers", [0, 1])
@pytest.mark.parametrize(("good", "state"), [(90, "succeeded"), (89, "failed")])
def test_a_fraction_of_bad_records_is_judged_after_the_last_map(reducers, good, state):
    d = Driver(a=2).start(2, reducers, max_bad_records=0.1)
    d.finish("m0", **read(10, bad=10))
    d.finish("m1", **read(good))
    assert (d.running == ["abort"]) == (state == "failed")
    assert d.drain().state == state


def test_a_rerun_does_not_count_its_bad_records_again():
    d = Driver(a=1).start(maps=1, reducers=1, max_bad_records=1)
    d.finish("m0", **read(5, bad=1))
    d.cannot_fetch("r0", "m0")
    d.finish("m0", **read(5, bad=1))
    status = d.drain()
    assert (status.state, len(status.stages[0].bad_records)) == ("succeeded", 1)


def test_the_samples_are_the_earliest_in_the_input():
    d = Driver(a=30).start(maps=30, reducers=0, max_bad_records=99)
    for task in reversed(range(30)):
        d.finish(f"m{task}", **read(1, bad=1, where=task))
    assert [int(text.split()[0]) for text in d.drain().stages[0].bad_records] == list(range(10))


def test_floats_are_added_in_task_order_however_the_tasks_finish():
    for order in itertools.permutations(enumerate([1e16, 1.0, -1e16, 0.25])):
        d = Driver(a=4).start(maps=4, reducers=0)
        for task, value in order:
            d.finish(f"m{task}", counters={"user": {"sum": value, "big": 2**70}})
        assert d.drain().counters["user"] == {"sum": 0.25, "big": 2**72}


def skewed():
    d = Driver(a=3).start(splits("a"), reducers=3)
    d.finish("m0", seconds={"read": 1.5})
    for task, keys in [(2, {"the": 90, "of": 5}), (0, {"and": 7}), (1, {})]:
        d.finish(
            f"r{task}",
            counters={"task": {"reduce_input_records": sum(keys.values())}},
            heavy_keys=tuple(HeavyKey(*key) for key in keys.items()),
            seconds={"merge": 1.0},
        )
    return d


def test_the_heaviest_keys_and_partitions_are_named():
    (stage,) = skewed().drain().stages
    assert stage.heavy_keys == (("the", 90, 2), ("and", 7, 0), ("of", 5, 2))
    assert stage.partition_records == (7, 0, 95)
    assert stage.heavy_partitions == ((2, 95), (0, 7))
    assert (stage.map_seconds, stage.reduce_seconds) == ({"read": 1.5}, {"merge": 3.0})


def test_progress_counts_running_attempts_in_part():
    d = Driver(a=1).start(maps=4, reducers=2)
    d.finish("m0")
    d.progress("m1", 0.5)
    (stage,) = d.status.stages
    assert (stage.phase, stage.maps, stage.reduces) == (
        "map",
        Progress(4, 1, 1, 0.375),
        Progress(2),
    )
    assert stage.counters["user"] == {"map": 1}


def test_an_attempt_leaves_a_record():
    d = Driver(a=1)
    d.starts_attempts = False
    d.start(splits("a"), reducers=1)
    d.wait(1)
    d.send(events.AttemptStarted(d.id("m0"), "map-3"))
    d.send(events.AttemptProgressed(d.id("m0"), 0.5, "halfway", peak_memory=9))
    d.wait(2)
    d.finish("m0", seconds={"map": 2.0})
    assert d.record("m0") == AttemptRecord(
        id=d.id("m0"),
        label="in/0.txt",
        node="a",
        slot="map-3",
        locality=Locality.NODE,
        speculative=False,
        launch_time=0,
        start_time=1,
        end_time=3,
        ending=Ending.SUCCEEDED,
        message="halfway",
        fraction=1,
        seconds={"map": 2.0},
        peak_memory=9,
    )


@pytest.mark.parametrize("codec", [json, msgpack])
def test_everything_shown_or_journalled_survives_storage(codec):
    d = skewed()
    for value in (d.status, d.sent("SaveCheckpoint")[-1].checkpoint, *d.scheduler.attempts("job")):
        again = from_plain(type(value), codec.loads(codec.dumps(to_plain(value))))
        assert repr(again) == repr(value)


@pytest.mark.parametrize(
    "result", [StagePlan((MapPlan(b"", 12.5),), 1), StagePlan(None, 1), "no plan"]
)
def test_an_exception_in_one_jobs_step_fails_that_job_alone(result):
    d = Driver(a=2).start(maps=3, reducers=1)
    d.submit("other")
    d.finish("m0")
    d.send(events.AttemptSucceeded(d.id("other:plan"), result))
    assert "other:abort" in d.running
    d.finish("other:abort")
    assert "could not go on" in d.scheduler.status("other").error
    assert d.drain().state == "succeeded"


def test_a_job_that_the_runtime_gives_up_is_cleaned_up_however_often_that_is_said():
    d = Driver(a=2).start(maps=3, reducers=1)
    d.finish("m0")
    for error in ("first", "second"):
        d.send(events.JobBroke("job", error))
    assert d.running == ["abort"]
    status = d.drain()
    assert (status.state, status.error) == ("failed", "first")


def test_a_job_may_have_only_so_many_counters():
    d = Driver(a=1).start(maps=20, reducers=1)
    for task in range(10):
        d.finish(f"m{task}", counters={"user": {f"{task}-{n}": 1 for n in range(10_000)}})
    assert d.running == ["m10"]
    d.finish("m10")
    assert "more than 100,000 counters" in d.drain().error
