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
from rayreduce.records.columns import MAX_TUPLE_FIELDS, Pickled, dumps, from_pickles
from rayreduce.records.keys import key_column
from rayreduce.records.mixtures import value_column, with_pickles
from rayreduce.records.weights import weight

_FIXED = frozenset({NoneType, bool, int, float, date, datetime})
_SCALARS = _FIXED | {str, bytes}
_MAX_ROWS = 8192  # few enough that their Python objects are in the cache when they become Arrow
_MAX_TALLY_ROWS = 4 * _MAX_ROWS  # a tally's rows are so cheap that the cost per batch matters
_LEAST_ROW_BYTES = 16
_SMALL_KEY = 256  # bytes: keys up to this size cannot make a batch large, and are not weighed
_SHORT_FIELD = 32  # characters: the same for a field of a small tuple, which has at most 29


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
        """`check_value` is called on the first value of each type as soon as it is yielded, so
        that its error can name the record."""
        self._check_value = check_value or (lambda _: None)
        self._checked_kinds: set[type] = {int, Pickled}
        self._role, self._batch_bytes = role, batch_bytes
        self.keys: list[Any] = []
        """The keys of the batch that is being filled."""
        self._constant: int | None = None
        self._constants = pa.nulls(0)

    def batches(self, pairs: Iterator[Any]) -> Iterator[Batch]:
        rows = 4  # at most: a batch also ends when its records reach `batch_bytes`
        for first in pairs:
            self._check(first)
            try:
                batch = self._fill(first, pairs, rows)
            except (TypeError, ValueError) as error:
                if _is_from_unpacking(error):
                    raise self._not_a_pair(f"something else ({error})") from None
                raise
            self.keys = []
            each = max(batch.nbytes // len(batch), _LEAST_ROW_BYTES)
            rows = max(min(self._batch_bytes // each, 4 * rows, _MAX_TALLY_ROWS), 1)
            yield batch

    def _fill(self, first: Any, pairs: Iterator[Any], rows: int) -> Batch:
        """One batch, by a fast loop for as long as the pairs are a tally.

        A tally is what a job that counts yields: small keys of one type, all with the same int.
        """
        keys, (key, constant) = self.keys, first
        is_tally = type(constant) is int and constant.bit_length() <= 64
        if not (is_tally and type(key) in (str, int) and not _weight_if_large(key)):
            return self._fill_with_any([], first, pairs, rows)
        size_of: Any = type(key).__sizeof__  # raises TypeError for a key of another type
        keys.append(key)
        for pair in islice(pairs, rows - 1):
            key, value = pair
            try:
                if value is not constant or (size_of(key) > _SMALL_KEY and _weight_if_large(key)):
                    break
            except TypeError:
                break
            keys.append(key)
        else:
            return Batch(key_column(keys), self._repeated(constant, len(keys)))
        return self._fill_with_any([constant] * len(keys), pair, pairs, rows - len(keys))

    def _repeated(self, constant: int, count: int) -> pa.Array:
        if constant != self._constant or count > len(self._constants):
            self._constant, self._constants = constant, value_column([constant] * count, {int})
        return self._constants[:count]

    def _fill_with_any(
        self, values: list[Any], first: Any, pairs: Iterator[Any], rows: int
    ) -> Batch:
        """The general loop. It weighs what may be large, and stops when a batch is full."""
        keys, room = self.keys, self._batch_bytes
        key_kinds, kinds = set(map(type, keys)), set(map(type, values[:1]))
        pickles: list[bytes] = []  # of the values that could change, which are None in `values`
        pickle_rows: list[int] = []
        checked = self._checked_kinds
        key_kind: Any = None  # the type of an earlier key, which `size_of` measures
        size_of: Any = object.__sizeof__
        fixed_kind = None  # the type of an earlier value, if it is one of _FIXED
        for pair in islice(chain([first], pairs), min(rows, _MAX_ROWS)):
            key, value = pair
            keys.append(key)
            if type(key) is not key_kind or (key is not None and size_of(key) > _SMALL_KEY):
                key_kinds.add(type(key))
                if type(key) in _SCALARS or type(key) is tuple:
                    key_kind, size_of = type(key), type(key).__sizeof__
                if (room := room - _weight_if_large(key)) < 0:
                    fixed_kind = None  # so that this pair reaches the test of `room` below
            elif key_kind is tuple:
                for field in key:
                    if type(field) is str:
                        if len(field) <= _SHORT_FIELD:
                            continue
                    elif field.bit_length() <= 64 if type(field) is int else type(field) in _FIXED:
                        continue
                    if (room := room - _key_weight(field)) < 0:
                        fixed_kind = None
            if type(value) is fixed_kind and (fixed_kind is not int or value.bit_length() <= 64):
                values.append(value)
                continue
            kind, can_change = type(value), False
            if kind is list or kind is dict:
                can_change = True
            elif kind is tuple and len(value) <= MAX_TUPLE_FIELDS:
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
                fixed_kind = kind
                room -= value.bit_length() >> 3 if kind is int else 0
            else:
                can_change = True
            if kind not in checked:
                self._check_value(value)
                checked.add(kind)
            if can_change:
                pickles.append(pickled := dumps(value))
                pickle_rows.append(len(values))
                value, kind, room = None, NoneType, room - len(pickled)
            values.append(value)
            kinds.add(kind)
            if room < 0:
                break
        if len(pickles) == len(values):
            column = from_pickles(pickles)
        elif pickles:
            column = with_pickles(value_column(values, kinds), pickles, pickle_rows)
        else:
            column = value_column(values, kinds)
        return Batch(key_column(keys, kinds=key_kinds), column)

    def _check(self, pair: object) -> None:
        if not (isinstance(pair, tuple | list) and len(pair) == 2):  # "ab" would unpack
            raise self._not_a_pair(brief(pair))

    def _not_a_pair(self, what: str) -> RayReduceError:
        return RayReduceError(
            f"The {self._role} must yield (key, value) pairs, but it gave {what}."
        )


def _weight_if_large(key: Any) -> int:
    """The key's weight, or 0 if it is small.

    `__sizeof__` cannot be the weight. It grows when Python caches a text's UTF-8, so the cuts
    between batches would vary from run to run.
    """
    return size if (size := _key_weight(key)) > _SMALL_KEY else 0


def _key_weight(key: Any) -> int:
    return len(key) if type(key) is str or type(key) is bytes else weight((key,))


def _is_from_unpacking(error: Exception) -> bool:
    """Whether one of the loops here raised it, rather than the code that they run."""
    *_, (innermost, _) = walk_tb(error.__traceback__)
    return innermost.f_code in (Collector._fill.__code__, Collector._fill_with_any.__code__)
