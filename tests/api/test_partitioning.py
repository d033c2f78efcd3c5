"""A combiner and a partitioner of the user's give one answer, at any size and in any process."""

import builtins
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from helpers import total, write_lines

import rayreduce as rr
from rayreduce.records.python_hash import stable_hash


@pytest.mark.parametrize("value", [lambda _: 7, int])
def test_a_combiner_of_its_own_sees_every_lone_value(tmp_path, value):
    def count(key, values):
        yield key, sum(1 for _ in values)

    job = rr.Job(lambda _, user: [(user, value(user))], total, combiner=count)
    result = job.run(write_lines(tmp_path / "in", range(5000)), tmp_path / "out")
    assert {count for _, count in result.records()} == {"1"}


def python(code, seed):
    env = os.environ | {"PYTHONHASHSEED": str(seed)}
    return subprocess.check_output([sys.executable, "-c", code], env=env, text=True)


def test_the_stable_hash_is_pythons_unsalted_one():
    values = ["", "a", "café", "日本", "😀", "\ud800", b"x" * 20, -1, 2.5, 1 << 70, ("a", (1, b""))]
    expected = python(f"print([hash(value) for value in {values!a}])", 0)
    assert expected == f"{list(map(stable_hash, values))}\n"


PLACES = """
import datetime, decimal, rayreduce as rr
def spread(key): return hash(key)
nan = lambda: float("nan")
keys = [None, nan(), decimal.Decimal("NaN"), "a", b"a", datetime.date.max]
keys += [(None, 1), ("a", (nan(),))]
where = lambda key, values: [(key, (rr.context().partition, len(list(values))))]
job = rr.Job(None, where, partitioner=lambda key, count: spread(key) % count, reducers=7)
print(job.apply([(key, 1) for key in keys] * 3))
"""


@pytest.mark.long
def test_hash_in_a_partitioner_is_the_same_in_every_process():
    assert python(PLACES, 1) == python(PLACES, 2)


def test_every_nan_goes_to_one_reducer():
    job = rr.Job(None, total, partitioner=lambda key, count: (hash(key) >> 3) % count, reducers=5)
    pairs = [(key, 1) for _ in range(50) for key in (float("nan"), (1, float("nan")))]
    assert [count for _, count in job.apply(pairs)] == [50, 50]


def test_a_partitioners_dicts_and_the_rest_of_the_process_keep_their_hash():
    @dataclass(frozen=True)
    class Region:
        name: str

    class Placer:
        def __init__(self):
            self.places = {Path(str(n)): 1 for n in range(20)}
            self.known = hash(Region("eu"))

        def __call__(self, key, count):
            assert Region("eu").__hash__() == self.known
            return self.places[Path(key)]

    before = builtins.hash
    assert rr.Job(partitioner=Placer(), reducers=2).apply([("7", 1)]) == [("7", 1)]
    assert builtins.hash is before
