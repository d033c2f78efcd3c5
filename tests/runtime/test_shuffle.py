import pytest
from hypothesis import given
from hypothesis import strategies as st
from tallies import assert_merged, overfull, write_numbers

from rayreduce.runtime.shuffle import Shuffle, Stored
from rayreduce.scheduler.status import AttemptId, Kind

cuts = st.builds(
    lambda start, size: range(start, start + size), st.integers(0, 7), st.integers(1, 8)
)


@given(st.lists(st.lists(cuts, max_size=5), max_size=6))
def test_a_reduce_gets_the_segments_that_hold_it_in_map_order(maps):
    shuffle = Shuffle()
    sources = tuple(AttemptId("job", 0, Kind.MAP, task, 0) for task in range(len(maps)))
    for source, ranges in reversed(list(zip(sources, maps, strict=True))):
        shuffle.outputs[source] = [Stored(cut, 1, at, source) for at, cut in enumerate(ranges)]
    in_order = [segment for source in sources for segment in shuffle.outputs[source]]
    for partition in range(15):
        found = shuffle.segments(sources, partition)
        assert found == [segment for segment in in_order if partition in segment.partitions]
        assert shuffle.segments(sources, partition) is found


@pytest.mark.parametrize("reducers", [1, 2])
def test_a_partition_too_large_to_hold_is_merged_from_its_segments(tmp_path, runner, reducers):
    numbers = write_numbers(tmp_path / "numbers")
    assert_merged(overfull(reducers=reducers).run(numbers, tmp_path / "out", runner=runner))
