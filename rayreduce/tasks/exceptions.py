"""The user's exception on its way from an attempt to the driver, as the cause of `JobFailed`.

From a slot it travels as bytes, which the trackers pass on unopened and never store.
"""

import importlib
import io
import pickle
from collections.abc import Sequence
from functools import reduce
from traceback import format_exception
from types import FunctionType, TracebackType
from typing import Any

from rayreduce.errors import LoadFailed, shown
from rayreduce.guard import unguarded
from rayreduce.sizes import KiB
from rayreduce.tasks.tracebacks import is_ours, library_of

_MAX_PICKLE = 64 * KiB


def users_exception(error: BaseException) -> BaseException | None:
    """The exception to show the user, or None if `error` passed only through our own code."""
    error = unguarded(error)
    if isinstance(error, LoadFailed) and error.__cause__:
        error = error.__cause__
    return error if _users_steps(error) else None


def users_traceback(error: BaseException) -> TracebackType | None:
    """The traceback without our frames.

    It ends in the user's code, where a debugger should start.
    """
    steps = _users_steps(error)
    own = [n for n, step in enumerate(steps) if not library_of(step.tb_frame.f_code.co_filename)]
    traceback = None
    for step in reversed(steps[: own[-1] + 1] if own else steps):
        traceback = TracebackType(traceback, step.tb_frame, step.tb_lasti, step.tb_lineno)
    return traceback


def shows_password(error: BaseException) -> bool:
    """Whether printing `error` would show a URL's password or query."""
    printed = "".join(format_exception(error))
    return shown(printed) != printed


def _users_steps(error: BaseException) -> list[TracebackType]:
    steps, step = [], error.__traceback__
    while step:
        if not is_ours(step.tb_frame.f_code.co_filename):
            steps.append(step)
        step = step.tb_next
    return steps


def pickled_exception(error: BaseException) -> bytes:
    """Pickle the user's exception. Empty if there is none, it will not pickle, or it is large."""
    if (cause := users_exception(error)) is None:
        return b""
    try:
        _Pickler(file := io.BytesIO()).dump(cause)
    except Exception:
        return b""
    return file.getvalue() if file.tell() <= _MAX_PICKLE else b""


def unpickled_exception(pickled: bytes, classes: Sequence[type]) -> BaseException | None:
    """Unpickle an exception, given the job's `classes`. None if that fails in this process."""
    unpickler = _Unpickler(io.BytesIO(pickled))
    unpickler.classes = {(each.__module__, each.__qualname__): each for each in classes}
    try:
        error = unpickler.load()
    except Exception:
        return None
    return error if isinstance(error, BaseException) else None


class _Pickler(pickle.Pickler):
    def persistent_id(self, obj: Any) -> tuple[str, str] | None:
        """Pickle classes by name, since a slot has only a copy of the user's."""
        return (obj.__module__, obj.__qualname__) if isinstance(obj, type) else None

    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, BaseException) or isinstance(type(obj).__reduce__, FunctionType):
            return NotImplemented
        _, arguments, *state = tuple(obj.__reduce__())
        return _rebuilt, (type(obj), arguments), *state


def _rebuilt(kind: Any, arguments: tuple[Any, ...]) -> BaseException:
    """Rebuild an exception without its `__init__`, whose parameters often differ from `args`."""
    base = next(each for each in kind.__mro__ if each.__module__ == "builtins")
    error: BaseException = base.__new__(kind, *arguments)
    base.__init__(error, *arguments)
    return error


class _Unpickler(pickle.Unpickler):
    classes: dict[tuple[str, str], type]

    def persistent_load(self, name: tuple[str, str]) -> Any:
        if name in self.classes:
            return self.classes[name]
        return reduce(getattr, name[1].split("."), importlib.import_module(name[0]))
