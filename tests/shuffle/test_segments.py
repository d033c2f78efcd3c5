import numpy as np
import pyarrow as pa
import pytest

from rayreduce.context import TaskContext
from rayreduce.shuffle.cutting import cut_segments
from rayreduce.shuffle.gathering import Gatherer
from rayreduce.shuffle.partitions import Span, fitted, grown
from rayreduce.shuffle.segment import DamagedSegment
from rayreduce.sizes import GiB, MiB


def spill(rows):
    return [pa.array(np.arange(rows)), pa.array(["v" * 84] * rows, pa.large_string())]


def cut(columns, partitions, reducers, memory=512 * MiB, **options):
    span = Span(0, reducers, reducers)
    return list(cut_segments(columns, partitions, span, memory=memory, **options))


def share(data, partition=0, reducers=1):
    context = TaskContext(partition=partition)
    context.reducers = reducers
    return Gatherer(context, None, None).share(data)


def holding(segments, partition):
    return [each for each in segments if each.span.start <= partition < each.span.stop]


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize(
    ("rows", "reducers"), [(10, 500), (200_000, 500), (400_000, 1), (90_000, 3)]
)
def test_segments_follow_the_bytes_and_give_each_partition_its_records(rows, reducers, compress):
    columns = spill(rows)
    size = sum(column.nbytes for column in columns)
    partitions = np.random.default_rng(0).zipf(1.5, rows) % reducers
    segments = cut(columns, partitions, reducers, compress=compress)
    assert len(segments) <= size // MiB + 1
    assert sum(segment.size for segment in segments) < (0.2 if compress else 1.01) * size + 5000
    assert max(segment.size for segment in segments) < 20 * MiB
    for partition in range(reducers):
        mine = [share(each.data, partition, reducers) for each in holding(segments, partition)]
        keys = np.concatenate([each.records.keys for each in mine])
        assert np.array_equal(keys, np.flatnonzero(partitions == partition))


@pytest.mark.parametrize(("rows", "reducers"), [(10, 50), (200_000, 1), (200_000, 40)])
def test_a_sorted_spill_gives_each_partition_one_run(rows, reducers):
    rng = np.random.default_rng(0)
    keys, partitions = rng.integers(0, 999, rows), rng.zipf(1.5, rows) % reducers
    columns = [pa.array(keys), pa.array(np.arange(rows))]
    segments = cut(columns, partitions, reducers, 64 * MiB, sorted_size=MiB // 2)
    assert max(segment.size for segment in segments) < 0.6 * MiB
    for partition in range(reducers):
        mine = holding(segments, partition)
        assert [segment.continues for segment in mine] == [False] + [True] * (len(mine) - 1)
        shares = [share(segment.data, partition, reducers) for segment in mine]
        expected = sorted(np.flatnonzero(partitions == partition), key=keys.__getitem__)
        assert np.concatenate([each.records.values for each in shares]).tolist() == expected
        assert {each.in_spill for each in shares} == {len(expected)}


@pytest.mark.parametrize("size", [30, 10_000])
def test_sorted_segments_keep_their_size_where_large_records_sort_together(size):
    values = ["v" * (size if n % 50 == 0 else 1) for n in range(100_000)]
    columns = [pa.array(np.arange(100_000) % 50), pa.array(values, pa.large_string())]
    segments = cut(columns, np.zeros(100_000, int), 1, 64 * MiB, sorted_size=50_000)
    assert max(segment.size for segment in segments) < 57_000 + size


class Custom(pa.ExtensionType):
    def __init__(self):
        super().__init__(pa.int64(), "test.custom")

    def __arrow_ext_serialize__(self):
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, *_):
        return cls()


@pytest.mark.parametrize(
    ("values", "is_thin"),
    [
        (pa.array([{"a": [1.5]}]), True),
        (pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int64())), True),
        (pa.StructArray.from_arrays([pa.array(["a"]).dictionary_encode()], ["a"]), False),
        (pa.array([[1]], pa.list_view(pa.int64())), False),
        (pa.ExtensionArray.from_storage(Custom(), pa.array([1])), False),
    ],
)
def test_values_that_a_merge_could_change_are_not_offered_for_one(values, is_thin):
    (segment,) = cut([pa.array([0]), values], np.zeros(1, int), 100)
    assert segment.is_thin == is_thin


def test_compression_changes_no_checksum_and_is_not_spent_on_random_bytes():
    partitions = np.arange(20_000) % 7
    noise = [np.random.default_rng(n).bytes(200) for n in range(20_000)]
    for values, shrinks in [(["text"] * 20_000, True), (noise, False)]:
        columns = [pa.array(np.arange(20_000)), pa.array(values, pa.large_binary())]
        plain, small = (cut(columns, partitions, 7, compress=each) for each in (False, True))
        assert [s.data.checksum for s in plain] == [s.data.checksum for s in small]
        assert (sum(s.size for s in small) < sum(s.size for s in plain)) == shrinks


@pytest.mark.parametrize("compress", [False, True])
def test_no_changed_byte_gives_other_records(compress):
    ((_, data, *_),) = cut(spill(20), np.zeros(20, int), 1, compress=compress)
    (block,) = data.blocks

    def flipped(whole):
        for at in range(len(whole)):
            changed = bytearray(whole)
            changed[at] ^= 4
            yield bytes(changed)

    damaged = [data._replace(blocks=[pa.py_buffer(each)]) for each in flipped(block)]
    damaged += [data._replace(contents=each) for each in flipped(data.contents)]
    damaged += [data._replace(blocks=[block[:-1]]), data._replace(blocks=[])]
    noticed = 0
    for each in damaged:
        try:
            assert list(share(each).records) == list(share(data).records)  # zstd has spare bits
        except DamagedSegment:
            noticed += 1
    assert noticed > 0.9 * len(damaged)


@pytest.mark.parametrize(
    ("planned", "size", "reducers"),
    [
        (1, 0, 1),
        (1, 30 * MiB, 1),
        (1, GiB, 16),
        (3, GiB, 12),
        (16, 0, 16),
        (16, 100 * GiB, 512),
        (63, 0, 63),
        (7500, MiB, 16),
        (7500, 100 * GiB, 800),
        (7500, 10**6 * GiB, 7500),
    ],
)
def test_reducers_follow_the_map_output_once_it_is_far_from_the_plan(planned, size, reducers):
    assert fitted(planned, size, 128 * MiB) == reducers
    assert grown(planned, size, 128 * MiB) == max(planned, reducers)
