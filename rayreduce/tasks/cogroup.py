"""A reducer with an iterable for each input.

Each map tags its values with the number of its input. A key's values arrive in input order, so
their tags ascend, and each input's values are one slice of them.
"""

import inspect
from collections.abc import Callable, Iterator
from itertools import chain, filterfalse
from typing import Any

import numpy as np
import pyarrow as pa

from rayreduce.records.arrays import from_numpy, to_numpy
from rayreduce.records.columns import is_tuple, to_python, tuple_column
from rayreduce.records.grouping import Groups, with_rest_of_last_group
from rayreduce.records.mixtures import value_column
from rayreduce.records.words import Rows
from rayreduce.tasks.calls import RecordReducer

SortKeys = Callable[[pa.Array], pa.Array]


def tagged(values: pa.Array, input: int) -> pa.Array:
    return tuple_column([from_numpy(np.full(len(values), input, np.int32)), values])


def _untagged(column: pa.Array) -> tuple[pa.Array, pa.Array]:
    if is_tuple(column.type):
        tags, values = column.flatten()
    else:  # values that nest too deep for Arrow were pickled, tag and all
        tags, values = map(value_column, zip(*to_python(column), strict=True))
    return tags.cast(pa.int64()), values


def within_inputs(sort_keys: SortKeys) -> SortKeys:
    """Adapt `sort_keys` to tagged values, so that they sort by input first."""

    def keys(column: pa.Array) -> pa.Array:
        tags, values = _untagged(column)
        return tuple_column([tags, sort_keys(values)])

    return keys


def _by_input(column: pa.Array, sizes: Rows, inputs: int) -> list[Iterator[list[Any]]]:
    """For each input, its values in each of the groups of these sizes."""
    tags, values = _untagged(column)
    cells = np.repeat(np.arange(len(sizes)) * inputs, sizes) + to_numpy(tags, np.int64)
    bounds = [0, *np.cumsum(np.bincount(cells, minlength=len(sizes) * inputs)).tolist()]
    objects = to_python(values)
    return [
        map(objects.__getitem__, map(slice, bounds[n::inputs], bounds[n + 1 :: inputs]))
        for n in range(inputs)
    ]


def cogroups(
    batches: Iterator[Groups], inputs: int, watch: Callable[[Iterator[Any]], None]
) -> Iterator[tuple[list[Any], list[Iterator[Any]]]]:
    """Like `key_values`: yield some keys at a time, with each key's values from each input.

    The last input's values are an iterator. The other inputs' values are lists.
    """

    def watched(lists: Iterator[list[Any]]) -> Iterator[Iterator[Any]]:
        return filterfalse(watch, map(iter, lists))

    for batch, rest in with_rest_of_last_group(batches):
        *keys, last_key = to_python(batch.group_keys(slice(int(batch.continues), None)))
        columns = _by_input(batch.values, batch.sizes, inputs)
        for column in columns if batch.continues else ():
            next(column)
        yield keys, [*columns[:-1], watched(columns[-1])]

        *held, first = map(next, columns)
        later = (list(map(next, _by_input(v, np.array([len(v)]), inputs))) for v in rest)
        while not first and (more := next(later, None)):
            *earlier, first = more
            for values, added in zip(held, earlier, strict=True):
                values += added
        stream = chain.from_iterable(watched(chain([first], (more[-1] for more in later))))
        yield [last_key], [iter([each]) for each in (*held, stream)]


class CogroupReducer(RecordReducer):
    def __init__(self, function: Any, batch_bytes: int, inputs: int) -> None:
        super().__init__(function, "reducer", batch_bytes)
        self._inputs = inputs

    def _groups(self, batches: Any) -> Iterator[tuple[list[Any], Any]]:
        return cogroups(batches, self._inputs, self._values_left.append)

    def _pairs(self, function: Any, keys: Iterator[Any], values: Any) -> Iterator[Any]:
        if inspect.isgeneratorfunction(function):
            return chain.from_iterable(map(function, keys, *values))

        def call(key: Any, groups: tuple[Any, ...]) -> Any:
            return function(key, *groups)

        return super()._pairs(call, keys, zip(*values, strict=False))
