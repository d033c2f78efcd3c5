"""The records that a finished job wrote, to its output or to a named one."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

import pyarrow as pa

from rayreduce import session
from rayreduce.api.temporary import TemporaryOutput
from rayreduce.commit.record import NAMED
from rayreduce.context import TaskContext
from rayreduce.errors import RayReduceError
from rayreduce.formats.casting import concat_widened
from rayreduce.formats.protocols import InputFormat
from rayreduce.fs.uris import join
from rayreduce.records.batch import Batch
from rayreduce.records.tables import to_record_batch
from rayreduce.scheduler.status import JobStatus
from rayreduce.sizes import MiB
from rayreduce.tasks.bad_records import BadRecords
from rayreduce.tasks.batches.forms import as_table_if_rows, to_format
from rayreduce.tasks.inputs import find_output
from rayreduce.tasks.package import bare_program, classes_of, opened
from rayreduce.tasks.reading import read_splits

_BLOCK = 32 * MiB  # the size of a block in a Ray Dataset

T = TypeVar("T")


class _NotAllRows(Exception):
    """An output has a record other than `None` and a dict, so all of it is read as pairs."""


class Records:
    """A finished job's records. Read them here, or pass this object as another job's input."""

    def __init__(
        self,
        status: JobStatus,
        package: bytes | None = None,
        temporary: TemporaryOutput | None = None,
        name: str | None = None,
    ) -> None:
        self.status = status
        self.temporary = temporary
        """The temporary output, if the job was run without an `output`."""
        self.named = name
        self._package = package

    @property
    def id(self) -> str:
        """The job's id."""
        return self.status.id

    @property
    def output(self) -> str:
        """The folder that holds the records, without any password."""
        return join(self.status.output, NAMED, self.named) if self.named else self.status.output

    def location(self) -> str:
        """The job's full output location, with the password and options that `output` hides."""
        return bare_program(self._package).output if self._package else self.status.output

    def input_format(self) -> InputFormat:
        """The format that reads the output back."""
        format: InputFormat | None = self._ask_output_format("input_format")
        if format is None:
            raise RayReduceError(
                f"It is not known how to read {self.output} back. Name a format with "
                "rr.Input(path, format=...), or give the output format an input_format() method."
            )
        return format

    def _ask_output_format(self, method: str) -> Any:
        """Call an optional method of the output format. Return None if it has no such method."""
        if not self._package:
            return None
        last = len(self.status.stages) - 1
        with opened(self._package, last, TaskContext()) as program:
            main = program.stage(last).output_format
            format = program.named_outputs[self.named] if self.named else main
            return getattr(format, method, lambda: None)()

    def classes(self) -> tuple[type, ...]:
        """The job's own classes, which the next job needs in order to unpickle their instances."""
        return classes_of(self._package) if self._package else ()

    def records(self) -> Iterator[tuple[Any, Any]]:
        """Yield the output's `(key, value)` pairs, part by part. Text output gives strings."""
        for batch in self._batches(columnar=False):
            yield from batch

    def to_arrow(self) -> pa.Table:
        """Read the output into an Arrow table: a table's own columns, or `key` and `value`."""
        return self._joined(self._from_tables(list))

    def to_pandas(self) -> Any:
        """Read the output into a pandas DataFrame.

        Integer columns with nulls get an Arrow dtype.
        """
        return to_format(self.to_arrow(), "pandas")

    def to_ray(self) -> Any:
        """Copy the output into a Ray Dataset, with the same columns as `to_arrow`.

        The output need not fit in memory, and the Dataset stays valid after the result is gone.
        """
        session.connect()  # otherwise Ray would start itself, open to the network
        import ray.data

        return ray.data.from_arrow_refs(self._from_tables(self._put_in_blocks))

    def _put_in_blocks(self, output: Iterable[pa.Table]) -> list[Any]:
        import ray

        blocks: list[Any] = []
        tables, size = [], 0
        for table in output:
            tables.append(table)
            if (size := size + table.nbytes) >= _BLOCK:
                blocks.append(ray.put(self._joined(tables)))
                tables, size = [], 0
        if tables or not blocks:
            blocks.append(ray.put(self._joined(tables)))
        return blocks

    def _from_tables(self, take: Callable[[Iterator[pa.Table]], T]) -> T:
        if self.temporary and not self.named:
            with suppress(_NotAllRows):
                return take(self._as_rows())
        return take(pa.table(to_record_batch(batch)) for batch in self._batches(columnar=True))

    def _as_rows(self) -> Iterator[pa.Table]:
        for batch in map(as_table_if_rows, self._batches(columnar=True)):
            if not batch.is_table:
                raise _NotAllRows
            yield pa.table(to_record_batch(batch))

    def _joined(self, tables: list[pa.Table]) -> pa.Table:
        if not tables:
            schema = self._ask_output_format("empty_schema")
            return (schema or pa.schema({"key": pa.null(), "value": pa.null()})).empty_table()
        try:
            return concat_widened(tables)
        except pa.ArrowException as error:
            raise RayReduceError(
                f"The output's types do not fit one table ({error}). Use records() instead."
            ) from None

    def _batches(self, *, columnar: bool) -> Iterator[Batch]:
        format, context = self.input_format(), TaskContext()
        splits = find_output(format, self.location(), self.id, self.named)
        return read_splits(format, splits, columnar, BadRecords(0, context), context)


class NamedOutput(Records):
    """The records of one named output. You get it from `result.outputs[name]`."""

    def __repr__(self) -> str:
        return f"<NamedOutput {self.named} of job {self.id}: {self.output}>"
