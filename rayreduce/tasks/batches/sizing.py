"""Cuts and joins a batch mapper's input to a set size, keeping each row's split and offset."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from rayreduce.errors import RayReduceError, shown
from rayreduce.formats.casting import concat_widened


class Piece(NamedTuple):
    """Rows from one split."""

    rows: pa.RecordBatch
    split: Any
    offsets: Any

    @property
    def offset(self) -> int | None:
        return None if self.offsets is None else int(self.offsets[0])

    def cut(self, row: int) -> tuple["Piece", "Piece"]:
        return self._part(slice(row)), self._part(slice(row, None))

    def _part(self, rows: slice) -> "Piece":
        offsets = None if self.offsets is None else self.offsets[rows]
        return Piece(self.rows[rows], self.split, offsets)


def in_batches(pieces: Iterator[Piece], size: int | None) -> Iterator[list[Piece]]:
    """Group pieces into batches. If `size` is given, all but the last have that many rows."""
    held: list[Piece] = []
    count = 0
    for piece in pieces:
        wanted = size or len(piece.rows)
        while count + len(piece.rows) >= wanted > 0:
            last, piece = piece.cut(wanted - count)
            yield [*held, last]
            held, count = [], 0
        if len(piece.rows):
            held.append(piece)
            count += len(piece.rows)
    if held:
        yield held


def joined_rows(pieces: list[Piece]) -> pa.RecordBatch:
    """Concatenate pieces. A column that a piece lacks is filled with nulls, and types widen."""
    first, *others = (piece.rows for piece in pieces)
    if not others:
        return first
    try:
        tables = [pa.Table.from_batches([rows]) for rows in (first, *others)]
        table = concat_widened(tables)
        columns = [column.combine_chunks() for column in table.columns]
        return pa.RecordBatch.from_arrays(columns, schema=table.schema)
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
        files = " and ".join(dict.fromkeys(shown(pieces[end].split.source) for end in (0, -1)))
        raise RayReduceError(
            f"Rows from {files} cannot be joined in one batch: {error}. "
            "Give each column one type, or leave out the mapper's size."
        ) from None
