"""Records as the lines that a command reads, and the lines that it prints as records."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rayreduce.compat.process import Chunk
from rayreduce.formats.buffers import (
    Offsets,
    adjacent,
    concatenate,
    content,
    gather,
    or_else,
)
from rayreduce.formats.lines import LF, Lines
from rayreduce.formats.printing import or_empty, print_column
from rayreduce.records.arrays import from_numpy
from rayreduce.records.batch import Batch

_NOWHERE = 1 << 62


class LineBatch(Batch):
    """Records that are still lines in a buffer. Columns are cut only if someone asks for them.

    Most lines go from a file to a pipe, or from a pipe to a file, just as they are.
    """

    def __init__(self, lines: Lines) -> None:
        self.lines, self.offsets = lines, None

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def nbytes(self) -> int:
        return int(self.lines.ends[-1] - self.lines.starts[0]) + 16 * len(self)

    def unmixed(self) -> Batch:
        return self

    def is_all_keys(self) -> bool:
        """Whether no line has anything after its key."""
        return False

    def as_rows(self) -> pa.Array:
        """The lines as large_binary, each ending in LF. No copy is made if they already do."""
        lines = self.lines
        data = np.frombuffer(lines.data, np.uint8)
        if (
            lines.ends[-1] < len(data)
            and (lines.starts[1:] - lines.ends[:-1] == 1).all()
            and (data[lines.ends] == LF).all()
        ):
            return adjacent(lines.data, np.append(lines.starts, lines.ends[-1] + 1))
        return concatenate([lines.column(), b"\n"])


class InputLines(LineBatch):
    """A file's lines, keyed by their offsets."""

    def __init__(self, lines: Lines) -> None:
        self.lines, self.offsets = lines, lines.offsets

    @cached_property
    def keys(self) -> pa.Array:
        return from_numpy(self.lines.offsets)

    @cached_property
    def values(self) -> pa.Array:
        return self.lines.column()


class WholeLines(LineBatch):
    """Lines that are keys with no value."""

    def is_all_keys(self) -> bool:
        return True

    @cached_property
    def keys(self) -> pa.Array:
        return self.lines.column()

    @cached_property
    def values(self) -> pa.Array:
        return pa.nulls(len(self))


class SplitLines(LineBatch):
    """Lines with a `separator` at each of `cuts`. A cut at a line's end means no separator."""

    def __init__(self, lines: Lines, find: Callable[[Lines], Offsets], separator: bytes) -> None:
        super().__init__(lines)
        self._find, self.separator = find, separator

    @cached_property
    def cuts(self) -> Offsets:
        return self._find(self.lines)

    def is_all_keys(self) -> bool:
        return bool((self.cuts == self.lines.ends).all())

    @cached_property
    def keys(self) -> pa.Array:
        return gather(self.lines.data, self.lines.starts, self.cuts)

    @cached_property
    def values(self) -> pa.Array:
        ends = self.lines.ends
        return gather(self.lines.data, np.minimum(self.cuts + len(self.separator), ends), ends)


@dataclass(frozen=True)
class LineWriter:
    """Prints a record as its key, `separator` and value."""

    separator: bytes = b"\t"
    keys: bool = True
    values: bool = True
    null: bytes | None = None
    """What a key or value of `None` prints as. By default it is left out, with the separator."""

    def write(self, batch: Batch) -> Chunk:
        return content(self.rows(batch)).data if len(batch) else b""

    def rows(self, batch: Batch) -> pa.Array:
        """Each record's line, ended by LF."""
        if isinstance(batch, LineBatch) and self._changes_nothing(batch):
            return batch.as_rows()
        sides = []
        if self.keys:
            sides.append(batch.keys)
        if self.values:
            sides.append(batch.values)
        if self.null is None:
            sides = [side for side in sides if side.null_count < len(side)] or sides[:1]
        fields = [print_column(side, self.separator) for side in sides]
        if self.null is not None:
            fields = [or_else(field, self.null) for field in fields]
        elif len(fields) == 2 and any(field.null_count for field in fields):
            fields = [pc.coalesce(concatenate(fields, self.separator), *fields)]
        pieces = [piece for field in fields for piece in (or_empty(field), self.separator)]
        return concatenate([*pieces[:-1], b"\n"])

    def _changes_nothing(self, batch: LineBatch) -> bool:
        if isinstance(batch, SplitLines):
            alike = self.keys and self.values and self.separator == batch.separator
            return alike and (not self.separator or bool((batch.cuts < batch.lines.ends).all()))
        if isinstance(batch, WholeLines):
            return self.keys and (not self.values or self.null is None)
        return not self.keys


@dataclass(frozen=True)
class LineReader:
    """Ends the key at a line's nth `separator`. A line with too few is all key."""

    separator: bytes = b"\t"
    key_fields: int | None = 1
    """With None, the line is the key and the value is None."""
    fewer_key_fields: int | None = None
    """The number of key fields in a line that has fewer than `key_fields` separators."""
    keeps_separator: bool = False
    """Whether the value begins with the separator, so that the two sides add up to the line."""
    delimiter: bytes | None = None
    """What ends a line. By default, any of LF, CRLF and CR does."""

    def read(self, lines: Lines) -> LineBatch:
        if self.key_fields is None:
            return WholeLines(lines)
        find = partial(self._cuts, self.key_fields)
        return SplitLines(lines, find, b"" if self.keeps_separator else self.separator)

    def _cuts(self, key_fields: int, lines: Lines) -> Offsets:
        data = np.frombuffer(lines.data, np.uint8)
        found = occurrences(data, self.separator, int(lines.starts[0]), int(lines.ends[-1]))
        cuts = self._nth(found, lines, key_fields)
        if self.fewer_key_fields:
            cuts = np.where(cuts < lines.ends, cuts, self._nth(found, lines, self.fewer_key_fields))
        return cuts

    def _nth(self, found: Offsets, lines: Lines, n: int) -> Offsets:
        starts, ends, width = lines.starts, lines.ends, len(self.separator)
        if width == 1:
            each, extra = divmod(len(found), len(starts))
            # Probably each line has the same number of fields, which needs no search.
            if each >= n and not extra:
                table = found.reshape(-1, each)
                if (table[:, 0] >= starts).all() and (table[:, -1] < ends).all():
                    return table[:, n - 1]
            return np.minimum(following(found, starts, n), ends)
        cuts = starts - width
        for _ in range(n):  # one at a time, since occurrences of "::" can overlap
            cuts = following(found, cuts + width)
            if (cuts >= ends).all():
                break
        return np.where(cuts + width <= ends, cuts, ends)


def occurrences(data: NDArray[np.uint8], mark: bytes, start: int, end: int) -> Offsets:
    """Each place in `data[start:end]` where `mark` begins, overlapping ones too."""
    found: Offsets = (data[start : max(start, end - len(mark) + 1)] == mark[0]).nonzero()[0]
    found += start
    for position, byte in enumerate(mark[1:], 1):
        found = found[data[found + position] == byte]
    return found


def following(found: Offsets, starts: Offsets, n: int = 1) -> Offsets:
    """For each of `starts`, the nth position in `found` at or after it, or else `_NOWHERE`."""
    places = np.minimum(found.searchsorted(starts) + (n - 1), len(found))
    return np.append(found, _NOWHERE)[places]
