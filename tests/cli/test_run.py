import json
import random
import subprocess
import sys
from collections import Counter

import pytest
from click.testing import CliRunner
from helpers import contents, on_terminal, write, write_lines

from rayreduce.cli import main

JOB = """
import rayreduce as rr
import vocabulary

def make(times: int, shout=False, suffix="!"):
    def mapper(_, line):
        print("noise")
        rr.counter("\\x1b[2Jmine", "lines").add(1)
        yield vocabulary.say(line, shout) + suffix, 2 * times
    return rr.Job(mapper, rr.Sum())

job = make(1)
broken = rr.Job(lambda _, line: 1 / 0, max_attempts=1)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "code" / "job.py", JOB)
    write(
        tmp_path / "code" / "vocabulary.py", "def say(s, shout): return s.upper() if shout else s"
    )
    write(tmp_path / "in" / "text", "b a\n  A\u00a0b  \n\nb a\n")


def rayreduce(*args, **options):
    command = [sys.executable, "-m", "rayreduce", "run", *args]
    return subprocess.run(command, **(options or {"capture_output": True, "text": True}))


def built_in(*args):
    return CliRunner().invoke(main, ["run", *args])


def parts(folder):
    return b"".join(contents(folder).values())


def test_wordcount_counts_what_str_split_finds(tmp_path):
    spaces = [chr(code) for code in range(0x3001) if chr(code).isspace() and chr(code) not in "\r"]
    text = "".join(f"w{n % 3}{space}{space}\u200b" for n, space in enumerate(spaces))
    write(tmp_path / "in" / "text", text)
    done = built_in("wordcount", "in", "out")
    counted = (line.split("\t") for line in parts(tmp_path / "out").decode().splitlines())
    assert {word: int(count) for word, count in counted} == Counter(text.split())
    assert "succeeded" in done.stderr


def test_what_a_jobs_file_leaves_open_is_flushed_at_exit(tmp_path):
    code = "import rayreduce as rr\nLOG = open('log', 'w')\n"
    write(tmp_path / "logs.py", code + "def job():\n    LOG.write('kept')\n    return rr.Job()")
    assert rayreduce("logs.py", "in", "out").returncode == 0
    assert (tmp_path / "log").read_text() == "kept"


def test_grep(tmp_path):
    built_in("grep", "in", "out", "--param", r"pattern=^\s+a", "--param", "ignore_case=yes")
    assert parts(tmp_path / "out").decode() == "  A\u00a0b  \n"


def test_sort_orders_any_bytes_across_its_parts(tmp_path, runner):
    generator = random.Random(4)
    lines = [bytes(generator.choices(b"ab\t\xff", k=generator.randrange(6))) for _ in range(3000)]
    write(tmp_path / "lines", b"\n".join(lines) + b"\n")
    built_in("sort", "lines", "out", "--reducers", "3", "--runner", runner)
    assert len(contents(tmp_path / "out")) == 4
    assert parts(tmp_path / "out") == b"".join(line + b"\n" for line in sorted(lines))


@pytest.mark.parametrize(
    ("job", "written"),
    [
        (["sort"], b"A\nORC\0\n"),
        (["grep", "--param", "pattern=A"], b"A\n"),
        (["wordcount"], b"A\t1\nORC\0\t1\n"),
    ],
)
def test_a_built_in_reads_what_looks_binary_only_when_told_to(tmp_path, job, written):
    write(tmp_path / "lines", b"ORC\0\nA\n")
    words = *job, "lines", "out", "--runner", "inline"
    assert "--param detect=false" in built_in(*words).stderr
    assert built_in(*words, "--param", "detect=false").exit_code == 0
    assert parts(tmp_path / "out") == written


def test_a_job_file_with_params_a_sibling_and_json(tmp_path, runner):
    params = ["--param", "times=5", "--param", "shout=true", "--param", "suffix=007"]
    done = rayreduce("code/job.py:make", "in", "out", *params, "--json", "--runner", runner)
    told = json.loads(done.stdout)
    assert told["id"] in done.stderr
    assert (told["state"], told["counters"]["task"]["map_input_records"]) == ("succeeded", 4)
    assert b"B A007\t20\n" in parts(tmp_path / "out")
    assert "noise" in done.stderr
    assert "\x1b" not in done.stderr


def test_a_job_file_inside_a_package(tmp_path):
    write(tmp_path / "code" / "__init__.py", "")
    write(
        tmp_path / "code" / "job.py", JOB.replace("import vocabulary", "from . import vocabulary")
    )
    (tmp_path / "code").rename(tmp_path / "package")
    assert "(job) succeeded" in rayreduce("package/job.py", "in", "out").stderr


def test_a_failed_job_exits_with_1_and_still_prints_json():
    done = rayreduce("code/job.py:broken", "in", "out", "--json")
    assert (done.returncode, json.loads(done.stdout)["state"]) == (1, "failed")
    assert "ZeroDivisionError" in done.stderr
    assert "rayreduce/" not in done.stderr


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (["wordcont", "in", "out"], "one of wordcount"),
        (["wordcount", "nothing", "out"], "matches nothing"),
        (["wordcount", "in", "code"], "already exists"),
        (["grep", "in", "out"], "--param NAME=VALUE: pattern"),
        (["grep", "in", "out", "--param", "pattern=("], "is not valid"),
        (["grep", "in", "out", "--param", "pattern=a", "--param", "ignore_case=2"], "boolean"),
    ],
)
def test_mistakes_are_named(args, expected):
    done = built_in(*args)
    assert done.exit_code == 1
    assert expected in done.stderr


def test_a_terminal_gets_bars(tmp_path, runner):
    write_lines(tmp_path / "in" / "text", ["a b"])
    command = [sys.executable, "-m", "rayreduce", "run", "wordcount", "in", "out"]
    shown = on_terminal([*command, "--runner", runner])
    assert "━" in shown
    assert "100%" in shown


def test_a_tiny_job_imports_neither_ray_nor_pandas():
    script = """if True:
        import sys, rayreduce as rr
        rr.Job(lambda _, line: [(line, 1)], rr.Sum()).run("in", "out")
        print({"ray", "pandas"} & sys.modules.keys())
    """
    assert subprocess.check_output([sys.executable, "-c", script]) == b"set()\n"
