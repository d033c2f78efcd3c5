"""What an inline job prints, and which job a thread is working for."""

import os
import select
import threading
from codecs import getincrementaldecoder
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import TextIO
from weakref import WeakKeyDictionary

from rayreduce.scheduler.status import AttemptId
from rayreduce.sizes import MiB
from rayreduce.terminal import printable


class JobLog:
    """Records printed text as the current attempt's output. Thread-safe."""

    def __init__(self, keep: Callable[[AttemptId, str], None], terminal: TextIO | None) -> None:
        self._keep: Callable[[AttemptId, str], None] | None = keep
        self._attempt: AttemptId | None = None
        self._terminal = terminal
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._decoder = getincrementaldecoder("utf-8")("replace")
        self._read_end: int | None = None
        self._write_end: int | None = None
        self._drivers_files: dict[int, tuple[int, int] | None] = {}

    @property
    def is_open(self) -> bool:
        return self._keep is not None

    @property
    def is_in_fork(self) -> bool:
        return os.getpid() != self._process

    def begin(self, attempt: AttemptId) -> None:
        self._attempt = attempt
        self._drivers_files = {descriptor: _file_of(descriptor) for descriptor in (1, 2)}

    def is_the_drivers(self, descriptor: int) -> bool:
        """Whether `descriptor` is stdout or stderr, and the attempt has not redirected it."""
        files = self._drivers_files
        return descriptor in files and files[descriptor] == _file_of(descriptor)

    def write(self, text: str, terminal: TextIO | None = None) -> None:
        """Keep `text`, and show it on `terminal`."""
        if self.is_in_fork:
            data = text.encode(errors="backslashreplace")
            while data:
                data = data[os.write(2, data) :]
            return
        with self._lock:
            if self._read_end is not None:
                self.catch_up()
            self._add(text, terminal)

    def pipe(self) -> int:
        """A descriptor for a child process to print to."""
        if self.is_in_fork:
            return 2
        with self._lock:
            if not self.is_open:  # the job has ended since this thread looked
                return 2
            if self._write_end is None:
                self._read_end, self._write_end = os.pipe()
                os.set_blocking(self._read_end, False)
                reader = threading.Thread(target=self._follow, name="children", daemon=True)
                reader.start()
            return self._write_end

    def catch_up(self) -> None:
        """Read what child processes have printed so far."""
        if self.is_in_fork:  # a fork may have copied the lock while it was held
            return
        with self._lock:
            if self._read_end is None:
                return
            try:
                data = os.read(self._read_end, MiB)  # as much as any pipe holds
            except BlockingIOError:
                return
            if not data:
                os.close(self._read_end)
                self._read_end = None
            with suppress(OSError, ValueError):  # a child must not wait for a closed terminal
                self._add(self._decoder.decode(data, final=not data), self._terminal)

    def close(self) -> None:
        """Stop recording. What child processes print later still goes to the terminal."""
        if self.is_in_fork:
            return
        with self._lock:
            self.catch_up()
            self._keep = None
            if self._write_end is not None:
                os.close(self._write_end)
                self._write_end = None

    def _add(self, text: str, terminal: TextIO | None) -> None:
        if self._keep and self._attempt:
            self._keep(self._attempt, text)
        if terminal:
            terminal.write(printable(text))

    def _follow(self) -> None:
        """Read the pipe until the log is closed and every child has exited."""
        while (end := self._read_end) is not None:
            ready = select.poll()
            ready.register(end, select.POLLIN)
            ready.poll()
            self.catch_up()


def _file_of(descriptor: int) -> tuple[int, int] | None:
    try:
        found = os.fstat(descriptor)
    except OSError:
        return None
    return found.st_dev, found.st_ino


working_for: ContextVar[JobLog | None] = ContextVar("log")
started_by: WeakKeyDictionary[threading.Thread, JobLog] = WeakKeyDictionary()
"""The log of the job that started each thread. It is used where `working_for` is not set."""


def current_log() -> JobLog | None:
    try:
        log = working_for.get()
    except LookupError:
        log = started_by.get(threading.current_thread()) if started_by else None
    return log if log and log.is_open else None
