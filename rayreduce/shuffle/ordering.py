"""Puts the records of thin segments, which come in any order, back into input order."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa

from rayreduce.records.batch import Batch
from rayreduce.records.columns import row_sizes
from rayreduce.records.grouping import concat_batches, joined
from rayreduce.records.ipc import deserialise, serialise
from rayreduce.sizes import MiB

_MAX_PINNED = 32 * MiB  # of segments that are held for the sake of a slice
_ROW_COST = 40  # so that a batch of tiny records, too, is a small part of what a sorter may hold


class Positioned(NamedTuple):
    records: Batch
    positions: np.ndarray


class _Shares(NamedTuple):
    """An entry for each stretch of records that have one position and lie in one piece."""

    position: np.ndarray
    piece: np.ndarray
    start: np.ndarray
    stop: np.ndarray
    size: np.ndarray


class Reorderer(ExitStack):
    """Call `add` for all records, and then `before` with rising positions.

    Records wait in pieces, each in order and of one column type. The pieces move to a file once
    they outgrow an eighth of the task's memory.
    """

    def __init__(self, memory: int) -> None:
        super().__init__()
        self._room, self._limit = memory // 8, min(memory // 8, _MAX_PINNED)
        self._added: list[Positioned] = []
        self._pinned = self._done = 0
        self._pieces: list[Batch | range] = []  # a range is of bytes in the file
        self._tables: list[_Shares] = []
        self._file: IO[bytes] | None = None

    def add(self, some: Positioned, pinned: int) -> None:
        """`pinned` is the size of the segment that the records may point into."""
        if some.records:
            self._added.append(some)
            self._pinned += max(pinned, some.records.nbytes)
            if self._pinned > self._limit:
                self._make_pieces()

    def before(self, position: float) -> Iterator[Batch]:
        """What has not been given yet and comes before `position`, in batches."""
        self._make_pieces()
        if not self._pieces:
            return
        shares, filled = self._shares, self._filled
        end = int(np.searchsorted(shares.position, min(position, np.iinfo(np.int64).max)))
        while (start := self._done) < end:
            last = min(int(np.searchsorted(filled, filled[start] + self._limit // 2)), end) - 1
            self._done = int(np.searchsorted(shares.position, shares.position[last], "right"))
            yield self._batch(_Shares(*(column[start : self._done] for column in shares)))

    def _make_pieces(self) -> None:
        by_type = defaultdict(list)
        for some in self._added:
            by_type[some.records.keys.type, some.records.values.type].append(some)
        self._added, self._pinned = [], 0
        for alike in by_type.values():
            records = concat_batches([some.records for some in alike])
            self._keep(*_in_order(records, np.concatenate([some.positions for some in alike])))

    def _keep(self, records: Batch, positions: np.ndarray) -> None:
        starts = np.flatnonzero(np.diff(positions, prepend=-1))
        sizes = row_sizes(records.keys) + row_sizes(records.values) + _ROW_COST
        self._tables.append(
            _Shares(
                positions[starts],
                np.full(len(starts), len(self._pieces)),
                starts,
                np.append(starts[1:], len(records)),
                np.add.reduceat(np.broadcast_to(sizes, len(records)), starts),
            )
        )
        self._room -= records.nbytes
        if self._room >= 0:
            self._pieces.append(records)
            return
        self._file = self._file or self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        start = self._file.tell()
        self._file.write(serialise([records.keys, records.values]))
        self._pieces.append(range(start, self._file.tell()))

    @cached_property
    def _shares(self) -> _Shares:
        columns = [np.concatenate(column) for column in zip(*self._tables, strict=True)]
        self._tables, order = [], np.argsort(columns[0], kind="stable")
        return _Shares(*(column[order] for column in columns))

    @cached_property
    def _filled(self) -> np.ndarray:
        """The bytes before each share, and after the last."""
        return np.append(0, np.cumsum(self._shares.size))

    @cached_property
    def _mapped(self) -> pa.Buffer:
        assert self._file is not None
        self._file.flush()
        return pa.py_buffer(np.memmap(self._file, mode="r"))

    def _piece(self, number: int) -> Batch:
        piece = self._pieces[number]
        if isinstance(piece, range):
            return Batch(*deserialise(self._mapped[piece.start : piece.stop])[0])
        return piece

    def _batch(self, shares: _Shares) -> Batch:
        """The shares that one piece has among these are neighbours in it."""
        by_piece = np.argsort(shares.piece, kind="stable")
        groups = np.split(by_piece, 1 + np.flatnonzero(np.diff(shares.piece[by_piece])))
        groups.sort(key=lambda group: group[0])  # the order of a mixture's members follows it
        parts = [
            self._piece(shares.piece[group[0]]).slice(
                shares.start[group[0]], shares.stop[group[-1]]
            )
            for group in groups
        ]
        order = np.concatenate(groups)
        positions = np.repeat(shares.position[order], (shares.stop - shares.start)[order])
        records, _ = _in_order(joined(parts), positions)
        # This drops any bitmap that marks no null, which would count in the sizes of later cuts.
        return Batch(*deserialise(serialise([records.keys, records.values]))[0])


def _in_order(records: Batch, positions: np.ndarray) -> Positioned:
    if (positions[:-1] <= positions[1:]).all():
        return Positioned(records, positions)
    order = np.argsort(positions, kind="stable")
    return Positioned(records.take(order), positions[order])
