"""Calls a user's function for each record or each group, and knows which one it is on."""

import inspect
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, filterfalse, repeat
from operator import length_hint
from types import GeneratorType, NoneType
from typing import Any, NamedTuple

from rayreduce.context import context
from rayreduce.errors import RayReduceError, brief
from rayreduce.formats.protocols import BadRecord
from rayreduce.formats.rows import with_objects
from rayreduce.guard import guarded
from rayreduce.meter import Meter
from rayreduce.records.batch import Batch
from rayreduce.records.grouping import key_values
from rayreduce.records.keys import UnsupportedKey, checked_key, encode
from rayreduce.spec.roles import Transform, hook_of
from rayreduce.tasks.bad_records import BadRecords, as_read
from rayreduce.tasks.collector import Collector, snapshot
from rayreduce.tasks.counting import GroupGauge
from rayreduce.tasks.describing import describe_key, describe_record, why_bad

Function = Callable[[Any, Any], Any]
Check = Callable[[Any], None]
"""Raises on a value that the job's built-in reducer cannot take."""


class Chunk(NamedTuple):
    """The arguments of consecutive calls: a key and a value for each, or a key and its values."""

    keys: Sequence[Any]
    values: Any
    offsets: Any = None

    def offset(self, index: int) -> int | None:
        return None if self.offsets is None else int(self.offsets[index])


class RecordFunction(Transform):
    """A mapper, combiner or reducer that is called once for each record or group.

    Counting the calls would slow the loop, so the current one is worked out from how many keys are
    left in the chunk's iterator.
    """

    columnar = False

    def __init__(
        self, function: Any, role: str, batch_bytes: int, check: Check | None = None
    ) -> None:
        self._function, self._role = function, role
        self._collector = Collector(role, batch_bytes, check)
        self._chunk: Chunk | None = None
        self._keys_left: Iterator[Any] = iter(())
        self._values_left: deque[Iterator[Any]] = deque([iter(())], maxlen=1)

    @abstractmethod
    def _chunks(self, batches: Any) -> Iterator[Chunk]: ...

    @abstractmethod
    def _describe(self, chunk: Chunk, index: int) -> str: ...

    def transform(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        return self._run(self._chunks(batches))

    def _run(self, chunks: Iterator[Chunk]) -> Iterator[Batch]:
        task = context()
        self._hook("setup")
        outer_gauge = task.gauge
        task.gauge = lambda: (outer_gauge(), self._gauge())
        try:
            for batch in self._collector.batches(chain.from_iterable(self._results(chunks))):
                task.tick()
                yield batch
        except (Exception, SystemExit) as error:
            if isinstance(
                error, UnsupportedKey
            ):  # keys are checked by batch: the record is unknown
                error.add_note(f"The {self._role} yielded it.")
            elif self._chunk:
                where = self._describe(self._chunk, self._index(self._chunk))
                error.add_note(f"The {self._role} was on {where}.")
            raise
        finally:
            task.gauge = outer_gauge

    def _results(self, chunks: Iterator[Chunk]) -> Iterator[Iterable[Any]]:
        function = self._function
        if not inspect.isroutine(function) and inspect.isfunction(type(function).__call__):
            function = function.__call__  # so that `inspect` can tell if it is a generator
        for chunk in chunks:
            self._chunk, self._keys_left = chunk, iter(chunk.keys)
            yield self._pairs(function, self._keys_left, chunk.values)
            self._chunk = None
        yield self._hook("cleanup") or ()

    def _hook(self, name: str) -> Any:
        if (hook := hook_of(self._function, name)) is None:
            return None
        if self._role == "mapper":
            context().leave_records()
        return guarded(hook)()

    def _index(self, chunk: Chunk) -> int:
        return len(chunk.keys) - length_hint(self._keys_left) - 1

    def _calls_made(self) -> int:
        """How many calls of the current chunk have ended. Another thread calls this."""
        chunk = self._chunk
        return max(self._index(chunk), 0) if chunk else 0

    def _gauge(self) -> object:
        lengths = map(length_hint, (self._keys_left, self._values_left[0]))
        return *lengths, len(self._collector.keys)

    def _pairs(self, function: Function, keys: Iterator[Any], values: Any) -> Iterator[Any]:
        """The pairs from all the calls, in order."""
        if inspect.isgeneratorfunction(function):
            return chain.from_iterable(map(function, keys, values))
        return chain.from_iterable(self._returned(function, keys, values))

    def _returned(self, function: Function, keys: Iterator[Any], values: Any) -> Iterator[Any]:
        """What each call returns. As a generator, it needs no `guarded` around each call."""
        for key, value in zip(keys, values, strict=False):
            if (result := function(key, value)) is not None:
                yield result if type(result) is list else checked_result(self._role, key, result)


def checked_result(role: str, key: Any, result: Any) -> Iterable[Any]:
    """What a call for `key` returned, as an iterable of pairs. Raises if it cannot be one."""
    if type(result) in (GeneratorType, list, NoneType):
        return result or ()
    refuse_coroutine(role, result)
    one_pair = type(result) is tuple and (
        any(each is key for each in result) or not all(isinstance(p, tuple | list) for p in result)
    )
    if one_pair or not isinstance(result, Iterable) or isinstance(result, str | dict):
        raise RayReduceError(
            f"The {role} returned {brief(result)}. It must yield (key, value) pairs, or "
            "return a list of them, or None."
        )
    return result


def refuse_coroutine(role: str, result: Any) -> None:
    if inspect.iscoroutine(result):
        result.close()  # or Python would warn that it was never awaited
    elif not inspect.isasyncgen(result):
        return
    raise RayReduceError(
        f"The {role} returned {brief(result)}, which nothing awaits. Make the {role} itself "
        "`async def`, and any decorator's wrapper too, and await what it calls."
    )


def frozen(role: str, pairs: Iterable[Any], check: Check | None) -> Iterator[tuple[Any, Any]]:
    """The pairs, checked and copied, so that they can be held while the user's code runs on."""
    for pair in pairs:
        if not ((type(pair) is tuple or isinstance(pair, tuple | list)) and len(pair) == 2):
            raise RayReduceError(
                f"The {role} must yield (key, value) pairs, but it gave {brief(pair)}."
            )
        key, value = pair
        if check and type(value) is not int:
            check(value)
        yield checked_key(key), snapshot(value)


def chunks_of(batches: Iterator[Batch], bad: BadRecords) -> Iterator[Chunk]:
    """A map's records as Python objects."""
    for item in (item for batch in batches for item in with_objects(batch, _objects)):
        if isinstance(item, BadRecord):
            bad.skip(item.offset, item.reason, item.record)
            context().meter.finished += 1
        else:
            yield Chunk(*item.objects(), item.offsets)


def _metered(chunks: Iterator[Chunk], meter: Meter) -> Iterator[Chunk]:
    for chunk in chunks:
        yield chunk
        meter.finished += len(chunk.keys)


def _objects(batch: Batch) -> tuple[Sequence[Any], Sequence[Any]]:
    return batch.objects()


class RecordMapper(RecordFunction):
    def __init__(
        self, function: Any, batch_bytes: int, bad: BadRecords, check: Check | None
    ) -> None:
        super().__init__(function, "mapper", batch_bytes, check)
        self._bad, self._check = bad, check
        self._held: list[Any] = []

    def _gauge(self) -> object:
        return super()._gauge(), len(self._held)

    def _chunks(self, batches: Iterator[Batch]) -> Iterator[Chunk]:
        meter = context().meter
        meter.gauge = self._calls_made
        return _metered(chunks_of(batches, self._bad), meter)

    def _describe(self, chunk: Chunk, index: int) -> str:
        return describe_record(chunk.offset(index), chunk.keys[index], chunk.values[index])

    def _pairs(self, function: Function, keys: Iterator[Any], values: Any) -> Iterator[Any]:
        def all_or_nothing(key: Any, value: Any) -> list[Any] | None:
            held: list[Any] = []
            self._held, record = held, as_read(value)
            try:
                # This repeats `frozen`, whose generator would slow this path by a fifth.
                for each_key, each_value in checked_result("mapper", key, function(key, value)):
                    if type(each_value) is not int and self._check:
                        self._check(each_value)
                    held.append((checked_key(each_key), snapshot(each_value)))
                return held
            except Exception as error:
                if not self._bad.excuses(error) or self._chunk is None:
                    raise
                reason = why_bad(error, record)
            self._bad.skip(self._chunk.offset(self._index(self._chunk)), reason, record, key)
            return None

        def with_named_outputs(key: Any, value: Any) -> list[Any] | None:
            outputs.hold()
            outputs.release(keep=(pairs := all_or_nothing(key, value)) is not None)
            return pairs

        if not self._bad.allowed:
            return super()._pairs(function, keys, values)
        outputs = context().outputs
        skipping = with_named_outputs if len(outputs.formats) > 1 else all_or_nothing
        return super()._pairs(skipping, keys, values)


class RecordReducer(RecordFunction):
    def _chunks(self, batches: Any) -> Iterator[Chunk]:
        gauge = GroupGauge(self._calls_made, self._values_left)
        if self._role == "reducer":
            batches = gauge.watch(batches, context().meter)
        for keys, values in self._groups(batches):
            yield Chunk(keys, values)
            gauge.passed(len(keys))

    def _groups(self, batches: Any) -> Iterator[tuple[list[Any], Any]]:
        return key_values(batches, self._values_left.append)

    def _describe(self, chunk: Chunk, index: int) -> str:
        return describe_key(chunk.keys[index])


class RecordCombiner(RecordReducer):
    def transform_tallies(self, tallies: Iterator[Batch], value: Any) -> Iterator[Batch]:
        """As `transform`, where all values are `value`, and each key comes with their count."""
        counts = map(Batch.objects, tallies)
        return self._run(Chunk(keys, self._repeats(value, times)) for keys, times in counts)

    def _repeats(self, value: Any, times: Iterable[int]) -> Iterator[Iterator[Any]]:
        return filterfalse(self._values_left.append, map(repeat, repeat(value), times))

    def _pairs(self, function: Function, keys: Iterator[Any], values: Any) -> Iterator[Any]:
        yields = inspect.isgeneratorfunction(function)
        for key, group in zip(keys, values, strict=False):
            result = function(key, group)
            for pair in result if yields else checked_result(self._role, key, result):
                if type(pair) is not tuple or not pair or pair[0] is not key:
                    _check_kept(key, pair)
                yield pair


def _check_kept(key: Any, pair: Any) -> None:
    if isinstance(pair, tuple | list) and len(pair) == 2 and encode(pair[0]) != encode(key):
        raise changed_key(f"the key {brief(key)} to {brief(pair[0])}")


def changed_key(change: str) -> RayReduceError:
    return RayReduceError(
        f"The combiner changed {change}. A combiner must keep its key, because it may run any "
        "number of times. Change keys in the mapper or the reducer."
    )
