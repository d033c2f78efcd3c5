"""The map output that one node holds for a stage. The data stays where the runner put it."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from rayreduce.shuffle.segment import BLOCK_SIZE, SOURCE_SHIFT, Segment
from rayreduce.sizes import MiB

_MOST_AT_ONCE = 2048  # segments in a merge, which holds a reference to each
_MOST_OPEN = 64 * MiB  # of blocks that hold any one partition, all of which a merge decompresses
_READS_TO_SAVE = 4096  # fewer take less time than a merge


@dataclass(eq=False)
class Merge:
    inputs: list[Segment]
    """Until it is done."""
    sources: frozenset[int]
    held: set[int]
    """Those of `sources` that have not been released. After a restart of the JobTracker, another
    attempt may have the number of one that has."""
    position: int
    """That of its outputs."""
    outputs: list[Segment] = field(default_factory=list)


class Listing:
    """The segments of some maps, by partition."""

    def __init__(self, segments: list[Segment]) -> None:
        self._segments = segments
        spans = np.array([segment.span for segment in segments], np.int64).reshape(-1, 3)
        self._starts, self._stops, self._totals = spans.T.copy()

    def of(self, partition: int, reducers: int) -> list[Segment]:
        begun = self._starts * reducers < (partition + 1) * self._totals
        found = np.flatnonzero(begun & (self._stops * reducers > partition * self._totals))
        return [self._segments[at] for at in found.tolist()]


class Index:
    """A source is a map attempt, as `segment.source_of` numbers it."""

    def __init__(self) -> None:
        self.size = 0
        """Of all that it holds."""
        self._own: dict[int, list[Segment]] = {}  # by source: those that are not merged
        self._merges: dict[int, Merge] = {}  # by position
        self._merges_of: dict[int, list[Merge]] = {}  # by source, done or not
        self._made = 0
        self._waiting: dict[int, Segment] = {}  # thin, and in no merge yet; by position
        self._waiting_size = 0
        self._listings: dict[frozenset[int], Listing] = {}

    def __contains__(self, source: int) -> bool:
        return source in self._own

    def __len__(self) -> int:
        return len(self._own)

    def add(self, source: int, segments: Sequence[Segment], merges: Sequence[Merge] = ()) -> None:
        """`merges` hold the rest of a source that comes from another node: see `copy_of`."""
        for merge in merges:
            if not merge.held:
                self._merges[merge.position] = merge
                self.size += _size(merge.outputs)
            merge.held.add(source)
            self._merges_of.setdefault(source, []).append(merge)
        self._own[source] = list(segments)
        self.size += _size(segments)
        thin = [segment for segment in segments if segment.is_thin]
        self._waiting.update((segment.position, segment) for segment in thin)
        self._waiting_size += _size(thin)

    def release(self, sources: Iterable[int]) -> None:
        """A merge's outputs go with the last of its sources."""
        for source in sources:
            segments = self._own.pop(source, [])
            self.size -= _size(segments)
            self._stop_waiting(segments)
            for merge in self._merges_of.pop(source, ()):
                merge.held.remove(source)
                if not merge.held:
                    self.size -= _size(self._merges.pop(merge.position).outputs)
        self._listings.clear()

    def listing(self, sources: frozenset[int]) -> Listing:
        """Of these sources, all of which it must hold, and of no others."""
        if sources not in self._listings:
            segments = [segment for source in sources for segment in self._own[source]]
            for merge in {each for source in sources for each in self._merges_of.get(source, ())}:
                left_out = tuple(merge.sources - (merge.held & sources))
                segments += (segment._replace(left_out=left_out) for segment in merge.outputs)
            self._listings = {sources: Listing(segments)}
        return self._listings[sources]

    def sources_in(self, position: int) -> Collection[int]:
        """Those whose records are in the segment of that position."""
        if position >= 0:
            return [position >> SOURCE_SHIFT]
        return self._merges[position].held if position in self._merges else ()

    def unmerged(self, source: int) -> Sequence[Segment]:
        return self._own.get(source, ())

    def merged(self, source: int) -> list[Merge]:
        """The finished merges that have the rest of it."""
        return [merge for merge in self._merges_of.get(source, ()) if merge.outputs]

    def copy_of(self, merge: Merge, outputs: Sequence[Segment]) -> Merge:
        """Another index's merge, with its outputs as they are here. It has no source yet."""
        self._made += 1
        outputs = [segment._replace(position=-self._made) for segment in outputs]
        return Merge([], merge.sources, set(), -self._made, outputs)

    def begin_merges(self, size: int, *, is_last: bool) -> Iterator[Merge]:
        """Merges of about `size` bytes, for as long as so many wait. The last may be smaller."""
        while self._waiting and (
            is_last or self._waiting_size >= size or len(self._waiting) >= _MOST_AT_ONCE
        ):
            inputs, filled, opened = [], 0, 0.0
            for segment in self._waiting.values():
                inputs.append(segment)
                start, stop, total = segment.span
                filled += segment.size
                opened += min(segment.raw_size, BLOCK_SIZE) * (stop - start) / total
                if filled >= size or opened >= _MOST_OPEN or len(inputs) == _MOST_AT_ONCE:
                    break
            self._stop_waiting(inputs)
            reads = sum(segment.span.stop - segment.span.start for segment in inputs)
            reads_after = 2 * sum({segment.span.total for segment in inputs})
            if reads - reads_after >= _READS_TO_SAVE:
                yield self._begin(inputs)

    def end_merge(self, merge: Merge, outputs: Sequence[Segment]) -> None:
        """Put the outputs in place of the inputs. After a merge that fails, those just stay."""
        merged, merge.inputs = {segment.position for segment in merge.inputs}, []
        if not merge.held:
            return
        merge.outputs = [segment._replace(position=merge.position) for segment in outputs]
        self.size += _size(outputs)
        for source in merge.held:
            segments = self._own[source]
            self._own[source] = [segment for segment in segments if segment.position not in merged]
            self.size -= _size(segments) - _size(self._own[source])
        self._listings.clear()

    def _begin(self, inputs: list[Segment]) -> Merge:
        self._made += 1
        sources = frozenset(segment.position >> SOURCE_SHIFT for segment in inputs)
        merge = self._merges[-self._made] = Merge(inputs, sources, set(sources), -self._made)
        for source in sources:
            self._merges_of.setdefault(source, []).append(merge)
        return merge

    def _stop_waiting(self, segments: Iterable[Segment]) -> None:
        for segment in segments:
            if self._waiting.pop(segment.position, None):
                self._waiting_size -= segment.size


def _size(segments: Iterable[Segment]) -> int:
    return sum(segment.size for segment in segments)
