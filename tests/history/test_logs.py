"""All that an attempt prints is in its log, and nothing else is."""

import gc
import io
import logging
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout

import pytest
from clusters import wait_until
from gates import Gate
from helpers import write

import rayreduce as rr
from rayreduce.history import writer
from rayreduce.history.archive import Archive
from rayreduce.history.entries import Summary
from rayreduce.history.secrets import Redactor
from rayreduce.runtime.record import ATTEMPT_LOG_LIMIT, shorten
from rayreduce.runtime.slot import capture

RUNNERS = ["inline", pytest.param("ray", marks=pytest.mark.long)]


@pytest.fixture(autouse=True)
def no_finalizers():
    """What another test's garbage logs as it is freed would count as the running task's."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def submit(tmp_path):
    write(tmp_path / "in", "x\n")

    def submit(work, runner="inline", output="out"):
        def mapper(*_):
            work()

        job = rr.Job(mapper, max_attempts=1)
        return job.submit(tmp_path / "in", tmp_path / output, runner=runner)

    return submit


def log_of(handle):
    return "".join(rr.Client().logs(handle.result().id).values())


def talk(name):
    """A line in each of the ways there are."""
    print(name, "print")
    logging.getLogger("talk").warning("%s logging", name)
    sys.stdout.buffer.write(f"{name} bytes\n".encode())
    sys.stdout.flush()
    thread = threading.Thread(target=print, args=[name, "thread"])
    thread.start()
    thread.join()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(print, name, "pool").result()
    assert os.system(f"echo {name} system; exit 3") == 3 << 8
    subprocess.run(f"echo {name} subprocess >&2", shell=True)
    subprocess.run(["echo", name, "given"], stdout=sys.stderr)
    assert subprocess.check_output(["echo", "piped"]) == b"piped\n"


WAYS = ["print", "logging", "bytes", "thread", "pool", "system", "subprocess", "given"]


def said(log):
    return [" ".join(line.split()[-2:]) for line in log.splitlines()]


@pytest.mark.parametrize("runner", RUNNERS)
def test_every_way_to_print_is_kept_once_and_in_order(submit, runner):
    assert said(log_of(submit(lambda: talk("a"), runner))) == [f"a {way}" for way in WAYS]


def test_the_drivers_handlers_still_get_what_a_task_logs(submit, tmp_path):
    logger, handler = logging.getLogger("kept"), logging.FileHandler(tmp_path / "log")
    handler.setFormatter(logging.Formatter("<%(message)s>"))
    handler.addFilter(lambda record: record.msg != "filtered")
    logger.addHandler(handler)
    logger.propagate = False
    try:
        log = log_of(
            submit(lambda: [logging.getLogger("kept").warning(e) for e in ("filtered", "hello")])
        )
    finally:
        logger.removeHandler(handler)
        handler.close()
    assert log == (tmp_path / "log").read_text() == "<hello>\n"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.long)])
def test_multiprocessing_is_kept(submit, method):
    def work():
        child = multiprocessing.get_context(method).Process(target=print, args=["from a child"])
        child.start()
        child.join()

    assert log_of(submit(work)) == "from a child\n"


def test_two_inline_jobs_and_their_driver_stay_apart(submit, tmp_path, capfd, monkeypatch):
    turns = {name: Gate(tmp_path / name) for name in "ab"}
    pool = ThreadPoolExecutor(1)
    monkeypatch.setattr(os, "shared_pool", pool, raising=False)  # as a library may have one

    def work(name):
        turns[name].wait()
        talk(name)
        os.shared_pool.submit(print, name, "shared").result()

    handles = {name: submit(lambda name=name: work(name), output=f"out-{name}") for name in "ab"}
    try:
        for gate in turns.values():
            gate.arrivals()
        talk("driver")
        turns["a"].open()
        handles["a"].result()
        pool.submit(print, "driver", "shared").result()
    finally:
        for gate in turns.values():
            gate.open()
    for name, handle in handles.items():
        assert said(log_of(handle)) == [f"{name} {way}" for way in (*WAYS, "shared")]
    pool.shutdown()
    assert {"a", "b", "driver"} & set(capfd.readouterr().out.split()) == {"driver"}


def test_a_child_writes_to_the_file_that_a_task_has_made_its_stdout(submit, tmp_path):
    def work():
        with open(tmp_path / "by name", "w") as file, redirect_stdout(file):
            subprocess.run(["echo", "one"], stdout=file)
        saved = os.dup(1)
        try:
            with open(tmp_path / "by number", "w") as file:
                os.dup2(file.fileno(), 1)
            os.system("echo two; echo three >&2")
        finally:
            os.dup2(saved, 1)
            os.close(saved)

    assert log_of(submit(work)) == "three\n"
    assert (tmp_path / "by name").read_text() == "one\n"
    assert (tmp_path / "by number").read_text() == "two\n"


@pytest.mark.long
def test_a_task_may_hand_os_system_to_another_process(submit):
    def work():
        child = multiprocessing.get_context("spawn").Process(target=os.system, args=["echo one"])
        child.start()
        child.join()

    assert log_of(submit(work)) == "one\n"


def replaced():
    parts = type(sys.stdout), os.system, subprocess.Popen.__init__, logging.Handler.handle
    return [part for part in parts if part.__module__.startswith("rayreduce")]


def test_nothing_stays_replaced(submit):
    assert log_of(submit(lambda: print(len(replaced())))) == "4\n"
    assert not replaced()


def test_a_cancelled_task_that_never_stops_keeps_nothing_replaced(submit, tmp_path, monkeypatch):
    monkeypatch.setattr("rayreduce.runtime.inline.runner._GRACE", 0)
    gate = Gate(tmp_path / "gate")
    stuck = submit(gate.wait, output="stuck")
    try:
        gate.arrivals()
        stuck.cancel()
        assert not replaced()
        with redirect_stdout(io.StringIO()):
            assert log_of(submit(lambda: print("one"))) == "one\n"
    finally:
        gate.open()


@pytest.mark.long
def test_a_burst_is_whole(submit, runner, capsys):
    burst = "".join(f"{n:07} {'é' * 92}\n" for n in range(15_000))
    assert log_of(submit(lambda: print(burst, end=""), runner)) == burst
    assert capsys.readouterr().err.count("é") == burst.count("é")  # among the driver's own lines


@pytest.mark.long
def test_a_burst_before_a_crash_is_whole(submit, tmp_path):
    """The slot is stopped first, so that no heartbeat dies with a part of the burst in hand."""
    burst = "".join(f"{n:099}\n" for n in range(5000))
    script = f"kill -STOP $PPID; cat {write(tmp_path / 'burst', burst)}; kill -KILL $PPID"
    handle = submit(lambda: os.system(script), "ray")
    with pytest.raises(rr.JobFailed):
        handle.result()
    assert "".join(rr.Client().logs(handle.id).values()) == burst


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_shell_that_opens_stderr_anew(submit, runner, tmp_path):
    gate = Gate(tmp_path / "gate")

    def work():
        os.system("echo one > /dev/stderr")
        gate.wait()
        os.system("echo two")

    handle = submit(work, runner)
    try:
        gate.arrivals()
        wait_until(handle.logs)
    finally:
        gate.open()
    assert log_of(handle) == "one\ntwo\n"


def test_past_the_limit_a_slot_sends_whole_lines_from_both_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(capture, "WHOLE_LOG", 1000)
    lines = [f"{n:07} {'é' * 92}" for n in range(20_000)]
    size = (tmp_path / "printed").write_bytes("\n".join(lines).encode())
    with open(tmp_path / "printed", "rb") as file:
        first, gap, last = capture._Reader(file.fileno()).read(0, size).partition(f"\n{writer.GAP}")
    first, last = first.splitlines(), last.splitlines()
    assert gap and first == lines[: len(first)] and last == lines[-len(last) :]


@pytest.mark.parametrize("between", ["\n", " "])
def test_shortening_never_leaves_half_a_secret(between):
    for limit in range(100, 130):
        log = ""
        for _ in range(50):
            log = shorten(f"{log}tok-0123456789{between}", limit)
        first, last = log.split(writer.GAP)
        assert len(log) <= limit
        assert set(first.split()) == set(last.split()) == {"tok-0123456789"}


def test_a_secret_printed_in_two_pieces_of_an_endless_line_is_masked(submit):
    handle = submit(lambda: None)
    status, attempt = handle.result().status, handle.attempts()[0].id
    history = writer.Writer(Archive.here(), handle.id, Redactor(["tok-0123456789"]))
    history.open()
    history.printed(attempt, "word " * 300_000 + "tok-0123")
    history.printed(attempt, "456789")
    history.save(Summary(status, 0), [])
    assert log_of(handle)[-13:] == "word word ***"


def test_past_the_limit_only_what_may_be_kept_is_searched_for_secrets(submit, monkeypatch):
    monkeypatch.setattr(writer, "WHOLE_LOG", 0)
    handle, searched = submit(lambda: None), []

    class Counting(Redactor):
        def __call__(self, text):
            searched.append(len(text))
            return super().__call__(text)

    status, attempt = handle.result().status, handle.attempts()[0].id
    history = writer.Writer(Archive.here(), handle.id, Counting(["s3cret-" * 10]))
    history.open()
    history.printed(attempt, f"{'s3cret-' * 10}\n" * 100_000)
    history.save(Summary(status, 0), [])
    first, last = log_of(handle).split(writer.GAP)
    assert (first, set(last.split())) == ("\n", {"***"})
    assert sum(searched) < 100_000


def test_a_handles_log_has_both_ends_of_many_small_writes(submit):
    handle = submit(lambda: [print(f"{n:019}") for n in range(5000)])
    handle.result()
    (log,) = handle.logs().values()
    first, last = (list(map(int, part.split())) for part in log.split(writer.GAP))
    assert first == list(range(len(first))) and last == list(range(5000 - len(last), 5000))
    assert ATTEMPT_LOG_LIMIT - 100 < len(log) <= ATTEMPT_LOG_LIMIT
