"""Commands that fail, flood, stop early or outstay their attempt, and `rr.Command`."""

import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from clusters import wait_until

import rayreduce as rr

MANY_LINES = b"".join(b"%07d\t%s\n" % (n, b"x" * 90) for n in range(250_000))  # past every buffer
ONE_MAP = {"mapreduce_job_maps": 1}


def script(name, content):
    Path(name).write_bytes(content)
    return name


def test_a_failure_names_the_command_status_input_and_stderr(stream, folder):
    mapper = "sh -c 'seq 100 >&2; echo attempt $mapred_task_id >&2; exit 3'"
    error = stream(b"a\n", "-mapper", mapper, status=1, mapred_map_max_attempts=2).stderr
    report = error.rpartition("Error: ")[2]
    assert f"`{mapper}` failed with exit status 3 on {folder}/in.txt" in report
    assert "    100\n" in report
    assert "    50\n" not in report
    assert "_m_000000_1\n" in report
    assert "Traceback" not in error
    assert not list(folder.glob("out/*"))


def test_a_signal_is_named(stream):
    error = stream(b"a\n", "-reducer", "sh -c 'kill -9 $$'", status=1).stderr
    assert "killed by signal 9" in error
    assert "partition 0" in error


def test_a_retry_counts_and_writes_once(stream):
    mapper = "sh -c 'cat; echo reporter:counter:g,runs,1 >&2; test ${mapred_task_id##*_} = 2'"
    result = stream(b"a\tb\n", "-mapper", mapper)
    assert result.text == b"a\tb\n"
    assert "\t\truns=1\n" in result.stderr


@pytest.mark.parametrize("mapper", ["map.sh", "sh -c './map.sh && true'"])
@pytest.mark.parametrize(
    ("head", "cause"),
    [
        (b"#!/bin/sh\r\n", "Windows line endings (CRLF)"),
        (b"#!/usr/bin/python1.5\n", "needs the interpreter /usr/bin/python1.5"),
        (b"#!/usr/bin/env python1.5\n", "needs the interpreter python1.5"),
    ],
)
def test_a_script_that_cannot_start_is_explained(stream, mapper, head, cause):
    shipped = script("map.sh", head + b"cat\n")
    assert cause in stream(b"a\n", "-file", shipped, "-mapper", mapper, status=1).stderr


def test_a_script_needs_neither_a_shebang_nor_its_executable_bit(stream, folder):
    assert stream(b"a\n", "-mapper", script("up", b"tr a A\n")).text == b"A\t\n"
    assert not (folder / "up").stat().st_mode & 0o111


def test_a_script_may_stop_reading(stream):
    result = stream(MANY_LINES, "-mapper", "head -n 2", "-reducer", "NONE", **ONE_MAP)
    assert result.text == MANY_LINES[:198]
    assert "Map input records=250000\n" in result.stderr


def test_a_script_may_write_a_flood_before_it_reads(stream):
    flood = "yes reporter:counter:g,n,1 | head -n 500000 >&2; head -c 3000000 /dev/zero >&2"
    mapper = f"sh -c '{flood}; yes {'y' * 99} | head -n 200000; wc -l'"
    result = stream(MANY_LINES, "-mapper", mapper, "-reducer", "uniq -c", **ONE_MAP)
    assert result.text.split() == [b"1", b"250000", b"200000", b"y" * 99]
    assert "\t\tn=500000\n" in result.stderr


def test_malformed_reports_are_warned_of_and_skipped(stream):
    reports = ["counter:g,n,2 ", "counter:g,n,1.5", "counter:g,n", "status:fine", "counter:g,n,-5"]
    echoes = "".join(f"echo '>{report}' >&2\n" for report in reports).encode()
    result = stream(b"", "-mapper", script("m.sh", echoes), stream_stderr_reporter_prefix=">")
    assert "\t\tn=-3\n" in result.stderr
    assert result.stderr.count("malformed report") == 1


def sleeper(folder):
    """A mapper that never ends, and a function that waits for the id of its grandchild."""
    note = folder / "pid"
    mapper = f"sh -c '(sleep 600 & echo $! >{note}.new; mv {note}.new {note}); sleep 600'"

    def grandchild():
        wait_until(note.exists)
        return int(note.read_text())

    return mapper, grandchild


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_cancelled_attempt_takes_its_children_with_it(folder, runner):
    mapper, grandchild = sleeper(folder)
    handle = rr.Job(rr.Command(mapper)).submit(script("in", b"a\n"), "out", runner=runner)
    pid = grandchild()
    handle.cancel()
    with pytest.raises(rr.JobCancelled):
        handle.result()
    wait_until(lambda: is_gone(pid))


def test_so_does_a_process_that_is_killed_outright(folder):
    mapper, grandchild = sleeper(folder)
    words = ["streaming", "-input", script("in", b"a\n"), "-output", "out", "-mapper", mapper]
    with subprocess.Popen(
        ["env", f"TMPDIR={folder}", sys.executable, "-m", "rayreduce", *words]
    ) as job:
        try:
            pid = grandchild()
        finally:
            job.send_signal(signal.SIGKILL)
    wait_until(lambda: is_gone(pid))


def test_a_silent_script_times_out(stream):
    limits = {"mapreduce_task_timeout": 500, "mapreduce_map_maxattempts": 1}
    assert (
        "timeout" in stream(b"a\n", "-mapper", "sleep 600", status=1, runner="ray", **limits).stderr
    )


def test_commands_mix_with_python_roles(folder, runner):
    def reducer(word, counts):
        yield word, sum(map(int, counts))

    job = rr.Job(
        mapper=rr.Command("tr ' ' '\\n' | grep -vxFf stop | sed 's/$/\t1/'"),
        combiner=rr.Command(["awk", '{ n[$1] += $2 } END { for (w in n) print w "\\t" n[w] }']),
        reducer=reducer,
        files=[script("stop", b"the\n")],
    )
    result = job.run(script("in", "the thé b\nb\n".encode()), "out", runner=runner)
    assert list(result.records()) == [("b", "2"), ("thé", "1")]


def test_a_command_reads_keys_unless_they_are_offsets():
    job = rr.Job(
        rr.Command("cat", separator=",", key_fields=2), rr.Command("tr '\t' =", text=False)
    )
    assert job.apply([(("b", 2), 1.5), (("a", 1), None)]) == [(b"a,1=", b""), (b"b,2=1.5", b"")]


def test_each_file_of_a_packed_map_has_its_own_process(folder):
    files = [script(name, b"x\ny\n") for name in ("a", "b")]
    job = rr.Job(rr.Command('echo "${mapreduce_map_input_file##*/}\t$(wc -l)"'), reducers=0)
    result = job.run(files, "out")
    assert result.counters["job"]["maps"] == 1
    assert list(result.records()) == [("a", "2"), ("b", "2")]


def test_output_that_is_not_text_names_the_mend():
    with pytest.raises(rr.JobFailed, match="text=False"):
        rr.Job(rr.Command(["printf", "\\377"])).apply([("k", "v")])


@pytest.mark.parametrize("command", ["", [], "a 'b", 3, [1]])
def test_what_is_not_a_command_is_refused_at_once(command):
    with pytest.raises(rr.RayReduceError, match="command"):
        rr.Command(command)
