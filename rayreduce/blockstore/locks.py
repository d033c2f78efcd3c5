"""File locks between the processes of one machine. A lock ends with its process."""

import fcntl
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from rayreduce.errors import RayReduceError

# Seconds of waiting for a lock.
_TELL_AFTER = 2
_SUSPENDED_LIMIT = 15  # less than a client waits for a node's store, so that it hears the reason
_LIMIT = 600  # a running holder may be busy deleting millions of blocks

_PID_WIDTH = 10


@contextmanager
def turn(root: Path) -> Iterator[None]:
    """Lock the stores under `root` against every other thread and process."""
    if not root.is_dir():
        root.parent.mkdir(parents=True, exist_ok=True)
        root.mkdir(mode=0o700, exist_ok=True)
    descriptor = os.open(path := f"{root}/turn", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        _lock(descriptor, path)
        try:
            _write_pid(descriptor, str(os.getpid()))
            yield
        finally:
            _write_pid(descriptor, "")
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a fork may share the descriptor
    finally:
        os.close(descriptor)


def hold(path: Path, note: str = "") -> IO[bytes]:
    """Lock `path` and then write `note` in it. The lock lasts until the result is closed."""
    file = open(path, "r+b" if path.exists() else "w+b", buffering=0)  # noqa: SIM115
    _lock(file.fileno(), str(path))
    file.write(note.encode())
    file.truncate()
    return file


def holder(path: str | Path) -> str | None:
    """The note in `path` if it is locked, or else None."""
    with suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.read().decode()
    return None


def _lock(descriptor: int, path: str) -> None:
    """Wait for an exclusive lock, or raise an error that names its holder.

    The wait is the sum of the sleeps, so time for which this process is suspended does not count.
    """
    waited, has_told = 0.0, False
    while True:
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if waited >= _TELL_AFTER:
            who, is_suspended = _describe_holder(descriptor)
            if waited >= (_SUSPENDED_LIMIT if is_suspended else _LIMIT):
                fix = "Resume it (fg, or kill -CONT)" if is_suspended else "Let it finish"
                raise RayReduceError(
                    f"The block store's lock {path} is held by {who}. {fix} or end it, and try "
                    "again."
                )
            if not has_told:
                has_told = True
                logging.getLogger(__name__).warning("Waiting for %s, held by %s.", path, who)
        time.sleep(pause := min(0.0002 + waited / 10, 0.05))
        waited += pause


def _write_pid(descriptor: int, pid: str) -> None:
    with suppress(OSError):  # a full disk must still be read
        os.pwrite(descriptor, pid.ljust(_PID_WIDTH).encode(), 0)


def _describe_holder(descriptor: int) -> tuple[str, bool]:
    """A description of the process that has the lock, and whether it is suspended."""
    import psutil  # here, or every command would start more slowly

    try:
        process = psutil.Process(int(os.pread(descriptor, _PID_WIDTH, 0)))
        who = f"process {process.pid} ({process.name()})"
        if process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            return f"{who}, which is suspended", True
        return who, False
    except (ValueError, psutil.Error):
        return "another process", False
