from hypothesis import given
from hypothesis import strategies as st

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
