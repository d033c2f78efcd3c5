"""The inline runner's map output, in one file that has no name."""

import pickle
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, NamedTuple, TypeVar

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
            self.file.seek(segment.data)
            yield read(pickle.load(self.file))


class SegmentStore:
    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        self._outputs: dict[AttemptId, list[Segment]] = {}
        self._listed: tuple[AttemptId, ...] = ()
        self._listing = Listing([])

    def put(self, segment: Segment) -> Segment:
        """The segment, with its offset in place of its data."""
        offset = self._file.seek(0, 2)
        pickle.dump(segment.data, self._file, 5)
        return segment._replace(data=offset)

    def keep(self, attempt: AttemptId, segments: list[Segment]) -> None:
        self._outputs[attempt] = segments

    def release(self, attempts: Sequence[AttemptId]) -> None:
        for attempt in attempts:
            self._outputs.pop(attempt, None)

    def inputs(self, launch: Launch) -> _Inputs:
        """Call it before each attempt."""
        if not (self._outputs or self._file.closed):
            self._file.truncate(0)  # an earlier stage's segments
        if launch.inputs is not self._listed:
            self._listed = launch.inputs
            self._listing = Listing([s for source in launch.inputs for s in self._outputs[source]])
        return _Inputs(self._file, self._listing.of(launch.attempt.task, launch.reducers))

    def close(self) -> None:
        self._file.close()
