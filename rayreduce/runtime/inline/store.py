"""The inline runner's map output, in one anonymous temporary file."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, NamedTuple, TypeVar

import pyarrow as pa

from rayreduce.scheduler.commands import Launch
from rayreduce.scheduler.status import AttemptId
from rayreduce.shuffle.index import Listing
from rayreduce.shuffle.segment import Segment
from rayreduce.sizes import MiB

T = TypeVar("T")

_IN_MEMORY = 4 * MiB  # a smaller shuffle never touches the disk


class _Inputs(NamedTuple):
    file: IO[bytes]
    found: Sequence[Segment]

    def segments(self) -> Sequence[Segment]:
        return self.found

    def fetch(self, segments: Sequence[Segment], read: Callable[[Any], T]) -> Iterator[T]:
        for segment in segments:
            yield read(segment.data._replace(blocks=list(map(self._block, segment.data.blocks))))

    def _block(self, place: range) -> pa.Buffer:
        block = pa.allocate_buffer(len(place))
        self.file.seek(place.start)
        self.file.readinto(block)  # type: ignore[attr-defined]
        return block


class SegmentStore:
    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        self._outputs: dict[AttemptId, list[Segment]] = {}
        self._listed: tuple[AttemptId, ...] = ()
        self._listing = Listing([])

    def put(self, segment: Segment) -> Segment:
        """Write a segment's blocks, and return it with their byte ranges in place of the blocks."""
        places = []
        for block in segment.data.blocks:
            start = self._file.seek(0, 2)
            places.append(range(start, start + self._file.write(block)))
        return segment._replace(data=segment.data._replace(blocks=places))

    def keep(self, attempt: AttemptId, segments: list[Segment]) -> None:
        self._outputs[attempt] = segments

    def release(self, attempts: Sequence[AttemptId]) -> None:
        for attempt in attempts:
            self._outputs.pop(attempt, None)

    def inputs(self, launch: Launch) -> _Inputs:
        """An attempt's input. Call it before every attempt, since it also frees released output."""
        if not (self._outputs or self._file.closed):
            self._file.truncate(0)  # an earlier stage's segments
        if launch.inputs is not self._listed:
            self._listed = launch.inputs
            self._listing = Listing([s for source in launch.inputs for s in self._outputs[source]])
        return _Inputs(self._file, self._listing.of(launch.attempt.task, launch.reducers))

    def close(self) -> None:
        self._file.close()
