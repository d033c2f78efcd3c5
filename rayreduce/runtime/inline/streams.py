"""Stands in for `sys.stdout` and `sys.stderr` while an inline attempt runs."""

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from rayreduce.runtime.inline.log import JobLog, current_log

this_thread = threading.local()
"""Its `has_printed` is set whenever it prints to a job's log."""

_listening: list[JobLog] = []
_lock = threading.Lock()


class Tee:
    def __init__(self, stream: Any, errors: Any) -> None:
        self.stream, self._errors = stream, errors

    def write(self, text: Any) -> int:
        if log := current_log():
            this_thread.has_printed = True
            log.write(self._as_text(text), self._errors)
        else:
            self.stream.write(text)
        return len(text)

    def writelines(self, lines: Iterable[Any]) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        self.stream.flush()
        self._errors.flush()

    def close(self) -> None:
        if not current_log():  # a task must not close the driver's stream
            self.stream.close()

    @property
    def buffer(self) -> Any:
        return _BytesTee(self.stream.buffer, self._errors) if current_log() else self.stream.buffer

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def _as_text(self, text: Any) -> str:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        return text


class _BytesTee(Tee):
    def close(self) -> None:
        """Do nothing. A task's own TextIOWrapper calls this when it is freed."""

    def _as_text(self, text: Any) -> str:
        return str(text, "utf-8", "replace")


_tees: dict[tuple[int, int], Tee] = {}


def bare(stream: Any) -> Any:
    return stream.stream if isinstance(stream, Tee) else stream


def _of(stream: Any, errors: Any) -> Tee:
    """The cached tee for a stream.

    Tees are never freed, since another thread's `print` may be using one without holding a
    reference.
    """
    stream, errors = bare(stream), bare(errors)
    return _tees.setdefault((id(stream), id(errors)), Tee(stream, errors))


@contextmanager
def streams_replaced(log: JobLog) -> Iterator[None]:
    with _lock:
        if not _listening and sys.stdout and sys.stderr:
            sys.stdout, sys.stderr = _of(sys.stdout, sys.stderr), _of(sys.stderr, sys.stderr)
        _listening.append(log)
    try:
        yield
    finally:
        with _lock:
            _listening.remove(log)
            if not _listening:
                for name in ("stdout", "stderr"):
                    if isinstance(stream := getattr(sys, name), Tee):
                        setattr(sys, name, stream.stream)
