"""Planning a stage: its splits, its maps, its reducers and, for a total order, its key ranges.

Every size that the job leaves unset follows from the input alone, never from the machine, so
that a job writes the same bytes wherever it runs.
"""

import pickle
from collections import Counter
from collections.abc import Iterable, Iterator
from math import ceil
from typing import NamedTuple

import cloudpickle
import pyarrow as pa

from rayreduce.context import TaskContext
from rayreduce.errors import RayReduceError
from rayreduce.formats.files import FileInputFormat
from rayreduce.formats.protocols import InputSplit
from rayreduce.fs.listing import glob, stat
from rayreduce.fs.uris import join
from rayreduce.sizes import MiB
from rayreduce.spec.partitioners import RangePartitioner
from rayreduce.spec.program import Stage
from rayreduce.spec.work import MapPlan, StagePlan
from rayreduce.tasks.commit import SUCCESS, begin_stage
from rayreduce.tasks.package import opened
from rayreduce.tasks.sampling import sample_keys

MAX_MAPS = 2_000_000

_WORKSTATION = 16  # tasks: a modest input gets this many, unless they would be tiny
_MOST_REDUCERS = 10_000  # each is told of every map
_SMALLEST_SPLIT, _SMALLEST_PARTITION, _LARGEST_SHARE = 2 * MiB, 4 * MiB, 128 * MiB


class Map(NamedTuple):
    route: int
    splits: list[InputSplit]


class Layout(NamedTuple):
    wholes: list[tuple[int, InputSplit]]
    """Each uncut split, with the number of its route."""
    maps: list[Map]
    reducers: int


class Shared(NamedTuple):
    """What each task of a stage is told."""

    maps: int
    reducers: int
    bounds: pa.Array | None


def run_plan(package: bytes, stage: int, context: TaskContext) -> StagePlan:
    with opened(package, stage, context) as program:
        begin_stage(program, stage)
        this = program.stage(stage)
        wholes, maps, reducers = lay_out(this, context)
        bounds = None
        if isinstance(this.job.partitioner, RangePartitioner) and reducers > 1:
            context.reducers = reducers
            bounds = RangePartitioner.fit(sample_keys(this, wholes, context), reducers).bounds
        shared = pickle.dumps(Shared(len(maps), reducers, bounds))
        return StagePlan(tuple(map(_plan_of, maps)), reducers, shared)


def lay_out(stage: Stage, context: TaskContext) -> Layout:
    routes = stage.routes
    numbers = {id(route): number for number, route in enumerate(routes)}
    wholes = []
    for source in stage.sources:
        found = source.route.format.find(source.location)
        if not found and isinstance(source.route.format, FileInputFormat):
            _check_meant_to_be_empty(source.location)
        wholes += [(numbers[id(source.route)], whole) for whole in found]
        context.tick()
    total = sum(whole.length for _, whole in wholes)
    usual = min(max(ceil(total / _WORKSTATION), _SMALLEST_SPLIT), _LARGEST_SHARE)

    maps: list[Map] = []
    room = -1  # that is left in the last map: none, before there is one
    for number, whole in wholes:
        format = routes[number].format
        size = int(stage.job.split_size or getattr(whole, "block_size", None) or usual)
        pieces = format.cut(whole, size) if hasattr(format, "cut") else [whole]
        packs = getattr(format, "packs", True) and whole.length < size
        for split in pieces:
            if not (packs and split.length <= room and maps[-1].route == number):
                maps.append(Map(number, []))
                room = size if packs else -1
            maps[-1].splits.append(split)
            room -= split.length
            _check_count(maps)
        context.tick()

    reducers = stage.job.reducers
    if reducers is None:
        modest = min(ceil(total / _SMALLEST_PARTITION), _WORKSTATION)
        # A quarter of a task's memory is about what it can sort without spilling.
        share = min(max(stage.job.memory // 4, _LARGEST_SHARE // 4), _LARGEST_SHARE)
        reducers = min(max(modest, ceil(total / share), 1), _MOST_REDUCERS)
    return Layout(wholes, maps, reducers)


def _check_meant_to_be_empty(location: str) -> None:
    """An empty folder may be a disk that is not mounted. A job's empty output is known to be so."""
    if not any(stat(join(match.location, SUCCESS)) for match in glob(location) if match.is_folder):
        raise RayReduceError(
            f"The input {location} matches nothing: it holds no files, apart from any whose names "
            "start with _ or a dot. Check its path."
        )


def _check_count(maps: list[Map]) -> None:
    if len(maps) > MAX_MAPS:
        raise RayReduceError(f"The job would have over {MAX_MAPS:,} maps. Raise its split_size.")


def _plan_of(task: Map) -> MapPlan:
    first, *rest = task.splits
    label = first.source
    if rest:
        label += f" and {len(rest):,} more"
    elif start := getattr(first, "start", 0):
        label += f" from {start:,}"
    size = sum(split.length for split in task.splits)
    return MapPlan(cloudpickle.dumps(tuple(task)), size, tuple(_best_hosts(task.splits)), label)


def _best_hosts(splits: Iterable[InputSplit]) -> Iterator[str]:
    """The nodes that hold most of some splits."""
    held: Counter[str] = Counter()
    for split in splits:
        held.update(dict.fromkeys(getattr(split, "hosts", ()), split.length))
    most = max(held.values(), default=0)
    return (host for host, size in held.most_common() if 2 * size >= most)
