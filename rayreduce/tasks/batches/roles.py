"""A mapper, a reducer and a combiner that take batches."""

from collections.abc import Callable, Iterator
from typing import Any

from rayreduce.context import context
from rayreduce.errors import brief
from rayreduce.formats.record_file import RecordInput
from rayreduce.records.batch import Batch
from rayreduce.records.columns import NoPythonValue, arrow_values, to_python
from rayreduce.records.grouping import whole_groups, with_first_keys
from rayreduce.records.keys import key_at
from rayreduce.records.mixtures import concat
from rayreduce.records.sorting import sort
from rayreduce.records.tables import to_record_batch
from rayreduce.spec.aggregators import Aggregator
from rayreduce.spec.job import JobSpec
from rayreduce.spec.program import Route
from rayreduce.spec.roles import Batching, Transform
from rayreduce.tasks.bad_records import BadRecords
from rayreduce.tasks.batches.forms import from_result, holds_table_rows, to_format
from rayreduce.tasks.batches.sizing import Piece, in_batches, joined_rows
from rayreduce.tasks.calls import changed_key
from rayreduce.tasks.concurrency.call import Call, Caller, Convert
from rayreduce.tasks.describing import position, why_bad

MakeCaller = Callable[[Any, Convert], Caller]


class BatchMapper(Transform):
    def __init__(
        self,
        function: Any,
        batching: Batching,
        make_caller: MakeCaller,
        job: JobSpec,
        route: Route,
        bad: BadRecords,
        aggregator: Aggregator | None,
    ) -> None:
        self._function, self._batching, self._make_caller = function, batching, make_caller
        self._bad, self._aggregator = bad, aggregator
        self._needs_keys = job.reducer is not None or job.combiner is not None
        self._follows_a_job = isinstance(route.format, RecordInput)

    def transform(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        context().meter.count_calls()
        caller = self._make_caller(self._function, self._output)
        context().leave_records()
        yield from caller.hook("setup")
        sized = in_batches((self._piece(batch) for batch in batches), self._batching.size)
        for call, output in caller.each(self._call(pieces) for pieces in sized):
            yield from self._map(caller, call, output)
        context().leave_records()
        yield from caller.hook("cleanup", self._output)
        caller.close()

    def _piece(self, batch: Batch) -> Piece:
        if self._follows_a_job and holds_table_rows(batch):
            batch.is_table = True
        return Piece(to_record_batch(batch), context().split, batch.offsets)

    def _call(self, pieces: list[Piece]) -> Call:
        rows, may_fail = joined_rows(pieces), self._bad.allowed
        arguments = (to_format(rows, self._batching.format),)
        call = Call(arguments, pieces, rows.nbytes, may_skip=may_fail, may_repeat=may_fail)
        call.split, call.records = pieces[0].split, len(rows)
        return call

    def _output(self, result: Any, _: object) -> Iterator[Batch]:
        for batch in from_result(result, "mapper", needs_keys=self._needs_keys):
            if self._aggregator and not self._aggregator.takes_all(batch.values):
                for value in to_python(batch.values):
                    self._aggregator.check(value)
            yield batch

    def _map(self, caller: Caller, call: Call, output: Iterator[Batch]) -> Iterator[Batch]:
        """Yield a call's output.

        A batch that fails is halved and retried to find its bad records.
        """
        try:
            yield from output
            return
        except Exception as error:
            if error is not call.error:  # it came from the reader, or from a cancel
                raise
            pieces: list[Piece] = call.about
            count = sum(len(piece.rows) for piece in pieces)
            with context().back_in(call.split):
                if not self._bad.excuses(error):
                    where = position(context().input_file, pieces[0].offset)
                    error.add_note(f"The mapper was on {count:,} records from {where}.")
                    raise
                if count == 1:
                    record = _as_record(pieces[0])
                    self._bad.skip(pieces[0].offset, why_bad(error, record), record)
                    context().meter.finished += 1
                    return
        call.error = None  # its traceback holds the batch's intermediate results
        for half in in_batches(iter(pieces), (count + 1) // 2):
            again = self._call(half)
            yield from self._map(caller, again, caller.one(again))


def _as_record(piece: Piece) -> Any:
    """A one-row piece as a dict. A field that Python cannot represent stays an Arrow array."""
    record = {}
    for name, column in zip(piece.rows.column_names, piece.rows.columns, strict=True):
        try:
            record[name] = arrow_values(column)[0]
        except NoPythonValue:
            record[name] = column
    return record


class BatchReducer(Transform):
    _role = "reducer"

    def __init__(self, function: Any, batching: Batching, make_caller: MakeCaller) -> None:
        self._function, self._format, self._make_caller = function, batching.format, make_caller

    def transform(self, batches: Any) -> Iterator[Batch]:
        if self._role == "reducer":
            context().meter.count_calls()
        caller = self._make_caller(self._function, self._output)
        yield from caller.hook("setup")
        calls = (self._call(batch) for batch in whole_groups(with_first_keys(batches)))
        for call, output in caller.each(calls):
            try:
                yield from self._checked(call, output)
            except Exception as error:
                if error is call.error:
                    self._note_keys(error, call.about)
                raise
        yield from caller.hook("cleanup", self._output)
        caller.close()

    def _call(self, batch: Batch) -> Call:
        try:
            rows = to_format(to_record_batch(batch), self._format)
        except Exception as error:
            self._note_keys(error, batch.keys)
            raise
        records = len(batch) if self._role == "reducer" else 0
        return Call((rows,), batch.keys, batch.nbytes, records=records)

    def _output(self, result: Any, _: object) -> Iterator[Batch]:
        return from_result(result, self._role)

    def _checked(self, call: Call, output: Iterator[Batch]) -> Iterator[Batch]:
        return output

    def _note_keys(self, error: Exception, keys: Any) -> None:
        first, last = (brief(key_at(keys, row)) for row in (0, len(keys) - 1))
        error.add_note(f"The {self._role} was on the keys from {first} to {last}.")


class BatchCombiner(BatchReducer):
    _role = "combiner"

    def _checked(self, call: Call, output: Iterator[Batch]) -> Iterator[Batch]:
        for result in output:
            ordering = sort(keys := concat([call.about, result.keys]))
            if (foreign_row := ordering.rows[ordering.firsts].max()) >= len(call.about):
                raise changed_key(f"a key to {brief(key_at(keys, foreign_row))}")
            yield result
