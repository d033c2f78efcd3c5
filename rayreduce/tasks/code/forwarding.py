"""Lets an inline attempt see its own copy of the user's modules.

Inline, `sys.modules` holds the driver's modules, which other threads may be using. While an attempt
runs, those modules forward attribute access from its threads to its copy, and behave normally for
all other threads. So a task can import and pickle by name, as it does in a slot.
"""

import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType, ModuleType
from typing import Any

from rayreduce.tasks.code import watching
from rayreduce.tasks.code.pickling import Copy

_lock = threading.Lock()
_copies: dict[threading.Thread, Copy] = {}
_borrowers: Counter[ModuleType] = Counter()
_open: set[Copy] = set()
_of_context: ContextVar[Copy | None] = ContextVar("copy", default=None)
"""The current attempt's copy on the shared event loop, whose threads serve many attempts."""


def copy_of_this_thread() -> Copy | None:
    copy = _of_context.get()
    return copy if copy in _open else _copies.get(threading.current_thread())


def _namespace(module: ModuleType) -> dict[str, Any] | None:
    name = object.__getattribute__(module, "__dict__").get("__name__")
    copy = copy_of_this_thread()
    return vars(copy.modules[name]) if copy and name in copy.modules else None


class _Forwarding(ModuleType):
    def __getattribute__(self, name: str) -> Any:
        namespace = None if name.startswith("__") else _namespace(self)
        return (
            namespace[name] if namespace and name in namespace else super().__getattribute__(name)
        )

    def __setattr__(self, name: str, value: Any) -> None:
        namespace = None if name.startswith("__") else _namespace(self)
        if namespace:
            namespace[name] = value
        if not namespace or sys.modules.get(f"{self.__name__}.{name}", self) is value:
            super().__setattr__(name, value)  # a submodule is imported for the whole process

    def __delattr__(self, name: str) -> None:
        if namespace := _namespace(self):
            namespace.pop(name, None)
        else:
            super().__delattr__(name)


@contextmanager
def forwarded(copy: Copy) -> Iterator[None]:
    """Forward the user's modules to `copy`, for this thread and the threads that it starts."""

    def inherit(thread: threading.Thread, _: FrameType) -> None:
        if copy_of_this_thread() is copy:
            _copies[thread] = copy

    found = (sys.modules.get(name) for name in copy.modules)
    modules = [each for each in found if each and type(each) in (ModuleType, _Forwarding)]
    thread = threading.current_thread()
    outer, token = _copies.get(thread), _of_context.set(copy)
    with _lock:
        _open.add(copy)
        _copies[thread] = copy
        for module in modules:
            module.__class__ = _Forwarding
        _borrowers.update(modules)
    try:
        with watching.threads.watched(inherit):
            yield
    finally:
        _of_context.reset(token)
        with _lock:
            _open.remove(copy)
            for each in [each for each, its in _copies.copy().items() if its is copy]:
                del _copies[each]
            if outer:
                _copies[thread] = outer
            _borrowers.subtract(modules)
            for module in (module for module in modules if not _borrowers[module]):
                del _borrowers[module]
                module.__class__ = ModuleType
