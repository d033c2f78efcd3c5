"""A make-believe TaskTracker around the real index. A segment's data is its maps' draws."""

from collections import defaultdict
from copy import deepcopy
from functools import cache

from rayreduce.scheduler.events import HeldOutput
from rayreduce.shuffle.index import Index
from rayreduce.shuffle.partitions import Span
from rayreduce.shuffle.segment import Segment, position_of, source_of

EVERYTHING = Span(0, 5000, 5000)
SPILLS = 2


def source(attempt):
    return source_of(attempt.task, attempt.number)


class Unreadable(Exception):
    def __init__(self, sources, corrupt=False):
        self.sources, self.corrupt = sources, corrupt


class ModelTaskTracker:
    def __init__(self):
        self.indexes = defaultdict(Index)  # by job and stage
        self.reports = {}

    def add(self, attempt, draw, report):
        positions = (position_of(attempt.task, attempt.number, n) for n in range(SPILLS))
        segments = [
            Segment(EVERYTHING, [(source(attempt), draw)], 1, 1, position, is_thin=True)
            for position in positions
        ]
        self.reports[attempt] = report
        self.indexes[attempt[:2]].add(source(attempt), segments)

    def release(self, attempt):
        if self.reports.pop(attempt, None):
            self.indexes[attempt[:2]].release([source(attempt)])

    def take_over(self, origin, attempts):
        index, theirs = self.indexes[attempts[0][:2]], origin.indexes[attempts[0][:2]]
        copy_of = cache(lambda merge: index.copy_of(merge, deepcopy(merge.outputs)))
        for attempt in attempts:
            merges = [copy_of(merge) for merge in theirs.merged(source(attempt))]
            index.add(source(attempt), deepcopy(theirs.unmerged(source(attempt))), merges)
            self.reports[attempt] = origin.reports[attempt]

    def held(self, job, node):
        reports = self.reports.items()
        return [HeldOutput(name, node, report) for name, report in reports if name.job == job]

    def end_merge(self, stage, merge):
        data = [entry for segment in merge.inputs for entry in segment.data]
        if None not in data:
            self.indexes[stage].end_merge(merge, [Segment(EVERYTHING, data, 1, 1, is_thin=True)])
        return None not in data

    def damage(self, attempt):
        listing = self.indexes[attempt[:2]].listing(frozenset([source(attempt)]))
        listing.of(0, 1)[0].data.append(None)

    def read(self, attempts):
        """The draw of each."""
        index, by_source = self.indexes[attempts[0][:2]], {source(one): one for one in attempts}
        if missing := [one for one in attempts if one not in self.reports]:
            raise Unreadable(missing)
        found = []
        for segment in index.listing(frozenset(by_source)).of(0, 1):
            if None in segment.data:
                sources = index.sources_in(segment.position)
                raise Unreadable([by_source[s] for s in sources if s in by_source], corrupt=True)
            found += (entry for entry in segment.data if entry[0] not in segment.left_out)
        assert sorted(s for s, _ in found) == sorted([*by_source] * SPILLS), "not exactly once"
        return {by_source[s]: draw for s, draw in found}

    def is_empty(self):
        return not self.reports and not any(index.size for index in self.indexes.values())
