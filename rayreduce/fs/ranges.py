"""A remote file that is read by byte ranges, prefetching those that its reader announces."""

import io
import os
import tempfile
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any

from rayreduce.fs.threads import REQUESTS
from rayreduce.sizes import KiB, MiB

Fetch = Callable[[int, int], Any]
"""`fetch(start, stop)` returns those bytes. Several threads may call it at once."""

LARGEST_PIECE = 8 * MiB  # at this size, a request's latency is small beside its transfer time
_FIRST_GUESS = 64 * KiB


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(REQUESTS, "fetch")


def pieces(start: int, stop: int, size: int) -> list[range]:
    return [range(at, min(at + size, stop)) for at in range(start, stop, size)]


class _Spool:
    """Pieces on the local disk. A fetch may still be writing when the reader closes it."""

    def __init__(self) -> None:
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115

    def put(self, data: Any) -> Callable[[], bytes]:
        with self._lock:
            place, size = self._file.seek(0, os.SEEK_END), self._file.write(data)
            self._file.flush()
        return lambda: os.pread(self._file.fileno(), size, place)

    def close(self) -> None:
        with self._lock:
            self._file.close()


class RangeFile(io.RawIOBase):
    """Ranges that `expect` did not announce are fetched on demand, in pieces that grow."""

    def __init__(
        self,
        fetch: Fetch,
        size: int,
        *,
        is_slow: bool = True,
        on_close: Callable[[], None] | None = None,
    ) -> None:
        self.size = size
        self._fetch, self._is_slow, self._on_close = fetch, is_slow, on_close
        self._position = 0
        self._plan: list[range] = []
        self._by_start: list[int] = []
        self._budget = 0
        self._launched = 0
        """How many pieces of the plan have been requested or skipped."""
        self._held: dict[range, Future[Callable[[], Any]]] = {}
        """The requested pieces, least recently used first."""
        self._spool: _Spool | None = None
        self._piece, self._data = range(0), memoryview(b"")

    def expect(self, plan: Iterable[range], budget: int, *, spool: bool = False) -> None:
        """Announce pieces that do not overlap, roughly in the order in which they will be read.

        A quarter of the `budget` bytes is used to prefetch, and the rest to cache what may be read
        again. With `spool`, every piece is kept on the local disk, for a reader that reads many
        places at once.
        """
        clipped = (range(piece.start, min(piece.stop, self.size)) for piece in plan)
        self._plan = list(filter(None, map(self._not_held, clipped)))
        self._budget, self._launched = budget, 0
        self._by_start = sorted(range(len(self._plan)), key=lambda n: self._plan[n].start)
        if spool and self._is_slow:
            self._spool = self._spool or _Spool()

    def _not_held(self, piece: range) -> range:
        """Trim from both ends of `piece` the bytes that have already been requested."""
        start, stop = piece.start, piece.stop
        for held in sorted(self._held, key=lambda each: each.start):
            start = held.stop if start in held else start
        return range(
            start, min((each.start for each in self._held if stop - 1 in each), default=stop)
        )

    def fetch_ahead(self, first: int, size: int) -> int:
        """Request about `size` bytes of the plan, from piece number `first`. Return the total."""
        asked, stop = 0, first
        while self._is_slow and asked < size and stop < min(first + REQUESTS, len(self._plan)):
            asked, stop = asked + len(self._plan[stop]), stop + 1
        for piece in self._plan[
            self._launched if self._spool else max(self._launched, first) : stop
        ]:
            self._launch(piece)
        self._launched = max(self._launched, stop)
        return asked

    def _launch(self, piece: range) -> None:
        if piece not in self._held:
            self._held[piece] = _threads(os.getpid()).submit(self._fetched, piece)

    def _fetched(self, piece: range) -> Callable[[], Any]:
        if len(data := self._fetch(piece.start, piece.stop)) != len(piece):
            raise OSError(f"A store answered with {len(data)} bytes, not {len(piece)}.")
        return self._spool.put(data) if self._spool else lambda: data

    def _piece_at(self, position: int, wanted: int) -> range:
        plan = self._plan
        after = bisect_right(self._by_start, position, key=lambda number: plan[number].start)
        if after and position in plan[number := self._by_start[after - 1]]:
            self.fetch_ahead(number, self._budget // 4)
            return plan[number]
        if held := next((each for each in self._held if position in each), None):
            if not self._launched:
                self.fetch_ahead(0, self._budget // 4)
            return held
        guess = 2 * len(self._piece) if position == self._piece.stop else 0
        stop = plan[self._by_start[after]].start if after < len(plan) else self.size
        length = max(wanted, min(guess, LARGEST_PIECE), _FIRST_GUESS)
        return range(position, min(position + length, stop))

    def _load(self, wanted: int) -> None:
        """Make the piece at the position the current one."""
        piece = self._piece_at(self._position, wanted)
        if future := self._held.pop(piece, None):
            self._held[piece] = future
        else:
            future = Future[Callable[[], Any]]()
            future.set_result(self._fetched(piece))
            if self._is_slow:
                self._held[piece] = future
        self._piece, self._data = piece, memoryview(future.result()()).cast("B")
        excess = 0 if self._spool else sum(map(len, self._held)) - self._budget
        while excess > 0:
            self._held.pop(oldest := next(iter(self._held))).cancel()
            excess -= len(oldest)

    def readinto(self, buffer: Any) -> int:
        space = memoryview(buffer).cast("B")
        count = wanted = max(min(len(space), self.size - self._position), 0)
        while wanted:
            if self._position not in self._piece:
                self._load(wanted)
            data = self._data[self._position - self._piece.start :][:wanted]
            space[count - wanted : count - wanted + len(data)] = data
            self._position, wanted = self._position + len(data), wanted - len(data)
        return count

    def read_buffer(self, count: int) -> Any:
        """Like `read`, but without a copy where possible. Arrow calls this."""
        if (count := min(count, self.size - self._position)) <= 0:
            return b""
        if self._position not in self._piece:
            self._load(count)
        start = self._position - self._piece.start
        if start + count > len(self._piece):
            return self.read(count)
        self._position += count
        return self._data[start : start + count]

    def readall(self) -> bytes:
        return self.read(max(self.size - self._position, 0)) or b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self.size)[whence]) < 0:
            raise OSError("Cannot seek before the start of a file.")
        self._position = position
        return position

    def close(self) -> None:
        for future in self._held.values():
            future.cancel()
        self._held, self._piece, self._data = {}, range(0), memoryview(b"")
        if self._spool:
            self._spool.close()
        if self._on_close and not self.closed:
            self._on_close()
        super().close()
