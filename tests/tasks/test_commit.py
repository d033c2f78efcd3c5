"""All or nothing: what may be replaced, and what a crash at each step of a commit leaves."""

import itertools
import threading

import pytest
from helpers import contents, total, words, write

import rayreduce as rr
from rayreduce.tasks import commit

JOB = rr.Job(words, total, reducers=2)


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "in" / "text", "new words here\n").parent


@pytest.fixture
def earlier(tmp_path):
    job = rr.Job(words, total, reducers=3, output_format=rr.TextOutput(directory=lambda k, _: k))
    job.run(write(tmp_path / "old", "old stale words\n"), tmp_path / "out", runner="inline")
    return tmp_path / "out"


def test_existing_output_is_refused(source, earlier, runner):
    before = contents(earlier)
    with pytest.raises(rr.RayReduceError, match="already exists"):
        JOB.run(source, earlier, runner=runner)
    assert contents(earlier) == before


def test_overwrite_leaves_only_the_new_output(source, earlier, runner):
    JOB.run(source, earlier, overwrite=True, runner=runner)
    assert sorted(path.name for path in earlier.iterdir()) == [
        "_SUCCESS",
        "part-00000",
        "part-00001",
    ]


def test_a_failed_overwrite_keeps_the_old_output(source, earlier, runner):
    before = contents(earlier)
    with pytest.raises(rr.JobFailed):
        rr.Job(words, lambda *_: 1 / 0).run(source, earlier, overwrite=True, runner=runner)
    assert contents(earlier) == before
    assert not (earlier / "_temporary").exists()


@pytest.mark.parametrize("names", [["thesis.tex"], ["part-00000"], ["_SUCCESS", "notes/mine.txt"]])
def test_overwrite_replaces_nothing_but_a_jobs_output(source, tmp_path, names):
    for name in names:
        write(tmp_path / "out" / name, "precious")
    with pytest.raises(rr.RayReduceError, match="only an earlier job's output"):
        JOB.run(source, tmp_path / "out", overwrite=True, runner="inline")
    assert sorted(contents(tmp_path / "out")) == names


@pytest.mark.parametrize("output", ["in", "in/counts", "in/text", ".", "link/counts"])
def test_output_that_overlaps_the_input_is_refused(source, tmp_path, output):
    (tmp_path / "link").symlink_to(source)
    with pytest.raises(rr.RayReduceError, match="overlaps the input"):
        JOB.run(source, tmp_path / output, overwrite=True, runner="inline")
    assert list(contents(source)) == ["text"]


@pytest.mark.parametrize("how", ["linked", "nested"])
def test_overwrite_spares_another_jobs_output(source, earlier, tmp_path, how):
    other = tmp_path / "other" if how == "linked" else earlier / "other"
    JOB.run(source, other, runner="inline")
    if how == "linked":
        (earlier / "link").symlink_to(other)
    with pytest.raises(rr.RayReduceError, match="only an earlier job's output"):
        JOB.run(source, earlier, overwrite=True, runner="inline")
    assert len(contents(other)) == 3


def test_overwrite_spares_what_the_input_links_to(source, earlier):
    (source / "link").symlink_to(earlier)
    with pytest.raises(rr.RayReduceError, match="overlaps the input"):
        JOB.run(source, earlier, overwrite=True, runner="inline")


def test_a_failed_job_leaves_an_empty_folder_that_it_did_not_make(source, tmp_path):
    (tmp_path / "out").mkdir()
    with pytest.raises(rr.JobFailed):
        rr.Job(lambda *_: 1 / 0).run(source, tmp_path / "out", runner="inline")
    assert list((tmp_path / "out").iterdir()) == []


def test_a_killed_runs_leftovers_do_not_block_a_rerun(source, tmp_path):
    write(tmp_path / "out" / "_temporary" / "killed" / "attempt-1" / "part-00000", "half")
    JOB.run(source, tmp_path / "out", runner="inline")
    assert list(contents(tmp_path / "out")) == ["_SUCCESS", "part-00000", "part-00001"]


def test_of_two_jobs_with_one_output_only_one_succeeds(source, tmp_path, monkeypatch):
    arrived, released = threading.Event(), threading.Event()
    real = commit._Output.has_manifest

    def gated(self, job):
        if not arrived.is_set():
            arrived.set()
            released.wait()
        return real(self, job)

    monkeypatch.setattr(commit._Output, "has_manifest", gated)
    slow = JOB.submit(write(tmp_path / "other", "different"), tmp_path / "out", runner="inline")
    arrived.wait()
    quick = JOB.run(source, tmp_path / "out", runner="inline")
    released.set()
    with pytest.raises(rr.JobFailed, match="another job has committed"):
        slow.result()
    assert sorted(word for word, _ in quick.records()) == ["here", "new", "words"]


class Crash:
    """Lets some changes to the store through and fails the next: once, or from then on."""

    def __init__(self, monkeypatch, after, for_good):
        self.left, self.happened = after, False
        for name in ("_write", "_move", "_delete_file", "_delete_folder"):
            monkeypatch.setattr(commit, name, self._guard(getattr(commit, name), for_good))

    def _guard(self, change, for_good):
        def guarded(*args):
            self.left -= 1
            if self.left == -1 or (for_good and self.left < 0):
                self.happened = True
                raise OSError("the power went")
            change(*args)

        return guarded


@pytest.mark.parametrize("for_good", [False, True], ids=["the slot", "everything"])
def test_a_crash_at_any_step_leaves_the_old_output_or_the_new(source, earlier, tmp_path, for_good):
    def visible():
        return {k: v for k, v in contents(earlier).items() if not k.startswith("_temporary")}

    JOB.run(source, tmp_path / "expected", runner="inline")
    old, new, seen = contents(earlier), contents(tmp_path / "expected"), []
    for step in itertools.count():
        earlier = tmp_path / f"out-{step}"
        for name, data in old.items():
            write(earlier / name, data)
        with pytest.MonkeyPatch.context() as patch:
            crash = Crash(patch, step, for_good)
            try:
                JOB.run(source, earlier, overwrite=True, runner="inline")
            except rr.JobFailed:
                assert for_good
            else:
                assert visible() == new
        assert visible() in (old, new) or "_SUCCESS" not in visible()
        with pytest.raises(rr.RayReduceError, match="already exists"):
            JOB.run(source, earlier, runner="inline")  # which first finishes the commit
        seen.append([old, new].index(visible()))
        if not crash.happened:
            break
    assert seen == sorted(seen)
    assert set(seen) == ({0, 1} if for_good else {1})
    assert len(seen) > 10
