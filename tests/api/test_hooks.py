"""`setup` and `cleanup`, and the mistakes around them that would go unnoticed on a small input."""

import gzip
from functools import partial
from pathlib import Path

import pytest
from helpers import write_lines

import rayreduce as rr


class Tally:
    def setup(self):
        self.count = 0

    def __call__(self, _, line, step=1):
        self.count += step

    def map(self, _, line):
        self.count += 1

    def cleanup(self):
        yield "lines", self.count


class NamedInSetup:
    def setup(self):
        rr.counter("files", Path(rr.context().input_file).name).add()

    def __call__(self, *_):
        return []


class NamedInCleanup:
    def __call__(self, *_):
        assert rr.context().input_file

    def cleanup(self):
        rr.counter("files", Path(rr.context().input_file).name).add()


@pytest.fixture
def logs(tmp_path):
    return [write_lines(tmp_path / "logs" / name, ["x"]) for name in "ab"]


@pytest.mark.parametrize("mapper", [NamedInSetup, NamedInCleanup])
@pytest.mark.parametrize("mark", [lambda role: role, rr.batch], ids=["records", "batches"])
@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_hook_has_an_input_file_only_if_its_task_has_one(logs, mapper, mark, concurrency):
    job = rr.Job(mark(mapper()), reducers=0, concurrency=concurrency, max_attempts=1)
    assert job.run(logs[0], runner="inline").counters["files"] == {"a": 1}
    with pytest.raises(rr.JobFailed, match="reads several files"):
        job.run(logs[0].parent, runner="inline")


def test_a_combiners_hooks_leave_the_mapper_its_input_file(tmp_path):
    class Total:
        def setup(self):
            pass

        def __call__(self, key, values):
            yield key, sum(values)

    def named(_, line):
        yield (Path(rr.context().input_file).name, line), 1

    for name in "ab":
        write_lines(tmp_path / "logs" / name, range(30_000))
    job = rr.Job(named, rr.Sum(), combiner=Total(), task_memory="1MiB")
    assert len(list(job.run(tmp_path / "logs", runner="inline").records())) == 60_000


@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_partial_of_an_object_has_its_hooks(logs, concurrency):
    job = rr.Job(partial(Tally(), step=5), concurrency=concurrency)
    assert list(job.run(logs[0], runner="inline").records()) == [("lines", 5)]


def test_a_method_is_refused_if_its_objects_cleanup_would_be_skipped():
    with pytest.raises(rr.RayReduceError, match="would never be called"):
        rr.Job(Tally().map)


def test_a_setup_that_yields_is_refused():
    class Eager(Tally):
        def setup(self):
            yield "header", 0

    with pytest.raises(rr.RayReduceError, match="setup cannot yield"):
        rr.Job(Eager())


@pytest.mark.parametrize("open_file", [open, gzip.open])
def test_a_side_file_that_is_left_open_is_not_published_cut_short(logs, tmp_path, open_file):
    class Copier:
        def setup(self):
            self.file = open_file(Path(rr.context().output_folder, "copy"), "wt")

        def __call__(self, _, line):
            self.file.write(line)

    class Closer(Copier):
        def cleanup(self):
            self.file.close()

    with pytest.raises(rr.JobFailed, match="left its side file copy open"):
        rr.Job(Copier(), reducers=0).run(logs[0], tmp_path / "open", runner="inline")
    rr.Job(Closer(), reducers=0).run(logs[0], tmp_path / "closed", runner="inline")
    with open_file(tmp_path / "closed/copy", "rt") as file:
        assert file.read() == "x"
