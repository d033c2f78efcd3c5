"""The interfaces of input and output formats. Built-in formats and your own use the same ones.

Inherit from a protocol to get its defaults. Formats and splits are pickled to reach the slots.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import pyarrow as pa

from rayreduce.records.batch import Batch


class InputSplit(Protocol):
    """A piece of the input that one reader reads.

    It may also have `hosts`, the ids of the nodes that hold it.
    """

    @property
    def source(self) -> str:
        """The file's location, or another name that is safe to show.

        It is `context().input_file`.
        """

    @property
    def length(self) -> int:
        """Its size in bytes. An estimate will do."""


@dataclass(frozen=True)
class BadRecord:
    """What a reader yields in place of a record that it cannot read.

    It fails the job, unless `max_bad_records` lets it be skipped.
    """

    offset: int
    reason: str
    """What is wrong and how to fix it. The engine adds the file and the offset."""
    record: Any = None
    """Whatever could be read of it, such as a line's bytes, for `result.outputs["bad_records"]`."""


class NextFile(Batch):
    """An empty batch that a reader yields to say that the following records are from `split`."""

    def __init__(self, split: InputSplit) -> None:
        super().__init__(pa.nulls(0), pa.nulls(0))
        self.split = split


class RecordReader(Protocol):
    """A split's records in order: batches of a megabyte or so, or `(key, value)` pairs."""

    def __iter__(self) -> Iterator[Batch | tuple[Any, Any] | BadRecord]: ...


class InputFormat(Protocol):
    """Finds a job's input, cuts it into splits and reads them.

    A format of your own needs `find` and `reader`. The other methods have defaults.
    """

    packs: bool = True
    """Whether one map may read several small splits."""
    has_versions: bool = False
    """Whether equal splits always hold the same records. If not, a resume reads them again, unless
    each one's `source` is a file that has not changed."""

    def find(self, source: str) -> Sequence[InputSplit]:
        """Return the uncut splits that `source` names, in order: one for each file, say."""

    def cut(self, whole: Any, size: int) -> Iterable[InputSplit]:
        """Cut one of `find`'s splits into pieces of about `size` bytes, with the same records."""
        return [whole]

    def reader(self, split: Any) -> RecordReader: ...

    def batch_reader(self, split: Any) -> RecordReader:
        """The reader for an `@rr.batch` mapper, if there is a more direct way to Arrow."""
        return self.reader(split)


class RecordWriter(Protocol):
    """Writes one part of the output, a batch at a time."""

    def write(self, batch: Batch) -> None: ...

    def close(self) -> None:
        """Finish the files. It is called after a failure too, and the files are then dropped."""


class OutputFormat(Protocol):
    """Writes a job's output. A format of your own needs only `writer`."""

    def writer(self, folder: str, name: str) -> RecordWriter:
        """Return a writer for the part `name`, such as `part-00000`.

        `folder` is private to the attempt. Whatever it holds when the writer closes is committed,
        subfolders included.
        """

    def reconcile(self, files: Sequence[str]) -> None:
        """Make the finished parts agree, before they are published. It may run more than once."""
        return

    def input_format(self) -> InputFormat | None:
        """The format that reads the parts back, for `result.records()` and the next job."""
        return None


def reconciles(format: OutputFormat) -> bool:
    """Whether the commit must be able to read the parts. A format can say so with `reconciles`."""
    method = getattr(type(format), "reconcile", OutputFormat.reconcile)
    return bool(getattr(format, "reconciles", method is not OutputFormat.reconcile))
