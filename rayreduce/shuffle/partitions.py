"""How many partitions a stage has.

A job that sets no `reducers` is planned for the size of its input, and gets the number that suits
its map output once that is known. Both follow from sizes alone, never from the cluster.

That works because a hash partition is a range of hashes. A reduce finds its keys in the partitions
that overlap its own range, whatever number of them a spill was cut into.
"""

from math import ceil
from typing import NamedTuple

from rayreduce.sizes import MiB

WORKSTATION = 16  # tasks: a modest job gets this many, unless they would be tiny
MOST_REDUCERS = 10_000  # each asks every node for its records
SMALL_OUTPUT = 32 * MiB  # of the maps: more reduces would not make up for the start of Ray

_SMALLEST_PARTITION = 4 * MiB
_LEAST_GROWTH = 4  # keys and offsets make most map output somewhat larger than its input


class Span(NamedTuple):
    """The partitions from `start` up to `stop`, where there are `total`."""

    start: int
    stop: int
    total: int

    def among(self, total: int) -> range:
        """The partitions that overlap these, if there were `total`."""
        return range(self.start * total // self.total, -(-self.stop * total // self.total))


def reducers_for(size: int, partition_size: int) -> int:
    """The default for that many bytes. Past a modest job, each reduce gets `partition_size`."""
    modest = min(ceil(size / _SMALLEST_PARTITION), WORKSTATION)
    return min(max(modest, ceil(size / partition_size), 1), MOST_REDUCERS)


def grown(planned: int, size: int, partition_size: int) -> int:
    """`planned`, doubled as often as `size` bytes of map output call for."""
    growth = reducers_for(size, partition_size) // planned
    if growth < _LEAST_GROWTH or size <= SMALL_OUTPUT:
        return planned
    return planned << (growth.bit_length() - 1)


def fitted(planned: int, size: int, partition_size: int) -> int:
    """The reducers for `size` bytes of map output.

    A workstation's worth stay however little there is, since few records can still be much work.
    """
    fewer = max(reducers_for(size, partition_size), WORKSTATION)
    return fewer if fewer * _LEAST_GROWTH <= planned else grown(planned, size, partition_size)
