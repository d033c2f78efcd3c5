"""Twenty-five ways for a job to go wrong, each told to the scheduler by hand."""

import pytest

from rayreduce.scheduler import events
from rayreduce.scheduler.status import Ending
from rayreduce.spec.work import Cause

from .driver import Driver, splits


def reducing(**settings):
    """m0 and r0 on node a, m1 and r1 on node b. The maps are done and the reduces run."""
    d = Driver(a=1, b=1).start(splits("a", "b"), reducers=2, **settings)
    d.finish("m0", "m1")
    assert [d.node("r0"), d.node("r1")] == ["a", "b"]
    return d


def speculating(reducers=1, **settings):
    """m0 straggles on node a, and has a copy on node b."""
    d = Driver(a=1, b=1).start(splits("a", "b"), reducers, **settings)
    d.wait(1)
    d.finish("m1")
    d.wait(5)
    assert d.running == ["m0", "m0.1"]
    return d


# Lost map output


def test_01_only_the_maps_whose_output_vanished_run_again():
    d = Driver(a=3).start(maps=3, reducers=1)
    d.finish("m0", "m1", "m2")
    d.cannot_fetch("r0", "m1")
    assert d.running == ["m1.1"]
    d.finish("m1")
    assert d.launch("r0").inputs == (d.id("m0.0"), d.id("m1.1"), d.id("m2.0"))
    assert d.drain().counters["user"] == {"map": 3, "reduce": 1}


def test_02_output_outlives_its_slot_but_not_its_node():
    d = Driver(a=1, b=1).start(splits("a", "a", "b"), reducers=1)
    d.finish("m0")
    d.crash("m1")
    assert d.status.stages[0].maps.done == 1
    d.leave("a")
    assert d.status.stages[0].maps.done == 0
    assert d.drain().counters["user"]["map"] == 3


def test_02_output_can_be_lost_while_its_slot_lives():
    d = Driver(a=2).start(maps=2, reducers=1)
    d.finish("m0", "m1")
    d.cannot_fetch("r0", "m0")
    assert d.running == ["m0.1"]


def test_03_many_reports_of_one_loss_make_one_rerun_and_one_charge():
    d = Driver(a=30).start(maps=1, reducers=30)
    d.finish("m0")
    for partition in range(30):  # three times the budget for losses
        d.cannot_fetch(f"r{partition}", "m0.0")
    assert d.running == ["m0.1"]
    assert d.drain().state == "succeeded"


def test_04_a_fetch_failure_after_the_repair_leaves_the_new_output_standing():
    d = reducing()
    d.cannot_fetch("r0", "m0.0")
    d.finish("m0.1")
    d.cannot_fetch("r1", "m0.0")
    assert d.running == ["r0.1", "r1.1"]
    assert d.id("m0.1") in d.launch("r1").inputs


def test_05_corrupt_data_is_the_fault_of_its_source():
    d = reducing()
    d.finish("r0")
    d.cannot_fetch("r1", "m0", corrupt=True)
    assert d.node("m0.1") == "b"
    assert d.counter("failed_attempts") == 0


def test_05_a_node_whose_output_is_twice_out_of_reach_does_not_make_it_a_third_time():
    d = Driver(a=1, b=1).start(splits("a"), reducers=1)
    for _ in range(2):
        d.finish("m0")
        d.cannot_fetch("r0", "m0")
    assert [d.node(f"m0.{number}") for number in range(3)] == ["a", "a", "b"]


def test_05_a_full_disk_is_the_fault_of_the_reducer():
    d = reducing()
    d.finish("r1")
    d.fail("r0", cause=Cause.DISK_FULL)
    assert (d.running, d.node("r0")) == (["r0.1"], "b")
    assert d.counter("failed_attempts") == 1


def test_05_waiting_for_memory_is_the_fault_of_nobody():
    d = Driver(a=1).start(maps=1, reducers=1, task_timeout=2)
    for _ in range(10):
        d.wait(1)
        d.progress("m0")
    assert d.running == ["m0"]


def test_06_endless_loss_has_a_budget_of_its_own():
    d = Driver(a=1).start(maps=1, reducers=1, max_attempts=1)
    for _ in range(10):
        d.finish("m0")
        d.cannot_fetch("r0", "m0")
    assert "Map task 0 (in/0.txt) was lost 10 times" in d.drain().error


# Mappers that are not deterministic


def test_07_different_output_sends_back_the_reduces_that_read_the_old():
    d = Driver(a=3).start(maps=1, reducers=3)
    d.finish("m0", checksum=1, counters={"user": {"draw": 1}})
    d.finish("r0")
    d.cannot_fetch("r2", "m0")
    d.finish("m0", checksum=2, counters={"user": {"draw": 2}})
    assert d.running == ["r0.1", "r1.1", "r2.1"]
    assert d.record("r0.0").ending is d.record("r1.0").ending is Ending.ROLLED_BACK
    assert d.drain().counters["user"] == {"draw": 2, "reduce": 3}
    assert d.launch("commit").files == ("r0.1", "r1.1", "r2.1")


def test_07_the_same_output_sends_nobody_back():
    d = reducing()
    d.finish("r0")
    d.cannot_fetch("r1", "m0")
    d.finish("m0")
    assert d.running == ["r1.1"]


def test_08_a_loss_in_the_next_stage_never_reaches_back_past_a_commit():
    d = reducing(stages=2)
    late_report = events.FetchFailed(d.id("r0"), (d.id("m0"),))
    d.finish("r0", "r1")
    d.finish("commit")
    d.plan(splits("a", "b"), reducers=2)
    d.finish("m0", "m1", checksum=1)
    d.finish("r1")
    since = len(d.sent("Launch"))
    d.send(late_report)
    d.leave("a")
    d.finish("m0", checksum=2)
    status = d.drain()
    assert {launch.attempt.stage for launch in d.sent("Launch")[since:]} == {1}
    assert d.launch("commit").files == ("r0.1", "r1.1")
    assert status.counters["user"] == {"map": 4, "reduce": 4}


def test_09_a_success_from_before_the_rollback_is_discarded():
    d = reducing()
    d.obeys_kills = False
    d.cannot_fetch("r0", "m0")
    d.finish("m0", checksum=2)
    d.finish("r1.0")
    assert d.status.stages[0].reduces.done == 0
    d.drain()
    assert d.launch("commit").files == ("r0.1", "r1.1")


# Zombies and duplicates


def test_10_a_success_from_a_slot_declared_dead_is_ignored():
    d = Driver(a=1, b=1).start(splits("a"), reducers=1)
    d.leave("a")
    d.finish("m0.0")
    assert d.running == ["m0.1"]
    assert not d.held


def test_11_old_and_new_attempts_finishing_in_turn_start_nothing_early():
    d = Driver(a=2, b=2).start(splits("a", "a"), reducers=1)
    d.leave("a")
    d.finish("m0.1", "m1.0", "m0.0")
    assert d.running == ["m1.1"]
    d.finish("m1.1")
    assert d.launch("r0").inputs == (d.id("m0.1"), d.id("m1.1"))


def test_12_a_task_that_succeeds_twice_counts_once():
    d = speculating()
    d.obeys_kills = False
    d.finish("m0.1", "m0.0", "m0.1")
    assert d.held == {d.id("m0.1"), d.id("m1")}
    assert sum(node.running for node in d.scheduler.nodes()) == 1
    assert d.drain().counters["user"]["map"] == 2


# Speculation


def test_13_a_straggler_is_copied_elsewhere_and_the_job_ends_without_it():
    d = speculating(reducers=0)
    assert d.node("m0.1") == "b"
    assert d.record("m0.1").speculative
    d.finish("m0.1")
    assert d.record("m0.0").ending is Ending.SUPERSEDED
    assert d.drain().counters["job"]["speculative_attempts"] == 1


def test_13_a_straggler_that_cannot_even_be_killed_is_written_off():
    d = speculating(reducers=0)
    d.obeys_kills = False
    d.finish("m0.1")
    assert d.running == []
    d.wait(5)
    assert d.running == ["commit"]


@pytest.mark.parametrize("copy", ["m0.0", "m0.1"])
@pytest.mark.parametrize("mishap", [Driver.fail, lambda d, copy: d.leave(d.node(copy))])
def test_14_when_one_copy_dies_the_other_finishes(copy, mishap):
    d = speculating(reducers=0, max_attempts=1)
    mishap(d, copy)
    assert len(d.running) == 1
    assert d.drain().state == "succeeded"


# Commit


def test_15_of_two_attempts_only_one_is_committed():
    d = speculating(reducers=0)
    d.obeys_kills = False
    d.finish("m0.1", "m0.0")
    assert [launch.files for launch in d.sent("Launch") if launch.files] == [("m0.1", "m1.0")]


def test_16_a_retry_replaces_what_a_dead_attempt_wrote():
    d = reducing()
    d.crash("r0")
    d.drain()
    assert d.launch("commit").files == ("r0.1", "r1.0")


def test_17_nothing_of_an_attempt_written_off_reaches_the_output():
    d = Driver(a=1).start(maps=1, reducers=0, task_timeout=2)
    d.obeys_kills = False
    d.wait(8)
    d.finish("m0.0")
    assert d.drain().counters["user"] == {"map": 1}
    assert d.launch("commit").files == ("m0.1",)


def test_18_a_cut_commit_is_taken_up_with_the_same_files():
    d = reducing(max_attempts=1)
    d.finish("r0", "r1")
    d.crash("commit")
    d.leave(d.node("commit"))
    after = d.restart(c=1)
    assert {one.launch("commit").files for one in (d, after)} == {("r0.0", "r1.0")}
    assert after.drain().counters["user"] == {"map": 2, "reduce": 2}


@pytest.mark.parametrize(("published", "state"), [(True, "succeeded"), (False, "failed")])
def test_18_after_a_commit_that_keeps_failing_the_state_tells_what_is_there(published, state):
    d = Driver(a=1).start(maps=0, reducers=0)
    for _ in range(4):
        d.fail("commit")
    d.send(events.AttemptSucceeded(d.id("abort"), published))
    assert (d.status.state, d.status.error is None) == (state, published)


# Retries and liveness


def test_19_a_task_that_always_fails_stops_at_the_limit_with_its_cause():
    d = Driver(a=1).start(maps=1, reducers=1, max_attempts=3)
    for _ in range(3):
        d.fail("m0", "ZeroDivisionError")
    assert d.drain().error == "Map task 0 (in/0.txt) failed after 3 attempts: ZeroDivisionError"


def test_19_a_hopeless_error_stops_the_job_at_once():
    d = reducing()
    d.fail("r1", "A list cannot be a key.", Cause.HOPELESS)
    assert d.running == ["abort"]
    assert d.drain().error == "Reduce task 1 failed: A list cannot be a key."


def test_20_what_is_not_the_fault_of_a_task_spends_no_retry():
    d = reducing(max_attempts=1)
    d.send(events.AttemptStopped(d.id("r0"), "its slot was preempted"))
    d.cannot_fetch("r0", "m0")
    d.leave("b")
    status = d.drain()
    assert (status.state, status.counters["job"]["failed_attempts"]) == ("succeeded", 0)


def test_21_a_node_that_keeps_failing_is_left_out_unless_it_is_the_last():
    d = Driver(bad=1, good=1).start(maps=9, reducers=0)
    for _ in range(3):
        (attempt,) = [id for id, launch in d.live.items() if launch.node == "bad"]
        d.fail(f"m{attempt.task}")
    assert [launch.node for launch in d.live.values()] == ["good"]
    d.leave("good")
    assert [launch.node for launch in d.live.values()] == ["bad"]
    assert d.drain().state == "succeeded"


def test_21_a_wait_for_locality_expires():
    d = Driver(a=1, b=1).start(splits("a", "a"), reducers=0)
    d.wait(2.5)
    assert d.running == ["m0"]
    d.wait(0.5)
    assert d.node("m1") == "b"


def test_22_a_silent_attempt_times_out():
    d = Driver(a=1).start(maps=1, reducers=0, task_timeout=10, max_attempts=2)
    d.wait(10)
    assert d.running == ["m0"]
    d.wait(0.5)
    assert (d.running, d.record("m0.0").ending) == (["m0.1"], Ending.TIMED_OUT)
    d.wait(11)
    assert "raise task_timeout (now 10)" in d.drain().error


def test_22_an_attempt_that_never_starts_times_out_but_a_slot_has_time_to_start():
    d = Driver(a=1)
    d.starts_attempts = False
    d.start(maps=1, reducers=0, task_timeout=1)
    d.wait(60)
    assert d.running == ["m0"]
    d.wait(1)
    assert (d.running, d.record("m0.0").ending) == (["m0.1"], Ending.NEVER_STARTED)


def test_23_one_reduce_gives_way_to_the_map_that_it_waits_for():
    d = Driver(a=2, b=1).start(splits("a", "b"), reducers=3, max_attempts=1)
    d.finish("m0", "m1")
    d.progress("r1", 0.5)
    d.leave("b")
    assert d.running == ["r0", "r1"]
    d.wait(20)
    assert (d.running, d.record("r0").ending) == (["m1.1", "r1"], Ending.PREEMPTED)
    assert d.drain().state == "succeeded"


# The job's life


@pytest.mark.parametrize("steps", range(7))
@pytest.mark.parametrize("state", ["cancelled", "failed"])
def test_24_a_job_stopped_in_any_phase_leaves_nothing(steps, state):
    d = Driver(a=2)
    d.submit(stages=2)
    if steps:
        d.plan(maps=2, reducers=2)
        for name in ["m0", "m1", "r0", "r1", "commit"][: steps - 1]:
            d.finish(name)
    d.obeys_kills = False
    if state == "failed":
        d.fail(d.running[0], cause=Cause.HOPELESS)
    d.cancel()
    for kill in d.sent("Kill"):
        assert d.running == []
        d.send(events.AttemptStopped(kill.attempt))
    assert (d.running, d.status.state) == (["abort"], "running")
    assert d.drain().state == state


def test_25_a_restarted_tracker_keeps_completed_stages_and_their_counters():
    d = reducing(stages=2)
    d.finish("r0", "r1")
    d.finish("commit")
    d.plan(maps=3, reducers=1)
    d.finish("m0")
    after = d.restart(a=2)
    assert after.status.stages[0] == d.status.stages[0]
    assert after.running == ["m0", "m1"] and after.id("m0").stage == 1
    assert after.drain().counters["user"] == {"map": 5, "reduce": 3}


def test_25_a_restarted_tracker_runs_no_map_whose_output_is_still_held():
    d = Driver(a=1, b=1).start(maps=3, reducers=1)
    d.fail("m1")
    d.finish("m0")
    d.finish("m1", "m2")
    held = [d.output("m1.0"), d.output("m1.1"), d.output("m2"), d.output("m0")._replace(node="x")]
    after = d.restart(held, a=1, b=1)
    assert after.running == ["m0"]
    assert after.held == {d.id("m1.1"), d.id("m2")}
    after.finish("m0")
    after.send(events.FetchFailed(after.id("r0"), (d.id("m1.1"),)))
    assert after.running == ["m1.2"]
    assert after.drain().counters["user"] == {"map": 3, "reduce": 1}


def test_all_output_of_a_node_that_a_reduce_cannot_reach_is_made_elsewhere():
    d = Driver(a=2, b=2).start(splits("a", "a", "b"), reducers=1)
    d.finish("m0", "m1", "m2")
    d.send(events.FetchFailed(d.id("r0"), (d.id("m0"),), unreachable=True))
    assert {name: d.node(name) for name in d.running} == {"m0.1": "b", "m1.1": "b"}


def test_25_a_commit_is_journalled_first_so_a_replaced_tracker_never_gets_to_it():
    d = reducing()
    d.finish("r0", "r1")
    journal, launch = d.log[-2:]
    assert journal.checkpoint.committing == launch.files == ("r0.0", "r1.0")


def test_25_a_restarted_tracker_finishes_an_abort():
    d = reducing()
    d.cancel()
    after = d.restart(a=1)
    assert after.running == ["abort"]
    assert after.drain().state == "cancelled"
