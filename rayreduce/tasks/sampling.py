"""A sample of the keys that the maps will emit, from which RangePartitioner takes its ranges."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from copy import copy
from typing import Any

import numpy as np
import pyarrow as pa

from rayreduce.context import TaskContext
from rayreduce.formats.protocols import InputSplit
from rayreduce.fs.threads import concurrently
from rayreduce.records.arrays import take
from rayreduce.records.batch import Batch
from rayreduce.records.mixtures import concat
from rayreduce.records.sorting import sort
from rayreduce.records.weights import LEAST_MEMORY
from rayreduce.sizes import KiB, MiB
from rayreduce.spec.program import Route, Stage
from rayreduce.tasks.bad_records import BadRecords
from rayreduce.tasks.inputs import threads_for
from rayreduce.tasks.reading import read_split
from rayreduce.tasks.roles import mapper_of

# Sorted input needs many sampling places to give balanced ranges.
_PLACES_PER_REDUCER, _MAX_PLACES = 16, 4096
_PLACE_BYTES = 16 * KiB
_RECORDS_PER_PLACE = 64  # few, since the mapper may be slow
_KEYS_PER_BATCH = 4096
_LEAST_KEYS_PER_REDUCER = 8  # kept however long the keys are, or some reducers would get no range
_PLACE_MEMORY, _MOST_AT_ONCE = 16 * MiB, 32


def sample_keys(
    stage: Stage, wholes: Sequence[tuple[int, InputSplit]], context: TaskContext
) -> pa.Array:
    """Map a few records from places spread evenly over the input's bytes."""
    count = min(_PLACES_PER_REDUCER * context.reducers, _MAX_PLACES)
    ends = np.cumsum([whole.length + 1 for _, whole in wholes])
    places = (np.arange(count) + 0.5) / count * ends[-1] if wholes else np.empty(0)
    visits = np.bincount(np.searchsorted(ends, places), minlength=len(wholes))

    sample = _Sample(max(context.memory, LEAST_MEMORY) // 4, context.reducers)
    for number, route in enumerate(stage.routes):
        chosen = [
            (w, int(n)) for (r, w), n in zip(wholes, visits, strict=True) if n and r == number
        ]
        if chosen:
            # The maps will meet the same bad records, and judge them against the real limit.
            bad = BadRecords(1.0 if stage.job.max_bad_records else 0, context)
            mapper = mapper_of(stage.job, route, bad)
            context.enter(chosen[0][0])
            for batch in mapper.transform(_records(route, chosen, mapper.columnar, bad, context)):
                sample.add(take(batch.keys, _spread(len(batch), _KEYS_PER_BATCH)))
    return sample.keys()


class _Sample:
    """A quantile sketch of about `limit` bytes. A key at level n stands for 2^n keys.

    A level is thinned by sorting it and moving every other key up, which shifts no quantile by more
    than one of its keys. Dropping keys at random would shift them by the square root of their
    number.
    """

    def __init__(self, limit: int, reducers: int) -> None:
        self._limit, self._reducers = limit, reducers
        self._levels = defaultdict[int, list[pa.Array]](list)
        self._counts = Counter[int]()
        self._bytes = 0
        self._random = np.random.default_rng(0)

    def add(self, keys: pa.Array) -> None:
        self._put(keys, 0)
        least = _LEAST_KEYS_PER_REDUCER * self._reducers
        while self._bytes > self._limit and self._counts.total() > least:
            [(level, count)] = self._counts.most_common(1)
            if count < 2:
                break
            self._bytes -= sum(piece.nbytes for piece in self._levels[level])
            del self._counts[level]
            keys = concat(self._levels.pop(level))
            self._put(take(keys, sort(keys).rows[self._random.integers(2) :: 2]), level + 1)

    def _put(self, keys: pa.Array, level: int) -> None:
        self._levels[level].append(keys)
        self._counts[level] += len(keys)
        self._bytes += keys.nbytes

    def keys(self) -> pa.Array:
        """Keys of equal weight: all that were added or, after thinning, the first of each range."""
        levels = list(self._levels)
        keys = concat([pa.nulls(0), *(piece for each in levels for piece in self._levels[each])])
        if not any(levels):
            return keys
        rows = sort(keys).rows
        weights = np.repeat(np.exp2(levels), [self._counts[each] for each in levels])
        ranks = weights[rows].cumsum()
        starts = np.arange(self._reducers) * ranks[-1] / self._reducers
        return take(keys, rows[ranks.searchsorted(starts, "right")])


def _records(
    route: Route,
    chosen: list[tuple[InputSplit, int]],
    columnar: bool,
    bad: BadRecords,
    context: TaskContext,
) -> Iterator[Batch]:
    format = route.format

    def places(choice: tuple[InputSplit, int]) -> list[tuple[InputSplit, int]]:
        whole, visits = choice
        size = max(min(whole.length // visits, _PLACE_BYTES), 1)
        pieces = format.cut(whole, size) if hasattr(format, "cut") else [whole]
        pieces = pieces if isinstance(pieces, Sequence) else list(pieces)
        wanted = _RECORDS_PER_PLACE * max(visits // max(len(pieces), 1), 1)
        return [(pieces[index], wanted) for index in _spread(len(pieces), visits).tolist()]

    def visit(place: tuple[InputSplit, int]) -> tuple[Batch | None, Any]:
        """Read one place, in a copy of the context, since places are read concurrently."""
        visitor = copy(context)
        visitor.memory = min(context.memory, _PLACE_MEMORY)
        with (
            visitor.active(),
            closing(read_split(format, place[0], columnar, bad, visitor)) as read,
        ):
            batch = next(read, None)
        return batch and batch.take(_spread(len(batch), place[1])), visitor.split

    threads = min(_MOST_AT_ONCE, *(threads_for(format, whole.source) for whole, _ in chosen))
    found = [place for some in concurrently(places, chosen, threads) for place in some]
    for batch, split in concurrently(visit, found, threads):
        context.tick()
        if batch:
            context.enter(split)
            yield batch


def _spread(length: int, count: int) -> np.ndarray:
    """Up to `count` indices below `length`, evenly spaced."""
    count = min(count, length)
    return (2 * np.arange(count) + 1) * length // max(2 * count, 1)
