import numpy as np
import pyarrow as pa
import pytest

from rayreduce.records.batch import Batch
from rayreduce.sizes import MiB
from rayreduce.tasks.segments import cut_segments, open_segment


def spill(rows):
    return Batch(pa.array(np.arange(rows)), pa.array(["v" * 84] * rows, pa.large_string()))


@pytest.mark.parametrize(
    ("rows", "reducers"), [(10, 500), (200_000, 500), (400_000, 1), (90_000, 3)]
)
def test_segments_follow_the_bytes_and_give_each_partition_its_records(rows, reducers):
    batch = spill(rows)
    partitions = np.random.default_rng(0).zipf(1.5, rows) % reducers
    segments = list(cut_segments(batch, partitions, reducers, 512 * MiB, label=None))
    assert len(segments) <= batch.nbytes // MiB + 1
    assert sum(segment.data.size for segment in segments) < 1.01 * batch.nbytes + 5000
    assert max(segment.data.size for segment in segments) < 20 * MiB
    for partition in range(reducers):
        mine = [open_segment(s.data, partition)[0] for s in segments if partition in s.partitions]
        keys = np.concatenate([each.keys for each in mine])
        assert np.array_equal(keys, np.flatnonzero(partitions == partition))


@pytest.mark.parametrize(("rows", "reducers"), [(10, 50), (200_000, 1), (200_000, 40)])
def test_a_sorted_spill_gives_each_partition_one_run(rows, reducers):
    rng = np.random.default_rng(0)
    keys, partitions = rng.integers(0, 999, rows), rng.zipf(1.5, rows) % reducers
    batch = Batch(pa.array(keys), pa.array(np.arange(rows)))
    segments = list(cut_segments(batch, partitions, reducers, 64 * MiB, None, MiB // 2))
    assert max(segment.data.size for segment in segments) < 0.6 * MiB
    for partition in range(reducers):
        mine = [segment for segment in segments if partition in segment.partitions]
        assert [segment.continues for segment in mine] == [False] + [True] * (len(mine) - 1)
        shares = [open_segment(segment.data, partition) for segment in mine]
        expected = sorted(np.flatnonzero(partitions == partition), key=keys.__getitem__)
        assert np.concatenate([share.records.values for share in shares]).tolist() == expected
        assert {share.in_spill for share in shares} == {len(expected)}


@pytest.mark.parametrize("size", [30, 10_000])
def test_sorted_segments_keep_their_size_where_large_records_sort_together(size):
    values = ["v" * (size if n % 50 == 0 else 1) for n in range(100_000)]
    batch = Batch(pa.array(np.arange(100_000) % 50), pa.array(values, pa.large_string()))
    segments = cut_segments(batch, np.zeros(100_000, int), 1, 64 * MiB, None, 50_000)
    assert max(segment.data.size for segment in segments) < 57_000 + size
