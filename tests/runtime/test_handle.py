"""What a driver sees of a job, under both runners."""

import asyncio
import os
import subprocess
import sys
import threading
import time

import pytest
from clusters import actors, in_tasktrackers, wait_until
from gates import is_running
from helpers import is_cleaned_up
from tallies import assert_right, tally, write_numbers

import rayreduce as rr


def test_a_handle_reports_progress_and_times_out(runner, numbers, output, gate):
    def in_reduce(task):
        task.set_status("at the gate")
        gate.wait()

    handle = tally(in_reduce=in_reduce).submit(numbers, output, runner=runner)
    gate.arrivals()
    status = handle.status()
    assert (status.id, status.state, status.stages[0].maps.done) == (handle.id, "running", 4)
    wait_until(lambda: "at the gate" in [attempt.message for attempt in handle.attempts()])
    with pytest.raises(TimeoutError):
        handle.result(timeout=0.01)
    gate.open()
    assert_right(handle.result())
    assert handle.done() and handle.status().state == "succeeded"
    assert all(attempt.peak_memory > 1e7 for attempt in handle.attempts())


def test_jobs_run_and_are_awaited_inside_an_event_loop(runner, numbers, tmp_path):
    async def main():
        handles = [tally().submit(numbers, tmp_path / name, runner=runner) for name in "ab"]
        return [
            tally().run(numbers, tmp_path / "c", runner=runner),
            *await asyncio.gather(*handles),
        ]

    for result in asyncio.run(main()):
        assert_right(result)


def test_a_cancelled_await_leaves_the_job_running(runner, numbers, output, gate):
    async def main():
        handle = tally(lambda _: gate.wait()).submit(numbers, output, runner=runner)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(handle, 0.01)
        gate.open()
        return await handle

    assert_right(asyncio.run(main()))


def test_cancel_ends_a_task_that_never_looks_up(runner, numbers, output, gate):
    handle = tally(in_reduce=lambda _: gate.wait()).submit(numbers, output, runner=runner)
    gate.arrivals()
    handle.cancel()
    with pytest.raises(rr.JobCancelled):
        handle.result()
    assert is_cleaned_up(output)


def test_prints_reach_stderr_and_the_attempts_log(runner, numbers, output, capsys):
    def in_map(task):
        print(f"map {task.partition} says é")
        print(f"map {task.partition} warns", file=sys.stderr)

    handle = tally(in_map).submit(numbers, output, runner=runner)
    handle.result()
    said = [f"map {task} says é\nmap {task} warns\n" for task in range(4)]
    assert sorted(handle.logs().values()) == said
    shown = capsys.readouterr()
    assert shown.out == ""
    assert sorted(shown.err.splitlines()) == sorted("".join(said).splitlines())


def test_prints_cannot_steer_the_terminal(runner, numbers, output, capsys):
    tally(lambda _: print("\x1b[2J")).run(numbers, output, runner=runner)
    assert capsys.readouterr().err.count(r"\x1b[2J") == 4


def test_a_counter_may_pass_64_bits(runner, numbers, output):
    result = tally(lambda _: rr.counter("a", "b").add(-(2**70))).run(numbers, output, runner=runner)
    assert result.counters["a"] == {"b": -(2**72)}


def test_an_inline_run_stays_on_the_calling_thread(numbers, output):
    caller = threading.get_ident()
    job = tally(lambda _: rr.counter("test", "here").add(threading.get_ident() == caller))
    assert job.run(numbers, output, runner="inline").counters["test"]["here"] == 4


def test_ctrl_c_in_an_inline_task_cleans_up(numbers, output):
    def in_reduce(task):
        if task.partition == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tally(in_reduce=in_reduce).run(numbers, output, runner="inline")
    assert is_cleaned_up(output)


def test_a_slot_logs_its_children_and_keeps_only_the_ends_of_a_flood(numbers, output, capsys):
    def in_map(task):
        if task.partition == 0:
            subprocess.run(["printf", r"first \033[2J\n"])
            os.write(1, b"flood\n" * 1_000_000)
            print("last")

    handle = tally(in_map).submit(numbers, output, runner="ray")
    handle.result()
    (log,) = handle.logs().values()
    assert log.startswith("first \x1b[2J\n") and log.endswith("last\n") and len(log) < 70_000
    assert capsys.readouterr().err.startswith(r"first \x1b[2J")


def test_a_slot_works_where_the_driver_does(numbers, tmp_path, monkeypatch):
    def in_map(_):
        import pyarrow

        seen = os.getcwd(), os.environ.get("FLAVOUR"), pyarrow.cpu_count()
        rr.counter("seen", repr(seen)).add(threading.current_thread() is threading.main_thread())

    for flavour in ("lime", None):
        monkeypatch.chdir(folder := write_numbers(tmp_path / str(flavour)))
        monkeypatch.setenv("FLAVOUR", flavour) if flavour else monkeypatch.delenv("FLAVOUR")
        result = tally(in_map).run(numbers, tmp_path / f"{flavour}.out", runner="ray")
        assert result.counters["seen"] == {repr((str(folder), flavour, 1)): 4}


def test_slots_are_kept_for_the_next_job_and_reduces_get_their_own(numbers, tmp_path):
    tally().run(numbers, tmp_path / "first", runner="ray")
    wait_until(lambda: actors("ReduceSlot"))
    starting = lambda it: sum(pool.starting for pool in it._slots.pools.values())  # noqa: E731
    wait_until(lambda: not any(in_tasktrackers(starting)))
    before = {actor["Pid"] for actor in actors("MapSlot", "ReduceSlot")}
    note = lambda _: rr.counter("pid", str(os.getpid())).add()  # noqa: E731
    result = tally(note).run(numbers, tmp_path / "second", runner="ray")
    assert set(map(int, result.counters["pid"])) <= before

    def a_reduce_slot_is_used():
        handle = tally().submit(numbers, tmp_path / "third", overwrite=True, runner="ray")
        handle.result()
        return any(attempt.slot.startswith("ReduceSlot") for attempt in handle.attempts())

    wait_until(a_reduce_slot_is_used)


def test_a_runtime_env_brings_variables_and_folders(numbers, output, tmp_path):
    (folder := tmp_path / "code").mkdir()
    (folder / "shipped_by_ray.py").write_text("ANSWER = 42")

    def in_map(_):
        rr.counter(os.environ["GROUP"], "answer").add(__import__("shipped_by_ray").ANSWER)

    job = tally(in_map, runtime_env={"env_vars": {"GROUP": "env"}, "working_dir": str(folder)})
    assert job.run(numbers, output).counters["env"] == {"answer": 4 * 42}


@pytest.mark.parametrize("runtime_env", [{"working_dir": "/no/such"}, {"env_vars": {"A": 1}}])
def test_a_bad_runtime_env_is_refused(numbers, output, runtime_env):
    with pytest.raises(rr.RayReduceError, match="runtime_env"):
        tally(runtime_env=runtime_env).run(numbers, output)
    assert is_cleaned_up(output)


def test_a_runtime_env_that_will_not_install_fails_the_job(numbers, output, tmp_path):
    with pytest.raises(rr.JobFailed, match="could not set up the job's runtime_env"):
        tally(runtime_env={"working_dir": f"file://{tmp_path}/none.zip"}).run(numbers, output)
    assert is_cleaned_up(output)


@pytest.mark.parametrize("runner", ["auto", "inline"])
def test_detaching_needs_a_cluster(runner, numbers, output):
    with pytest.raises(rr.RayReduceError, match="detached"):
        tally().submit(numbers, output, runner=runner, detach=True)


def test_a_cancelled_task_that_looks_up_keeps_its_slot(numbers, output, gate):
    def in_map(task):
        gate.wait()
        while True:
            task.set_status("busy")
            time.sleep(0.001)

    gate.open()
    handle = tally(in_map).submit(numbers, output, runner="ray")
    slot = gate.arrivals()[0].pid
    handle.cancel()
    assert handle.status().state == "cancelled" and is_running(slot)
