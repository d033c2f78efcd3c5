"""A mapper or a reducer of records, with several calls in flight."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextvars import copy_context
from functools import partial
from itertools import chain
from typing import Any

from rayreduce.context import context
from rayreduce.records.batch import Batch
from rayreduce.records.grouping import key_values
from rayreduce.records.merging import batch_bytes
from rayreduce.spec.job import JobSpec
from rayreduce.spec.roles import Transform
from rayreduce.tasks.bad_records import BadRecords, as_read
from rayreduce.tasks.calls import (
    Check,
    checked_result,
    chunks_of,
    frozen,
)
from rayreduce.tasks.cogroup import cogroups
from rayreduce.tasks.collector import Collector
from rayreduce.tasks.concurrency.call import Call
from rayreduce.tasks.concurrency.caller import ConcurrentCaller
from rayreduce.tasks.concurrency.weighing import weigh
from rayreduce.tasks.describing import describe_key, describe_record, why_bad


class _ConcurrentRecords(Transform):
    columnar = False

    def __init__(self, function: Any, role: str, job: JobSpec, check: Check | None = None) -> None:
        self._function, self._role, self._job, self._check = function, role, job, check

    @abstractmethod
    def _calls(self, batches: Any, limit: int) -> Iterator[Call | None]: ...

    @abstractmethod
    def _describe(self, call: Call) -> str: ...

    def _skip(self, call: Call, error: BaseException) -> bool:
        """Skip the input of a call that failed, if that is allowed. Return whether it was."""
        return False

    def transform(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        return Collector(self._role, batch_bytes(self._job.memory)).batches(self._pairs(batches))

    def _pairs(self, batches: Iterator[Batch]) -> Iterator[Any]:
        caller = ConcurrentCaller(self._function, self._frozen, self._job)
        context().leave_records()
        yield from caller.hook("setup")
        for call, pairs in caller.each(self._calls(batches, caller.limit)):
            try:
                yield from pairs
            except (Exception, SystemExit) as error:
                if error is not call.error:  # it came from the reader, or from a cancel
                    raise
                with context().back_in(call.split):
                    if not self._skip(call, error):
                        error.add_note(f"The {self._role} was on {self._describe(call)}.")
                        raise
        context().leave_records()
        yield from caller.hook("cleanup", self._frozen)
        caller.close()

    def _frozen(self, result: Any, arguments: tuple[Any, ...]) -> Iterable[Any]:
        key = arguments[0] if arguments else None
        return frozen(self._role, checked_result(self._role, key, result), self._check)


class ConcurrentMapper(_ConcurrentRecords):
    def __init__(self, function: Any, job: JobSpec, bad: BadRecords, check: Check | None) -> None:
        super().__init__(function, "mapper", job, check)
        self._bad = bad

    def _calls(self, batches: Iterator[Batch], limit: int) -> Iterator[Call]:
        may_skip = self._bad.allowed
        for chunk in chunks_of(batches, self._bad):
            for index, record in enumerate(zip(chunk.keys, chunk.values, strict=True)):
                about = chunk.offset(index), as_read(record[1]) if may_skip else record[1]
                yield Call(record, about, weigh(record), records=1, may_skip=may_skip)

    def _describe(self, call: Call) -> str:
        return describe_record(call.about[0], call.arguments[0], call.about[1])

    def _skip(self, call: Call, error: BaseException) -> bool:
        if not (isinstance(error, Exception) and self._bad.excuses(error)):
            return False
        offset, value = call.about
        self._bad.skip(offset, why_bad(error, value), value, call.arguments[0])
        return True


class ConcurrentReducer(_ConcurrentRecords):
    def __init__(self, function: Any, job: JobSpec, inputs: int | None) -> None:
        """`inputs` is the number of inputs of a cogroup reducer, and None for any other."""
        super().__init__(function, "reducer", job)
        self._inputs = inputs

    def _arguments(self, batches: Any) -> Iterator[tuple[Any, ...]]:
        if self._inputs:
            for keys, columns in cogroups(batches, self._inputs, lambda _: None):
                yield from zip(keys, *columns, strict=False)
        else:
            for keys, groups in key_values(batches, lambda _: None):
                yield from zip(keys, groups, strict=True)

    def _calls(self, batches: Any, limit: int) -> Iterator[Call | None]:
        """A call for each group. A group too large to hold is streamed, and later ones wait."""
        # A streaming call reads the batches itself. Use the task's context for that, so that the
        # counts go to the task and not to the call.
        batches = iter(partial(copy_context().run, next, batches, None), None)
        for key, *lists, values in self._arguments(batches):
            held, size = _first_values(values, limit // 2)
            streams = size >= limit // 2
            call = Call((), size=size + sum(map(weigh, chain.from_iterable(lists))))
            call.records = len(held) + sum(map(len, lists))
            call.arguments = key, *lists, _watched(call, chain(held, values) if streams else held)
            del held, lists
            yield call
            while streams and not call.is_done:
                yield None

    def _describe(self, call: Call) -> str:
        return describe_key(call.arguments[0])


def _first_values(values: Iterator[Any], limit: int) -> tuple[list[Any], int]:
    held, size = [], 0
    for value in values:
        held.append(value)
        if (size := size + weigh(value)) >= limit:
            break
    return held, size


def _watched(call: Call, values: Iterable[Any]) -> Iterator[Any]:
    """Yield `values`, and count each one as progress of the call."""
    for count, value in enumerate(values):
        call.values_read = count
        call.steps += 1
        yield value
    # The call may only have collected the values, so count them as done when it finishes.
    call.records, call.values_read = max(call.records, call.values_read + 1), 0
