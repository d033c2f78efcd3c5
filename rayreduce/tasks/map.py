"""A map attempt: read, map, combine, partition and spill."""

import pickle
from collections.abc import Generator, Iterator

import pyarrow as pa
import xxhash

from rayreduce.context import TaskContext
from rayreduce.records.batch import Batch
from rayreduce.records.columns import storable
from rayreduce.records.merging import FAN_IN, sorting_cost
from rayreduce.shuffle.cutting import cut_segments
from rayreduce.shuffle.partitions import Span, grown
from rayreduce.shuffle.segment import Segment, position_of
from rayreduce.sizes import MiB
from rayreduce.spec.job import JobSpec
from rayreduce.spec.partitioners import (
    FunctionPartitioner,
    HashPartitioner,
    Partitioner,
    RangePartitioner,
)
from rayreduce.spec.roles import is_cogroup
from rayreduce.spec.work import TaskReport
from rayreduce.tasks.bad_records import BadRecords
from rayreduce.tasks.buffering import buffer_for
from rayreduce.tasks.cogroup import tagged
from rayreduce.tasks.counting import counted, start_counters
from rayreduce.tasks.joins import key_families
from rayreduce.tasks.package import opened
from rayreduce.tasks.plan import Shared
from rayreduce.tasks.reading import first_records, read_splits
from rayreduce.tasks.roles import mapper_of, sort_keys_of
from rayreduce.tasks.writing import AttemptOutput

_REHEARSED_PASSES = (1, 2, 0)  # a real job may combine a record any number of times
_LEAST_TO_MERGE = 64 * MiB  # of task_memory: with less, a run's segments would be too small


def run_map(
    package: bytes, stage: int, shared: bytes, splits: bytes, compress: bool, context: TaskContext
) -> Generator[Segment, None, TaskReport]:
    """Yield the segments of each spill or, in a map-only job, write a part."""
    with (
        opened(package, stage, context) as program,
        AttemptOutput(program, stage, "m", context) as output,
    ):
        this = program.stage(stage)
        job = this.job
        plan: Shared = pickle.loads(shared)
        context.reducers = plan.reducers
        route_number, pieces = pickle.loads(splits)
        route = this.routes[route_number]
        context.enter(pieces[0])
        context.has_several_files = len({piece.source for piece in pieces}) > 1
        start_counters(context)
        bad = BadRecords(job.max_bad_records, context)
        checksum = xxhash.xxh3_64()

        mapper = mapper_of(job, route, bad)
        records = read_splits(route.format, pieces, mapper.columnar, bad, context)
        if this.first_records:
            records = first_records(records, this.first_records)
        mapped = context.timed("mapper", mapper.transform(context.timed("read", records)))
        mapped = counted(mapped, "map_output_records", context)
        if context.reducers == 0:
            output.write_part(plan.informed(this.output_format), mapped)
        else:
            joining = job.reducer is not None and len(this.routes) > 1
            passes = _REHEARSED_PASSES[context.partition % 3] if program.rehearsal else 1
            tag = route.input if is_cogroup(job.reducer) else None
            spiller = _Spiller(job, plan, route_number if joining else None, tag, passes, context)
            segments = context.timed("spill", spiller.segments(mapped, compress))
            for number, segment in enumerate(segments):
                checksum.update(segment.data.checksum.to_bytes(8))
                context.counter("task", "shuffle_bytes").add(segment.data.raw_size)
                position = position_of(context.partition, context.attempt, number)
                with context.phase("shuffle"):
                    yield segment._replace(position=position)

        context.counter("task", "bad_records").add(bad.count)
        return TaskReport(
            counters=context.counters(),
            checksum=checksum.intdigest(),
            files=output.files(),
            seconds=dict(context.seconds),
            bad_records=tuple(bad.samples),
        )


class _Spiller:
    """Each time that the map's buffer fills, its records are partitioned and sent."""

    def __init__(
        self,
        job: JobSpec,
        plan: Shared,
        route: int | None,
        tag: int | None,
        passes: int,
        context: TaskContext,
    ) -> None:
        self._job, self._plan, self._route, self._context = job, plan, route, context
        self._tag = tag
        self._partitioner = partitioner_of(job, plan.bounds)
        self._buffer = buffer_for(job, context, passes)
        self._sorted_size: int | None = None
        self._spilled = 0  # bytes

    def segments(self, batches: Iterator[Batch], compress: bool) -> Iterator[Segment]:
        buffer, is_first = self._buffer, True
        for batch in batches:
            if buffer.is_widened_by(batch):
                yield from self._spill(compress, is_only=False)
                is_first = False
            buffer.add(batch)
            if buffer.is_full:
                yield from self._spill(compress, is_only=False)
                is_first = False
        yield from self._spill(compress, is_only=is_first)

    def _spill(self, compress: bool, *, is_only: bool) -> Iterator[Segment]:
        context, label = self._context, None
        if (spill := self._buffer.drain()) is None:
            return
        if self._tag is not None:
            spill = Batch(spill.keys, tagged(spill.values, self._tag))
        context.counter("task", "spilled_records").add(len(spill))
        self._spilled += spill.nbytes
        count = self._partition_count()
        partitions = self._partitioner.assign(spill.keys, count)
        if self._route is not None:
            label = self._route, key_families(spill.keys, self._partitioner)
        self._sorted_size = self._sorted_size or self._size_to_merge(spill, is_only)
        for segment in cut_segments(
            [spill.keys, storable(spill.values)],
            partitions,
            Span(0, count, count),
            memory=self._job.memory,
            label=label,
            compress=compress,
            sorted_size=self._sorted_size,
        ):
            context.tick()
            yield segment

    def _partition_count(self) -> int:
        """What the stage will need, if its other maps give as much as this one has."""
        plan = self._plan
        if not plan.partition_size:
            return plan.reducers
        return grown(plan.reducers, self._spilled * plan.maps, plan.partition_size)

    def _size_to_merge(self, spill: Batch, is_only: bool) -> int | None:
        """The size of sorted segments, if the reduces had better merge those than spill to disk.

        Several reduces would get more runs from maps that spill often than they make themselves.
        """
        job, cost = self._job, sorting_cost(spill)
        maps, reducers = self._plan.maps, self._plan.reducers
        can_merge = job.memory >= _LEAST_TO_MERGE and not sort_keys_of(job)
        can_merge &= not self._plan.partition_size  # a run is for one known reduce
        are_few = maps <= FAN_IN and (is_only or reducers == 1)
        if not (can_merge and are_few and cost * maps > job.memory * reducers):
            return None
        runs = maps if is_only and 2 * cost < job.memory else FAN_IN  # other maps may spill twice
        return job.memory // (2 * max(runs, 4))


def partitioner_of(job: JobSpec, bounds: pa.Array | None) -> Partitioner:
    partitioner = job.partitioner or HashPartitioner()
    if isinstance(partitioner, RangePartitioner):
        return RangePartitioner(bounds=bounds)
    return partitioner if isinstance(partitioner, Partitioner) else FunctionPartitioner(partitioner)
