"""Planning a stage: its splits, its maps, its reducers and, for a total order, its key ranges.

Every size that the job leaves unset follows from the input alone, never from the machine, so
that a job writes the same bytes wherever it runs.
"""

import pickle
import time
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from contextvars import copy_context
from math import ceil
from typing import NamedTuple

import cloudpickle
import pyarrow as pa
from xxhash import xxh3_64_intdigest as _checksum

from rayreduce.commit.areas import Area, area_of
from rayreduce.context import TaskContext
from rayreduce.errors import RayReduceError, shown
from rayreduce.formats.files import FileInputFormat, FileSplit
from rayreduce.formats.handover import Handover
from rayreduce.formats.protocols import InputSplit, OutputFormat
from rayreduce.fs.threads import concurrently
from rayreduce.shuffle.partitions import WORKSTATION, reducers_for
from rayreduce.sizes import KiB, MiB
from rayreduce.spec.job import JobSpec
from rayreduce.spec.partitioners import HashPartitioner, RangePartitioner
from rayreduce.spec.program import Program, Stage
from rayreduce.spec.work import KeptPart, MapPlan, StagePlan
from rayreduce.tasks.commit import begin_stage
from rayreduce.tasks.inputs import find_all, inherited_types, threads_for
from rayreduce.tasks.package import bare_program, fingerprints_of, opened
from rayreduce.tasks.resume.fingerprints import Fingerprint, digest_of_input, digest_of_sources
from rayreduce.tasks.resume.kept import Receipt, ResumeState, read_state, write_receipt
from rayreduce.tasks.resume.takeover import begin_run, within_limit
from rayreduce.tasks.sampling import sample_keys
from rayreduce.tasks.writing import AttemptOutput

MAX_MAPS = 2_000_000

_SMALLEST_SPLIT, _LARGEST_SHARE = 2 * MiB, 128 * MiB
_MANY_MAPS = 40_000  # enough for several rounds on any cluster; more would only load the JobTracker
_REQUEST = 64 * KiB  # what it costs to ask an object store for a file, in bytes that could be read


class Map(NamedTuple):
    route: int
    splits: list[InputSplit]


class Layout(NamedTuple):
    maps: list[Map]
    reducers: int


class Shared(NamedTuple):
    """What each task of a stage is told."""

    maps: int
    reducers: int
    partition_size: int
    """As in `StagePlan`."""
    bounds: pa.Array | None
    column_types: pa.Schema | None
    """Of the job's input, if it has any and the output format can use them."""
    keeps_parts: bool = False
    """Whether each finished part gets a receipt, for a resume."""
    cuts: int = 0
    """A checksum of the maps' sizes, so that no receipt fits an input that was cut otherwise."""

    def informed(self, format: OutputFormat) -> OutputFormat:
        if self.column_types is not None:
            format.inherit_types(self.column_types)  # type: ignore[attr-defined]
        return format


def run_plan(package: bytes, stage: int, context: TaskContext) -> StagePlan:
    with opened(package, stage, context) as program:
        stages, area = fingerprints_of(package), area_of(program.output, program.id)
        others = begin_stage(program, stage, stages, context)
        run = read_state(area) if program.resume and stage else None
        if run and stage < run.kept_stages:
            return _finished(program, stage)
        this = program.stage(stage)
        wholes = find_all(this, context)
        types = inherited_types(program, stage, wholes)
        begins_run = bool(stages) and stage == 0
        # Before the layout, which may decompress the whole input of a stage that is then skipped.
        if begins_run and not this.is_last:
            run = _begin(program, stages, wholes, others, context)
            if run.kept_stages:
                return _finished(program, stage)
        maps, reducers = lay_out(this, wholes, area, context)
        keeps_parts = bool(stages) and max(reducers, 0 if this.job.reducers else len(maps)) > 1
        if begins_run and this.is_last and (keeps_parts or others):
            run = _begin(program, stages, wholes, others, context)
        bounds = None
        if isinstance(this.job.partitioner, RangePartitioner) and reducers > 1:
            context.reducers = reducers
            with AttemptOutput(program, stage, "m", context):  # whose files are not kept
                bounds = RangePartitioner.fit(sample_keys(this, wholes, context), reducers).bounds
        is_hashed = type(this.job.partitioner or HashPartitioner()) is HashPartitioner
        size = _partition_size(this.job) if this.job.reducers is None and is_hashed else 0
        plans = tuple(map(_plan_of, maps))
        cuts = _checksum(array("Q", [plan.size for plan in plans]))
        shared = pickle.dumps(Shared(len(maps), reducers, size, bounds, types, keeps_parts, cuts))
        receipts = run.kept_parts if run and stage == run.kept_stages else ()
        kept = [each.part for each in receipts if each.plan == _checksum(shared)]
        return StagePlan(plans, reducers, shared, size, within_limit(kept, this.job))


def _begin(
    program: Program,
    stages: tuple[Fingerprint, ...],
    wholes: list[tuple[int, InputSplit]],
    others: list[str],
    context: TaskContext,
) -> ResumeState:
    first = program.stage(0)
    sources = digest_of_sources(first, stages[0])
    state = ResumeState(stages, sources, digest_of_input(first, wholes), time.time_ns())
    return begin_run(program, state, others, context.tick)


def _finished(program: Program, stage: int) -> StagePlan:
    return StagePlan((), 0, finished=Handover.read(program.handover(stage)).status)


def keep_part(package: bytes, stage: int, shared: bytes, reducers: int, part: KeptPart) -> None:
    """After a map, which has no `reducers`, or a reduce: leave a receipt, if it wrote a part."""
    plan: Shared = pickle.loads(shared)
    if plan.keeps_parts and (reducers or not plan.reducers):
        program = bare_program(package)
        receipt = Receipt(_checksum(shared), reducers or plan.maps, part)
        write_receipt(area_of(program.output, program.id), stage, receipt)


def lay_out(
    stage: Stage, wholes: list[tuple[int, InputSplit]], area: Area, context: TaskContext
) -> Layout:
    if stage.first_records:
        return _uncut(stage, wholes)
    formats = [route.format for route in stage.routes]
    threads = [threads_for(formats[number], whole.source) for number, whole in wholes]
    # Many tiny objects are as much work as a few large ones.
    least = [_REQUEST if count > 1 and not stage.job.split_size else 0 for count in threads]
    weight = sum(max(whole.length, floor) for (_, whole), floor in zip(wholes, least, strict=True))
    usual = split_size_for(weight)

    def cut(found: tuple[int, InputSplit]) -> tuple[int, Iterable[InputSplit]]:
        format, whole = formats[found[0]], found[1]
        size = int(stage.job.split_size or getattr(whole, "block_size", None) or usual)
        if isinstance(format, FileInputFormat) and isinstance(whole, FileSplit):
            share = whole.length / max(weight, 1)
            if pieces := format.cut_compressed(whole, size, share, area):
                return size, pieces
        return size, format.cut(whole, size) if hasattr(format, "cut") else [whole]

    maps: list[Map] = []
    room = -1  # that is left in the last map: none, before there is one
    has_large = any(whole.length > int(stage.job.split_size or usual) for _, whole in wholes)
    variables = copy_context()  # so that each thread finds this task, and notices a cancel
    cuts = concurrently(
        lambda found: variables.copy().run(cut, found), wholes, min(threads) if has_large else 1
    )
    for (number, whole), floor, (size, pieces) in zip(wholes, least, cuts, strict=True):
        packs = getattr(formats[number], "packs", True) and whole.length < size
        for split in pieces:
            cost = max(split.length, floor)
            if not (packs and cost <= room and maps[-1].route == number):
                maps.append(Map(number, []))
                room = size if packs else -1
            maps[-1].splits.append(split)
            room -= cost
            _check_count(maps)
        context.tick()

    total = sum(whole.length for _, whole in wholes)
    reducers = stage.job.reducers
    if reducers is None:
        reducers = reducers_for(total, _partition_size(stage.job))
    return Layout(maps, reducers)


def _uncut(stage: Stage, wholes: list[tuple[int, InputSplit]]) -> Layout:
    """One map for each route, which stops when it has read enough."""
    maps: dict[int, Map] = {}
    for number, whole in wholes:
        maps.setdefault(number, Map(number, [])).splits.append(whole)
    return Layout(list(maps.values()), 1 if stage.job.reducers is None else stage.job.reducers)


def split_size_for(size: int) -> int:
    """The default for an input of that many bytes."""
    modest = min(max(ceil(size / WORKSTATION), _SMALLEST_SPLIT), _LARGEST_SHARE)
    return max(modest, ceil(size / _MANY_MAPS))


def _partition_size(job: JobSpec) -> int:
    """A quarter of a task's memory is about what it can sort without spilling."""
    return min(max(job.memory // 4, _LARGEST_SHARE // 4), _LARGEST_SHARE)


def _check_count(maps: list[Map]) -> None:
    if len(maps) > MAX_MAPS:
        raise RayReduceError(f"The job would have over {MAX_MAPS:,} maps. Raise its split_size.")


def _plan_of(task: Map) -> MapPlan:
    first, *rest = task.splits
    label = shown(first.source)
    if rest:
        label += f" and {len(rest):,} more"
    elif (start := getattr(first, "start", 0)) or getattr(first, "section", None):
        label += f" from {start:,}"
    size = int(sum(split.length for split in task.splits))
    return MapPlan(cloudpickle.dumps(tuple(task)), size, tuple(_best_hosts(task.splits)), label)


def _best_hosts(splits: Iterable[InputSplit]) -> Iterator[str]:
    """The nodes that hold most of some splits."""
    held: Counter[str] = Counter()
    for split in splits:
        held.update(dict.fromkeys(getattr(split, "hosts", ()), split.length))
    most = max(held.values(), default=0)
    return (host for host, size in held.most_common() if 2 * size >= most)
