"""A small job whose right answer is known, for tests that disturb the runtime."""

import random

import numpy as np
import pyarrow as pa

import rayreduce as rr

MAPS, LINES, KEYS = 4, 50, 10
EXPECTED = {
    str(key): str(sum(range(key, MAPS * LINES, KEYS))) for key in range(KEYS)
}  # fmt: skip


def write_numbers(folder, maps=MAPS, lines=LINES):
    folder.mkdir()
    for part in range(maps):
        numbers = range(part * lines, (part + 1) * lines)
        (folder / f"{part:04}.txt").write_text("".join(f"{number:07}\n" for number in numbers))
    return folder


def tally(in_map=None, in_reduce=None, scatter=False, **settings):
    """Sums the numbers by their last digit, with a map for each file.

    `in_map` and `in_reduce` are called with the context, once in each attempt. With `scatter`,
    keys are random and the numbers come out as they went in.
    """

    class Role:
        def __init__(self, hook):
            self.hook = hook

        def enter(self):
            hook, self.hook = self.hook, None
            if hook:
                hook(rr.context())

    class Mapper(Role):
        def __call__(self, _, line):
            self.enter()
            rr.counter("test", "mapped").add()
            yield random.SystemRandom().randrange(1000) if scatter else int(line) % KEYS, int(line)

    class Reducer(Role):
        def __call__(self, key, numbers):
            self.enter()
            yield from ((number, key) for number in numbers) if scatter else [(key, sum(numbers))]

    settings = {"reducers": 2, "split_size": LINES * 8, "speculative": False} | settings
    return rr.Job(mapper=Mapper(in_map), reducer=Reducer(in_reduce), **settings)


def assert_right(result):
    assert sorted(result.records()) == sorted(EXPECTED.items())
    assert result.counters["test"]["mapped"] == MAPS * LINES


def assert_each_once(result):
    assert sorted(int(number) for number, _ in result.records()) == list(range(MAPS * LINES))


def endings(handle, kind):
    """How the attempts of each task ended, for the tasks that had more than one."""
    by_task = {}
    for attempt in handle.attempts():
        if attempt.id.kind == kind:
            by_task.setdefault(attempt.id.task, []).append(attempt.ending)
    return {task: ends for task, ends in by_task.items() if len(ends) > 1}


ROWS_PER_LINE = 10_000


def overfull(in_map=tuple, in_reduce=tuple, **settings):
    """A job whose partitions exceed its memory. Each line stands for many numbers, in order."""

    @rr.batch
    def mapper(batch):
        in_map()
        for line in batch["value"].to_pylist():
            numbers = np.arange(ROWS_PER_LINE) + int(line) * ROWS_PER_LINE
            yield pa.record_batch({"key": numbers % 1000, "value": numbers})

    @rr.batch
    def reducer(batch):
        in_reduce()
        return batch

    return rr.Job(
        mapper,
        reducer,
        output_format=rr.ParquetOutput(),
        split_size=LINES * 8,
        task_memory="64MiB",
        speculative=False,
        **settings,
    )


def assert_merged(result):
    numbers = np.arange(MAPS * LINES * ROWS_PER_LINE)
    table = result.to_arrow().sort_by("key")
    assert np.array_equal(table["value"], numbers.reshape(-1, 1000).T.ravel())
    assert result.counters["task"]["reduce_input_groups"] == 1000
    assert result.counters["task"]["spilled_records"] == len(numbers)  # by the maps alone
