"""`rayreduce job`, on jobs whose drivers are other processes."""

import json
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner
from clusters import wait_until
from helpers import is_cleaned_up, total, write, write_lines

import rayreduce as rr
from rayreduce.cli import main

HELD = """
import os, time
import rayreduce as rr

def mapper(_, line):
    print("waiting at the gate")
    while not os.path.exists("open"):
        rr.context().set_status("held")
        time.sleep(0.01)
    print("through the gate")
    yield line, 1

job = rr.Job(mapper, rr.Sum(), name="held")
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYREDUCE_HOME", str(tmp_path / "home"))


@pytest.fixture
def start_driver(tmp_path):
    """Runs a job in another process, and returns once the history shows it held at its gate."""
    drivers = []

    def start(runner):
        write(tmp_path / "held.py", HELD)
        write(tmp_path / "in", "a\n")
        command = [sys.executable, "-m", "rayreduce", "run", "held.py", "in", "out"]
        drivers.append(
            subprocess.Popen(
                [*command, "--runner", runner], cwd=tmp_path, stderr=subprocess.DEVNULL
            )
        )
        wait_until(lambda: "waiting at the gate" in job("logs", code=None).stdout, 120)
        return drivers[-1]

    yield start
    for driver in drivers:
        driver.kill()
        driver.wait()


def job(*arguments, code=0):
    result = CliRunner().invoke(main, ["job", *map(str, arguments)], catch_exceptions=False)
    assert code in (None, result.exit_code), result.output
    return result


def told(*arguments):
    return json.loads(job(*arguments, "--json").stdout, parse_constant=pytest.fail)


def test_with_no_jobs():
    assert told("list") == []
    assert "There are no jobs" in job("list").stderr
    assert "There are no jobs" in job("status", code=1).stderr
    for name in ("status", "logs", "kill", "report"):
        assert "There is no job 'nope'" in job(name, "nope", code=1).stderr


@pytest.mark.long
def test_a_local_job_is_seen_and_killed_from_another_process(start_driver, tmp_path, runner):
    driver = start_driver(runner)
    (listed,) = wait_until(lambda: [j for j in told("list") if j["stages"][0]["maps"]["running"]])
    assert (listed["name"], listed["state"]) == ("held", "running")
    assert "maps 0/1 (1 running)" in job("status", listed["id"]).stdout
    assert told("kill", listed["id"])["state"] == "cancelled"
    assert driver.wait(60) == 1
    assert is_cleaned_up(tmp_path / "out")
    assert sorted(path.suffix for path in (tmp_path / "home/history").iterdir()) == [
        ".events",
        ".json",
    ]


@pytest.mark.long
def test_a_job_whose_driver_is_killed_has_failed(start_driver, runner):
    start_driver(runner).kill()
    assert "the process that ran it was killed" in job("status", "--follow", code=1).stdout
    attempts = told("status", "--attempts")["attempts"]
    assert [attempt["ending"] for attempt in attempts] == ["succeeded", "interrupted"]
    assert "waiting at the gate" in job("logs").stdout
    assert "had already failed" in job("kill", "last", code=1).stderr


def test_logs_are_followed_to_the_end_without_ray(start_driver, tmp_path):
    start_driver("inline")
    script = (
        "import sys, rayreduce.cli; rayreduce.cli.main(standalone_mode=False); "
        "assert not {'ray', 'pyarrow'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", script, "job", "logs", "--follow", "--json"]
    environ = os.environ | {"RAY_ADDRESS": "local"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environ) as follower:
        try:
            first = json.loads(follower.stdout.readline())
        finally:
            (tmp_path / "open").touch()
        rest = [json.loads(line)["text"] for line in follower.stdout]
    assert first == {"attempt": "s0-map-00000-0", "text": "waiting at the gate\n"}
    assert (rest, follower.returncode) == (["through the gate\n"], 0)
    assert "succeeded in" in job("status", "--follow").stdout


def test_nothing_of_a_job_steers_the_terminal(tmp_path):
    evil = "\x1b]0;owned\x07\x9b2J"

    def mapper(_, line):
        print(evil)
        rr.counter(evil, evil).add(float("nan"))
        if rr.context().partition:
            raise ValueError(evil)
        yield evil, 1

    source = write_lines(tmp_path / f"in{evil}", ["a", "b"])
    with pytest.raises(rr.JobFailed):
        rr.Job(mapper, name=evil, split_size=2).run(source, tmp_path / evil, runner="inline")
    for arguments in (
        ["list"],
        ["status"],
        ["status", "--attempts"],
        ["logs"],
        ["report", "-o", "-"],
    ):
        shown = job(*arguments).stdout
        assert "\\x1b]0;owned" in shown
        assert not {"\x1b", "\x07", "\x9b"} & set(shown)
    assert told("status")["counters"][evil] == {evil: None}
    assert [each["text"] for each in told("logs", "--attempt", "map-00000")] == [f"{evil}\n"]
    assert "whose name holds 'm_0'" in job("logs", "--attempt", "m_0").stderr


def test_status_explains_skew_and_retries(tmp_path):
    def mapper(_, line):
        assert rr.context().attempt, "a first try"
        yield from ((key, 1) for key in ["hot"] * 20_000 + list(range(100)))

    rr.Job(mapper, total, reducers=4).run(
        write(tmp_path / "in", "a"), tmp_path / "o", runner="inline"
    )
    shown = job("status").stdout
    assert "One key, 'hot', holds 100% of partition" in shown
    assert "1 attempt failed and was retried." in shown
    assert "AssertionError: a first try" in shown
    assert told("status")["diagnosis"][0]["fact"].startswith("One key")


def test_a_report_is_one_file(tmp_path):
    result = rr.Job(name="copy").run(write(tmp_path / "in", "a"), tmp_path / "o", runner="inline")
    said = job("report", result.id, "-o", tmp_path / "report.html").stderr
    assert "holds the job's logs, keys and records" in said
    assert "<h1>copy</h1>" in (tmp_path / "report.html").read_text()
    assert "Cannot write" in job("report", "-o", tmp_path / "no/such.html", code=1).stderr


def test_jobs_are_found_and_compared(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "few", ["a"]), write_lines(tmp_path / "more", ["a", "b", "c"])
    first, other, second = (
        rr.Job(name=name, reducers=reducers).run(source, output, runner="inline").id
        for name, reducers, source, output in [
            ("copy", 1, "few", "o1"),
            ("other", 1, "few", "o2"),
            ("copy", 2, "more", "o3"),
        ]
    )
    for arguments, found in [
        (["--name", "COPY"], [first, second]),
        (["--input", "./few", "--since", "1h"], [first, other]),
        (["--output", "./o2/", "--state", "succeeded"], [other]),
        (["copy", "/more"], [second]),
        (["--until", "2020-01-01"], []),
    ]:
        assert [each["id"] for each in told("list", *arguments)] == found
    assert "No job matches, of 3" in job("list", "--state", "failed").stderr
    assert "is not a time" in job("list", "--since", "soon", code=1).stderr

    lines = [line.split() for line in job("compare", first, second).stdout.splitlines()]
    assert ["*", "reducers", "1", "2"] in lines
    assert ["*", "map_input_records", "1", "3", "3.0", "times"] in lines
    assert ["max_attempts", "4", "4"] in lines
    compared = told("compare")
    assert compared["jobs"] == [first, second]
    row = {"section": "Sizes", "name": "reduces", "values": [1, 2], "changed": True}
    assert row in compared["rows"]
    assert "Choose two jobs" in job("compare", other, code=1).stderr


def test_an_unnamed_job_takes_its_scripts_name(tmp_path, monkeypatch):
    source = write(tmp_path / "in", "a")
    monkeypatch.setattr(sys.modules["__main__"], "__file__", "/etl/nightly.py", raising=False)
    runnables = [rr.Job(reducer=total), rr.Pipeline(rr.Job(), rr.Job()), rr.Job(name="mine")]
    for runnable in runnables:
        runnable.run(rr.Pairs([("a", 1)]), runner="inline")
    monkeypatch.delattr(sys.modules["__main__"], "__file__")
    rr.Job().run(source, runner="inline")
    assert [each["name"] for each in told("list")] == ["nightly", "nightly", "mine", "identity"]
    assert told("list")[0]["stages"][0]["name"] == "total"
