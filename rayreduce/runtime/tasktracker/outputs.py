"""One stage's map output on this node: held, merged, sent ahead and served."""

import asyncio
import traceback
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, NamedTuple

from rayreduce.runtime.clock import now
from rayreduce.runtime.messages import Destinations
from rayreduce.scheduler.status import AttemptId
from rayreduce.shuffle.index import Index, Merge
from rayreduce.shuffle.segment import Segment, source_of
from rayreduce.spec.work import TaskReport

_MERGE_WAIT = 20  # the longest that reduces wait for merges, before they read unmerged segments


class Merging(NamedTuple):
    run: Callable[[AttemptId, Sequence[Segment]], Awaitable[Sequence[Segment]]]
    """Merges some segments, given any map of their stage."""
    size: int
    """The bytes that one merge takes in."""


class HeldMap(NamedTuple):
    """A map's output, for a node that takes it over."""

    attempt: AttemptId
    report: TaskReport
    segments: Sequence[Segment]
    merges: Sequence[Merge]


class StageOutput:
    def __init__(self, merging: Merging, send: Callable[[str, list[Any]], None]) -> None:
        """`send` asks the TaskTracker of a name to copy some objects."""
        self.index = Index()
        self.maps: dict[int, tuple[AttemptId, TaskReport]] = {}
        """Each map's attempt and report, by source. A new JobTracker reads them from here."""
        self._merging, self._send = merging, send
        self._merges: set[asyncio.Task[None]] = set()
        self._versions: dict[int, asyncio.Future[dict[int, AttemptId]]] = defaultdict(
            asyncio.Future
        )
        self._merges_due = 0.0
        self._served: dict[int, frozenset[int]] = {}
        self._destinations: Destinations | None = None
        self._sent: Counter[str] = Counter()

    def add(
        self,
        attempt: AttemptId,
        report: TaskReport,
        segments: Sequence[Segment],
        merges: Sequence[Merge] = (),
    ) -> None:
        self.maps[_source(attempt)] = attempt, report
        self.index.add(_source(attempt), segments, merges)
        self._merge(attempt, is_last=False)

    def export(self, attempts: Iterable[AttemptId]) -> list[HeldMap]:
        """The output of those of these maps that the node still has."""
        index, sources = self.index, filter(self.maps.__contains__, map(_source, attempts))
        return [HeldMap(*self.maps[one], index.unmerged(one), index.merged(one)) for one in sources]

    def release(self, attempts: Iterable[AttemptId]) -> None:
        sources = list(map(_source, attempts))
        self.index.release(sources)
        self._served.clear()
        for source in sources:
            self.maps.pop(source, None)
        if not self.maps:
            self.stop()

    def stop(self) -> None:
        for merge in self._merges:
            merge.cancel()

    def forget_versions(self) -> None:
        """Forget each `Serve`, since a new JobTracker numbers its versions from the start."""
        for waiting in self._versions.values():
            waiting.cancel()
        self._versions.clear()
        self._served.clear()

    def serve(self, version: int, attempts: Sequence[AttemptId]) -> None:
        self._merge(attempts[0], is_last=True)
        self._merges_due = now() + _MERGE_WAIT
        self._versions[version].set_result({_source(attempt): attempt for attempt in attempts})

    async def segments(
        self, version: int, partition: int, reducers: int
    ) -> tuple[list[Segment], list[AttemptId]]:
        """The segments for one reduce, or else the maps of that version that are gone."""
        wanted = await asyncio.shield(self._versions[version])
        if self._merges and now() < self._merges_due:
            await asyncio.wait(self._merges, timeout=self._merges_due - now())
        if version not in self._served:
            if missing := [
                attempt for source, attempt in wanted.items() if source not in self.maps
            ]:
                return [], missing
            self._served[version] = frozenset(wanted)
        return self.index.listing(self._served[version]).of(partition, reducers), []

    def sources_in(self, positions: Iterable[int]) -> list[AttemptId]:
        sources = {source for at in positions for source in self.index.sources_in(at)}
        return [self.maps[source][0] for source in sorted(sources) if source in self.maps]

    def send_ahead(self, attempt: AttemptId, destinations: Destinations | None) -> None:
        """Send a map's segments to their reduces' nodes. Thin ones are sent after their merge."""
        self._destinations = destinations or self._destinations
        segments = self.index.unmerged(_source(attempt))
        self._send_ahead(segment for segment in segments if not segment.is_thin)

    def _send_ahead(self, segments: Iterable[Segment]) -> None:
        if self._destinations is None:
            return
        homes, budget = self._destinations
        wanted = defaultdict(list)
        for segment in segments:
            if segment.span.total != homes.total:
                continue  # its map cut more partitions than planned, so the homes may change
            for name in homes.of(segment.span):
                if self._sent[name] < budget:
                    self._sent[name] += segment.size
                    wanted[name].append(segment.data)
        for name, objects in wanted.items():
            self._send(name, objects)

    def _merge(self, attempt: AttemptId, is_last: bool) -> None:
        for merge in self.index.begin_merges(self._merging.size, is_last=is_last):
            task = asyncio.create_task(self._run_merge(attempt, merge))
            self._merges.add(task)
            task.add_done_callback(self._merges.discard)

    async def _run_merge(self, attempt: AttemptId, merge: Merge) -> None:
        try:
            outputs = await self._merging.run(attempt, merge.inputs)
        except Exception:  # the reduces then read its inputs, and report any that is lost
            traceback.print_exc()
        else:
            self.index.end_merge(merge, outputs)
            self._send_ahead(merge.outputs)


def _source(attempt: AttemptId) -> int:
    return source_of(attempt.task, attempt.number)
