"""The pipe to a child's stdin, which tracks how much of its input the child has consumed.

A program reads ahead as far as its buffer holds, which for a slow one may be minutes of work and
would distort its progress. So a child gets small portions until it has shown that it is fast.
"""

import fcntl
import os
import select
import sys
import termios
import threading
import time
from dataclasses import dataclass

from rayreduce.sizes import KiB

_LEAST, _UNPACED = 16, 64 * KiB  # bytes in a portion
_QUICK, _SLOW = 0.05, 0.5  # seconds that the child takes to read a portion
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.00005, 0.01
_SMALL_TRANSFER, _PAUSE = (
    16 * KiB,
    0.003,
)  # after a write this short, sleep this long to let the pipe empty
_ENOUGH_UNREAD = 512 * KiB  # sleep only if the pipe holds this much, or the child might run out


@dataclass
class Pacing:
    """The size of the portions that a program gets. It carries over to the task's next process."""

    portion: int = _LEAST

    def note(self, seconds: float) -> None:
        if seconds < _QUICK:
            self.portion = min(self.portion * 4, _UNPACED)
        elif seconds > _SLOW:
            self.portion = max(self.portion // 2, _LEAST)


class Feeder:
    """Writes to a child's stdin. One thread writes, and any thread may call `taken`."""

    def __init__(self, pacing: Pacing) -> None:
        self._pacing = pacing
        self.childs_end, end = os.pipe()
        """The read end. We keep it open too, to measure what is unread even after writing ends."""
        os.set_blocking(end, False)  # a blocking write would hide its progress
        self.pipe = open(end, "wb", 0)  # noqa: SIM115
        self._room = select.poll()
        self._room.register(end, select.POLLOUT)
        self._lock = threading.RLock()
        self._is_closed = False
        self._written = 0
        self._before_last = self._last = 0
        """The sizes of the latest portions."""

    def write(self, data: memoryview) -> int:
        """Write some of `data`, and return how much. Raises BrokenPipeError once closed."""
        if self._pacing.portion < _UNPACED:
            return self._write_portion(data)
        count = self._write(data)
        if count < min(len(data), _SMALL_TRANSFER) and self._unread() > _ENOUGH_UNREAD:
            time.sleep(_PAUSE)
        return count

    def taken(self) -> int:
        """The bytes that the child has read, less those that it is probably still working on."""
        with self._lock:
            written = self._written  # first, so that a write in between makes the answer too low
            unread = self._unread()
            in_hand = self._before_last if unread >= self._last else self._last
        return max(written - unread - in_hand, 0)

    def close(self) -> None:
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                os.close(self.childs_end)

    def _write_portion(self, data: memoryview) -> int:
        """Wait until the child has read the last portion, and then write the next."""
        began = time.monotonic()
        while self._unread():
            waited = time.monotonic() - began
            time.sleep(min(max(waited / 16, _SHORTEST_PAUSE), _LONGEST_PAUSE))
        if self._written:
            self._pacing.note(time.monotonic() - began)
        with self._lock:  # the pipe is empty, so this does not wait
            self._before_last, self._last = self._last, self._write(data[: self._pacing.portion])
        return self._last

    def _write(self, data: memoryview) -> int:
        while (count := self.pipe.write(data)) is None:
            self._room.poll()
        self._written += count
        return count

    def _unread(self) -> int:
        with self._lock:
            if self._is_closed:
                return 0
            size = fcntl.ioctl(self.childs_end, termios.FIONREAD, bytes(4))
        return int.from_bytes(size, sys.byteorder)
