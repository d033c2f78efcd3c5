"""A sample of the keys that the maps will emit, from which RangePartitioner takes its ranges."""

from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np
import pyarrow as pa

from rayreduce.context import TaskContext
from rayreduce.formats.protocols import InputSplit
from rayreduce.records.arrays import take
from rayreduce.records.batch import Batch
from rayreduce.records.mixtures import concat
from rayreduce.sizes import KiB
from rayreduce.spec.program import Route, Stage
from rayreduce.tasks.reading import BadRecords, read_split
from rayreduce.tasks.roles import mapper_of

_PLACES_PER_REDUCER, _MAX_PLACES = 16, 4096  # sorted input is balanced only by spreading these
_PLACE_BYTES = 16 * KiB
_RECORDS_PER_PLACE = 64  # few, since the mapper may be slow
_KEYS_PER_BATCH = 4096


def sample_keys(
    stage: Stage, wholes: Sequence[tuple[int, InputSplit]], context: TaskContext
) -> pa.Array:
    """Map a few records from places spread evenly over the input's bytes."""
    count = min(_PLACES_PER_REDUCER * context.reducers, _MAX_PLACES)
    ends = np.cumsum([whole.length + 1 for _, whole in wholes])
    places = (np.arange(count) + 0.5) / count * ends[-1] if wholes else np.empty(0)
    visits = np.bincount(np.searchsorted(ends, places), minlength=len(wholes))

    keys = [pa.nulls(0)]
    for number, route in enumerate(stage.routes):
        chosen = [
            (w, int(n)) for (r, w), n in zip(wholes, visits, strict=True) if n and r == number
        ]
        if chosen:
            # The maps will meet the same bad records, and judge them against the real limit.
            bad = BadRecords(1.0 if stage.job.max_bad_records else 0, context)
            mapper = mapper_of(stage.job, route, bad)
            context.split, context.input_file = chosen[0][0], chosen[0][0].source
            for batch in mapper.transform(_records(route, chosen, mapper.columnar, bad, context)):
                keys.append(take(batch.keys, _spread(len(batch), _KEYS_PER_BATCH)))
    return concat(keys)


def _records(
    route: Route,
    chosen: list[tuple[InputSplit, int]],
    columnar: bool,
    bad: BadRecords,
    context: TaskContext,
) -> Iterator[Batch]:
    for whole, visits in chosen:
        size = max(min(whole.length // visits, _PLACE_BYTES), 1)
        pieces = route.format.cut(whole, size) if hasattr(route.format, "cut") else [whole]
        pieces = pieces if isinstance(pieces, Sequence) else list(pieces)
        for index in _spread(len(pieces), visits).tolist():
            wanted = _RECORDS_PER_PLACE * max(visits // len(pieces), 1)
            with closing(
                read_split(route.format, pieces[index], columnar, bad, context)
            ) as batches:
                if batch := next(batches, None):
                    yield batch.take(_spread(len(batch), wanted))


def _spread(length: int, count: int) -> np.ndarray:
    """Up to `count` indices below `length`, evenly spaced."""
    count = min(count, length)
    return (2 * np.arange(count) + 1) * length // max(2 * count, 1)
