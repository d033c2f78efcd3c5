"""The content of something packed, such as a compressed file or an archive's member, as a file."""

import io
import os
from collections.abc import Callable, Generator
from typing import Any, BinaryIO

Chunks = Generator[bytes, None, None]

HEAD = 512
"""How many of its first bytes `peek` always gives: enough to recognise a format."""


def unpacked(pieces: Callable[[], Chunks], source: BinaryIO | None = None) -> BinaryIO:
    """`pieces` gives the content from its start. Closing the result closes `source`."""
    return io.BufferedReader(_Unpacked(pieces, source))


class _Unpacked(io.RawIOBase):
    """It seeks forward by reading, and backward by starting again."""

    def __init__(self, start: Callable[[], Chunks], source: BinaryIO | None) -> None:
        self._start, self._source = start, source
        self._pieces, self._rest, self._position = start(), memoryview(b""), 0
        self._error: Exception | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def _take(self, most: int) -> memoryview:
        while not self._rest:
            if self._error:  # a generator that has failed would look like one that has ended
                raise self._error
            try:
                if (piece := next(self._pieces, None)) is None:
                    break
            except Exception as error:
                self._error = error
                raise
            self._rest = memoryview(piece)
        taken, self._rest = self._rest[:most], self._rest[most:]
        self._position += len(taken)
        return taken

    def readinto(self, buffer: Any) -> int:
        space, count = memoryview(buffer).cast("B"), 0
        while count < min(len(space), HEAD) and (piece := self._take(len(space) - count)):
            space[count : count + len(piece)] = piece
            count += len(piece)
        return count

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        while whence == os.SEEK_END and self._take(1 << 62):
            pass
        target = offset if whence == os.SEEK_SET else self._position + offset
        if target < self._position:
            self._pieces.close()
            self._pieces, self._rest, self._position = self._start(), memoryview(b""), 0
        while self._position < target and self._take(target - self._position):
            pass
        return self._position

    def close(self) -> None:
        self._pieces.close()
        if self._source:
            self._source.close()
        super().close()
