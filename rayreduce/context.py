"""The running task, as its own code and its slot's heartbeat see it."""

import numbers
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

from rayreduce.errors import JobCancelled, RayReduceError, shown

Counters = dict[str, dict[str, int | float]]
_Item = TypeVar("_Item")

MAX_COUNTERS = 10_000  # they travel with every task's report, so they cannot be one per record
MAX_COUNTER_NAME = 1000


class Counter:
    __slots__ = ("value",)

    def __init__(self) -> None:
        self.value: int | float = 0

    def add(self, amount: int | float = 1) -> None:
        if type(amount) is not int:
            amount = amount.item() if hasattr(amount, "item") else amount  # NumPy's scalars
            if not isinstance(amount, numbers.Real):
                raise RayReduceError(f"A counter adds an int or a float, not {amount!r}.")
            amount = int(amount) if isinstance(amount, numbers.Integral) else float(amount)
        self.value += amount


class Supplies(Protocol):
    """How a runner gives a task what the job's code refers to, by name."""

    def reference(self, name: str) -> Any:
        """An ObjectRef."""

    def snapshot(self, name: str) -> Any:
        """The bytes of a broadcast value, or None if the job was not given it."""


class TaskContext:
    """One attempt's identity, counters and signs of life.

    Whoever runs the attempt makes the context, and may read `fraction`, `status` and
    `activity()`, or call `cancel()`, from another thread.
    """

    def __init__(self, job_id: str = "", partition: int = 0, attempt: int = 0) -> None:
        self.job_id = job_id
        self.partition = partition
        """The task's number among the maps, or among the reduces."""
        self.attempt = attempt
        self.reducers = 0
        self.memory = 1 << 62
        """The job's `task_memory`."""
        self.files: Mapping[str, str] = {}
        """The local path of each of the job's `files`, by name."""
        self.supplies: Supplies | None = None
        self.input_file: str | None = None
        self.split: Any = None
        """The InputSplit that the current record came from."""
        self.make_folder: Callable[[], str] | None = None
        self.status = ""
        self.fraction = 0.0
        self.gauge: Callable[[], object] = tuple
        """Reads the position of a loop that is too hot to call `tick`."""
        self.seconds: dict[str, float] = defaultdict(float)
        self._phase, self._phase_began = "other", time.perf_counter()
        self._counters: dict[tuple[str, str], Counter] = {}
        self._ticks = 0
        self._cancelled = False

    @property
    def output_folder(self) -> str | None:
        """This attempt's private folder. Whatever is written there is committed with it."""
        return self.make_folder() if self.make_folder else None

    def enter(self, split: Any) -> None:
        """The records that follow are this split's."""
        self.split, self.input_file = split, shown(split.source)

    def set_status(self, status: str = "") -> None:
        """Say what the task is doing, which also restarts its `task_timeout`."""
        self.status = str(status)[:1000]
        self.tick()

    def tick(self) -> None:
        """Note a step forward."""
        self._ticks += 1
        self.check()

    def check(self) -> None:
        """This is where a cancelled attempt stops."""
        if self._cancelled:
            raise JobCancelled("The job was cancelled.")

    def cancel(self) -> None:
        self._cancelled = True

    def activity(self) -> object:
        """A value that changes whenever the task reads, yields or sets a status."""
        return self._ticks, self.gauge()

    def counter(self, group: str, name: str) -> Counter:
        if (found := self._counters.get((group, name))) is not None:
            return found
        if not (isinstance(group, str) and isinstance(name, str)):
            raise RayReduceError(f"A counter's group and name are text, not {group!r}, {name!r}.")
        if len(group) + len(name) > MAX_COUNTER_NAME:
            raise RayReduceError(
                f"A counter's group and name may have {MAX_COUNTER_NAME:,} characters together. "
                f"One begins {f'{group}.{name}'[:60]!r} and has {len(group) + len(name):,}."
            )
        if len(self._counters) >= MAX_COUNTERS:
            raise RayReduceError(
                f"A task made more than {MAX_COUNTERS:,} counters. Yield such counts as records."
            )
        return self._counters.setdefault((group, name), Counter())

    def counters(self) -> Counters:
        groups: Counters = {}
        for (group, name), counter in list(self._counters.items()):
            groups.setdefault(str(group), {})[str(name)] = counter.value
        return groups

    @contextmanager
    def counting_on_success(self) -> Iterator[None]:
        """Take back what the code inside added to the counters, if it raises."""
        before = {name: counter.value for name, counter in self._counters.items()}
        try:
            yield
        except Exception:
            for name, counter in self._counters.items():
                counter.value = before.get(name, 0)
            raise

    def timed(self, name: str, items: Iterable[_Item]) -> Iterator[_Item]:
        """`items`, with the time spent making each of them charged to the phase `name`."""
        iterator = iter(items)
        while True:
            with self.phase(name):
                try:
                    item = next(iterator)
                except StopIteration:
                    return
            yield item
            del item

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Charge the time inside to `seconds[name]`, less that of any phase nested in it."""
        outer = self._enter_phase(name)
        try:
            yield
        finally:
            self._enter_phase(outer)

    def _enter_phase(self, name: str) -> str:
        now, left = time.perf_counter(), self._phase
        self.seconds[left] += now - self._phase_began
        self._phase, self._phase_began = name, now
        return left

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        _running.append(self)
        try:
            yield
        finally:
            _running.remove(self)
            _current.reset(token)


_current: ContextVar[TaskContext | None] = ContextVar("task", default=None)
_running: list[TaskContext] = []


def running_task() -> TaskContext | None:
    if (current := _current.get()) is not None:
        return current
    running = _running[:]
    return running[0] if len(running) == 1 else None  # for a thread that the task started


def context() -> TaskContext:
    """The task that this code is running in."""
    if (task := running_task()) is not None:
        return task
    raise RayReduceError(
        "rr.context() and rr.counter() work only inside a task. "
        "To try a mapper or a reducer by itself, call job.apply(pairs)."
    )


def counter(group: str, name: str) -> Counter:
    """A total over the job, to which only the attempts that made its output contribute."""
    return context().counter(group, name)
