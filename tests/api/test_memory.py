"""The engine's buffers stay within task_memory, whatever passes through them."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

import rayreduce as rr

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

run(100, "warm")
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


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("memory", [32, 64])  # with the larger, the maps sort
def test_memory_is_bounded(case, memory, tmp_path):
    pair, count, options = CASES[case]
    (tmp_path / "in").write_text("one record\n")
    script = SCRIPT.format(pair=pair, count=count, options=options, memory=memory)
    command = [sys.executable, "-c", script, tmp_path / "in", tmp_path / "out"]
    grown = int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert grown < 3 * memory  # the allocators keep some of what is freed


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
