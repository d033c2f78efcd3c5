"""Gives each kind of mapper, combiner and reducer the same interface: batches in, batches out."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from rayreduce.errors import RayReduceError, brief
from rayreduce.formats.protocols import InputFormat
from rayreduce.guard import guarded
from rayreduce.records.batch import Batch
from rayreduce.records.columns import holds_objects, to_python
from rayreduce.records.grouping import Groups, with_first_keys
from rayreduce.records.keys import UnsupportedKey, adopt_keys, key_column
from rayreduce.records.merging import batch_bytes
from rayreduce.records.mixtures import concat
from rayreduce.records.words import Rows
from rayreduce.spec.aggregators import Aggregator
from rayreduce.spec.job import JobSpec
from rayreduce.spec.program import Route
from rayreduce.spec.roles import Transform, batching_of, is_async, is_cogroup, needs_loop
from rayreduce.tasks.bad_records import BadRecords
from rayreduce.tasks.batches.forms import cut_by_schema
from rayreduce.tasks.batches.roles import BatchCombiner, BatchMapper, BatchReducer
from rayreduce.tasks.calls import (
    Chunk,
    RecordCombiner,
    RecordMapper,
    RecordReducer,
)
from rayreduce.tasks.cogroup import CogroupReducer
from rayreduce.tasks.concurrency.call import Caller, Convert, SerialCaller
from rayreduce.tasks.concurrency.caller import ConcurrentCaller
from rayreduce.tasks.concurrency.records import ConcurrentMapper, ConcurrentReducer
from rayreduce.tasks.describing import describe_record, why_bad


def mapper_of(job: JobSpec, route: Route, bad: BadRecords) -> Transform:
    role, aggregator = route.mapper, _aggregator_of(job)
    if role is None:
        return _IdentityMapper(job.reducers != 0, bad, aggregator)
    if isinstance(role, Transform):
        return _GivenTransform(role, "mapper", route.format)
    if batching := batching_of(role):
        return BatchMapper(role, batching, _caller_of(job, role), job, route, bad, aggregator)
    check = aggregator.check if aggregator else None
    if _is_concurrent(job, role):
        return ConcurrentMapper(role, job, bad, check)
    return RecordMapper(role, batch_bytes(job.memory), bad, check)


def combiner_of(job: JobSpec) -> Transform | Aggregator | None:
    role = job.combiner
    if role is None or isinstance(role, Aggregator):
        return _aggregator_of(job)
    if isinstance(role, Transform):
        return _GivenTransform(role, "combiner")
    if batching := batching_of(role):
        return BatchCombiner(role, batching, SerialCaller)
    return RecordCombiner(role, "combiner", batch_bytes(job.memory))


def reducer_of(job: JobSpec, routes: Sequence[Route]) -> Transform:
    role = job.reducer
    if job.concurrency and not is_async(role) and any(is_async(each.mapper) for each in routes):
        job = replace(job, concurrency=None)  # it was meant for an input's own mapper
    if role is None:
        return _IdentityReducer()
    if isinstance(role, Transform):
        return _GivenTransform(role, "reducer")
    if isinstance(role, Aggregator):
        return _Fold(role, lift=job.combiner not in (None, role))
    if batching := batching_of(role):
        return BatchReducer(role, batching, _caller_of(job, role))
    inputs = 1 + max(each.input for each in routes) if is_cogroup(role) else None
    if _is_concurrent(job, role):
        return ConcurrentReducer(role, job, inputs)
    if inputs:
        return CogroupReducer(role, batch_bytes(job.memory), inputs)
    return RecordReducer(role, "reducer", batch_bytes(job.memory))


def _aggregator_of(job: JobSpec) -> Aggregator | None:
    """The built-in reducer that takes the mapper's values, if one does."""
    role = job.combiner or job.reducer
    return role if isinstance(role, Aggregator) else None


def _is_concurrent(job: JobSpec, role: object) -> bool:
    return needs_loop(role) or job.concurrency_of(role) > 1


def _caller_of(job: JobSpec, role: object) -> Callable[[Any, Convert], Caller]:
    return partial(ConcurrentCaller, job=job) if _is_concurrent(job, role) else SerialCaller


class _GivenTransform(Transform):
    """A Transform that the job was given as its mapper, combiner or reducer."""

    def __init__(self, transform: Transform, role: str, format: InputFormat | None = None) -> None:
        self._inner = copy(transform)  # one object may have been given for two roles
        self._inner.cast(role, format)
        self.columnar = transform.columnar

    def transform(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        return self._inner.transform(batch.unmixed() for batch in batches)

    def group_sizes(self, batch: Groups) -> Rows:
        return self._inner.group_sizes(batch)


def sort_keys_of(job: JobSpec) -> Callable[[pa.Array], pa.Array] | None:
    """From a column of values to the column that orders them within a key."""
    function = job.sort_values
    if not function or isinstance(job.reducer, Aggregator):
        return None

    @guarded
    def sort_key(value: Any) -> Any:
        try:
            return _as_tuples(function(value) if callable(function) else value)
        except Exception as error:
            error.add_note(f"sort_values was on the value {brief(value)}.")
            raise

    def sort_keys(values: pa.Array) -> pa.Array:
        try:
            if function is True and not _may_hold_lists(values.type):
                return adopt_keys(values)
            return key_column([sort_key(value) for value in to_python(values)])
        except UnsupportedKey as error:
            error.add_note("Values are sorted as keys are. Give sort_values a function to a key.")
            raise

    return sort_keys


def _may_hold_lists(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind) and not holds_objects(kind):
        return any(_may_hold_lists(field.type) for field in kind)
    return bool(kind.num_fields)


def _as_tuples(key: Any) -> Any:
    """`key` with its lists as tuples, which sort in the same order and can be keys."""
    kind = type(key)
    nested = kind is list or (kind is tuple and list in map(type, key))
    return tuple(map(_as_tuples, key)) if nested else key


class _IdentityMapper(Transform):
    columnar = False  # so that a table's rows are the dicts that any other mapper would get

    def __init__(self, shuffles: bool, bad: BadRecords, aggregator: Aggregator | None) -> None:
        self._shuffles, self._bad, self._aggregator = shuffles, bad, aggregator

    def transform(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch in batches:
            if self._aggregator and not self._aggregator.takes_all(batch.values):
                batch = batch.take(np.fromiter(self._valid_rows(batch, self._aggregator), np.int64))
            yield Batch(adopt_keys(batch.keys), batch.values) if self._shuffles else batch

    def _valid_rows(self, batch: Batch, aggregator: Aggregator) -> Iterator[int]:
        records = Chunk(*batch.objects(), batch.offsets)
        for row, value in enumerate(records.values):
            try:
                aggregator.check(value)
            except RayReduceError as error:
                if not self._bad.allowed:
                    where = describe_record(records.offset(row), records.keys[row], value)
                    error.add_note(f"It is in {where}.")
                    raise
                self._bad.skip(records.offset(row), why_bad(error, value), value, records.keys[row])
            else:
                yield row


class _IdentityReducer(Transform):
    def transform(self, batches: Any) -> Iterator[Batch]:
        return (piece for batch in with_first_keys(batches) for piece in cut_by_schema(batch))


class _Fold(Transform):
    """A built-in reducer. Its input is partial results, unless a combiner of the user's ran."""

    def __init__(self, aggregator: Aggregator, *, lift: bool) -> None:
        self._aggregator, self._lift = aggregator, lift

    def transform(self, batches: Any) -> Iterator[Batch]:
        for batch in filter(len, self._partials(batches)):
            yield Batch(batch.keys, self._aggregator.finish(batch.values))

    def _partials(self, batches: Iterator[Groups]) -> Iterator[Batch]:
        held = Batch(pa.nulls(0), pa.nulls(0))  # until we know whether its last group goes on
        for batch in batches:
            keys, sizes = batch.group_keys(), batch.sizes.copy()
            values = self._aggregator.lift(batch.values) if self._lift else batch.values
            if batch.continues:
                keys, values = (
                    concat([held.keys[-1:], keys[1:]]),
                    concat([held.values[-1:], values]),
                )
                sizes[0] += 1
            yield held.slice(0, len(held) - batch.continues)
            numbers = np.repeat(np.arange(len(sizes)), sizes)
            held = Batch(keys, self._aggregator.fold(values, numbers, len(sizes)))
        yield held
