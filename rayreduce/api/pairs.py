"""Pairs held in memory, as an input format: what `job.apply` reads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import pyarrow as pa

from rayreduce.errors import RayReduceError, brief
from rayreduce.formats.protocols import InputFormat
from rayreduce.records.batch import Batch
from rayreduce.records.tables import unpickled

_SPLITS = 3  # enough to catch code that counts on seeing all of its input


@dataclass(frozen=True)
class _Slice:
    source: str
    start: int
    length: int


class PairsInput(InputFormat):
    packs = False
    reads_files = False

    def __init__(self, pairs: Sequence[Any]) -> None:
        for pair in pairs:
            if not (isinstance(pair, tuple | list) and len(pair) == 2):
                raise RayReduceError(
                    f"apply() takes (key, value) pairs, not {brief(pair)}. "
                    "For lines of text, pass enumerate(lines)."
                )
        self._pairs = pairs

    def find(self, source: str) -> list[_Slice]:
        cuts = sorted({len(self._pairs) * n // _SPLITS for n in range(_SPLITS + 1)})
        return [_Slice(source, start, stop - start) for start, stop in pairwise(cuts)]

    def reader(self, split: _Slice) -> Iterator[Batch]:
        rows = range(split.start, split.start + split.length)
        keys, values = zip(*self._pairs[rows.start : rows.stop], strict=True)
        yield Batch.of(keys, values, rows)

    def batch_reader(self, split: _Slice) -> Iterator[Batch]:
        """`(None, dict)` pairs are a table's rows, as they are in the table formats."""
        for batch in self.reader(split):
            if all(key is None and isinstance(value, dict) for key, value in batch):
                rows = pa.RecordBatch.from_struct_array(unpickled(batch.values))
                batch = Batch.of_table(rows, batch.offsets)
            yield batch
