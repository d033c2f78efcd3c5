"""Copies what an inline attempt prints. Its process is the user's own, so other threads print
as they always did."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from rayreduce.terminal import printable

_listener: ContextVar[Callable[[str], None] | None] = ContextVar("listener", default=None)
_listening: list[Callable[[str], None]] = []
_lock = threading.Lock()


class _Tee:
    def __init__(self, stream: Any, errors: Any) -> None:
        self.stream, self._errors = stream, errors

    def write(self, text: str) -> int:
        if listener := _listener.get():
            self._errors.write(printable(text))
            listener(text)
        else:
            self.stream.write(text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        self.stream.flush()
        self._errors.flush()

    def close(self) -> None:
        if not _listener.get():  # the stream is the driver's, and no task's to close
            self.stream.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


_tees: dict[tuple[int, int], _Tee] = {}


def _of(stream: Any, errors: Any) -> _Tee:
    """A tee is never freed: another thread's `print` may be using it with no reference to it."""
    stream, errors = (each.stream if isinstance(each, _Tee) else each for each in (stream, errors))
    return _tees.setdefault((id(stream), id(errors)), _Tee(stream, errors))


@contextmanager
def tee(listener: Callable[[str], None]) -> Iterator[None]:
    """What is printed in this context goes to `listener` and, as from a slot, to stderr."""
    token = _listener.set(listener)
    with _lock:
        if not _listening and sys.stdout and sys.stderr:
            sys.stdout, sys.stderr = _of(sys.stdout, sys.stderr), _of(sys.stderr, sys.stderr)
        _listening.append(listener)
    try:
        yield
    finally:
        _listener.reset(token)
        with _lock:
            _listening.remove(listener)
            for name in () if _listening else ("stdout", "stderr"):
                if isinstance(stream := getattr(sys, name), _Tee):
                    setattr(sys, name, stream.stream)
