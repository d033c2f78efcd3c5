from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from helpers import write

import rayreduce as rr
from rayreduce.tasks.sampling import _Sample


def test_a_sample_of_long_keys_fits_in_memory_and_still_balances(tmp_path, monkeypatch):
    def mapper(_, line):
        for side in "ab":  # a sample that kept every other key would miss one side
            yield side + line + "." * 20_000, 1

    sizes, fit = [], rr.RangePartitioner.fit

    def measured(sample, reducers):
        sizes.append(sample.nbytes)
        return fit(sample, reducers)

    def partition(key, values):
        yield rr.context().partition, 1

    monkeypatch.setattr(rr.RangePartitioner, "fit", measured)
    source = write(tmp_path / "in", "".join(f"{number:04}\n" for number in range(500)))
    job = rr.Job(
        mapper, partition, reducers=4, partitioner=rr.RangePartitioner(), task_memory="16MiB"
    )
    shares = Counter(key for key, _ in job.run(source, tmp_path / "out", runner="inline").records())
    assert sizes[0] <= 4 << 20
    assert len(shares) == 4 and max(shares.values()) < 280


@pytest.mark.parametrize("order", ["rising", "falling", "shuffled"])
def test_a_sample_keeps_to_its_bytes_and_finds_the_quantiles(order):
    numbers = np.arange(5000)[:: -1 if order == "falling" else 1]
    if order == "shuffled":
        np.random.default_rng(0).shuffle(numbers)
    sample, before = _Sample(200_000, 5), pa.total_allocated_bytes()
    for some in np.array_split(numbers, 71):
        sample.add(pa.array([f"{number:01000}" for number in some], pa.large_string()))
        assert pa.total_allocated_bytes() - before < 300_000
    bounds = rr.RangePartitioner.fit(sample.keys(), 5).bounds.to_pylist()
    assert list(map(int, bounds)) == pytest.approx([1000, 2000, 3000, 4000], abs=100)
