"""Input held by the driver, cut into pieces so that a node fetches only the pieces it maps."""

import mmap
import secrets
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from rayreduce.context import Supplies, context
from rayreduce.errors import RayReduceError
from rayreduce.formats.protocols import InputFormat
from rayreduce.sizes import MiB
from rayreduce.spec import references
from rayreduce.spec.snapshot import Snapshot

_ALIGNMENT = 64
_MOST_IN_MEMORY = 16 * MiB  # `spooled` puts anything beyond this in a temporary file


class Content(Snapshot):
    """Bytes that are sent to tasks like a broadcast. They unpickle as a name to pass to `fetch`."""

    def __init__(self, read: Callable[[], Any]) -> None:
        self._read, self._name = read, secrets.token_hex(8)
        self.stored = None

    @staticmethod
    def of(data: Any) -> "Content":
        return Content(lambda: data)

    @property
    def data(self) -> Any:  # type: ignore[override]
        return self._read()

    def drop_pages(self) -> None:
        """Do nothing, since this class keeps no copy of its own."""

    def __reduce__(self) -> tuple[Any, ...]:
        references.collect(self._name, self)
        return str, (self._name,)


def supplies() -> Supplies:
    found = context().supplies
    assert found is not None
    return found


def fetch(name: str) -> Any:
    data = supplies().snapshot(name)
    # inline, the reference is the `Content` itself.
    return supplies().reference(name).data if data is None else data


class Piece(NamedTuple):
    content: Any
    rows: int
    size: int


def spooled(blocks: Iterable[tuple[Any, int]]) -> list[Piece]:
    """Store `(bytes, row count)` blocks as pieces: in memory at first, then in a mapped file."""
    pieces, places, total = [], [], 0
    with ExitStack() as stack:
        file = None
        for block, rows in blocks:
            if (total := total + len(block)) <= _MOST_IN_MEMORY:
                pieces.append(Piece(Content.of(block), rows, len(block)))
                continue
            try:
                file = file or stack.enter_context(tempfile.TemporaryFile())
                file.write(bytes(-file.tell() % _ALIGNMENT))
                places.append((file.tell(), len(block), rows))
                file.write(block)
                file.flush()
            except OSError as error:
                raise RayReduceError(
                    f"Cannot keep the input in {tempfile.gettempdir()}: {error}. Make room there, "
                    "or set TMPDIR."
                ) from None
        data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file else b"")
    for start, size, rows in places:
        pieces.append(Piece(Content.of(data[start : start + size]), rows, size))
    return pieces


@dataclass(frozen=True)
class RowSplit:
    source: str
    start: int
    stop: int
    length: int


class MemoryInput(InputFormat):
    """An input in memory.

    Its splits are ranges of rows, and a record's offset is its row number.
    """

    packs = False
    reads_files = False
    has_versions = True
    kind = "table"
    """What messages and the history call it."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        pieces = [piece for piece in pieces if piece.rows]
        self._contents = [piece.content for piece in pieces]
        self._first_rows = np.cumsum([0, *(piece.rows for piece in pieces)])
        self._first_bytes = np.cumsum([0, *(max(piece.size, 1) for piece in pieces)])

    def find(self, source: str) -> list[RowSplit]:
        rows, size = int(self._first_rows[-1]), int(self._first_bytes[-1])
        return [RowSplit(source, 0, rows, size)] if rows else []

    def cut(self, whole: RowSplit, size: int) -> list[RowSplit]:
        count = min(max(round(whole.length / size), 1), whole.stop)
        evenly = np.linspace(0, whole.length, count + 1)
        pieces = np.arange(len(self._first_bytes))
        nearest = self._first_bytes[
            np.interp(evenly, self._first_bytes, pieces).round().astype(int)
        ]
        # Prefer to cut between pieces: two maps that share a piece would both fetch it.
        cuts = np.where(np.abs(nearest - evenly) < size / 2, nearest, evenly)
        rows = np.unique(np.interp(cuts, self._first_bytes, self._first_rows).round().astype(int))
        sizes = np.diff(np.interp(rows, self._first_rows, self._first_bytes)).astype(int).tolist()
        bounds = zip(pairwise(rows.tolist()), sizes, strict=True)
        return [RowSplit(whole.source, start, stop, length) for (start, stop), length in bounds]

    def _parts(self, split: RowSplit) -> Iterator[tuple[Any, slice, range]]:
        """For each piece in a split: its content, the slice to read, and the rows' offsets."""
        first = np.searchsorted(self._first_rows, split.start, side="right") - 1
        for number in range(first, np.searchsorted(self._first_rows, split.stop)):
            start, stop = self._first_rows[number : number + 2].tolist()
            rows = range(max(start, split.start), min(stop, split.stop))
            yield self._contents[number], slice(rows.start - start, rows.stop - start), rows
