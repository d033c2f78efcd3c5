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


class _Stretches(NamedTuple):
    """An entry for each stretch of records that have one position and lie in one piece."""

    position: np.ndarray
    piece: np.ndarray
    start: np.ndarray
    stop: np.ndarray
    size: np.ndarray


class Reorderer(ExitStack):
    """Call `add` for all records, and then `before` with rising positions.

    Records wait in pieces, each in order and of one column type. The pieces move to a file once
    they outgrow a third of the task's memory.
    """

    def __init__(self, memory: int) -> None:
        super().__init__()
        self._room, self._limit = memory // 3, min(memory // 8, _MAX_PINNED)
        self._added: list[Positioned] = []
        self._pinned = self._written = self._done = 0
        self._pieces: list[Batch | range] = []  # a range is of bytes in the file
        self._tables: list[_Stretches] = []
        self._file: IO[bytes] | None = None

    def add(self, some: Positioned, pinned: int) -> None:
        """`pinned` is how many bytes the records keep alive."""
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
        stretches, filled = self._stretches, self._filled
        end = int(np.searchsorted(stretches.position, min(position, np.iinfo(np.int64).max)))
        while (start := self._done) < end:
            last = min(int(np.searchsorted(filled, filled[start] + self._limit // 2)), end) - 1
            self._done = int(np.searchsorted(stretches.position, stretches.position[last], "right"))
            yield self._batch(_Stretches(*(column[start : self._done] for column in stretches)))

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
            _Stretches(
                positions[starts],
                np.full(len(starts), len(self._pieces)),
                starts,
                np.append(starts[1:], len(records)),
                np.add.reduceat(np.broadcast_to(sizes, len(records)), starts),
            )
        )
        self._pieces.append(records)
        self._room -= records.nbytes
        if self._room < 0:
            self._file = self._file or self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            for number in range(self._written, len(self._pieces)):
                piece, start = self._piece(number), self._file.tell()
                self._file.write(serialise([piece.keys, piece.values]))
                self._pieces[number] = range(start, self._file.tell())
            self._written = len(self._pieces)

    @cached_property
    def _stretches(self) -> _Stretches:
        columns = [np.concatenate(column) for column in zip(*self._tables, strict=True)]
        self._tables, order = [], np.argsort(columns[0], kind="stable")
        return _Stretches(*(column[order] for column in columns))

    @cached_property
    def _filled(self) -> np.ndarray:
        """The bytes before each stretch, and after the last."""
        return np.append(0, np.cumsum(self._stretches.size))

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

    def _batch(self, stretches: _Stretches) -> Batch:
        """The stretches that one piece has among these are neighbours in it."""
        by_piece = np.argsort(stretches.piece, kind="stable")
        groups = np.split(by_piece, 1 + np.flatnonzero(np.diff(stretches.piece[by_piece])))
        groups.sort(key=lambda group: group[0])  # joined types depend on which comes first
        parts = [
            self._piece(stretches.piece[group[0]]).slice(
                stretches.start[group[0]], stretches.stop[group[-1]]
            )
            for group in groups
        ]
        order = np.concatenate(groups)
        ranks = np.repeat(order, (stretches.stop - stretches.start)[order])
        records, _ = _in_order(joined(parts), ranks)
        # This drops any bitmap that marks no null, which would count in the sizes of later cuts.
        return Batch(*deserialise(serialise([records.keys, records.values]))[0])


def _in_order(records: Batch, positions: np.ndarray) -> Positioned:
    if (positions[:-1] <= positions[1:]).all():
        return Positioned(records, positions)
    order = np.argsort(positions, kind="stable")
    return Positioned(records.take(order), positions[order])
