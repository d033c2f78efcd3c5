"""No exception in the user's code ends a loop quietly, and StopIteration is the one that might."""

import pytest
from helpers import write_lines

import rayreduce as rr


def trip(value, result=None):
    """Raises on one value in the middle."""
    return next(iter([])) if value in (900, "900") else result


def numbers(_, line):
    yield int(line) % 7, int(line)


class Odd:
    """A value, one of whose methods raises."""

    def __init__(self, number, method):
        self.number, self.method = number, method

    def _trip(self, method, result):
        return trip(self.number, result) if method == self.method else result

    def __add__(self, other):
        return self._trip("add", other._trip("add", self if self.number == 900 else other))

    def __truediv__(self, _):
        return self._trip("divide", 1)

    def __str__(self):
        return self._trip("print", "odd")

    def __fspath__(self):
        return self._trip("path", "odd")

    def __setstate__(self, state):
        vars(self).update(state)
        self._trip("unpickle", None)


def odd(method):
    return lambda _, line: [(int(line) % 7, Odd(int(line), method))]


class Hooked:
    def __init__(self, hook):
        setattr(self, hook, lambda: trip(900))

    def __call__(self, key, values):
        return []


class Reading(rr.FileInputFormat):
    def read(self, file, split):
        return trip(900)


class Writing(rr.FileOutputFormat):
    def write(self, file, batch):
        trip(900)


SPILLING = {"task_memory": "16KiB"}
JOBS = {
    "mapper": rr.Job(lambda _, line: trip(line)),
    "generator": rr.Job(lambda _, line: (trip(each, (1, 1)) for each in [line])),
    "batch mapper": rr.Job(rr.batch(lambda _: trip(900))),
    "threads": rr.Job(lambda _, line: trip(line), concurrency=2),
    "combiner": rr.Job(numbers, combiner=lambda _, values: trip(900)),
    "reducer": rr.Job(numbers, lambda _, values: [trip(each, (1, 1)) for each in values]),
    "batch reducer": rr.Job(numbers, rr.batch(lambda _: trip(900))),
    "setup": rr.Job(numbers, Hooked("setup")),
    "cleanup": rr.Job(Hooked("cleanup")),
    "partitioner": rr.Job(numbers, partitioner=lambda *_: trip(900), reducers=2),
    "sort_values": rr.Job(numbers, sort_values=lambda value: trip(value, 0)),
    "sort_values on disk": rr.Job(numbers, sort_values=lambda value: trip(value, 0), **SPILLING),
    "directory": rr.Job(numbers, output_format=rr.TextOutput(directory=lambda _, n: trip(n))),
    "read": rr.Job(input_format=Reading()),
    "write": rr.Job(output_format=Writing()),
    "__add__": rr.Job(odd("add"), rr.Sum()),
    "__truediv__": rr.Job(odd("divide"), rr.Mean()),
    "__str__": rr.Job(odd("print")),
    "__str__ for a command": rr.Job(odd("print"), rr.Command("cat")),
    "__setstate__": rr.Job(odd("unpickle"), lambda key, values: [(key, len(list(values)))]),
    "__setstate__ on disk": rr.Job(odd("unpickle"), sort_values=lambda _: 0, **SPILLING),
    "__fspath__": rr.Job(odd("path"), output_format=rr.TextOutput(directory=lambda _, odd: odd)),
}


@pytest.mark.parametrize("where", JOBS)
def test_a_stop_iteration_fails_the_job(tmp_path, where):
    source = write_lines(tmp_path / "in", range(2000))
    with pytest.raises(rr.JobFailed, match=r"(?s)in trip.*StopIteration"):
        JOBS[where].run(source, tmp_path / "out", runner="inline")
