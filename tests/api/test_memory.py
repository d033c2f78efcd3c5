"""The engine's buffers stay within task_memory, whatever passes through them."""

import json
import random
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

import rayreduce as rr

from . import measured_job

SCRIPT = """
import re, sys, rayreduce as rr

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10

def run(count, name):
    def mapper(_, line):
        for n in range(count):
            yield {pair}
    def reducer(key, values):
        rr.counter("test", "values").add(sum(1 for _ in values))
    job = rr.Job(mapper, reducer, task_memory="{memory}MiB", reducers=1, {options})
    result = job.run(sys.argv[1], sys.argv[2] + name, runner="inline")
    assert result.counters["test"]["values"] == count

run(1, "warm")  # more would hold the peak already
before = peak()
run({count}, "large")
print(peak() - before)
"""

CASES = {  # each makes some 300 MB from one input record
    "distinct keys": ("f'{n * 7919 % 1000003:0200}', n", 1_500_000, ""),
    "one key": ("'hot', 'v' * 200", 1_500_000, ""),
    "one key, sorted": ("'hot', (n * 7919 % 1000003, 'v' * 300)", 500_000, "sort_values=True"),
    "values that grow": ("n % 7, 'v' * (1 if n < 50_000 else 100_000)", 53_000, ""),
    "records of megabytes": ("n * 7 % 100, 'v' * 3_000_000", 100, ""),
    "a combiner that keeps all": (
        "n % 7, ['v' * 1000]",
        300_000,
        "combiner=lambda key, values: ((key, value) for value in values)",
    ),
}


@pytest.mark.long
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("memory", [32, 64])  # with the larger, the maps sort
def test_memory_is_bounded(case, memory, tmp_path):
    pair, count, options = CASES[case]
    (tmp_path / "in").write_text("one record\n")
    script = SCRIPT.format(pair=pair, count=count, options=options, memory=memory)
    command = [sys.executable, "-c", script, tmp_path / "in", tmp_path / "out"]
    grown = int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert grown < 3 * memory  # the allocators keep some of what is freed


MEMORY, UNLIMITED = 32, 1 << 20  # MiB
COPIES = 8  # of the largest record, as the manual says
ROUTES = [  # a reader, what the mapper yields, and a writer
    ("own", "nested value", "records"),
    ("text", "counted key", "text"),
    ("text.gz", "tuple key", "csv"),
    ("csv", "vector", "records"),
    ("json", "int", "records"),
    ("json table", "list", "json"),
    ("parquet", "key", "parquet"),
    ("parquet groups", "value", "sequence"),
    ("parquet repeats", "counted tuple key", "json"),
    ("parquet categories", "value", "folders"),
    ("orc", "value", "text"),
    ("records", "value", "csv"),
    ("sequence", "key", "json"),
    ("sqlite", "value", "parquet"),
]
ONE_WIDE_RECORD = [(45_000, 5), (1, 100), (5000, 5)]


def jumping_sizes(seed):
    """Some 200 MB in stretches of one size each: tiny records, and then 20 kB to 1 MB."""
    draw, stretches = random.Random(seed), []
    for total in draw.sample([160_000_000, 30_000_000, 10_000_000], 3):
        size = int(20_000 * 50 ** draw.random())
        stretches += [(draw.randrange(6000, 12_000), draw.randrange(1, 20)), (total // size, size)]
    return [*stretches, (draw.randrange(1, 5000), 1)]


def growth(folder, stretches, reader, shape, writer, reducers=1, memory=MEMORY):
    """Of the peak memory of a job's process, in MiB."""
    measured_job.write_input(folder, reader, stretches)
    case = {"stretches": stretches, "reader": reader, "shape": shape, "writer": writer}
    argument = json.dumps(case | {"memory": memory, "reducers": reducers})
    command = [sys.executable, measured_job.__file__, argument]
    return int(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True).stdout)


def excess(folder, stretches, *route, **options):
    """How far the growth is beyond what the manual allows, with MEMORY for `task_memory`."""
    allowed = 2 * MEMORY + 64 + (COPIES * max(size for _, size in stretches) >> 20)
    return growth(folder, stretches, *route, **options) - allowed


@pytest.mark.long
@pytest.mark.parametrize("route", ROUTES, ids="-".join)
def test_memory_is_bounded_when_sizes_jump(route, tmp_path):
    assert excess(tmp_path, jumping_sizes(" ".join(route)), *route) < 0


@pytest.mark.long
@pytest.mark.parametrize(
    ("shape", "writer", "reducers"),
    [
        ("fields", "parquet", 0),
        ("fields", "csv", 0),
        ("inner fields", "parquet", 0),
        ("matrix", "records", 1),
        ("rare tuple", "text", 1),
    ],
)
def test_one_wide_record_does_not_widen_all_the_others(shape, writer, reducers, tmp_path):
    assert excess(tmp_path, ONE_WIDE_RECORD, "json", shape, writer, reducers) < 0


@pytest.mark.long
@pytest.mark.parametrize(
    ("stretches", "route"),
    [
        (jumping_sizes(0), ("own", "key", "text", 1)),
        ([(100_000, 1), (200, 1_000_000)], ("orc", "length", "text", 0)),
        (ONE_WIDE_RECORD, ("json", "inner fields", "parquet", 0)),
    ],
    ids=["shuffle", "reader", "writer"],
)
def test_the_measure_shows_a_job_that_has_no_limit(stretches, route, tmp_path):
    assert excess(tmp_path, stretches, *route, memory=UNLIMITED) > 0


@pytest.mark.long
@pytest.mark.parametrize(("reader", "copies"), [("text", 2), ("json", 3)])
def test_reading_a_huge_record_takes_few_copies(reader, copies, tmp_path):
    stretches = [(1, 70 << 20), (300_000, 1)]
    assert growth(tmp_path, stretches, reader, "length", "text", 0) < (copies + 0.5) * 70


@pytest.mark.system  # it takes 7 GB of memory
@pytest.mark.parametrize("memory", ["6GiB", "256MiB"])
def test_a_partition_may_hold_over_2_gib_of_strings(memory, tmp_path):
    @rr.batch
    def mapper(_):
        text = pa.array(["v" * 100_000] * 1000, pa.string())
        for start in range(0, 23_000, 1000):
            yield pa.record_batch({"key": np.arange(start, start + 1000) % 2, "value": text})

    def reducer(key, values):
        yield key, sum(map(len, values))

    (tmp_path / "in").write_text("one record\n")
    job = rr.Job(mapper, reducer, task_memory=memory, reducers=1)
    result = job.run(tmp_path / "in", tmp_path / "out", runner="inline")
    assert list(result.records()) == [("0", "1150000000"), ("1", "1150000000")]
