"""An external sort: sorted runs spill to disk, and merge back within a memory budget."""

import tempfile
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import pairwise, starmap
from typing import IO, NamedTuple, Self

import numpy as np
import pyarrow as pa

from rayreduce.records.allocator import release_excess
from rayreduce.records.arrays import take
from rayreduce.records.batch import Batch
from rayreduce.records.columns import null_width, row_sizes
from rayreduce.records.grouping import Groups
from rayreduce.records.ipc import deserialise, serialise
from rayreduce.records.keys import encode, key_at
from rayreduce.records.mixtures import MAX_PADDING, concat
from rayreduce.records.sorting import sort
from rayreduce.records.words import Rows
from rayreduce.sizes import KiB, MiB

Columns = Sequence[pa.Array]
"""The keys, then the values' sort keys if there are any, then the values."""
_Round = tuple[Columns, Rows, np.ndarray]
"""Some records, their order, and whether each in that order has a new key."""

FAN_IN = 64
BLOCKS_HELD = 4  # of each run, by a merge: in its window, and in the rounds on their way
_MAX_BATCH_ROWS = 1 << 14  # as Python objects, this many still fit in the cache
_SCRATCH_PER_ROW = 80  # the sort's words, row numbers and ties, at their worst
_COST_PER_PIECE = 2 * KiB  # the Python and Arrow objects around a batch, however few its rows


def sorting_cost(batch: Batch) -> int:
    """Memory needed to hold `batch` and sort it with others: itself, a joined copy, and scratch."""
    return 2 * batch.nbytes + _SCRATCH_PER_ROW * len(batch) + _COST_PER_PIECE


class Load(NamedTuple):
    """Some batches that will be joined and sorted."""

    apart: int = 0
    """The sum of their costs."""
    rows: int = 0
    widest: int = 0
    """Of their types. A join gives every row room for it, even a row that is None."""
    padding: int = 0

    def plus(self, batch: Batch, more: int = 0) -> "Load":
        width = null_width(batch.keys.type) + null_width(batch.values.type)
        widest = max(width, self.widest)
        padding = self.padding + self.rows * (widest - self.widest) + len(batch) * (widest - width)
        return Load(
            self.apart + sorting_cost(batch) + more, self.rows + len(batch), widest, padding
        )

    @property
    def cost(self) -> int:
        return self.apart + max(self.padding - MAX_PADDING * self.rows, 0)


def batch_bytes(memory: int) -> int:
    """How large the batches in flight may be. A merge holds a few for each of its runs."""
    return min(max(memory // (BLOCKS_HELD * FAN_IN), 4 * KiB), 2 * MiB)


def cut_points(
    columns: Columns, rows: Rows, size: int, max_rows: int, slack: float = 4
) -> list[int]:
    """Where to cut `rows` of `columns` into pieces of about `size` bytes, from 0 to the end.

    No piece is over `slack` times that, but by one row.
    """
    sizes = np.asarray(sum(map(row_sizes, columns)) + 1)
    step = min(max(int(size / sizes.mean()), 1), max_rows)
    cuts = np.arange(0, len(rows), step)
    if step * sizes.max() > slack * size and sizes.ndim:  # uneven enough for large rows to crowd
        filled = np.cumsum(sizes[rows]) // size
        cuts = np.union1d(np.arange(0, len(rows), max_rows), 1 + np.flatnonzero(np.diff(filled)))
    return [*cuts.tolist(), len(rows)]


def pieces(columns: Columns, rows: Rows, memory: int) -> Iterator[slice]:
    """`rows` in the lengths that a task with this much memory handles at a time."""
    size = batch_bytes(memory)
    return starmap(
        slice, pairwise(cut_points(columns, rows, size, min(size // 16, _MAX_BATCH_ROWS)))
    )


class _Run(NamedTuple):
    """Sorted records, to be read once."""

    blocks: Iterator[Columns]
    weight: int
    """The memory that it takes to merge it."""
    level: int = 0
    """The most merges that its records can have been through."""
    held: int = 0
    """The memory that it takes while it waits."""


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
        self._load = Load()
        self._runs: list[_Run] = []
        self._files = ExitStack()
        self._helper = ThreadPoolExecutor(1, "merge")
        self.records = self.spilled_records = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._helper.shutdown()
        self._files.close()
        self._runs.clear()  # those that are unread refer to this object, and hold their sources

    def add(self, batch: Batch) -> None:
        if not batch:
            return
        columns, more = [batch.keys, batch.values], 0
        if self._sort_values:
            columns.insert(1, self._sort_values(batch.values))
            more = 2 * columns[1].nbytes
        load = self._load.plus(batch, more)
        if self._held and load.cost > self._memory - sum(run.held for run in self._runs):
            self._spill()
            load = Load().plus(batch, more)
        self._held.append(columns)
        self._load = load
        self.records += len(batch)

    def add_run(self, batches: Iterator[Batch], records: int, weight: int) -> None:
        """Take batches that are in key order already. They stay unread until the merge.

        `weight` is the memory that merging them takes, of which their source may hold half.
        """
        self._spill()
        self._add_run(_Run(self._blocks(batches), weight, held=weight // 2))
        self.records += records

    def groups(self) -> Iterator[Groups]:
        if self._runs:
            self._spill()
            while not self._can_merge(self._runs):
                self._promote(self._runs[-1].level)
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
        release_excess(self._memory)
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
            self._held, self._load = [], Load()
            yield columns

    def _pieces(self, columns: Columns, rows: Rows) -> Iterator[slice]:
        for piece in pieces(columns, rows, self._memory):
            self._tick()
            yield piece

    def _blocks(self, batches: Iterator[Batch]) -> Iterator[Columns]:
        """Small ones, so that a round of the merge stays in the cache."""
        for batch in filter(len, batches):
            columns = [batch.keys, batch.values]
            for piece in pieces(columns, np.arange(len(batch)), self._memory // 2):
                yield [column[piece] for column in columns]

    def _spill(self) -> None:
        if self._held:
            self._add_run(self._write_run(self._release()))

    def _can_merge(self, runs: Sequence[_Run]) -> bool:
        weight = sum(run.weight for run in runs)
        return len(runs) <= 2 or (len(runs) <= FAN_IN and weight <= self._memory)

    def _at(self, level: int) -> list[_Run]:
        return [run for run in self._runs if run.level == level]

    def _add_run(self, run: _Run) -> None:
        """Levels fall along the list, and the runs of each can be merged at once."""
        if not self._can_merge([*self._at(run.level), run]):
            self._promote(run.level)
        self._runs.append(run)

    def _promote(self, level: int) -> None:
        """Make the runs of the lowest level one run of the next.

        They are neighbours, which keeps ties in order. They are equals, so a record is rewritten
        only as often as the data grows by their number.
        """
        runs = self._at(level)
        del self._runs[-len(runs) :]
        run = self._write_run(_merge(runs)) if len(runs) > 1 else runs[0]
        self._add_run(run._replace(level=level + 1))

    def _write_run(self, rounds: Iterable[Columns]) -> _Run:
        """The file has no name, and so cannot outlive the process."""
        file, sizes = self._files.enter_context(tempfile.TemporaryFile()), []  # noqa: SIM115
        for columns, rows, _ in map(self._sorted, rounds):
            for piece in self._pieces(columns, rows):
                sizes.append(file.write(serialise([take(c, rows[piece]) for c in columns])))
            self.spilled_records += len(rows)
        file.seek(0)
        return _Run(_read_blocks(file, sizes), BLOCKS_HELD * max(sizes))


def _read_blocks(file: IO[bytes], sizes: list[int]) -> Iterator[Columns]:
    with file:
        for size in sizes:
            yield deserialise(file.read(size))[0]


def _join(parts: Sequence[Columns]) -> Columns:
    return parts[0] if len(parts) == 1 else list(map(concat, zip(*parts, strict=True)))


def _code(columns: Columns, row: int) -> bytes:
    return encode(tuple(key_at(column, row) for column in columns[:-1]))


def _merge(runs: Sequence[_Run]) -> Iterator[Columns]:
    """Rounds of records, each of which sorts before all later rounds but is not yet sorted.

    Each run has a window in memory. Nothing unread can come before the least of the windows' last
    records, so a round takes everything up to there. That empties a window, even on a hot key.
    """
    unread = {number: run.blocks for number, run in enumerate(runs)}
    windows = {number: next(blocks) for number, blocks in unread.items()}
    full = {number: len(window[0]) for number, window in windows.items()}
    while windows:
        ends = [(_code(windows[n], len(windows[n][0]) - 1), n) for n in unread]
        bound, bounding_run = min(ends, default=(b"\xff", 0))
        taken = []
        for number, window in list(windows.items()):
            count, code = len(window[0]), partial(_code, window)
            bisect = bisect_right if number <= bounding_run else bisect_left
            cut = 0 if code(0) > bound else bisect(range(count), bound, key=code)
            if cut:
                taken.append([column[:cut] for column in window])
            rest: list[Columns] = [[column[cut:] for column in window]] if cut < count else []
            if number in unread and 2 * (count - cut) < full[number]:
                if block := next(unread[number], None):
                    rest.append(block)
                    full[number] = len(block[0])
                else:
                    del unread[number]
            if rest:
                windows[number] = _join(rest)
            else:
                del windows[number]
        yield _join(taken)
