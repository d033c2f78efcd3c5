"""Copies what an inline attempt, its threads and its children print or log to the job's log.

The process is the user's own, so its other threads print as usual.
"""

import logging
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from weakref import WeakSet

from rayreduce.runtime.inline import children
from rayreduce.runtime.inline.log import JobLog, current_log, started_by, working_for
from rayreduce.runtime.inline.streams import bare, streams_replaced, this_thread
from rayreduce.scheduler.status import AttemptId
from rayreduce.tasks.code import watching
from rayreduce.tasks.code.watching import Hook

_kept: WeakSet[logging.LogRecord] = WeakSet()


def _handle(handler: logging.Handler, record: logging.LogRecord) -> Any:
    """Replaces `Handler.handle`. The handler runs as usual, and the job's log gets each record
    once, in the format of the first handler that takes it."""
    log = current_log()
    this_thread.has_printed = False
    is_taken = _HANDLE.original(handler, record)
    if is_taken and log and not log.is_in_fork and record not in _kept:
        _kept.add(record)
        if not this_thread.has_printed:
            with suppress(Exception):  # the handler has reported it
                log.write(f"{handler.format(record)}\n")
    return is_taken


def _submit(pool: Any, function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Replaces `ThreadPoolExecutor.submit`, so that work prints to its submitter's log."""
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
    return JobLog(keep, bare(sys.stderr))


def listen(log: JobLog) -> ExitStack:
    """Install the hooks that capture output, until any thread closes the result."""
    with ExitStack() as stack:
        stack.enter_context(streams_replaced(log))
        stack.enter_context(watching.threads.watched(partial(_note_thread, log)))
        for hook in (_HANDLE, _SUBMIT, *children.HOOKS):
            stack.enter_context(hook.watched(log))
        return stack.pop_all()


@contextmanager
def tee(log: JobLog, attempt: AttemptId) -> Iterator[None]:
    """Send what this context prints to `log`, and to stderr as a slot's output is.

    Needs `listen`.
    """
    log.begin(attempt)
    token = working_for.set(log)
    try:
        yield
    finally:
        working_for.reset(token)
        log.catch_up()
