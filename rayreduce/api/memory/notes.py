"""Attaches a value to one of the user's objects, for as long as that object lives."""

import sys
import threading
import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

_OUR_REFERENCES = 2  # one in `_held`, and the argument of `getrefcount`


class Notes(Generic[T]):
    """Like a WeakKeyDictionary, but its keys need not be hashable or allow weak references."""

    def __init__(self, new: Callable[[], T]) -> None:
        self._new, self._lock = new, threading.Lock()
        self._notes: dict[int, T] = {}
        self._held: dict[int, object] = {}
        """Objects that allow no weak references. `on` drops those that nothing else refers to."""

    def on(self, subject: object) -> T:
        with self._lock:
            for key in list(self._held):
                if sys.getrefcount(self._held[key]) <= _OUR_REFERENCES:
                    del self._notes[key], self._held[key]
            if (key := id(subject)) not in self._notes:
                self._notes[key] = self._new()
                try:
                    weakref.finalize(subject, self._notes.pop, key).atexit = False
                except TypeError:
                    self._held[key] = subject
            return self._notes[key]
