"""Where the rows of a CSV file start, when quoted cells may hold newlines.

Only a run of an odd number of quotes changes whether the text after it is quoted. At the start of
a cell it opens a quotation or closes one. Anywhere else the text after it is unquoted: the run has
either closed a quotation or stood in the middle of a bare cell (`5" nail`). So the state at any
byte follows from the last such *reset* and the runs since, and a split need not read from the top.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from rayreduce.formats.buffers import Offsets
from rayreduce.formats.files import BATCH_BYTES
from rayreduce.formats.lines import CR, LF, Lines, read_lines, split_lines
from rayreduce.sizes import KiB

_NEARBY = 4 * KiB  # how far back to look first

Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Dialect:
    delimiter: bytes
    quote: bytes
    """Empty if cells are never quoted."""

    def has_quotes(self, data: bytes) -> bool:
        return bool(self.quote) and self.quote in data

    def _parts_cells(self, view: NDArray[np.uint8]) -> Flags:
        return (view == self.delimiter[0]) | (view == LF) | (view == CR)  # type: ignore[no-any-return]

    def _odd_runs(self, data: bytes) -> tuple[Offsets, Flags]:
        """Where each odd run of quotes ends, and whether it is a reset."""
        view = np.frombuffer(data, np.uint8)
        edges = np.diff(view == self.quote[0], prepend=False, append=False).nonzero()[0]
        starts, ends = edges[::2], edges[1::2]
        odd = (ends - starts) & 1 == 1
        starts, ends = starts[odd], ends[odd]
        return ends, (starts > 0) & ~self._parts_cells(view[starts - 1])

    def _quotations(self, data: bytes) -> tuple[Offsets, Flags]:
        """Where each odd run ends, and whether the text is quoted after 0, 1, 2... of them."""
        ends, resets = self._odd_runs(data)
        order = np.arange(len(ends))
        since_reset = order - np.maximum.accumulate(np.where(resets, order, -1))
        return ends, np.append(False, since_reset & 1 == 1)

    def rows(self, data: bytes, *, final: bool = True, position: int = 0) -> tuple[Lines, int]:
        """Like `split_lines`, but keeps quoted newlines in a row. `data` starts outside quotes."""
        lines, used = split_lines(data, final=final, position=position)
        if not self.has_quotes(data) or not lines:
            return lines, used
        ends, quoted = self._quotations(data)
        closed = ~quoted[ends.searchsorted(lines.ends, "right")]
        closed[-1] |= final
        lasts = closed.nonzero()[0]
        nexts = np.append(lines.starts, used)[np.append(0, lasts + 1)]
        starts = nexts[:-1]
        return Lines(data, starts, lines.ends[lasts], starts + position), int(nexts[-1])

    def whole_rows(self, data: bytes) -> int:
        """The length of the buffer's complete rows. It scans only the tail, if that is enough."""
        tail = data[-_NEARBY:]
        if self.has_quotes(data):
            ends, resets = self._odd_runs(tail := tail.lstrip(self.quote))
            tail = tail[ends[resets.argmax()] :] if resets.any() else b""
        if used := self.rows(tail, final=False)[1]:
            return len(data) - len(tail) + used
        return self.rows(data, final=False)[1]

    def runaway_quotes(self, rows: Lines) -> Flags:
        """Flag the rows in which a stray opening quote has swallowed newlines.

        Such a quotation runs to the end of the file, or to a quote in the middle of a cell.
        """
        view = np.frombuffer(rows.data + b"\n", np.uint8)
        ends, quoted = self._quotations(rows.data)
        runs = ends.searchsorted(((view == LF) | (view == CR)).nonzero()[0], "right")
        runs = runs[quoted[runs]]  # for each quoted newline, the run that closes its quotation
        unclosed = runs == len(ends)
        wrong = unclosed | ~self._parts_cells(view[ends[np.where(unclosed, 0, runs)]])
        found = np.zeros(len(rows), bool)
        found[rows.starts.searchsorted(ends[runs[wrong] - 1] - 1, "right") - 1] = True
        return found

    def cells(self, row: bytes) -> list[bytes]:
        if not self.has_quotes(row):
            return row.split(self.delimiter)
        d, q = re.escape(self.delimiter), re.escape(self.quote)
        cell = b"(?:%s((?:[^%s]|%s%s)*+)%s)?([^%s]*+)%s" % (q, q, q, q, q, d, d)
        found = re.findall(cell, row + self.delimiter)
        return [quoted.replace(2 * self.quote, self.quote) + bare for quoted, bare in found]

    def without_spaces(self, data: bytes) -> bytes:
        """Rows without the space after each delimiter.

        It stays before a quote that its line does not close, since `rows` has ended the row there.
        """
        if not self.has_quotes(data):
            return data.replace(self.delimiter + b" ", self.delimiter)
        d, q = re.escape(self.delimiter), re.escape(self.quote)
        quoted = b"%s(?:[^%s]|%s%s)*+%s" % (q, q, q, q, q)
        unclosed = rb"%s(?:[^%s\r\n]|%s%s)*+(?!%s)" % (q, q, q, q, q)
        cell = rb"(\A|[\r\n]|%s)(?:(?<=%s) (?!%s))?(%s)?" % (d, d, unclosed, quoted)
        return re.sub(cell, rb"\1\2", data)

    def seek_before(self, file: BinaryIO, start: int, floor: int, limit: int) -> tuple[int, bool]:
        """Seek to a byte before `start` that is not a quote.

        Return its offset, and if it is quoted.

        `floor` is where the first row starts. No quotation is longer than `limit`.
        """
        origin, runs, last_run = None, 0, start
        for position, window in self._backwards(file, start, floor):
            if origin is None:
                window = window.rstrip(self.quote)
                origin = position + len(window) - 1
            if self.quote in window:
                ends, resets = self._odd_runs(window)
                if resets.any():
                    runs += int(resets[::-1].argmax())
                    break
                if len(ends):
                    runs, last_run = runs + len(ends), position + int(ends[0])
            if last_run - position > limit:
                break
        return file.seek(max(floor, start - 1 if origin is None else origin)), runs % 2 == 1

    def _backwards(self, file: BinaryIO, high: int, floor: int) -> Iterator[tuple[int, bytes]]:
        """Yield windows with their offsets, back to `floor`.

        No window starts in a run of quotes.
        """
        size = _NEARBY
        while self.quote:
            low = file.seek(max(floor, high - size))
            data = file.read(high - low)
            if low == floor:
                yield floor - 1, b"\n" + data
                return
            if window := data.lstrip(self.quote):
                yield high - len(window), window
                high -= len(window) - 1
            size = min(2 * size, BATCH_BYTES) if len(window) > 1 else 2 * size

    def blocks(
        self,
        read: Callable[[int], bytes],
        source: str,
        *,
        position: int,
        start: int,
        end: int | None,
        limit: int,
    ) -> Iterator[tuple[int, bytes]]:
        """The rows that start in `[start, end)`, a block at a time, with each block's offset."""

        def splitter(data: bytes, *, final: bool, position: int) -> tuple[Lines, int]:
            if position < start or (end and position + len(data) > end) or len(data) > limit:
                return self.rows(data, final=final, position=position)
            used = len(data) if final else self.whole_rows(data)
            bounds = np.array([0, used] if used else [0], np.int64)  # all rows, as one line
            return Lines(data, bounds[:-1], bounds[1:], bounds[:-1] + position), used

        for rows in read_lines(
            read, source, position=position, start=start, end=end, limit=limit, splitter=splitter
        ):
            yield int(rows.offsets[0]), rows.span()
