"""Copies what an inline attempt prints. Its process is the user's own, so other threads print
as they always did."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

_listeners: dict[int, Callable[[str], None]] = {}  # by thread
_lock = threading.Lock()


class _Tee:
    def __init__(self, stream: Any, errors: Any) -> None:
        self.stream, self._errors = stream, errors

    def write(self, text: str) -> int:
        listener = _listeners.get(threading.get_ident())
        written: int = (self._errors if listener else self.stream).write(text)
        if listener:
            listener(text)
        return written

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        self.stream.flush()
        self._errors.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


_tees: dict[tuple[int, int], _Tee] = {}


def _of(stream: Any, errors: Any) -> _Tee:
    """A tee is never freed: another thread's `print` may be using it with no reference to it."""
    stream, errors = (each.stream if isinstance(each, _Tee) else each for each in (stream, errors))
    return _tees.setdefault((id(stream), id(errors)), _Tee(stream, errors))


@contextmanager
def tee(listener: Callable[[str], None]) -> Iterator[None]:
    """What this thread prints goes to `listener` and, as it would from a slot, to stderr."""
    thread = threading.get_ident()
    with _lock:
        if not _listeners and sys.stdout and sys.stderr:
            sys.stdout, sys.stderr = _of(sys.stdout, sys.stderr), _of(sys.stderr, sys.stderr)
        outer = {thread: _listeners[thread]} if thread in _listeners else {}
        _listeners[thread] = listener
    try:
        yield
    finally:
        with _lock:
            del _listeners[thread]
            _listeners.update(outer)
            for name in () if _listeners else ("stdout", "stderr"):
                if isinstance(stream := getattr(sys, name), _Tee):
                    setattr(sys, name, stream.stream)
