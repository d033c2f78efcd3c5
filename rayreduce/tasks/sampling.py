"""A sample of the keys that the maps will emit, from which RangePartitioner takes its ranges."""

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
from rayreduce.records.weights import LEAST_MEMORY
from rayreduce.sizes import KiB, MiB
from rayreduce.spec.program import Route, Stage
from rayreduce.tasks.bad_records import BadRecords
from rayreduce.tasks.inputs import threads_for
from rayreduce.tasks.reading import read_split
from rayreduce.tasks.roles import mapper_of

_PLACES_PER_REDUCER, _MAX_PLACES = 16, 4096  # sorted input is balanced only by spreading these
_PLACE_BYTES = 16 * KiB
_RECORDS_PER_PLACE = 64  # few, since the mapper may be slow
_KEYS_PER_BATCH = 4096
_LEAST_KEYS_PER_REDUCER = 8  # however long they are, or some reducers would get no range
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
    return concat(sample.pieces)


class _Sample:
    """Keys that each had the same chance to stay, which halves when they exceed `limit` bytes."""

    def __init__(self, limit: int, reducers: int) -> None:
        self.pieces = [pa.nulls(0)]
        self._limit, self._least = limit, _LEAST_KEYS_PER_REDUCER * reducers
        self._bytes = self._count = 0
        self._chance = 1.0
        self._random = np.random.default_rng(0)  # a stride could match a pattern in the keys

    def add(self, keys: pa.Array) -> None:
        self._keep(keys, self._chance)
        while self._bytes > self._limit and self._count > self._least:
            held, self.pieces = self.pieces, [pa.nulls(0)]
            self._bytes = self._count = 0
            self._chance /= 2
            for piece in held:
                self._keep(piece, 0.5)

    def _keep(self, keys: pa.Array, chance: float) -> None:
        if chance < 1:
            keys = take(keys, np.flatnonzero(self._random.random(len(keys)) < chance))
        if len(keys):
            self.pieces.append(keys)
            self._bytes += keys.nbytes
            self._count += len(keys)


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
        """With a context of its own, since places are visited side by side."""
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
