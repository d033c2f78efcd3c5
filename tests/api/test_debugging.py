import io
import json
import os
import pdb
import pickle
import subprocess
import sys
import threading
import traceback
from pathlib import Path

import pytest
from helpers import write

import rayreduce as rr

ROOT = Path(__file__).parents[2]


class Refused(OSError):
    def __init__(self, code, token):
        super().__init__(f"refused with {code}")
        self.code, self.token = code, token


def parse(_, line):
    mine = "a local"
    yield json.loads(line), mine


async def parse_later(_, line):
    mine = "a local"
    return [(json.loads(line), mine)]


@rr.batch
def parse_batch(rows):
    mine = "a local"
    return rows.column(mine)


def stop(key, values):
    mine = "a local"
    return next(iter(())), mine


@pytest.mark.parametrize("how", ["inline", "auto", "submit", "apply", "preview"])
@pytest.mark.parametrize(
    ("job", "kind"),
    [
        (rr.Job(parse), json.JSONDecodeError),
        (rr.Job(parse_later), json.JSONDecodeError),
        (rr.Job(parse_batch), KeyError),
        (rr.Job(reducer=stop), StopIteration),
    ],
    ids=lambda each: getattr(each, "title", ""),
)
def test_a_post_mortem_opens_in_the_users_function(job, kind, how):
    pairs = [(0, "{")]
    with pytest.raises(rr.JobFailed) as failed:
        {
            "apply": lambda: job.apply(pairs),
            "preview": lambda: job.preview(rr.Pairs(pairs)),
            "submit": lambda: job.submit(rr.Pairs(pairs)).result(),
        }.get(how, lambda: job.run(rr.Pairs(pairs), runner=how))()
    assert type(failed.value.__cause__) is kind
    debugger = pdb.Pdb(stdin=io.StringIO("p mine\nq\n"), stdout=(shown := io.StringIO()))
    debugger.use_rawinput = False
    debugger.reset()
    debugger.interaction(None, failed.tb)
    sys.settrace(None)
    assert f"{job.title}()" in shown.getvalue() and "(Pdb) 'a local'" in shown.getvalue()


def test_apply_fails_on_the_first_try(capsys):
    with pytest.raises(rr.JobFailed):
        rr.Job(lambda *_: print("tried") or 1 / 0).apply([(0, 0)])
    assert "".join(capsys.readouterr()) == "tried\n"


def test_a_failure_has_its_id_and_the_users_exception_which_is_never_stored(tmp_path, runner):
    def refuse(_, line):
        raise Refused(403, line[::-1])

    handle = rr.Job(refuse).submit(write(tmp_path / "in", "2retnuh\n"), runner=runner)
    with pytest.raises(rr.JobFailed) as failed:
        handle.result()
    cause = failed.value.__cause__
    assert type(cause) is Refused and str(cause) == "refused with 403"
    assert (cause.code, cause.token) == (403, "hunter2")
    assert failed.value.job_id == pickle.loads(pickle.dumps(failed.value)).job_id == handle.id
    kept = list(Path(os.environ["RAYREDUCE_HOME"]).rglob(f"*{handle.id}*"))
    assert kept and not any(b"hunter2" in path.read_bytes() for path in kept if path.is_file())
    assert "hunter2" not in repr(
        (handle.status(), handle.attempts(), rr.Client().status(handle.id))
    )


def test_a_cause_does_not_bring_back_a_password_that_the_message_left_out():
    def fail(_, url):
        raise ConnectionError(url)

    pairs = [(0, "https://ada:hunter2@example.invalid")]
    with pytest.raises(rr.JobFailed) as failed:
        rr.Job(fail).apply(pairs)
    assert "hunter2" not in "".join(traceback.format_exception(failed.value))


def test_only_the_driver_unpickles_the_exception(tmp_path):
    log = str(tmp_path / "log")

    class Noting(Exception):
        def __reduce__(self):
            return exec, (f"import os; print(os.getpid(), file=open({log!r}, 'a'))",)

    def fail(*_):
        raise Noting

    with pytest.raises(rr.JobFailed):
        rr.Job(fail).run(rr.Pairs([(0, 0)]), runner="ray")
    assert Path(log).read_text().split() == [str(os.getpid())]


@pytest.mark.parametrize("make", [threading.Lock, lambda: bytes(100_000)])
def test_an_exception_that_cannot_travel_still_gives_its_message(make):
    def fail(*_):
        raise Refused(500, make())

    with pytest.raises(rr.JobFailed, match="refused with 500") as failed:
        rr.Job(fail, max_attempts=1).run(rr.Pairs([(0, 0)]), runner="ray")
    assert failed.value.__cause__ is None


def test_an_exception_that_a_retry_overcame_is_not_the_cause(runner):
    def flaky(key, value):
        if rr.context().attempt == 0:
            raise ConnectionError
        yield key, value

    with pytest.raises(rr.JobFailed, match="must yield") as failed:
        rr.Job(flaky, lambda *_: ["ab"]).run(rr.Pairs([(0, 0)]), runner=runner)
    assert failed.value.__cause__ is None


TYPED = """
from collections.abc import Iterator
from functools import partial
from typing import Any
import rayreduce as rr

def words(offset: int, line: str, weight: int = 1) -> Iterator[tuple[str, int]]:
    yield line, weight
def one(line: str) -> None: ...
@rr.batch
def rows(batch: Any) -> None: ...
@rr.batch(size=2)
def sized(batch: Any) -> None: ...
@rr.cogroup
def join(key: str, left: list[int], right: Iterator[int]) -> None: ...
@rr.batch
class Model:
    def setup(self) -> None: ...
    def __call__(self, batch: Any) -> None: ...
class Marked:
    @rr.batch
    def __call__(self, batch: Any) -> None: ...

rr.Job(words, rr.Sum()).run(["a", ["b", rr.Pairs([])]])
rr.Job(partial(words, weight=2), join)
rr.Job(rows, lambda key, values: None)
rr.Job(sized, rr.Command("cat"))
rr.Job(Model(), Marked())
rr.Job(one)  # refused
rr.Job(lambda line: None)  # refused
rr.Job(words, reducer=rr.Sum)  # refused
rr.Job(Model)  # refused
rr.Input("a", mapper=one)  # refused
"""


@pytest.mark.long
def test_mypy_refuses_the_usual_mistakes_and_nothing_else(tmp_path):
    file = write(tmp_path / "typed.py", TYPED)
    config = write(tmp_path / "mypy.ini", "[mypy]\n[mypy-ray.*]\nfollow_imports = skip\n")
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "--config-file", config]
    env = os.environ | {"MYPYPATH": str(ROOT)}
    told = subprocess.run([*command, file], cwd=tmp_path, env=env, capture_output=True, text=True)
    found = {int(line.split(":")[1]) for line in told.stdout.splitlines() if ": error:" in line}
    marked = {n for n, line in enumerate(TYPED.splitlines(), 1) if line.endswith("# refused")}
    assert found == marked, told.stdout + told.stderr
