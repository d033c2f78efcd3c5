"""Which reducer a key goes to."""

import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from rayreduce.errors import RayReduceError, brief
from rayreduce.guard import guarded
from rayreduce.records.arrays import take
from rayreduce.records.columns import to_python
from rayreduce.records.hashing import hash_keys
from rayreduce.records.python_hash import stable_builtin_hash
from rayreduce.records.sorting import search, sort


class Partitioner(ABC):
    """The base class of partitioners, which choose the reducer for each key."""

    @abstractmethod
    def assign(self, keys: pa.Array, reducers: int) -> np.ndarray:
        """The partition of each key, from 0 to `reducers - 1`."""


@dataclass(frozen=True)
class HashPartitioner(Partitioner):
    """Spreads keys evenly over the reducers by their hash. This is the default.

    With `fields=n`, tuple keys whose first n fields are equal go to the same reducer.
    """

    fields: int | None = None

    def __post_init__(self) -> None:
        if self.fields is not None and not (type(self.fields) is int and self.fields > 0):
            raise RayReduceError(f"fields must be a positive whole number, not {self.fields!r}.")

    def assign(self, keys: pa.Array, reducers: int) -> np.ndarray:
        return ((hash_keys(keys, self.fields) >> 32) * reducers) >> 32


@dataclass(frozen=True)
class RangePartitioner(Partitioner):
    """Gives each reducer a range of keys, so that the output is sorted across all its parts.

    To choose the ranges, the mapper first runs on a sample of the input.
    """

    bounds: pa.Array | None = field(default=None, repr=False, kw_only=True)
    """The first key of each partition after the first."""

    @classmethod
    def fit(cls, sample: pa.Array, reducers: int) -> "RangePartitioner":
        quantiles = np.arange(1, reducers if len(sample) else 0) * len(sample) // reducers
        return cls(bounds=take(sample, sort(sample).rows[quantiles]))

    def assign(self, keys: pa.Array, reducers: int) -> np.ndarray:
        if not self.bounds:
            return np.zeros(len(keys), np.int64)
        return search(self.bounds, keys)


@dataclass(frozen=True)
class FunctionPartitioner(Partitioner):
    function: Callable[[Any, int], int]

    @guarded
    @stable_builtin_hash()
    def assign(self, keys: pa.Array, reducers: int) -> np.ndarray:
        function, partitions = self.function, []
        for key in to_python(keys):
            try:
                partition = function(key, reducers)
            except Exception as error:
                error.add_note(f"The partitioner failed on the key {brief(key)}.")
                raise
            whole = type(partition) is int or isinstance(partition, numbers.Integral | np.bool_)
            if not (whole and 0 <= partition < reducers):
                raise RayReduceError(
                    f"The partitioner returned {brief(partition)} for the key {brief(key)}, which "
                    f"is out of range: return an int from 0 to {reducers - 1}."
                )
            partitions.append(partition)
        return np.array(partitions, np.int64)
