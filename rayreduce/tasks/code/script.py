"""Ships the rest of the user's script, for a task that reads a pickle which refers to it.

A module can be imported again, but a script cannot. So each of its functions and classes, and each
small global that they use, travels as a separate pickle, which is loaded only on demand.
"""

import io
import sys
import threading
from collections.abc import Collection
from types import FunctionType
from typing import Any, NamedTuple

from rayreduce.sizes import KiB
from rayreduce.spec import references
from rayreduce.spec.references import DEFINITION
from rayreduce.tasks.code.pickling import Copy, Pickler

MAX_SPARE_BYTES = 256 * KiB


class Spare(NamedTuple):
    pickled: bytes
    needs: tuple[str, ...]
    """The script's globals that its functions use."""


def spares(taken: Collection[str]) -> dict[str, Spare]:
    """Pickle the script's definitions, except those `taken` by the job or unable to travel."""
    script = vars(sys.modules["__main__"])
    wanted = [name for name, value in list(script.items()) if _own_name(value) == name]
    found, seen = {}, set(taken)
    while wanted:
        if (name := wanted.pop()) not in seen:
            seen.add(name)
            if spare := _spare(name, script.get(name)):
                found[name] = spare
                wanted += spare.needs
    return found


def _own_name(value: Any) -> str | None:
    """The name of `value` if it is a top-level function or class of the script, or else None."""
    is_own = issubclass(type(value), DEFINITION) and value.__module__ == "__main__"
    name = getattr(value, "__name__", "") if is_own else ""
    return name if name and vars(sys.modules["__main__"]).get(name) is value else None


def _spare(name: str, value: object) -> Spare | None:
    pickler = _SparePickler(file := _SmallFile(), name)
    try:
        with references.collected() as referents:
            pickler.dump(value)
    except Exception:
        return None
    return None if referents else Spare(file.getvalue(), tuple(pickler.needs))


class _SmallFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > MAX_SPARE_BYTES:
            raise OverflowError
        return super().write(data)


class _SparePickler(Pickler):
    """Refers to the rest of the script by name."""

    def __init__(self, file: io.BytesIO, name: str) -> None:
        super().__init__(file, by_value=False)
        self._name = name
        self.needs: set[str] = set()

    def reducer_override(self, obj: Any) -> Any:
        script = sys.modules["__main__"]
        if obj is script:
            return __import__, ("__main__",)
        if (name := _own_name(obj)) and name != self._name:
            return getattr, (script, name)
        reduced = super().reducer_override(obj)
        is_scripts = isinstance(obj, FunctionType) and obj.__globals__ is vars(script)
        if is_scripts and len(reduced) == 6:
            used = reduced[2][1]["__globals__"]
            self.needs.update(used)
            used.clear()
        return reduced


class Finder:
    """The `__getattr__` of the script's copy."""

    def __init__(self, copy: Copy, spares: dict[str, Spare]) -> None:
        self._copy, self._spares = copy, spares
        self._globals = vars(copy.modules["__main__"])
        self._lock = threading.RLock()
        self._depth = 0
        self._needs: list[str] = []

    def __call__(self, name: str) -> Any:
        with self._lock:
            if name not in self._globals and name not in self._spares:
                raise AttributeError(f"The script's {name!r} did not travel with the job.")
            self._load(name)
            # Only at the top level, once the names that they refer back to exist.
            while self._needs and not self._depth:
                self._load(self._needs.pop())
            return self._globals[name]

    def _load(self, name: str) -> None:
        if name not in self._globals and (spare := self._spares.get(name)):
            self._depth += 1
            try:
                self._globals[name] = self._copy.load(spare.pickled)
            finally:
                self._depth -= 1
            self._needs += spare.needs
