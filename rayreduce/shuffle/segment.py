"""One object of the shuffle."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from rayreduce.shuffle.partitions import Span
from rayreduce.sizes import KiB

T = TypeVar("T")

THIN = 16
"""A segment with this many partitions has so little for each that it is worth merging."""

BLOCK_SIZE = 256 * KiB
"""The least that is checksummed and compressed as one."""

SOURCE_SHIFT = 26
_ATTEMPT_BITS = 16


class Segment(NamedTuple):
    """Records for a span of partitions: of one spill, or merged from many."""

    span: Span
    data: Any
    """What `blocks.pack` made, or else where the runner keeps that."""
    size: int
    """As it is stored."""
    raw_size: int
    """Before compression."""
    position: int = 0
    """Its place in input order: see `position_of`. A merged segment has one for each record
    instead, and here the negative number of its merge."""
    is_thin: bool = False
    """Whether a partition has so little of any one spill in it that a reduce gathers many."""
    continues: bool = False
    """Whether it goes on with the sorted run of the segment before."""
    left_out: tuple[int, ...] = ()
    """The sources whose records in a merged segment are not to be read."""


def source_of(task: int, attempt: int) -> int:
    """One number for a map attempt, which sorts by task."""
    return task << _ATTEMPT_BITS | attempt % (1 << _ATTEMPT_BITS)


def position_of(task: int, attempt: int, number: int) -> int:
    """Of a map attempt's segment of that number."""
    return source_of(task, attempt) << SOURCE_SHIFT | number


class DamagedSegment(Exception):
    """Its bytes are not those that were written."""


class Inputs(Protocol):
    """The segments that a reduce or a merge reads."""

    def segments(self) -> Sequence[Segment]:
        """In no order, except that those of one merge are in theirs."""

    def fetch(self, segments: Sequence[Segment], read: Callable[[Any], T]) -> Iterator[T]:
        """`read` of each one's data, a few at a time. One thread at a time may advance it."""
