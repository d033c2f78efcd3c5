"""Shrinks a spill before the shuffle, by a combiner of the user's."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from rayreduce.context import TaskContext
from rayreduce.records.allocator import release_excess
from rayreduce.records.arrays import from_numpy, take, to_numpy
from rayreduce.records.batch import Batch
from rayreduce.records.grouping import Groups, joined
from rayreduce.records.merging import Sorter, pieces
from rayreduce.records.numbering import number_keys
from rayreduce.records.sorting import sort
from rayreduce.spec.job import JobSpec
from rayreduce.spec.roles import Transform
from rayreduce.tasks.calls import RecordCombiner
from rayreduce.tasks.counting import counted
from rayreduce.tasks.roles import sort_keys_of

_ALWAYS_COMBINED = 4096  # keys, so that a faulty combiner shows on the smallest input


class Combining:
    def __init__(
        self, job: JobSpec, combiner: Transform, context: TaskContext, passes: int
    ) -> None:
        self._job, self._combiner, self._context, self._passes = job, combiner, context, passes

    def __call__(self, batches: list[Batch]) -> list[Batch]:
        """It empties `batches`, so that their memory can go once they are joined."""
        with self._context.phase("combiner"):
            for _ in range(self._passes):
                if batches:
                    spill = joined(batches)
                    batches.clear()
                    release_excess(self._job.memory)
                    batches = self._combine(self._combiner, spill)
        return batches

    def _combine(self, combiner: Transform, spill: Batch) -> list[Batch]:
        if isinstance(combiner, RecordCombiner) and not self._job.sort_values:
            return self._call_in_any_order(combiner, spill)
        with Sorter(self._job.memory, sort_keys_of(self._job), self._context.tick) as sorter:
            sorter.add(spill)
            return self._call(combiner, sorter.groups())

    def _call(self, combiner: Transform, groups: Iterator[Groups]) -> list[Batch]:
        context = self._context
        groups = counted(context.timed("sort", groups), "combine_input_records", context)
        return list(counted(combiner.transform(groups), "combine_output_records", context))

    def _call_in_any_order(self, combiner: RecordCombiner, spill: Batch) -> list[Batch]:
        """Most keys have one value in a spill. They skip a combiner that is also the reducer,
        and so will see them anyway. Any other might change them, so it gets every key."""
        with self._context.phase("sort"):
            numbers, examples = number_keys(spill.keys)
            sizes = np.bincount(numbers)
            alone = (sizes == 1) & bool(self._job.combiner == self._job.reducer)
            alone[:_ALWAYS_COMBINED] = False
        if _is_constant(spill.values):
            combined = self._call_on_tallies(combiner, spill, examples[~alone], sizes[~alone])
        else:
            with self._context.phase("sort"):
                rows = sort(from_numpy(numbers)).rows[np.repeat(~alone, sizes)]
            del numbers
            combined = self._call(combiner, self._groups(spill, rows, sizes[~alone]))
        return [*combined, spill.take(examples[alone])] if alone.any() else combined

    def _call_on_tallies(
        self, combiner: RecordCombiner, spill: Batch, examples: np.ndarray, sizes: np.ndarray
    ) -> list[Batch]:
        """Where all values are alike, as when counting, a group is a key and a size."""
        self._context.counter("task", "combine_input_records").add(int(sizes.sum()))
        keys = take(spill.keys, examples)
        tallies = (
            Batch(keys[piece], from_numpy(sizes[piece]))
            for piece in pieces([keys], np.arange(len(keys)), self._job.memory)
        )
        combined = combiner.transform_tallies(tallies, spill.values[0].as_py())
        return list(counted(combined, "combine_output_records", self._context))

    def _groups(self, spill: Batch, rows: np.ndarray, sizes: np.ndarray) -> Iterator[Groups]:
        firsts = np.zeros(len(rows), np.bool_)
        firsts[np.cumsum(sizes) - sizes] = True
        for piece in pieces([spill.keys, spill.values], rows, self._job.memory):
            yield Groups(spill, rows[piece], firsts[piece])


def _is_constant(values: pa.Array) -> bool:
    if values.type != pa.int64() or values.null_count:
        return bool(values.null_count == len(values))
    numbers = to_numpy(values, np.int64)
    return bool(numbers[0] == numbers[-1] and (numbers == numbers[0]).all())
