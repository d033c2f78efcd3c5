"""Data and models that a driver shares with all its tasks, across jobs."""

import gc
import inspect
import os
import secrets
import threading
import traceback
import weakref
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, ExitStack, nullcontext
from contextvars import ContextVar
from typing import Any, Generic, TypeVar, overload

from rayreduce.context import in_task, running_task
from rayreduce.errors import LoadFailed, RayReduceError, brief
from rayreduce.spec import references
from rayreduce.spec.snapshot import Snapshot, restore

T = TypeVar("T")

_NOT_ASYNC = (
    "load must be a plain function, since .value is not awaited. It may make an async client if "
    "an async role reads .value. Await what else the client needs in `async def setup`."
)
_UNSET: Any = object()
_locks: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_held: set[str] = set()
"""The names of the broadcasts that this process has made and still holds."""
_snapshots: weakref.WeakValueDictionary[str, Snapshot] = weakref.WeakValueDictionary()
"""The values of held broadcasts and of running jobs, by name. Inline tasks read them from here."""
_loaded: dict[str, tuple[Any, "Load"]] = {}
"""The result of each `load` that has run in this process, by broadcast name."""
running_load: ContextVar[ExitStack | None] = ContextVar("load", default=None)
"""While a `load` runs: the stack of things to close when its value is dropped."""

around_load: Callable[[str], AbstractContextManager[Any]] = lambda _: nullcontext()  # noqa: E731
"""A hook that tasks set, to record a `load`'s side effects along with its value.

It takes the broadcast's name. Its context may give a function to run instead of the `load`.
"""


class Load:
    """One call of a `load` function. It lives as long as this process keeps the value."""

    def __init__(self) -> None:
        self.at_end = ExitStack()
        weakref.finalize(self, _close, self.at_end, os.getpid())

    def run(self, load: Callable[[], T]) -> T:
        token = running_load.set(self.at_end)
        try:
            value = load()
        finally:
            running_load.reset(token)
        if inspect.iscoroutine(value):
            value.close()
            raise RayReduceError(_NOT_ASYNC)
        return value


def _close(stack: ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # not in a forked child
        stack.close()


class Broadcast(Generic[T]):
    """A value shared with every task. Make one with `rr.broadcast`, and read its `.value`."""

    def __init__(self, name: str, load: Callable[[], T] | None, code: list[Any]) -> None:
        self._name, self._load, self._code = name, load, code
        self._first: tuple[bytes, dict[str, Any]] | None = None
        """The `load` as it was pickled for its first job, and the references in that pickle."""
        self._for_tasks: Broadcast[T] | None = None
        """A separate copy for inline tasks, so that they do not share the driver's value."""
        self._snapshot: Snapshot | None = None
        self._value: T = _UNSET
        self._failure: Exception | None = None
        # Shared by the broadcast and all its copies.
        self._lock = _locks.setdefault(name, threading.RLock())

    @property
    def value(self) -> T:
        """The shared value. It is read, or loaded, on first use."""
        if self._for_tasks and in_task():
            return self._for_tasks.value
        if self._value is _UNSET:
            earlier = self._failure
            with self._lock:
                if self._value is _UNSET:
                    self._read(earlier)
        return self._value

    def __repr__(self) -> str:
        return f"<Broadcast {self._name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        references.collect(self._name, _snapshots.get(self._name) or self)
        return Broadcast, (self._name, self._load, self._code)

    def __deepcopy__(self, _: object) -> "Broadcast[T]":
        return self

    def _read(self, earlier: Exception | None) -> None:
        """Get the value.

        If it failed while this thread waited, raise that error and do not retry.
        """
        if self._failure is not None and self._failure is not earlier:
            raise self._failure
        try:
            self._value = self._restored() if self._load is None else self._run(self._load)
        except Exception as error:
            self._failure = error
            raise
        self._failure = None

    def _restored(self) -> Any:
        if snapshot := _snapshots.get(self._name):
            return restore(snapshot.data, self._code)
        task = running_task()
        while task and self._name not in task.snapshots:
            task = task.outer
        supplies = task.supplies if task else None
        if (data := supplies and supplies.snapshot(self._name)) is None:
            raise RayReduceError(
                "A broadcast has its value only in the process that made it, and in the tasks of "
                "jobs whose code refers to it. To send or store the value, use its .value."
            )
        return restore(data, self._code)

    def _run(self, load: Callable[[], T]) -> Any:
        if self._for_tasks:
            return load()
        if self._name not in _loaded:
            try:
                with around_load(self._name) as first:
                    _loaded[self._name] = (run := Load()).run(first or load), run
            except Exception as error:
                if isinstance(error, RayReduceError | MemoryError) or not running_task():
                    raise
                frames = error.__traceback__
                while frames and frames.tb_frame.f_globals is globals():
                    frames = frames.tb_next
                printed = "".join(traceback.format_exception(type(error), error, frames))
                raise LoadFailed(f"A broadcast could not be loaded.\n{printed.rstrip()}") from error
        return _loaded[self._name][0]


@overload
def broadcast(value: T) -> Broadcast[T]: ...
@overload
def broadcast(*, load: Callable[[], T]) -> Broadcast[T]: ...
def broadcast(value: Any = _UNSET, *, load: Callable[[], Any] | None = None) -> Broadcast[Any]:
    """Share a value with every task of a job. Tasks read it as `.value`.

    `broadcast(value)` shares the value as it is now. It is sent to each node once, and the tasks
    there share its NumPy and Arrow data, read-only.

    `broadcast(load=function)` calls `function()` once in each slot (worker process) and shares what
    it returns. Use this for models and connections.

    Either kind is kept across jobs, for as long as this process holds the broadcast.
    """
    if (value is _UNSET) == (load is None):
        raise RayReduceError("rr.broadcast takes either a value or load=function.")
    if load is not None and not callable(load):
        raise RayReduceError(f"load must be a function without arguments, not {brief(load)}.")
    if inspect.iscoroutinefunction(load) or inspect.isasyncgenfunction(load):
        raise RayReduceError(_NOT_ASYNC)
    snapshot = Snapshot(value) if load is None else None
    made: Broadcast[Any] = Broadcast(secrets.token_hex(8), load, snapshot.code if snapshot else [])
    if snapshot:
        made._snapshot = _snapshots[made._name] = snapshot
    else:
        made._for_tasks = Broadcast(made._name, load, [])
    _held.add(made._name)
    weakref.finalize(made, _release, made._name)
    return made


def held() -> frozenset[str]:
    return frozenset(_held)


def loaded() -> frozenset[str]:
    """The names of the broadcasts whose `load` has run in this process and whose value is kept."""
    return frozenset(_loaded)


def unload_others(names: Collection[str]) -> None:
    """In a slot: drop loaded values other than `names`, the broadcasts that the driver holds."""
    if unwanted := set(_loaded).difference(names, _held):
        for name in unwanted:
            _loaded.pop(name, None)
        gc.collect()  # a model usually has reference cycles, and the next one may need the memory


def unload_all() -> None:
    _loaded.clear()


def _release(name: str) -> None:
    _held.discard(name)
    _loaded.pop(name, None)
