"""FieldSelectionMapReduce: `cut` as a mapper or a reducer."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from rayreduce.errors import RayReduceError
from rayreduce.formats.buffers import concatenate
from rayreduce.formats.printing import or_empty, print_column
from rayreduce.records.batch import Batch
from rayreduce.spec.roles import Transform

_RANGE = re.compile(r"([0-9]{1,5})|([0-9]{0,5})-([0-9]{0,5})")


class _Fields(NamedTuple):
    listed: list[int]
    rest: int | None
    """Where an open range begins."""

    def select(self, fields: list[bytes], separator: bytes) -> bytes | None:
        if not self.listed and self.rest is None:
            return None
        chosen = [fields[at] if at < len(fields) else b"" for at in self.listed]
        return separator.join(chosen if self.rest is None else chosen + fields[self.rest :])


def _parse(text: str, spec: str) -> _Fields:
    listed: list[int] = []
    rest = None
    for item in filter(None, text.split(",")):
        if not (match := _RANGE.fullmatch(item)):
            raise RayReduceError(
                f"{spec} is not a field selection. Write key fields, a colon and value fields, "
                "counting from 0, as in 4,0-2:3,5-"
            )
        single, first, last = match.groups()
        if single or last:
            listed += range(int(single or first or 0), int(single or last) + 1)
        else:
            rest = int(first or 0)
    return _Fields(listed, rest)


class FieldSelection(Transform):
    def __init__(self, spec: str, separator: bytes, *, is_mapper: bool, reads_keys: bool) -> None:
        keys, values, *_ = [*spec.split(":"), ""]
        self._keys = _Fields(_parse(keys, spec).listed, None)
        self._values = _parse(values, spec)
        self._separator, self._is_mapper, self._reads_keys = separator, is_mapper, reads_keys

    def transform(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch in filter(len, batches):
            rows = or_empty(print_column(batch.values))
            if self._reads_keys:  # Hadoop's mapper puts nothing between the key and the value
                between = b"" if self._is_mapper else self._separator
                rows = concatenate([or_empty(print_column(batch.keys)), rows], between)
            yield Batch.of(*map(list, zip(*map(self._select, rows.to_pylist()), strict=True)))

    def _select(self, row: bytes) -> tuple[bytes | None, bytes | None]:
        fields = row.split(self._separator)
        while row and fields and not fields[-1]:  # as Java's split does
            fields.pop()
        key = self._keys.select(fields, self._separator)
        value = self._values.select(fields, self._separator)
        if not self._is_mapper:
            return key, value
        return (value or b"", b"") if key is None else (key, value or b"")
