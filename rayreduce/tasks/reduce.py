"""A reduce attempt: fetch, sort and merge, group, reduce and write."""

import heapq
import pickle
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import numpy as np

from rayreduce.context import TaskContext
from rayreduce.errors import brief
from rayreduce.records.columns import to_python
from rayreduce.records.grouping import Groups
from rayreduce.records.merging import Sorter
from rayreduce.shuffle.gathering import Gatherer
from rayreduce.shuffle.segment import Inputs
from rayreduce.spec.roles import Transform, is_cogroup
from rayreduce.spec.work import HeavyKey, PartitionReport, TaskReport
from rayreduce.tasks.cogroup import within_inputs
from rayreduce.tasks.counting import FETCH_SHARE, MeteredInputs, counted, start_counters
from rayreduce.tasks.failures import attach_partition, blames_record
from rayreduce.tasks.joins import KeyCensus
from rayreduce.tasks.map import partitioner_of
from rayreduce.tasks.package import opened
from rayreduce.tasks.plan import Shared
from rayreduce.tasks.roles import reducer_of, sort_keys_of
from rayreduce.tasks.writing import AttemptOutput

_HEAVY_KEYS = 5
_BATCHES_AFTER_FAILURE = 1000


def run_reduce(
    package: bytes, stage: int, shared: bytes, reducers: int, inputs: Inputs, context: TaskContext
) -> TaskReport:
    with (
        opened(package, stage, context) as program,
        AttemptOutput(program, stage, "r", context) as output,
    ):
        this = program.stage(stage)
        job = this.job
        plan: Shared = pickle.loads(shared)
        context.reducers = reducers
        start_counters(context)
        reducer = reducer_of(job, this.routes)
        census, tally = KeyCensus(), _Tally(reducer, context)
        gatherer = Gatherer(context, partitioner_of(job, plan.bounds).assign, census.add)
        sort_keys = sort_keys_of(job)
        if sort_keys and is_cogroup(job.reducer):
            sort_keys = within_inputs(sort_keys)

        with Sorter(job.memory, sort_keys, context.tick) as sorter:
            with context.phase("sort"):
                gatherer.fill(sorter, MeteredInputs(inputs, context.meter), job.memory)
            census.check(this)
            groups = tally.watch(context.timed("sort", sorter.groups()), sorter.records)
            reduced = context.timed("reducer", reducer.transform(groups))
            try:
                output.write_part(
                    plan.informed(this.output_format),
                    counted(reduced, "reduce_output_records", context),
                )
            except Exception as error:
                if blames_record(error) or isinstance(error, MemoryError):  # as a hot key causes
                    attach_partition(error, tally.after_failure(groups, sorter.records))
                raise

        context.counter("task", "spilled_records").add(sorter.spilled_records)
        return TaskReport(
            counters=context.counters(),
            files=output.files(),
            seconds=dict(context.seconds),
            heavy_keys=tally.heavy_keys(),
        )


class _Tally:
    """Counts the groups and their records as they pass, and remembers the largest."""

    def __init__(self, reducer: Transform, context: TaskContext) -> None:
        self._sizes_of = reducer.group_sizes
        self._context = context
        self._heaviest: dict[int, HeavyKey] = {}  # by the group's number

    def watch(self, batches: Iterator[Groups], total: int) -> Iterator[Groups]:
        groups = self._context.counter("task", "reduce_input_groups")
        passed = open_size = 0
        for batch in batches:
            sizes = self._sizes_of(batch).copy()
            share = (passed + len(batch)) / total
            self._context.meter.give(int(sizes.sum()), FETCH_SHARE + (1 - FETCH_SHARE) * share)
            self._context.counter("task", "reduce_input_records").add(int(sizes.sum()))
            sizes[0] += open_size * batch.continues
            self._note_largest(batch, sizes, int(groups.value) - batch.continues)
            groups.add(len(sizes) - batch.continues)
            passed, open_size = passed + len(batch), sizes[-1]
            yield batch

    def _note_largest(self, batch: Groups, sizes: np.ndarray, first_number: int) -> None:
        full = len(self._heaviest) == _HEAVY_KEYS
        floor = min(heavy.records for heavy in self._heaviest.values()) if full else 0
        if len(larger := np.flatnonzero(sizes > floor)):
            largest = larger[np.argsort(-sizes[larger], kind="stable")[:_HEAVY_KEYS]]
            for group, key in zip(largest, to_python(batch.group_keys(largest)), strict=True):
                self._heaviest[first_number + group] = HeavyKey(brief(key), int(sizes[group]))
            ranked = heapq.nlargest(_HEAVY_KEYS, self._heaviest.items(), lambda e: e[1].records)
            self._heaviest = dict(ranked)

    def after_failure(self, rest: Iterator[Groups], total: int) -> PartitionReport:
        """It reads on to the end of the open group, which may be the hot key that failed."""
        groups = self._context.counter("task", "reduce_input_groups")
        seen = groups.value
        with suppress(Exception):  # the first error is the one to report
            for _ in islice(rest, _BATCHES_AFTER_FAILURE):
                if groups.value > seen:
                    break
        passed = int(self._context.counter("task", "reduce_input_records").value)
        return PartitionReport(max(total, passed), self.heavy_keys())

    def heavy_keys(self) -> tuple[HeavyKey, ...]:
        return tuple(self._heaviest.values())
