"""Progress on a terminal, where the tasks print too."""

import io
import sys
from dataclasses import replace

import pytest
from helpers import on_terminal, write

import rayreduce as rr
from rayreduce.cli.progress import display, summary
from rayreduce.scheduler.status import JobStatus, Progress, StageStatus

TALKS = """
import sys, rayreduce as rr

def mapper(key, value):
    print("out")
    print("[/data] :smile:", end="", file=sys.stderr, flush=True)
    yield key, value

job = rr.Pipeline(*[rr.Job(mapper, max_attempts=1)] * 8)
"""


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_what_is_printed_above_the_bars_is_not_markup(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with display():
        print("[/data] :smile:", end="", file=sys.stderr, flush=True)
    assert "[/data] :smile:" in terminal.getvalue()


@pytest.mark.parametrize("plain", [True, False])
def test_the_records_and_the_time_left_are_shown(monkeypatch, plain):
    counters = {"task": {"map_input_records": 12_345}}
    stage = StageStatus("s", "map", 0, None, counters, Progress(2, 0, 2, 0.25), Progress(1))
    status = JobStatus("j", "n", "running", None, (), "o", 0, None, {}, (stage,), seconds_left=41.7)
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with display(plain=plain) as (show, _):
        show(status)
    assert "25%" in terminal.getvalue()
    assert "12,345 records, about 42 s left" in terminal.getvalue()
    assert "12% done, about 42 s left, plus the reduces:" in summary(status)
    reducing = replace(status, stages=(replace(stage, phase="reduce"),))
    assert "about 42 s left:" in summary(reducing)


def test_an_inline_jobs_log_holds_only_what_it_printed(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYREDUCE_HOME", str(tmp_path / "home"))
    write(tmp_path / "talks.py", TALKS)
    write(tmp_path / "in", "a\n")
    command = [sys.executable, "-m", "rayreduce", "run", "talks.py", "in", "out", "--runner=inline"]
    on_terminal(command, cwd=tmp_path)
    assert list(rr.Client().logs("last").values()) == ["out\n[/data] :smile:"] * 8
