"""Built-in reducers that work on whole columns, and act as their own combiners.

`lift` turns each value into a partial result, once, on the map side. `fold` merges partial results,
any number of times. `finish` turns the last one into the answer, in the reduce.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from numbers import Number
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from rayreduce.errors import RayReduceError, brief
from rayreduce.guard import guarded
from rayreduce.records.arrays import from_numpy, to_numpy
from rayreduce.records.columns import to_column, to_python, tuple_column
from rayreduce.records.words import Rows


@dataclass(frozen=True)
class Aggregator(ABC):
    closed: ClassVar[bool] = True
    """Whether a partial result is itself a value, so that any reducer can follow."""

    def check(self, value: object) -> None:
        """Raise an error if this aggregator cannot take `value`. Only its type matters."""
        if value is None:
            raise self._refusal(None, "Leave such records out in the mapper")

    def takes_all(self, values: pa.Array) -> bool:
        """Whether the column's type and null count show that every value passes `check`."""
        return not values.null_count

    def lift(self, values: pa.Array) -> pa.Array:
        """Numbers get the type that `fold` gives, so that the two can be joined cheaply."""
        numbers = _numbers(values)
        return values if numbers is None else from_numpy(numbers)

    @abstractmethod
    def fold(self, partials: pa.Array, groups: Rows, count: int) -> pa.Array:
        """One partial result for each of `count` groups, given the group of each row."""

    def finish(self, partials: pa.Array) -> pa.Array:
        return partials

    def __call__(self, key: Any, values: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
        """Reduce one key's values, so that a reducer of your own can delegate to this one."""
        partials = self.lift(to_column(list(values)))
        yield key, to_python(self.finish(self.fold(partials, np.zeros(len(partials), int), 1)))[0]

    def _fold_objects(
        self, fold: Callable[[list[Any]], Any], partials: pa.Array, groups: Rows, count: int
    ) -> pa.Array:
        if partials.null_count:
            Aggregator.check(self, None)
        members: list[list[Any]] = [[] for _ in range(count)]
        for group, value in zip(groups.tolist(), to_python(partials), strict=True):
            members[group].append(value)
        return to_column([fold(values) for values in members])

    def _refusal(self, value: object, advice: str) -> RayReduceError:
        return RayReduceError(f"rr.{self!r} cannot take the value {brief(value)}. {advice}.")


class _Adding(Aggregator):
    def check(self, value: object) -> None:
        super().check(value)
        # + would concatenate these instead of adding them.
        joins = isinstance(value, str | bytes | tuple | list)
        if joins or not hasattr(value, "__add__"):
            raise self._refusal(value, "Have the mapper convert it to a number")

    def takes_all(self, values: pa.Array) -> bool:
        kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean
        return super().takes_all(values) and any(is_kind(values.type) for is_kind in kinds)

    def lift(self, values: pa.Array) -> pa.Array:
        return super().lift(values.cast(pa.int64()) if values.type == pa.bool_() else values)

    def _add(self, partials: pa.Array, groups: Rows, count: int) -> pa.Array:
        numbers = _numbers(partials)
        if numbers is not None and not _may_wrap(numbers):
            return _accumulate(np.add, np.zeros(count, numbers.dtype), numbers, groups)
        return self._fold_objects(self._add_objects, partials, groups, count)

    def _add_objects(self, values: list[Any]) -> Any:
        if type(values[0]) not in (int, float):
            self.check(values[0])
        wide = _wider_type(values)
        if wide is not None or isinstance(values[0], Number | np.bool_):
            return sum(_widened(value, wide) for value in values)
        # Add in pairs: a running total such as a Counter would be copied at each step.
        while len(values) > 1:
            odd = values[len(values) // 2 * 2 :]
            values = [*map(guarded(operator.add), values[::2], values[1::2]), *odd]
        return values[0]


def _wider_type(values: list[Any]) -> np.dtype[Any] | None:
    """The type to add arrays in, if some hold bools or small integers, whose `+` wraps around."""
    kinds = {value.dtype for value in values if isinstance(value, np.ndarray)}
    if not any(kind.kind in "biu" and kind.itemsize < 8 for kind in kinds):
        return None
    common = np.result_type(*kinds)
    return common if common == np.uint64 else np.result_type(common, np.int64)


def _widened(value: Any, kind: np.dtype[Any] | None) -> Any:
    if isinstance(value, np.generic):  # which would overflow, or stay bool
        return value.item()
    return value.astype(kind) if kind is not None and isinstance(value, np.ndarray) else value


def _numbers(column: pa.Array) -> np.ndarray | None:
    """The column as int64 or float64, or None if that would not hold it exactly."""
    kind = column.type
    if column.null_count or kind == pa.uint64():
        return None
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
        return None
    wide = np.int64 if pa.types.is_integer(kind) else np.float64
    return to_numpy(column.cast(pa.from_numpy_dtype(wide)), wide)


def _accumulate(step: np.ufunc, totals: np.ndarray, numbers: np.ndarray, groups: Rows) -> pa.Array:
    with np.errstate(over="ignore", invalid="ignore"):
        step.at(totals, groups, numbers)
    return from_numpy(totals)


def _magnitude(integers: np.ndarray) -> int:
    return max(int(integers.max(initial=0)), -int(integers.min(initial=0)))


def _may_wrap(numbers: np.ndarray) -> bool:
    return bool(numbers.dtype == np.int64 and _magnitude(numbers) * len(numbers) >= 1 << 63)


def _ones(count: int) -> pa.Array:
    return from_numpy(np.ones(count, np.int64))


class Sum(_Adding):
    """A reducer that sums each key's values. Integers are exact at any size."""

    def fold(self, partials: pa.Array, groups: Rows, count: int) -> pa.Array:
        return self._add(partials, groups, count)


class Count(Sum):
    """A reducer that counts each key's values, whatever they are."""

    closed = False

    def check(self, value: object) -> None:
        pass

    def takes_all(self, values: pa.Array) -> bool:
        return True

    def lift(self, values: pa.Array) -> pa.Array:
        return _ones(len(values))


class Mean(_Adding):
    """A reducer that gives the arithmetic mean of each key's values."""

    closed = False

    def lift(self, values: pa.Array) -> pa.Array:
        return tuple_column([super().lift(values), _ones(len(values))])

    def fold(self, partials: pa.Array, groups: Rows, count: int) -> pa.Array:
        return tuple_column([self._add(field, groups, count) for field in partials.flatten()])

    def finish(self, partials: pa.Array) -> pa.Array:
        totals, counts = partials.flatten()
        numbers = _numbers(totals)
        if numbers is None or (numbers.dtype == np.int64 and _magnitude(numbers) > 1 << 53):
            return to_column(
                list(map(guarded(operator.truediv), to_python(totals), to_python(counts)))
            )
        return from_numpy(numbers / to_numpy(counts, np.int64))


class _Extreme(Aggregator):
    _of_numbers: ClassVar[np.ufunc]
    _of_objects: ClassVar[Callable[..., Any]]

    def fold(self, partials: pa.Array, groups: Rows, count: int) -> pa.Array:
        if (numbers := _numbers(partials)) is not None:
            some = np.empty(count, numbers.dtype)
            some[groups] = numbers
            return _accumulate(self._of_numbers, some, numbers, groups)
        return self._fold_objects(self._pick, partials, groups, count)

    def _pick(self, values: list[Any]) -> Any:
        try:
            return type(self)._of_objects(values, key=lambda value: (value != value, value))
        except TypeError as error:
            examples = dict(zip(map(type, values), values, strict=True)).values()
            error.add_note(f"rr.{self!r} was comparing values such as {brief([*examples])}.")
            raise


class Min(_Extreme):
    """A reducer that gives each key's smallest value. NaN counts as greater than any number."""

    _of_numbers, _of_objects = np.fmin, min


class Max(_Extreme):
    """A reducer that gives each key's largest value. NaN counts as greater than any number."""

    _of_numbers, _of_objects = np.maximum, max
