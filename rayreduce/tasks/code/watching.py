"""Tells when this process imports a module, starts a thread, or runs a broadcast's `load`.

Python has no hook for the first two, so its own functions are wrapped while anyone watches.
"""

import importlib._bootstrap
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FrameType
from typing import Any, Generic, TypeVar

from rayreduce.spec import broadcast

Watcher = TypeVar("Watcher")
Around = Callable[[], AbstractContextManager[object]]

_lock = threading.Lock()
_importing = threading.local()


class Hook(Generic[Watcher]):
    def __init__(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        self.watchers: list[Watcher] = []
        self.original: Any = None
        self._owner, self._name, self._wrapper = owner, name, wrapper
        self._is_installed = False

    @contextmanager
    def watched(self, watcher: Watcher) -> Iterator[None]:
        with _lock:
            self.watchers = [*self.watchers, watcher]
            if not self._is_installed:
                self.original, self._is_installed = getattr(self._owner, self._name), True
                setattr(self._owner, self._name, self._wrapper)
        try:
            yield
        finally:
            with _lock:
                self.watchers = [each for each in self.watchers if each is not watcher]
                # If something has wrapped the wrapper since, both stay.
                if not self.watchers and getattr(self._owner, self._name) is self._wrapper:
                    setattr(self._owner, self._name, self.original)
                    self._is_installed = False


@contextmanager
def _load(name: str) -> Iterator[object]:
    with ExitStack() as stack:
        given = [stack.enter_context(watcher(name)) for watcher in loads.watchers]
        yield next((each for each in given if each is not None), None)


def _import(name: str, *arguments: Any) -> Any:
    if name in sys.modules or getattr(_importing, "library", False):
        return imports.original(name, *arguments)
    with ExitStack() as stack:
        for watcher in imports.watchers:
            if around := watcher(name):
                stack.enter_context(around())
                stack.callback(setattr, _importing, "library", False)
                _importing.library = True
        return imports.original(name, *arguments)


def _start(thread: threading.Thread) -> None:
    for watcher in threads.watchers:
        watcher(thread, sys._getframe(1))
    threads.original(thread)


imports: Hook[Callable[[str], Around | None]]
imports = Hook(importlib._bootstrap, "_find_and_load", _import)
"""A watcher may return a context manager, which wraps the import and its nested imports."""

threads: Hook[Callable[[threading.Thread, FrameType], None]]
threads = Hook(threading.Thread, "start", _start)
"""A watcher is given each thread, and the frame that starts it."""

loads: Hook[Callable[[str], AbstractContextManager[object]]]
loads = Hook(broadcast, "around_load", _load)
"""A watcher takes a broadcast's name and returns a context manager that wraps its `load`.

The context may give a function to run instead.
"""
