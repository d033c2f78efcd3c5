"""All that an attempt prints is in its log, and nothing else is."""

import logging
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from gates import Gate
from helpers import write

import rayreduce as rr
from rayreduce.history import writer
from rayreduce.history.archive import Archive
from rayreduce.history.entries import Summary
from rayreduce.history.secrets import Redactor
from rayreduce.runtime.record import shorten
from rayreduce.runtime.slot import capture

RUNNERS = ["inline", pytest.param("ray", marks=pytest.mark.long)]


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
    assert {line.split()[0] for line in capfd.readouterr().out.splitlines()} == {"driver"}


def test_nothing_stays_replaced(submit):
    def parts():
        return sys.stdout, os.system, subprocess.Popen.__init__, logging.Handler.handle

    before = parts()
    submit(lambda: talk("a")).result()
    assert parts() == before


@pytest.mark.long
def test_a_burst_is_whole(submit, runner, capsys):
    burst = "".join(f"{n:07} {'é' * 92}\n" for n in range(15_000))
    assert log_of(submit(lambda: print(burst, end=""), runner)) == burst
    assert capsys.readouterr().err == burst


@pytest.mark.long
def test_a_burst_before_a_crash_is_whole(submit):
    burst = "".join(f"{n:099}\n" for n in range(5000))
    handle = submit(lambda: (print(burst, end="", flush=True), os._exit(1)), "ray")
    with pytest.raises(rr.JobFailed):
        handle.result()
    assert "".join(rr.Client().logs(handle.id).values()) == burst


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_shell_that_opens_stderr_anew(submit, runner):
    handle = submit(lambda: os.system("echo one > /dev/stderr; echo two"), runner)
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
