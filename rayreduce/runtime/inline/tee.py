"""Copies what an inline attempt prints or logs, with its threads and its children. Its process is
the user's own, so other threads print as they always did."""

import logging
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from weakref import WeakSet

from rayreduce.runtime.inline import children
from rayreduce.runtime.inline.log import JobLog, current_log, started_by, working_for
from rayreduce.scheduler.status import AttemptId
from rayreduce.tasks.code import watching
from rayreduce.tasks.code.watching import Hook

_listening: list[JobLog] = []
_lock = threading.Lock()
_thread = threading.local()
_kept: WeakSet[logging.LogRecord] = WeakSet()


class _Tee:
    def __init__(self, stream: Any, errors: Any) -> None:
        self.stream, self._errors = stream, errors

    def write(self, text: Any) -> int:
        if log := current_log():
            _thread.has_printed = True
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
        if not current_log():  # the stream is the driver's, and no task's to close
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


class _BytesTee(_Tee):
    def close(self) -> None:
        """A task's own wrapper calls this whenever it is freed."""

    def _as_text(self, text: Any) -> str:
        return str(text, "utf-8", "replace")


_tees: dict[tuple[int, int], _Tee] = {}


def _bare(stream: Any) -> Any:
    return stream.stream if isinstance(stream, _Tee) else stream


def _of(stream: Any, errors: Any) -> _Tee:
    """A tee is never freed: another thread's `print` may be using it with no reference to it."""
    stream, errors = _bare(stream), _bare(errors)
    return _tees.setdefault((id(stream), id(errors)), _Tee(stream, errors))


def _handle(handler: logging.Handler, record: logging.LogRecord) -> Any:
    """The driver's handlers write where they always did. The log has a record once, as the first
    of them put it."""
    log = current_log()
    _thread.has_printed = False
    is_taken = _HANDLE.original(handler, record)
    if is_taken and log and not log.is_in_fork and record not in _kept:
        _kept.add(record)
        if not _thread.has_printed:
            with suppress(Exception):  # the handler has reported it
                log.write(f"{handler.format(record)}\n")
    return is_taken


def _submit(pool: Any, function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """A pool's threads work for whoever gives them work, and not for whoever started them."""
    return _SUBMIT.original(pool, partial(_work_for, current_log(), function), *args, **options)


def _work_for(
    log: JobLog | None, function: Callable[..., Any], /, *args: Any, **options: Any
) -> Any:
    token = working_for.set(log)
    try:
        return function(*args, **options)
    finally:
        working_for.reset(token)


def _note_thread(log: JobLog, thread: threading.Thread, _: object) -> None:
    if current_log() is log:
        started_by[thread] = log


_HANDLE: Hook[JobLog] = Hook(logging.Handler, "handle", _handle)
_SUBMIT: Hook[JobLog] = Hook(ThreadPoolExecutor, "submit", _submit)


def new_log(keep: Callable[[AttemptId, str], None]) -> JobLog:
    return JobLog(keep, _bare(sys.stderr))


@contextmanager
def tee(log: JobLog, attempt: AttemptId) -> Iterator[None]:
    """What is printed in this context goes to `log` and, as from a slot, to stderr."""
    with ExitStack() as stack:
        stack.enter_context(_streams_replaced(log))
        log.begin(attempt)
        stack.callback(log.catch_up)
        stack.callback(working_for.reset, working_for.set(log))
        stack.enter_context(watching.threads.watched(partial(_note_thread, log)))
        for hook in (_HANDLE, _SUBMIT, *children.HOOKS):
            stack.enter_context(hook.watched(log))
        yield


@contextmanager
def _streams_replaced(log: JobLog) -> Iterator[None]:
    with _lock:
        if not _listening and sys.stdout and sys.stderr:
            sys.stdout, sys.stderr = _of(sys.stdout, sys.stderr), _of(sys.stderr, sys.stderr)
        _listening.append(log)
    try:
        yield
    finally:
        with _lock:
            _listening.remove(log)
            for name in () if _listening else ("stdout", "stderr"):
                if isinstance(stream := getattr(sys, name), _Tee):
                    setattr(sys, name, stream.stream)
