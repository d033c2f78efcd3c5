"""A map's input: its splits' records as batches, and the bad ones among them."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from rayreduce.context import TaskContext
from rayreduce.errors import RayReduceError
from rayreduce.formats.protocols import BadRecord, InputFormat, InputSplit, NextFile
from rayreduce.records.batch import Batch
from rayreduce.records.weights import bounded, weight
from rayreduce.sizes import KiB
from rayreduce.tasks.bad_records import BadRecords
from rayreduce.tasks.collector import is_plain

_GATHERED_BYTES = 256 * KiB
_OBJECT_BYTES = 32
_TINY_SHARE = 0.005  # of a task's input: progress within a smaller split is not worth measuring


def read_split(
    format: InputFormat,
    split: InputSplit,
    columnar: bool,
    bad: BadRecords,
    context: TaskContext,
    ahead: InputSplit | None = None,
) -> Generator[Batch, None, None]:
    """`ahead` is the split as the format's `read_ahead` gave it."""
    context.enter(split)
    read = getattr(format, "batch_reader", format.reader) if columnar else format.reader
    records = context.counter("task", "map_input_records")
    try:
        for item in _batched(read(ahead or split)):
            context.tick()
            if isinstance(item, BadRecord):
                records.add(1)
                context.meter.give(1)
                context.meter.finished += 1
                bad.skip(item.offset, item.reason, item.record)
            elif isinstance(item, NextFile):
                context.enter(item.split)
            elif item:
                for batch in [item] if columnar else bounded(item, context.memory):
                    records.add(len(batch))
                    yield batch
    except Exception as error:
        if not isinstance(error, RayReduceError):
            error.add_note(f"It happened while reading {context.input_file}.")
        raise


def read_splits(
    format: InputFormat,
    splits: Sequence[InputSplit],
    columnar: bool,
    bad: BadRecords,
    context: TaskContext,
) -> Iterator[Batch]:
    total, done = sum(split.length for split in splits) or 1, 0
    read_ahead = getattr(format, "read_ahead", iter)
    for split, ahead in zip(splits, read_ahead(splits), strict=True):
        context.ruler = None
        is_tiny = 0 < split.length < total * _TINY_SHARE
        for batch in read_split(format, split, columnar, bad, context, ahead):
            share = 1 if is_tiny else min(max(_share(batch, split, context), 0), 1)
            context.meter.give(len(batch), float(done + share * split.length) / total)
            yield batch
        done += split.length
        context.meter.reach(float(done / total))


def _share(batch: Batch, split: InputSplit, context: TaskContext) -> float:
    """The fraction of the split that has been read, up to the end of this batch."""
    end = _end_of(batch.offsets)
    if context.ruler:
        return context.ruler.share(end)
    start = getattr(split, "start", 0)
    if end is None or not isinstance(start, int):
        return 0.0
    stop = getattr(split, "stop", None)  # a split of a table in memory counts rows, not bytes
    return (end - start) / max(stop - start if isinstance(stop, int) else split.length, 1)


def _end_of(offsets: Any) -> float | None:
    """About where the last record ends. None if the records share the offset of their block."""
    if offsets is None:
        return None
    first, last, count = int(offsets[0]), int(offsets[-1]), len(offsets)
    if count == 1:
        return last
    return None if last == int(offsets[-2]) else last + (last - first) / (count - 1)


def first_records(batches: Iterator[Batch], count: int) -> Iterator[Batch]:
    for batch in batches:
        yield next(batch.cut([0, count])) if len(batch) > count else batch
        if (count := count - len(batch)) <= 0:
            return


def _batched(reader: Iterable[Any]) -> Iterator[Batch | BadRecord]:
    for ready, items in groupby(reader, lambda item: isinstance(item, Batch | BadRecord)):
        if ready:
            yield from items
        else:
            yield from _gathered(items)


def _gathered(pairs: Iterator[tuple[Any, Any]]) -> Iterator[Batch]:
    """Batches of the pairs that a reader yields.

    A reader may change an object after yielding it. So a flat dict is copied, and any other record
    that could change ends its batch.
    """
    keys: list[Any] = []
    values: list[Any] = []
    size = 0
    for key, value in pairs:
        if type(value) is dict and all(map(is_plain, value.values())):
            value, fields = dict(value), tuple(value.values())
        else:
            fields = value if type(value) is tuple else (value,)
        keys.append(key)
        values.append(value)
        can_wait = is_plain(key) and is_plain(fields)
        if can_wait:
            size += weight((key, fields)) + _OBJECT_BYTES * (len(fields) + 1)
        if size >= _GATHERED_BYTES or not can_wait:
            yield Batch.of(keys, values)
            keys, values, size = [], [], 0
    yield Batch.of(keys, values)
