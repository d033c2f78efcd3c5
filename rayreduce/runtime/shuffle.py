"""Which segments each reduce reads. The data stays where the runner put it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from rayreduce.scheduler.status import AttemptId

_LISTS_KEPT = 1024  # about one for each node that is reducing


class Stored(NamedTuple):
    """Where one segment is."""

    partitions: range
    size: int
    place: Any
    """An object reference on Ray, and an offset in the runner's file inline."""
    source: AttemptId
    continues: bool = False


def in_runs(segments: Iterable[Stored]) -> list[list[Stored]]:
    """Each segment in a list with those that continue it."""
    runs: list[list[Stored]] = []
    for segment in segments:
        if not segment.continues:
            runs.append([])
        runs[-1].append(segment)
    return runs


class Shuffle:
    """One job's map output."""

    def __init__(self) -> None:
        self.outputs: dict[AttemptId, Sequence[Stored]] = {}
        self._index(())

    def release(self, sources: Iterable[AttemptId]) -> None:
        for source in sources:
            self.outputs.pop(source, None)
        self._index(())

    def segments(self, sources: tuple[AttemptId, ...], partition: int) -> Sequence[Stored]:
        """In map order. Partitions that read the same segments get the very same list."""
        if sources is not self._sources:
            self._index(sources)
        ranges = tuple(cut for cut in self._by_range if partition in cut)
        if ranges not in self._lists:
            if len(self._lists) >= _LISTS_KEPT:
                del self._lists[next(iter(self._lists))]
            positions = sorted(position for cut in ranges for position in self._by_range[cut])
            self._lists[ranges] = [self._all[position] for position in positions]
        return self._lists[ranges]

    def _index(self, sources: tuple[AttemptId, ...]) -> None:
        self._sources = sources
        self._all = [segment for source in sources for segment in self.outputs[source]]
        self._by_range: dict[range, list[int]] = defaultdict(list)
        for position, segment in enumerate(self._all):
            self._by_range[segment.partitions].append(position)
        self._lists: dict[tuple[range, ...], list[Stored]] = {}
