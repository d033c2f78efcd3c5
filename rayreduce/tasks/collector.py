"""Gathers the pairs that user code yields into batches. This is the hottest loop in a job."""

from collections.abc import Callable, Iterator
from datetime import date, datetime
from itertools import chain, cycle, islice
from traceback import walk_tb
from types import NoneType
from typing import Any

import pyarrow as pa

from rayreduce.errors import RayReduceError, brief
from rayreduce.records.batch import Batch
from rayreduce.records.columns import MAX_TUPLE_FIELDS, Pickled, dumps
from rayreduce.records.keys import key_column
from rayreduce.records.mixtures import value_column, with_pickles
from rayreduce.records.weights import weight
from rayreduce.sizes import KiB

_FIXED = frozenset({NoneType, bool, int, float, date, datetime})
_SCALARS = _FIXED | {str, bytes}
_MAX_ROWS = 8192  # their Python objects stay in the cache until they become Arrow
_SHORT = 256  # characters: a batch of such keys is small without weighing them
_BYTES_PER_STEP = 32 * KiB  # of a batch, for each pair between two samples


def snapshot(value: Any) -> Any:
    """`value` in a form that its owner cannot change after yielding it."""
    return value if is_plain(value) or type(value) is Pickled else Pickled(dumps(value))


def is_plain(value: Any, depth: int = 8) -> bool:
    """Whether `value` cannot change, and Arrow has a type for it."""
    kind = type(value)
    if kind is tuple and depth:
        for field in value:
            if type(field) not in _SCALARS and not is_plain(field, depth - 1):
                return False
        return True
    return kind in _SCALARS


class Collector:
    def __init__(
        self, role: str, batch_bytes: int, check_value: Callable[[Any], None] | None = None
    ) -> None:
        """`check_value` sees a value of each type as it is yielded, while its record is known."""
        self._check_value = check_value or (lambda _: None)
        self._checked_kinds: set[type] = {int, Pickled}
        self._role, self._batch_bytes = role, batch_bytes
        self.keys: list[Any] = []
        """Of the batch that is filling."""
        self._values: list[Any] = []
        step = batch_bytes // _BYTES_PER_STEP
        self._steps = cycle(range(step // 2 + 1, 3 * step // 2 + 2))  # so as to match no pattern

    def batches(self, pairs: Iterator[Any]) -> Iterator[Batch]:
        rows = 4  # a batch ends sooner if the weight of its records fills it
        for first in pairs:
            self._check(first)
            try:
                values = self._fill(first, chain.from_iterable(self._sampled(pairs, rows)))
            except (TypeError, ValueError) as error:
                if _is_from_unpacking(error):
                    raise self._not_a_pair(f"something else ({error})") from None
                raise
            keys, self.keys, self._values = self.keys, [], []
            batch = Batch(key_column(keys), values)
            fitting = self._batch_bytes * len(batch) // (batch.nbytes + 1)
            rows = max(min(fitting, 4 * rows, _MAX_ROWS), 1)
            del keys, values
            yield batch

    def _sampled(self, pairs: Iterator[Any], rows: int) -> Iterator[Iterator[Any]]:
        """A batch's other pairs, a step at a time, until its keys or its long integers fill it.

        Only the last of each step is weighed: to weigh them all slows a word count by a tenth.
        """
        keys, room, count = self.keys, self._batch_bytes, 1
        for step in self._steps:
            if (step := min(step, rows - count)) <= 0:
                return
            yield islice(pairs, step)
            if len(keys) < (count := count + step):
                return
            if type(key := keys[-1]) is not str or len(key) > _SHORT:
                room -= step * weight((key,))
            if self._values and type(value := self._values[-1]) is int:
                room -= step * (value.bit_length() >> 3)
            if room < 0:
                return

    def _fill(self, first: Any, pairs: Iterator[Any]) -> pa.Array:
        """Add to `keys`, and return their values. A job that counts yields one value throughout."""
        keys, (key, constant) = self.keys, first
        if type(constant) is not int or constant.bit_length() > 64:
            return self._fill_with_any([], chain([first], pairs))
        keys.append(key)
        for pair in pairs:
            key, value = pair
            if value is not constant:
                return self._fill_with_any([constant] * len(keys), chain([pair], pairs))
            keys.append(key)
        return pa.repeat(value_column([constant])[0], len(keys))

    def _fill_with_any(self, values: list[Any], pairs: Iterator[Any]) -> pa.Array:
        keys, room, self._values = self.keys, self._batch_bytes, values
        kinds = set(map(type, values[:1]))
        pickles: dict[int, bytes] = {}  # by row
        checked = self._checked_kinds
        usual = None  # the type of the last value, if it needs neither a copy nor weighing
        for pair in pairs:
            key, value = pair
            keys.append(key)
            if type(value) is usual:
                values.append(value)
                continue
            kind, can_change = type(value), False
            if kind is tuple and len(value) <= MAX_TUPLE_FIELDS:
                for field in value:
                    if (inner := type(field)) is str or inner is bytes:
                        room -= len(field)
                    elif inner is int:
                        if field.bit_length() > 64:
                            room -= field.bit_length() // 8
                    elif inner not in _FIXED:
                        can_change = inner is not tuple or not is_plain(value)
                        room -= 0 if can_change else weight(value)
                        break
            elif kind is str or kind is bytes or kind is Pickled:
                if type(pair) is not tuple:
                    self._check(pair)
                room -= len(value)
            elif kind in _FIXED:
                usual = kind
            else:
                can_change = True
            if kind not in checked:
                self._check_value(value)
                checked.add(kind)
            if can_change:
                pickles[len(values)] = pickled = dumps(value)
                value, kind, room = None, NoneType, room - len(pickled)
            values.append(value)
            kinds.add(kind)
            if room < 0:
                break
        column = value_column(values, kinds)
        return with_pickles(column, pickles) if pickles else column

    def _check(self, pair: object) -> None:
        if not (isinstance(pair, tuple | list) and len(pair) == 2):  # "ab" would unpack
            raise self._not_a_pair(brief(pair))

    def _not_a_pair(self, what: str) -> RayReduceError:
        return RayReduceError(
            f"The {self._role} must yield (key, value) pairs, but it gave {what}."
        )


def _is_from_unpacking(error: Exception) -> bool:
    """Whether one of the loops here raised it, rather than the code that they run."""
    *_, (innermost, _) = walk_tb(error.__traceback__)
    return innermost.f_code in (Collector._fill.__code__, Collector._fill_with_any.__code__)
