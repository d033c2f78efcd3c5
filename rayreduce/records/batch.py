"""The unit in which records move between the steps of a task."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from rayreduce.records.arrays import take
from rayreduce.records.columns import to_column, to_python
from rayreduce.records.mixtures import unmixed


class Batch:
    """Some records, as a column of keys and a column of values. Iterating gives the pairs.

    A reader adds `offsets`, each record's position in its file, for error messages.
    """

    keys: pa.Array
    values: pa.Array
    is_table = False
    """Whether the values are a table's rows, whose columns a batch mapper should receive."""
    is_objects = False
    """Whether it holds Python objects, which become Arrow only on demand."""

    def __init__(self, keys: pa.Array, values: pa.Array, offsets: Any = None) -> None:
        self.keys, self.values, self.offsets = keys, values, offsets

    @staticmethod
    def of(keys: Sequence[Any], values: Sequence[Any], offsets: Any = None) -> "Batch":
        """A batch of Python objects, which become Arrow only if someone asks for a column."""
        return _ObjectBatch(keys, values, offsets)

    @staticmethod
    def of_table(rows: pa.RecordBatch, offsets: Any = None) -> "Batch":
        """A table's rows, as `None` keys and dict values."""
        batch = Batch(pa.nulls(rows.num_rows), rows.to_struct_array(), offsets)
        batch.is_table = True
        return batch

    def __len__(self) -> int:
        return len(self.keys)

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return zip(*self.objects(), strict=True)

    def objects(self) -> tuple[Sequence[Any], Sequence[Any]]:
        """The keys and the values as Python objects."""
        return to_python(self.keys), to_python(self.values)

    @property
    def nbytes(self) -> int:
        return int(self.keys.nbytes + self.values.nbytes)

    def slice(self, start: int, stop: int) -> "Batch":
        return Batch(self.keys[start:stop], self.values[start:stop])

    def cut(self, starts: Sequence[int]) -> Iterator["Batch"]:
        """The pieces that begin at these rows, the first of which is 0, with their offsets."""
        if len(starts) == 1:
            yield self
            return
        keys, values = self.objects() if self.is_objects else (self.keys, self.values)
        for start, stop in pairwise([*starts, len(self)]):
            offsets = None if self.offsets is None else self.offsets[start:stop]
            make = Batch.of if self.is_objects else Batch
            piece = make(keys[start:stop], values[start:stop], offsets)
            piece.is_table = self.is_table
            yield piece

    def unmixed(self) -> "Batch":
        """The same records in the column types of `columns`, for code outside the shuffle."""
        self.keys, self.values = unmixed(self.keys), unmixed(self.values)
        return self

    def take(self, rows: Any) -> "Batch":
        batch = Batch(take(self.keys, rows), take(self.values, rows), self._offsets_at(rows))
        batch.is_table = self.is_table
        return batch

    def _offsets_at(self, rows: Any) -> Any:
        return None if self.offsets is None else np.asarray(self.offsets)[rows]


class _ObjectBatch(Batch):
    is_objects = True

    def __init__(self, keys: Sequence[Any], values: Sequence[Any], offsets: Any) -> None:
        self._objects, self.offsets = (keys, values), offsets

    @cached_property
    def keys(self) -> pa.Array:
        return to_column(self._objects[0])

    @cached_property
    def values(self) -> pa.Array:
        return to_column(self._objects[1])

    def __len__(self) -> int:
        return len(self._objects[0])

    def objects(self) -> tuple[Sequence[Any], Sequence[Any]]:
        return self._objects

    def unmixed(self) -> Batch:
        return self

    def take(self, rows: Any) -> Batch:
        keys, values = ([column[row] for row in rows] for column in self._objects)
        return _ObjectBatch(keys, values, self._offsets_at(rows))
