"""Cancels this process's jobs when it ends: at exit, and on SIGTERM or SIGHUP.

After the clean-up, the process still dies of the signal. A signal that is ignored, or that already
has a handler, is left alone. Python lets only the main thread set a handler.
"""

import atexit
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from rayreduce.errors import RayReduceError
from rayreduce.terminal import tell

_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
_DEATH_SECONDS = 2  # how long to wait for a main thread that is stuck in native code

_Handler = Callable[[int, object], None] | signal.Handlers

_cancels: dict[str, Callable[[], None]] = {}
_received: int | None = None
"""The signal that `_clean_up_and_die` received."""
_interrupted_by: int | None = None
_is_clean = False


def add(job: str, cancel: Callable[[], None]) -> None:
    _cancels[job] = cancel
    atexit.unregister(_cancel_inline_jobs)
    # Registered last, so it runs before the exit hooks of the stores that the jobs use.
    atexit.register(_cancel_inline_jobs)


def remove(job: str) -> None:
    _cancels.pop(job, None)


@contextmanager
def on_signals() -> Iterator[None]:
    """Wrap code that starts a job or waits for one. The handlers stay while any job runs.

    After a signal, threads block on entering or leaving this, so no user code sees the cancelled
    job.
    """
    _replace_handlers(signal.SIG_DFL, _clean_up_and_die)
    wait_if_dying()
    try:
        yield
    finally:
        if not _cancels:
            _replace_handlers(_clean_up_and_die, signal.SIG_DFL)
        wait_if_dying()


@contextmanager
def signals_as_ctrl_c() -> Iterator[None]:
    """For the command line: turn signals into KeyboardInterrupt, and die of them at exit.

    The whole stack is ours there, so it can safely unwind and report first.
    """
    atexit.unregister(_die_if_signalled)
    atexit.register(_die_if_signalled)  # early, so that it runs after the other hooks
    _replace_handlers(signal.SIG_DFL, _interrupt)
    try:
        yield
    finally:
        if _interrupted_by is None:
            _replace_handlers(_interrupt, signal.SIG_DFL)


def _replace_handlers(old: _Handler, new: _Handler) -> None:
    if threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            if signal.getsignal(number) is old:
                signal.signal(number, new)


def _interrupt(number: int, _: object) -> None:
    global _interrupted_by
    if _interrupted_by is None:  # `timeout` and a closing terminal send theirs twice
        _interrupted_by = number
        raise KeyboardInterrupt


def _die_if_signalled() -> None:
    if _interrupted_by is not None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError, AttributeError):
                stream.flush()
        _die(_interrupted_by)


def _clean_up_and_die(number: int, _: object) -> None:
    """Clean up on another thread, because the signal may have interrupted a holder of a lock."""
    global _received
    if _received is None:
        _received = number
        threading.Thread(target=_clean_up, args=[number], name="rayreduce-stop").start()
    elif _is_clean:
        _die(_received)


def _clean_up(number: int) -> None:
    global _is_clean
    from rayreduce import session

    try:
        _cancel_inline_jobs()
        session.disconnect()
    finally:
        _is_clean = True
        signal.pthread_kill(threading.main_thread().ident or 0, number)
        time.sleep(_DEATH_SECONDS)
        os._exit(128 + number)


def _die(number: int) -> NoReturn:
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # a container's first process does not die of its own signals


def wait_if_dying() -> None:
    while _received is not None:
        time.sleep(0.1)


def _cancel_inline_jobs() -> None:
    """Cancel the jobs that run in this process. Jobs on Ray end when the connection closes."""
    from rayreduce import session

    for job, cancel in list(_cancels.items()):
        if not session.is_on_ray(job):
            try:
                cancel()
            except RayReduceError as error:
                tell(str(error))


def _after_fork() -> None:
    """Forget the parent's jobs and handlers in a forked child."""
    global _received, _interrupted_by
    _cancels.clear()
    _received = _interrupted_by = None
    for handler in (_clean_up_and_die, _interrupt):
        _replace_handlers(handler, signal.SIG_DFL)


os.register_at_fork(after_in_child=_after_fork)
