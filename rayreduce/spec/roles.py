"""The forms that a mapper, a combiner or a reducer can take, besides a function of records."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple, TypeVar, overload

from rayreduce.errors import RayReduceError, brief
from rayreduce.formats.protocols import InputFormat
from rayreduce.records.batch import Batch
from rayreduce.records.grouping import Groups
from rayreduce.records.words import Rows

_Result = TypeVar("_Result")
_Marked = Callable[..., _Result]
"""A marked function. It may take any parameters, so that it still type-checks as a role."""


class Transform(ABC):
    """The one shape that every role has inside a task: batches in, batches out.

    A mapper's transform is called once per map, and a reducer's once per reduce. A combiner's is
    called for each spill. The last two receive records in key order, and a key's records may
    continue in the next batch. Each attempt has a fresh copy.
    """

    columnar = True
    """Whether it reads a batch's Arrow columns, rather than its Python objects."""

    def cast(self, role: str, input_format: InputFormat | None) -> None:  # noqa: B027
        """Tell it its role ("mapper", "combiner" or "reducer") and, for a mapper, the format."""

    def group_sizes(self, batch: Groups) -> Rows:
        """The number of records in each group. Override it if one value can stand for several."""
        return batch.sizes

    @abstractmethod
    def transform(self, batches: Iterator[Batch]) -> Iterator[Batch]: ...


class Batching(NamedTuple):
    """The arguments of `batch`."""

    size: int | None
    format: str


@overload
def batch(role: Callable[..., _Result], /) -> _Marked[_Result]: ...
@overload
def batch(
    *, size: int | None = None, format: str = "arrow"
) -> Callable[[Callable[..., _Result]], _Marked[_Result]]: ...
def batch(role: Any = None, /, *, size: int | None = None, format: str = "arrow") -> Any:
    """Decorate a mapper, combiner or reducer so that it takes and returns batches of records.

    It can mark a function or a class. A batch is a `pyarrow.RecordBatch`, or a pandas DataFrame
    with `format="pandas"`. With `size`, every batch that a mapper gets has that many rows, except
    the last one of each task.
    """
    if role is not None and not callable(role):
        raise RayReduceError(
            f"rr.batch marks a function, not {brief(role)}. Name its options: @rr.batch(size=100)."
        )
    if size is not None and (type(size) is bool or not isinstance(size, Integral) or size < 1):
        raise RayReduceError(f"size must be a number of rows, 1 or more, not {brief(size)}.")
    if format not in ("arrow", "pandas"):
        raise RayReduceError(f'format must be "arrow" or "pandas", not {brief(format)}.')

    def mark(role: Any) -> Any:
        role.rayreduce_batching = Batching(size and int(size), format)
        return role

    return mark if role is None else mark(role)


def batching_of(role: object) -> Batching | None:
    """How `role`, its `__call__`, or the function of a partial was marked with `batch`."""
    marks = (getattr(each, "rayreduce_batching", None) for each in _functions_of(role))
    return next((mark for mark in marks if isinstance(mark, Batching)), None)


def cogroup(reducer: Callable[..., _Result], /) -> _Marked[_Result]:
    """Decorate a reducer so that it gets a key's values separately for each input.

    It is called as `reducer(key, first, second, ...)`. The last input's values come as an iterator,
    so they need not fit in memory. Those of every other input come as a list.
    """
    if not callable(reducer):
        raise RayReduceError(f"rr.cogroup marks a function, not {brief(reducer)}.")
    reducer.rayreduce_cogroup = True  # type: ignore[attr-defined]
    return reducer


def is_cogroup(role: object) -> bool:
    return any(getattr(each, "rayreduce_cogroup", None) is True for each in _functions_of(role))


def is_async(function: object) -> bool:
    return any(
        inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each)
        for each in _functions_of(function)
    )


def needs_loop(role: object) -> bool:
    """Whether `role` is async, or its `setup` or `cleanup` is."""
    return any(map(is_async, (role, hook_of(role, "setup"), hook_of(role, "cleanup"))))


def hook_of(role: object, name: str) -> Any:
    """The `setup` or `cleanup` of `role`, or of the object in a partial. None if it has none."""
    hook = getattr(role, name, None)
    return hook_of(role.func, name) if hook is None and isinstance(role, partial) else hook


def _functions_of(role: object) -> Iterator[object]:
    yield from (role, type(role).__call__)
    if isinstance(role, partial):
        yield from _functions_of(role.func)
