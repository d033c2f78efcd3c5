"""An external sort: sorted runs spill to disk, and merge back within a memory budget."""

import os
import tempfile
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise, starmap
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreduce.records.arrays import take
from rayreduce.records.batch import Batch
from rayreduce.records.columns import is_bytes, row_sizes
from rayreduce.records.grouping import Groups
from rayreduce.records.ipc import deserialise, serialise
from rayreduce.records.keys import encode, key_at
from rayreduce.records.mixtures import concat
from rayreduce.records.sorting import sort
from rayreduce.records.words import Rows
from rayreduce.sizes import KiB, MiB

Columns = Sequence[pa.Array]
"""The keys, then the values' sort keys if there are any, then the values."""
_Round = tuple[Columns, Rows, np.ndarray]
"""Some records, their order, and whether each in that order has a new key."""

FAN_IN = 32
_MAX_STRETCHES = FAN_IN // 4  # in one spill: with more, the longer merge costs more than a sort
_MAX_BATCH_ROWS = 1 << 14  # as Python objects, this many still fit in the cache
_SCRATCH_PER_ROW = 80  # the sort's words, row numbers and ties, at their worst
_COST_PER_PIECE = 2 * KiB  # the Python and Arrow objects around a batch, however few its rows


def sorting_cost(batch: Batch) -> int:
    """Memory needed to hold `batch` and sort it with others: itself, a joined copy, and scratch."""
    return 2 * batch.nbytes + _SCRATCH_PER_ROW * len(batch) + _COST_PER_PIECE


def batch_bytes(memory: int) -> int:
    """How large the batches in flight may be. A merge holds a few for each of its runs."""
    return min(max(memory // (8 * FAN_IN), 4 * KiB), 2 * MiB)


def cut_points(columns: Columns, rows: Rows, size: int, max_rows: int) -> list[int]:
    """Where to cut `rows` of `columns` into pieces of about `size` bytes, from 0 to the end."""
    sizes = np.asarray(sum(map(row_sizes, columns)) + 1)
    step = min(max(int(size / sizes.mean()), 1), max_rows)
    cuts = np.arange(0, len(rows), step)
    if step * sizes.max() > 4 * size and sizes.ndim:  # uneven enough for large rows to crowd
        filled = np.cumsum(sizes[rows]) // size
        cuts = np.union1d(np.arange(0, len(rows), max_rows), 1 + np.flatnonzero(np.diff(filled)))
    return [*cuts.tolist(), len(rows)]


def pieces(columns: Columns, rows: Rows, memory: int) -> Iterator[slice]:
    """`rows` in the lengths that a task with this much memory handles at a time."""
    size = batch_bytes(memory)
    return starmap(
        slice, pairwise(cut_points(columns, rows, size, min(size // 16, _MAX_BATCH_ROWS)))
    )


class Sorter:
    """Takes batches in any order, and gives back their groups in key order.

    Records that tie keep the order in which they were added.
    """

    def __init__(
        self,
        memory: int,
        sort_values: Callable[[pa.Array], pa.Array] | None = None,
        tick: Callable[[], None] = lambda: None,
    ) -> None:
        self._memory, self._sort_values, self._tick = memory, sort_values, tick
        self._held: list[Columns] = []
        self._cost = 0
        self._runs: list[_Run] = []
        self._fan_in = FAN_IN
        self._helper = ThreadPoolExecutor(1, "merge")
        self.records = self.spilled_records = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._helper.shutdown()
        for run in self._runs:
            run.close()

    def add(self, batch: Batch) -> None:
        if not batch:
            return
        columns, cost = [batch.keys, batch.values], sorting_cost(batch)
        if self._sort_values:
            columns.insert(1, self._sort_values(batch.values))
            cost += 2 * columns[1].nbytes
        if self._held and self._cost + cost > self._memory:
            self._spill()
        self._held.append(columns)
        self._cost += cost
        self.records += len(batch)

    def groups(self) -> Iterator[Groups]:
        if self._runs:
            self._spill()
            while len(self._runs) > (fan_in := self._fan_in):
                self._merge_last(min(fan_in, len(self._runs) - fan_in + 1))
        last_key = None
        rounds = map(self._sorted, _merge(self._runs) if self._runs else self._release())
        for columns, rows, firsts in self._ahead(rounds) if self._runs else rounds:
            keys = columns[0]
            firsts[0] = encode(key_at(keys, rows[0])) != last_key
            last_key = encode(key_at(keys, rows[-1]))
            source = Batch(keys, columns[-1])
            for piece in self._pieces(columns, rows):
                yield Groups(source, rows[piece], firsts[piece])

    def _sorted(self, columns: Columns) -> _Round:
        ordering = sort(columns[0])
        firsts = ordering.firsts.copy()
        rows = ordering.refine(columns[1]).rows if self._sort_values else ordering.rows
        return columns, rows, firsts

    def _ahead(self, rounds: Iterator[_Round]) -> Iterator[_Round]:
        """Prepare each round while the one before is used: the last reducers have spare cores."""
        coming = self._helper.submit(next, rounds, None)
        while ready := coming.result():
            coming = self._helper.submit(next, rounds, None)
            yield ready

    def _release(self) -> Iterator[Columns]:
        """What is held in memory, as one set of columns."""
        if self._held:
            columns = _join(self._held)
            self._held, self._cost = [], 0
            yield columns

    def _pieces(self, columns: Columns, rows: Rows) -> Iterator[slice]:
        for piece in pieces(columns, rows, self._memory):
            self._tick()
            yield piece

    def _spill(self) -> None:
        if not (stretches := _sorted_stretches(self._held)):
            self._add_run(self._write_run(self._release(), level=0))
            return
        self._held, self._cost = [], 0
        for stretch in stretches:
            run = _Run(level=0)
            for columns in stretch:
                for piece in self._pieces(columns, np.arange(len(columns[0]))):
                    run.append([column[piece] for column in columns])
                self.spilled_records += len(columns[0])
            self._add_run(run)

    def _add_run(self, run: "_Run") -> None:
        self._runs.append(run)
        # A merge holds a few blocks of each run, and a block is at least one record.
        self._fan_in = fan_in = max(min(self._fan_in, self._memory // (4 * run.largest_block)), 2)
        # Merging equals with equals rewrites a record once for each fan-in-fold growth of the data.
        while len(self._runs) >= fan_in and self._runs[-fan_in].level <= self._runs[-1].level:
            self._merge_last(fan_in)

    def _merge_last(self, count: int) -> None:
        """Only neighbours are merged, which keeps ties in order."""
        runs = self._runs[-count:]
        self._runs[-count:] = [self._write_run(_merge(runs), runs[0].level + 1)]
        for run in runs:
            run.close()

    def _write_run(self, rounds: Iterable[Columns], level: int) -> "_Run":
        run = _Run(level)
        for columns, rows, _ in map(self._sorted, rounds):
            for piece in self._pieces(columns, rows):
                run.append([take(column, rows[piece]) for column in columns])
            self.spilled_records += len(rows)
        return run


class _Run:
    """Sorted records in a file that has no name, and so cannot outlive the process."""

    def __init__(self, level: int) -> None:
        self.level = level
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._sizes: deque[int] = deque()
        self._read = 0
        self.close = self._file.close

    @property
    def has_more(self) -> bool:
        return bool(self._sizes)

    @property
    def largest_block(self) -> int:
        return max(self._sizes)

    def append(self, columns: Columns) -> None:
        self._sizes.append(self._file.write(serialise(columns)))
        self._file.flush()

    def read(self) -> Columns:
        data = os.pread(self._file.fileno(), self._sizes.popleft(), self._read)
        self._read += len(data)
        return deserialise(data)[0]


def _join(parts: Sequence[Columns]) -> Columns:
    return parts[0] if len(parts) == 1 else list(map(concat, zip(*parts, strict=True)))


def _code(columns: Columns, row: int) -> bytes:
    return encode(tuple(key_at(column, row) for column in columns[:-1]))


def _sorted_stretches(parts: Sequence[Columns]) -> list[list[Columns]]:
    """The parts as a few runs, if they are in order already, as combined spills are. Else none."""
    stretches: list[list[Columns]] = []
    last = b""
    for columns in parts:
        if len(columns) > 2 or not _is_sorted(columns[0]):
            return []
        if not stretches or _code(columns, 0) < last:
            if len(stretches) == _MAX_STRETCHES:
                return []
            stretches.append([])
        stretches[-1].append(columns)
        last = _code(columns, len(columns[0]) - 1)
    return stretches


def _is_sorted(keys: pa.Array) -> bool:
    """Whether text or bytes are in order. Other keys are not worth the look."""
    if not is_bytes(keys.type) or keys.null_count:
        return False
    return not any(pc.any(pc.greater(some[:-1], some[1:])).as_py() for some in (keys[:64], keys))


def _merge(runs: Sequence[_Run]) -> Iterator[Columns]:
    """Rounds of records, each of which sorts before all later rounds but is not yet sorted.

    Each run has a window in memory. Nothing unread can come before the least of the windows' last
    records, so a round takes everything up to there. That empties a window, even on a hot key.
    """
    windows = {number: run.read() for number, run in enumerate(runs) if run.has_more}
    full = {number: len(window[0]) for number, window in windows.items()}
    while windows:
        ends = [(_code(w, len(w[0]) - 1), n) for n, w in windows.items() if runs[n].has_more]
        bound, bounding_run = min(ends, default=(b"\xff", 0))
        taken = []
        for number, window in list(windows.items()):
            count, code = len(window[0]), partial(_code, window)
            bisect = bisect_right if number <= bounding_run else bisect_left
            cut = 0 if code(0) > bound else bisect(range(count), bound, key=code)
            if cut:
                taken.append([column[:cut] for column in window])
            rest: list[Columns] = [[column[cut:] for column in window]] if cut < count else []
            if runs[number].has_more and 2 * (count - cut) < full[number]:
                rest.append(runs[number].read())
                full[number] = len(rest[-1][0])
            if rest:
                windows[number] = _join(rest)
            else:
                del windows[number]
        yield _join(taken)
