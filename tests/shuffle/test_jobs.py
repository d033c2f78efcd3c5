"""The shuffle in whole jobs."""

import numpy as np
import pyarrow as pa
import pytest
from tallies import assert_merged, overfull, write_numbers

import rayreduce as rr


def parts(folder):
    return {path.name: path.read_bytes() for path in folder.glob("part-*")}


@pytest.mark.parametrize("reducers", [1, 2])
def test_a_partition_too_large_to_hold_is_merged_from_its_segments(tmp_path, runner, reducers):
    numbers = write_numbers(tmp_path / "numbers")
    assert_merged(overfull(reducers=reducers).run(numbers, tmp_path / "out", runner=runner))


def test_a_wide_job_gives_the_same_bytes_with_merges_and_without(tmp_path):
    def mapper(_, line):
        yield int(line) % 97, line if int(line) % 1000 else None

    numbers = write_numbers(tmp_path / "numbers", maps=120)
    job = rr.Job(mapper, lambda key, lines: [(key, list(lines))], reducers=40, split_size=400)
    for runner in ("inline", "ray"):
        job.run(numbers, tmp_path / runner, runner=runner)
    assert parts(tmp_path / "ray") == parts(tmp_path / "inline")


def test_a_mapper_that_expands_its_input_gets_more_reducers_on_every_runner(tmp_path):
    @rr.batch
    def expand(batch):
        """One map gives little, and so cuts its spill for fewer reducers than there will be."""
        count = 1000 if rr.context().partition == 0 else 700_000
        yield pa.record_batch({"key": np.arange(count) % 5000, "value": np.ones(count, int)})

    def total(key, ones):
        yield key, (sum(ones), rr.context().reducers)

    numbers = write_numbers(tmp_path / "numbers")
    for runner in ("inline", "ray"):
        result = rr.Job(expand, total, split_size=400).run(
            numbers, tmp_path / runner, runner=runner
        )
        assert result.counters["job"]["reduces"] == 8
        expected = {str(key): f"{420 + (key < 1000)}\t8" for key in range(5000)}
        assert sorted(result.records()) == sorted(expected.items())
    assert parts(tmp_path / "ray") == parts(tmp_path / "inline")
    assert all(parts(tmp_path / "ray").values())


def test_a_large_input_with_little_map_output_gets_fewer_reducers(tmp_path, monkeypatch):
    monkeypatch.setattr("rayreduce.tasks.plan.reducers_for", lambda *_: 101)
    job = rr.Job(lambda _, line: [(int(line), 1)], rr.Sum(), split_size=400)
    result = job.run(write_numbers(tmp_path / "numbers"), tmp_path / "out", runner="inline")
    assert sorted(int(key) for key, _ in result.records()) == list(range(200))
    assert len(parts(tmp_path / "out")) == 16
