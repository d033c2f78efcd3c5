"""Cutting bytes into lines, and joining columns into lines.

A line ends at LF, CRLF or a lone CR, or else at a `delimiter` and nothing else.
"""

import io
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, groupby, pairwise
from typing import Any, BinaryIO, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreduce.formats.buffers import (
    BYTES,
    Offsets,
    adjacent,
    concatenate,
    content,
    gather,
    or_else,
    rows_holding,
)
from rayreduce.formats.files import BATCH_BYTES, MAX_RECORD_SIZE, FileSplit, too_large
from rayreduce.records.arrays import to_numpy
from rayreduce.records.columns import byte_ranges
from rayreduce.sizes import KiB

LF, CR = 10, 13

_OVERRUN = 4 * KiB  # read past a split's end, where its last line probably finishes
_MAX_LINES = 128 * 1024  # in a batch: short lines cost more in offsets than in bytes


@dataclass(slots=True)
class Lines:
    """Some lines, as ranges of a buffer that leave out the terminators."""

    data: bytes
    starts: Offsets
    ends: Offsets
    offsets: Offsets
    """Where each line starts in its stream."""

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: Any) -> "Lines":
        return Lines(self.data, self.starts[rows], self.ends[rows], self.offsets[rows])

    def __iter__(self) -> Iterator[bytes]:
        ranges = map(slice, self.starts.tolist(), self.ends.tolist())
        return map(self.data.__getitem__, ranges)

    def span(self) -> bytes:
        """The bytes from the start of the first line to the end of the last."""
        return self.data[self.starts[0] : self.ends[-1]]

    def column(self) -> pa.Array:
        """The lines as large_binary."""
        if len(self) == 1 and self.ends[0] - self.starts[0] > BATCH_BYTES:
            line = memoryview(self.data)[self.starts[0] : self.ends[0]]
            return adjacent(line, np.array([0, len(line)], np.int64))
        return gather(self.data, self.starts, self.ends)


def split_lines(
    data: bytes, delimiter: bytes | None = None, *, final: bool = True, position: int = 0
) -> tuple[Lines, int]:
    """The lines of a buffer that lies at `position` in its stream, and the bytes they use up.

    Unless the buffer is the `final` one, a line that may go on in the next is left unused.
    """
    ends, nexts = _terminators(data, delimiter, final)
    used = int(nexts[-1]) if len(nexts) else 0
    if final and used < len(data):
        used = len(data)
        ends = np.append(ends, used)
    starts = np.zeros(len(ends), np.int64)
    starts[1:] = nexts[: max(0, len(ends) - 1)]
    return Lines(data, starts, ends, starts + position), used


def _terminators(data: bytes, delimiter: bytes | None, final: bool) -> tuple[Offsets, Offsets]:
    """Where each terminator starts, and where it ends."""
    view = np.frombuffer(data, np.uint8)
    if delimiter is not None and len(delimiter) > 1:
        matches = re.finditer(re.escape(delimiter), data)
        ends = np.fromiter(map(re.Match.start, matches), np.int64)
        return ends, ends + len(delimiter)
    lasts = (view == (delimiter[0] if delimiter else LF)).nonzero()[0]
    if delimiter or b"\r" not in data:
        return lasts, lasts + 1
    ends = lasts - (view[np.maximum(lasts - 1, 0)] == CR)
    returns = (view if final else view[:-1]) == CR  # a last CR may be half of a CRLF
    if np.count_nonzero(returns) > np.count_nonzero(ends != lasts):
        lone = np.setdiff1d(returns.nonzero()[0], ends, assume_unique=True)
        ends, lasts = np.sort(np.append(ends, lone)), np.sort(np.append(lasts, lone))
    return ends, lasts + 1


class Splitter(Protocol):
    def __call__(self, data: bytes, *, final: bool, position: int) -> tuple[Lines, int]: ...


def read_lines(
    read: Callable[[int], bytes],
    source: str,
    delimiter: bytes | None = None,
    *,
    position: int = 0,
    start: int = 0,
    end: int | None = None,
    limit: int = MAX_RECORD_SIZE,
    skip_bom: bool = False,
    splitter: Splitter | None = None,
) -> Iterator[Lines]:
    """The lines of a stream that start in `[start, end)`. The stream stands at `position`.

    `read(n)` may return fewer bytes, as a pipe does, but none only at the end.
    """
    rest, final = b"", False
    splitter = splitter or partial(split_lines, delimiter=delimiter)
    slack = len(BOM_UTF8) + len(delimiter or b"\r")
    while not final and (end is None or position < end):
        wanted = BATCH_BYTES if end is None else min(BATCH_BYTES, end - position + _OVERRUN)
        if len(rest) < BATCH_BYTES:  # doubling keeps the cost of a long line linear
            data, final = _extend(
                rest, read, max(wanted, min(len(rest), limit + slack - len(rest)))
            )
        else:
            is_earlier = end is not None and position < start
            most = min(limit + slack, end - position) if end and is_earlier else limit + slack
            data, final = _to_line_end(rest, read, delimiter, most)
        del rest
        if not data:
            return
        lines, used = splitter(data, final=final, position=position)
        if skip_bom and position == 0 and used and data.startswith(BOM_UTF8):
            lines.starts[0] = min(len(BOM_UTF8), lines.ends[0])
            lines = lines[: 0 if data == BOM_UTF8 else None]
        if position < start or (end is not None and position + used > end):
            first, last = lines.offsets.searchsorted([start, end or position + used])
            lines = lines[first:last]
        if used > limit and len(long := (lines.ends - lines.starts > limit).nonzero()[0]):
            raise too_large(source, int(lines.offsets[long[0]]), limit)
        if len(lines) > 1 and lines.ends[0] - lines.starts[0] > 2 * BATCH_BYTES:
            yield lines[:1]  # alone, it needs no copy to become a column
            lines = lines[1:]
        if len(lines) > _MAX_LINES:
            yield from (lines[at : at + _MAX_LINES] for at in range(0, len(lines), _MAX_LINES))
        elif len(lines):
            yield lines
        rest, position = data[used:], position + used
        del data, lines
        too_long = len(rest) > limit + slack
        if end is not None and position < start and (too_long or position + len(rest) > end):
            return  # an earlier split owns this line, and no other starts in this split
        if too_long and (end is None or position < end):
            raise too_large(source, position, limit)


def _extend(rest: bytes, read: Callable[[int], bytes], size: int) -> tuple[bytes, bool]:
    """`rest` and up to `size` more bytes, and whether the stream has ended."""
    pieces, added = [rest] if rest else [], 0
    while piece := read(size - added):
        pieces.append(piece)
        added += len(piece)
        if added >= min(size, len(rest)):
            break
    return b"".join(pieces), not piece


def _to_line_end(
    rest: bytes, read: Callable[[int], bytes], delimiter: bytes | None, most: int
) -> tuple[bytes, bool]:
    """`_extend` for a long line. It reads until the line may have ended, or passes `most`."""
    marks, data = [delimiter] if delimiter else [b"\n", b"\r"], io.BytesIO()
    # A splitter may pass over line breaks, as in quoted text. Doubling then keeps the cost linear.
    least = 2 * len(rest) if any(mark in rest for mark in marks) else 0
    data.write(rest)
    while piece := read(BATCH_BYTES):
        data.write(piece)
        if data.tell() > most or (data.tell() >= least and any(mark in piece for mark in marks)):
            break
    return data.getvalue(), not piece


def lines_of_split(
    file: BinaryIO, split: FileSplit, delimiter: bytes | None = None, limit: int = MAX_RECORD_SIZE
) -> Iterator[Lines]:
    """The lines that a split owns: the same ones in all, wherever the file was cut."""
    position = _seek_before(file, split.start, delimiter) if split.start else 0
    return read_lines(
        file.read,
        split.source,
        delimiter,
        position=position,
        start=split.start,
        end=None if split.is_whole else split.end,
        limit=limit,
        skip_bom=True,
    )


def in_blocks(chunks: Iterable[Lines], size: int) -> Iterator[Lines]:
    """The same lines, grouped by the block of `size` bytes in which each starts."""

    def by_block(lines: Lines) -> Iterator[Lines]:
        cuts = np.flatnonzero(np.diff(lines.offsets // size)) + 1
        return (lines[start:stop] for start, stop in pairwise([0, *cuts, len(lines)]))

    runs = (run for lines in chunks for run in by_block(lines))
    for _, group in groupby(runs, lambda run: run.offsets[0] // size):
        yield _joined(list(group))


def _joined(runs: list[Lines]) -> Lines:
    if len(runs) == 1:
        return runs[0]
    spans = [memoryview(run.data)[run.starts[0] : run.ends[-1]] for run in runs]
    places = accumulate((len(span) + 1 for span in spans), initial=0)
    shifts = [place - run.starts[0] for place, run in zip(places, runs, strict=False)]
    return Lines(
        b"\n".join(spans),
        np.concatenate([run.starts + shift for run, shift in zip(runs, shifts, strict=True)]),
        np.concatenate([run.ends + shift for run, shift in zip(runs, shifts, strict=True)]),
        np.concatenate([run.offsets for run in runs]),
    )


def _seek_before(file: BinaryIO, start: int, delimiter: bytes | None) -> int:
    """Seek to a place before `start` from which a scan finds the same lines as one from the top.

    Any place outside a delimiter will do. Matches of a delimiter such as "\\n\\n" can overlap,
    and then which ones count depends on where the first began.
    """
    if delimiter is None or len(delimiter) == 1:
        return file.seek(start - 1)
    reach, position = len(delimiter) - 1, start - len(delimiter)
    while position > 0:
        low = file.seek(max(0, position - _OVERRUN - reach))
        window = file.read(position - low + reach)
        for at in range(position - low, reach if low else 0, -1):
            if window.find(delimiter, max(0, at - reach), at + reach) < 0:
                return file.seek(low + at)
        position = low + reach if low else 0
    return file.seek(0)


def split_pairs(lines: pa.Array, separator: bytes) -> tuple[pa.Array, pa.Array]:
    """Each line before and after its first separator. With none, the second half is empty."""
    offsets, data = byte_ranges(lines)
    found = to_numpy(pc.find_substring(lines.view(BYTES), separator), np.int64)
    starts, ends = offsets[:-1], offsets[1:]
    middles = np.where(found < 0, ends, starts + found)
    keys = gather(data, starts, middles)
    values = gather(data, np.minimum(middles + len(separator), ends), ends)
    return keys.view(lines.type), values.view(lines.type)


def join_lines(fields: Sequence[pa.Array], separator: bytes = b"\t") -> memoryview:
    """A line for each row of some large_binary columns without nulls, ended by LF."""
    if len(fields) == 1 or len(separator) != 1:
        pieces = [piece for field in fields for piece in (field, separator)]
        return content(concatenate([*pieces[:-1], b"\n"])).data
    # Separators cost Arrow much less than pieces do, so end with one and overwrite it.
    offsets, data = byte_ranges(concatenate([*fields, b""], separator))
    data[offsets[1:] - 1] = LF
    return data[: offsets[-1]].data


def find_line_break(column: pa.Array) -> int | None:
    """The first row of a large_binary column that holds a CR or an LF."""
    rows = rows_holding(or_else(column, b""), b"\r\n")
    return None if rows is None else int(rows.argmax())
