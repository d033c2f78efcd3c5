"""Formats driven as a task drives them, without a job."""

from contextlib import closing
from pathlib import Path

import pyarrow as pa

import rayreduce as rr
from rayreduce.context import TaskContext
from rayreduce.records.columns import to_column

WHOLE = 1 << 40


def items(format, source, size=WHOLE, *, batches=False):
    reader = format.batch_reader if batches else format.reader
    for whole in format.find(str(source)):
        for split in format.cut(whole, size):
            yield from reader(split)


def largest_batch(format, source, cells, memory):
    """Of a table whose column x holds `cells`, in bytes, in a task with so much memory."""
    task = TaskContext()
    task.memory = memory
    with task.active():
        batches = list(items(format, source, batches=True))
    found = pa.chunked_array(each.values.field("x").cast(cells.type) for each in batches)
    assert found.equals(pa.chunked_array([cells]))
    return max(each.nbytes for each in batches)


def read(format, source, size=WHOLE, *, batches=False):
    """The pairs, with a BadRecord in the place of each that could not be read."""
    return [
        record
        for item in items(format, source, size, batches=batches)
        for record in (item if isinstance(item, rr.Batch) else [item])
    ]


def values(format, source, size=WHOLE, *, batches=False):
    records = read(format, source, size, batches=batches)
    return [each if isinstance(each, rr.BadRecord) else each[1] for each in records]


def columnar(pairs):
    """A batch as a shuffle delivers it."""
    return rr.Batch(*(to_column([pair[side] for pair in pairs]) for side in (0, 1)))


def objects(pairs):
    """A batch as a reader of Python objects delivers it."""
    return rr.Batch.of([key for key, _ in pairs], [value for _, value in pairs])


def table(**columns):
    """A batch as a batch mapper delivers it."""
    return rr.Batch.of_table(pa.record_batch(columns))


def write(format, folder, *batches, name="part-00000"):
    """Write a part from batches or lists of pairs. Returns its file, if it has only one."""
    with closing(format.writer(str(folder), name)) as writer:
        for batch in batches:
            writer.write(batch if isinstance(batch, rr.Batch) else columnar(batch))
    return next(Path(folder).glob(f"{name}*"), None)


def write_parts(format, folder, *parts):
    """Write a part from each list of batches, and reconcile them as a commit does."""
    files = [write(format, folder, *part, name=f"part-{n:05}") for n, part in enumerate(parts)]
    format.reconcile(list(map(str, files)))
    return files
