"""Progress on a terminal, where the tasks print too."""

import io
import sys

from helpers import on_terminal, write

import rayreduce as rr
from rayreduce.cli.progress import display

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


def test_an_inline_jobs_log_holds_only_what_it_printed(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYREDUCE_HOME", str(tmp_path / "home"))
    write(tmp_path / "talks.py", TALKS)
    write(tmp_path / "in", "a\n")
    command = [sys.executable, "-m", "rayreduce", "run", "talks.py", "in", "out", "--runner=inline"]
    on_terminal(command, cwd=tmp_path)
    assert list(rr.Client().logs("last").values()) == ["out\n[/data] :smile:"] * 8
