"""Gathers the pairs that user code yields into batches. This is the hottest loop in a job."""

from collections.abc import Callable, Iterator
from datetime import date, datetime
from itertools import chain, islice
from traceback import walk_tb
from types import NoneType
from typing import Any

import pyarrow as pa

from rayreduce.errors import RayReduceError, brief
from rayreduce.records.batch import Batch
from rayreduce.records.columns import Pickled, dumps
from rayreduce.records.keys import key_column
from rayreduce.records.mixtures import value_column, with_pickles

_FIXED = frozenset({NoneType, bool, int, float, date, datetime})
_MAX_ROWS = 8192  # their Python objects stay in the cache until they become Arrow


def snapshot(value: Any) -> Any:
    """`value` in a form that its owner cannot change after yielding it."""
    return value if is_plain(value) or type(value) is Pickled else Pickled(dumps(value))


def is_plain(value: Any, depth: int = 8) -> bool:
    """Whether `value` cannot change, and Arrow has a type for it."""
    kind = type(value)
    if kind is tuple and depth:
        return all(is_plain(field, depth - 1) for field in value)
    return kind in _FIXED or kind is str or kind is bytes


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

    def batches(self, pairs: Iterator[Any]) -> Iterator[Batch]:
        rows = 4  # values are weighed as they come, but keys only by the batch
        for first in pairs:
            self._check(first)
            try:
                values = self._fill(first, islice(pairs, rows - 1))
            except (TypeError, ValueError) as error:
                if _is_from_unpacking(error):
                    raise self._not_a_pair(f"something else ({error})") from None
                raise
            keys, self.keys = self.keys, []
            batch = Batch(key_column(keys), values)
            fitting = self._batch_bytes * len(batch) // (batch.nbytes + 1)
            rows = max(min(fitting, 4 * rows, _MAX_ROWS), 1)
            del keys, values
            yield batch

    def _fill(self, first: Any, pairs: Iterator[Any]) -> pa.Array:
        """Add to `keys`, and return their values. A job that counts yields one value throughout."""
        keys, (key, constant) = self.keys, first
        if type(constant) is not int:
            return self._fill_with_any([], chain([first], pairs))
        keys.append(key)
        for pair in pairs:
            key, value = pair
            if value is not constant:
                return self._fill_with_any([constant] * len(keys), chain([pair], pairs))
            keys.append(key)
        return pa.repeat(value_column([constant])[0], len(keys))

    def _fill_with_any(self, values: list[Any], pairs: Iterator[Any]) -> pa.Array:
        keys, room = self.keys, self._batch_bytes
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
            if kind is tuple:
                for field in value:
                    if type(field) is str or type(field) is bytes:
                        room -= len(field)
                    elif type(field) not in _FIXED:
                        can_change = type(field) is not tuple or not is_plain(value)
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
