"""A map's output buffer: what it holds between one spill and the next."""

from rayreduce.context import TaskContext
from rayreduce.records.allocator import release_excess
from rayreduce.records.arrays import take
from rayreduce.records.batch import Batch
from rayreduce.records.grouping import joined
from rayreduce.records.merging import Load
from rayreduce.records.numbering import number_keys
from rayreduce.spec.aggregators import Aggregator
from rayreduce.spec.job import JobSpec
from rayreduce.tasks.combining import Combining
from rayreduce.tasks.roles import combiner_of


def buffer_for(job: JobSpec, context: TaskContext, passes: int) -> "Buffer":
    combiner = combiner_of(job)
    if isinstance(combiner, Aggregator):
        return FoldingBuffer(job.memory, combiner, context)
    if combiner and passes:
        return CombiningBuffer(job.memory, Combining(job, combiner, context, passes))
    return Buffer(job.memory)


class Buffer:
    def __init__(self, memory: int) -> None:
        self._memory = memory
        self._batches: list[Batch] = []
        self._load = Load()

    @property
    def is_full(self) -> bool:
        return self._load.cost >= self._memory

    def is_widened_by(self, batch: Batch) -> bool:
        """Whether `batch` has so wide a type that giving it to every row would take too much."""
        load = self._load.plus(batch)
        return load.cost - load.apart > self._memory // 2 and load.widest > self._load.widest

    def add(self, batch: Batch) -> None:
        self._batches.append(batch)
        self._load = self._load.plus(batch)

    def drain(self) -> Batch | None:
        """Empty the buffer, and return what should be spilled."""
        self._load = Load()
        return _emptied(self._batches)


class CombiningBuffer(Buffer):
    """For a combiner of the user's, which runs when the buffer is drained."""

    def __init__(self, memory: int, combine: Combining) -> None:
        super().__init__(memory)
        self._combine = combine

    def drain(self) -> Batch | None:
        self._load = Load()
        return _emptied(self._combine(self._batches))


class FoldingBuffer(Buffer):
    """For a built-in reducer. When it fills, it folds each key's values into one partial result.

    If that frees half of it, it goes on without a spill. So a map sends each key once, however
    long its input, unless the keys themselves outgrow its memory.
    """

    def __init__(self, memory: int, aggregator: Aggregator, context: TaskContext) -> None:
        super().__init__(memory)
        self._aggregator, self._context = aggregator, context
        self._folded: list[Batch] = []

    @property
    def is_full(self) -> bool:
        return not self._batches and self._load.cost > self._memory // 2

    def add(self, batch: Batch) -> None:
        super().add(batch)
        if self._load.cost >= self._memory:
            self._fold()

    def drain(self) -> Batch | None:
        self._fold()
        self._load = Load()
        self._context.counter("task", "combine_output_records").add(sum(map(len, self._folded)))
        return _emptied(self._folded)

    def _fold(self) -> None:
        with self._context.phase("combiner"):
            if not self._batches:
                return
            count = sum(map(len, self._batches))
            self._context.counter("task", "combine_input_records").add(count)
            lift = self._aggregator.lift
            held = joined([*self._folded, *(Batch(b.keys, lift(b.values)) for b in self._batches)])
            self._folded, self._batches = [], []
            release_excess(self._memory)
            numbers, examples = number_keys(held.keys)
            partials = self._aggregator.fold(held.values, numbers, len(examples))
            self._folded = [Batch(take(held.keys, examples), partials)]
            self._load = Load().plus(self._folded[0])


def _emptied(batches: list[Batch]) -> Batch | None:
    """All of `batches` as one. The list is left empty, so that their memory can go."""
    whole = joined(batches) if batches else None
    batches.clear()
    return whole
