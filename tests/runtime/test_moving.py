"""`runner="auto"` begins a job in the driver, and moves it to Ray when it is not tiny."""

import os
import signal
import subprocess
import sys
import time

import pytest
from clusters import wait_until
from drivers import passes, started
from helpers import contents, is_cleaned_up, write_lines

import rayreduce as rr
from rayreduce import session
from rayreduce.errors import RayReduceError


@pytest.fixture
def source(tmp_path):
    return write_lines(tmp_path / "source", range(50))


def many_batches(_, line):
    rr.counter("first", str(os.getpid())).add()
    if line == "0":
        print("first stage")
        time.sleep(0.3)  # so that the profile cannot miss it
    for number in range(2000):
        yield int(line), f"{number:099}"


def pipeline(hook=tuple):
    """Its second stage reads 10 MB."""

    def second(key, _):
        hook()
        rr.counter("second", str(os.getpid())).add()
        yield key, 1

    return rr.Pipeline(rr.Job(many_batches), rr.Job(second, rr.Sum()))


def test_a_pipeline_moves_at_its_first_large_stage(source, output, tmp_path):
    known = {job.id for job in rr.Client().jobs()}
    handle = pipeline().submit(source, output, profile=True)
    result = handle.result()
    assert sorted(result.records()) == sorted((str(key), "2000") for key in range(50))
    assert result.counters["first"] == {str(os.getpid()): 50}
    assert str(os.getpid()) not in result.counters["second"]
    assert sum(result.counters["second"].values()) == 100_000
    assert {"many_batches", "second"} <= {
        line.function.split(".")[-1] for line in result.status.profile
    }

    (recorded,) = (job for job in rr.Client().jobs() if job.id not in known)
    assert (recorded.id, recorded.state) == (handle.id, "succeeded")
    assert recorded.counters == result.counters == handle.status().counters
    history = rr.Client().history(handle.id)
    for attempts, logs in [(handle.attempts(), handle.logs()), (history.attempts, history.logs)]:
        assert [a.ending for a in attempts if a.node == "inline"] == ["succeeded"] * 5
        assert all(a.end_time for a in attempts) and attempts[-1].node != "inline"
        assert list(logs.values()) == ["first stage\n"]

    inline = pipeline().run(source, tmp_path / "inline", runner="inline")
    assert list(inline.counters["second"]) == [str(os.getpid())]
    assert contents(tmp_path / "inline") == contents(output)


@pytest.mark.parametrize(("reducers", "moves"), [(None, True), (1, False)])
def test_a_map_that_expands_its_input_moves(source, output, reducers, moves):
    def mapper(_, line):
        rr.counter("mapped", str(os.getpid())).add()
        yield line, os.urandom(1_000_000)

    def reducer(key, values):
        yield key, sum(map(len, values))

    result = rr.Job(mapper, reducer, reducers=reducers).run(source, output)
    assert sorted(result.records()) == sorted((str(key), "1000000") for key in range(50))
    ((process, mapped),) = result.counters["mapped"].items()
    assert mapped == 50 and (process != str(os.getpid())) == moves


@pytest.mark.parametrize("when", ["as Ray starts", "on Ray"])
def test_a_job_can_be_cancelled_across_the_move(source, output, gate, monkeypatch, when):
    def connect(address, real=session.connect):
        if when == "as Ray starts":
            wait_until(lambda: handles)  # this is another thread
            (gate.folder / "0-0-0").touch()
            handles[0].status()
            handles[0]._job.cancel()
        return real(address)

    handles = []
    monkeypatch.setattr(session, "connect", connect)
    handles.append(pipeline(gate.wait).submit(source, output))
    gate.arrivals()
    assert rr.Client().status(handles[0].id).state == "running" or when != "on Ray"
    if when == "on Ray":
        handles[0].cancel()
    with pytest.raises(rr.JobCancelled):
        handles[0].result()
    assert is_cleaned_up(output) and rr.Client().status(handles[0].id).state == "cancelled"


def test_a_job_whose_ray_will_not_start_fails_cleanly(source, output, monkeypatch):
    def connect(_):
        raise RayReduceError("No room.")

    monkeypatch.setattr(session, "connect", connect)
    with pytest.raises(rr.JobFailed, match=r"too large.*No room"):
        pipeline().run(source, output)
    assert is_cleaned_up(output) and "No room" in rr.Client().status("last").error


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.long
def test_a_signal_reaches_a_job_that_has_moved(numbers, output, gate, number):
    script = """
    expand = rr.Job(lambda _, line: [(n, f"{line}{n:099}") for n in range(2000)])
    wait = rr.Job(lambda *_, gate=gate: gate.wait())
    rr.Pipeline(expand, wait).run(numbers / "0000.txt", output)
    """
    with started(script, numbers, output, gate) as process:
        assert gate.arrivals()[0].pid != process.pid
        process.send_signal(number)
        _, errors = process.communicate()
    assert process.returncode and is_cleaned_up(output) and "JobCancelled" not in errors


@pytest.mark.parametrize(
    "settings", ["", "reducers=2", "split_size=400"], ids=["tiny", "reducers", "maps"]
)
@pytest.mark.long
def test_the_input_is_found_once(numbers, output, gate, settings):
    script = f"""
    class Counted(rr.TextInput):
        def find(self, location, notes=gate.folder / "notes"):
            with open(notes, "a") as file:
                file.write("found ")
            return super().find(location)
    rr.Job(input_format=Counted(), {settings}).run(numbers, output)
    assert (gate.folder / "notes").read_text() == "found "
    """
    passes(script, numbers, output, gate)


@pytest.mark.parametrize("runner", ["auto", "ray"])
def test_a_missing_input_is_refused_before_ray_starts(numbers, output, gate, runner):
    script = f"""
    with pytest.raises(rr.RayReduceError, match="matches nothing"):
        rr.Job().submit(numbers / "missing", output, runner="{runner}")
    assert "ray" not in sys.modules
    """
    passes(script, numbers, output, gate)


def test_a_job_that_moves_is_planned_once(tmp_path, output):
    class Counted(rr.NLineInput):
        def cut(self, whole, size):
            with open(tmp_path / "cuts", "a") as file:
                file.write("x")
            return super().cut(whole, size)

    (tmp_path / "in").write_text("a\nb\nc\n")
    job = rr.Job(lambda *_: [(os.getpid(), 1)], rr.Sum(), input_format=Counted(1))
    counts = dict(job.run(tmp_path / "in", output).records())
    assert str(os.getpid()) not in counts and sum(map(int, counts.values())) == 3
    assert (tmp_path / "cuts").read_text() == "x"


def test_ray_starts_only_after_the_driver_s_settings_are_restored(source, output):
    script = """if True:
        import sys, threading, rayreduce as rr
        from rayreduce import session
        from rayreduce.runtime.baseline import Baseline

        connecting, restore, waits = threading.Event(), Baseline.restore, []

        def connect(address):
            connecting.set()
            raise rr.RayReduceError("There is no Ray.")

        def late_restore(self):
            waits.append(connecting.wait(0.2))  # it times out unless the move began too soon
            restore(self)

        session.connect, Baseline.restore = connect, late_restore
        try:
            rr.Job().run([rr.Input(path, rr.TextInput()) for path in sys.argv[1:3]], sys.argv[3])
        except rr.RayReduceError:
            print(waits, connecting.is_set())
    """
    command = [
        sys.executable,
        "-c",
        script,
        source,
        write_lines(source.with_name("b"), [1]),
        output,
    ]
    assert subprocess.check_output(command, text=True) == "[False] True\n"


@pytest.mark.parametrize("first", ["ray", "job"])
def test_an_inline_job_does_not_undo_what_another_thread_s_start_of_ray_changes(first):
    script = """if True:
        import os, sys, threading, rayreduce as rr
        from rayreduce import local_ray, session
        from rayreduce.runtime.inline.runner import InlineJob

        has_begun, job_runs, has_imported, job_has_ended = (threading.Event() for _ in range(4))
        mover = threading.Thread(target=session.connect, daemon=True)  # it runs no user's code
        run_next = InlineJob._run_next

        def start():
            os.environ["DURING_START"] = "1"
            has_begun.set()
            job_runs.wait(0.1)  # it times out if the job waits for the start
            sys.path.append("vendored")
            has_imported.set()
            job_has_ended.wait(0.1)  # likewise
            del os.environ["DURING_START"]
            raise rr.RayReduceError("There is no Ray.")

        def gated(self, log):
            job_runs.set()
            if mover.ident is None:
                mover.start()
            has_imported.wait()
            return run_next(self, log)

        # Without a source file, `start` does not count as the user's code either.
        local_ray.start = type(start)(start.__code__, globals() | {"__name__": "library"})
        InlineJob._run_next = gated
        if sys.argv[1] == "ray":
            mover.start()
            has_begun.wait()
        rr.Job().apply([(1, 2)])
        job_has_ended.set()
        mover.join()
        print("vendored" in sys.path, "DURING_START" in os.environ)
    """
    assert subprocess.check_output([sys.executable, "-c", script, first]) == b"True False\n"
