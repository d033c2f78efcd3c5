"""The context of the running task, shared by the task's code and its slot's heartbeat."""

import numbers
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

from rayreduce.errors import JobCancelled, RayReduceError, shown
from rayreduce.masking.shortening import beginning
from rayreduce.meter import Meter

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
        if (call := _call.get()) is None or not call.hold(self, amount):
            self.value += amount


class CallScope:
    """The state of one call to the user's function, when several calls run concurrently."""

    def __init__(self, split: Any) -> None:
        self.split = split
        self.steps = 0
        """Counts the call's progress, such as setting a status. A change restarts its timeout."""
        self.writes: deque[Any] | None = None
        """Its writes to named outputs, buffered so that they are made in input order."""
        self._counts: dict[Counter, int | float] | None = {}

    def enter(self) -> None:
        """Make this the running call for the rest of the current `contextvars.Context`."""
        _call.set(self)

    def hold(self, counter: Counter, amount: int | float) -> bool:
        """Buffer an addition to a counter until `settle`.

        Returns False if the call has already ended, as when work that it started is still running.
        """
        with _counting:
            if self._counts is None:
                return False
            self._counts[counter] = self._counts.get(counter, 0) + amount
            return True

    def settle(self, *, keep: bool) -> None:
        """Add what the call counted to the task's counters, or drop it."""
        with _counting:
            counts, self._counts = self._counts or {}, None
        if keep:
            for counter, amount in counts.items():
                counter.value += amount

    @property
    def is_settled(self) -> bool:
        return self._counts is None


class Supplies(Protocol):
    """Fetches the ObjectRefs and broadcasts that the job's code refers to. Each runner has one."""

    def reference(self, name: str) -> Any:
        """An ObjectRef."""

    def snapshot(self, name: str) -> Any:
        """The bytes of one of the task's `snapshots`, or None if the runner lacks them."""


class Ruler(Protocol):
    """Measures progress through a split whose record offsets do not, such as a compressed one."""

    def share(self, offset: float | None) -> float:
        """The fraction of the current split before `offset`, or read so far if that is None."""


def _no_position() -> object:
    return ()


class TaskContext:
    """One attempt's identity, counters and signs of life.

    Whoever runs the attempt makes the context, and may read `meter`, `status` and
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
        self.snapshots: tuple[str, ...] = ()
        """The names of the broadcast values that the job's code refers to."""
        self.has_loads = False
        """Whether the job's code refers to a broadcast that has a `load`."""
        self.outer: TaskContext | None = None
        """The enclosing task, if this job was started from inside another job's task."""
        self._split: Any = None
        self._input_file: str | None = None
        self.has_several_files = False
        self._is_outside_records = False
        self.at_exit = ExitStack()
        """Closed when the attempt ends, however it does."""
        self.make_folder: Callable[[], str] | None = None
        self.outputs: Any = None
        """The `NamedOutputs` of a map or a reduce."""
        self.status = ""
        self.statuses = 0
        """How often the status was set outside any `CallScope`."""
        self.meter = Meter()
        self.ruler: Ruler | None = None
        """Set by the current split's reader, if it measures progress better than offsets do."""
        self.gauge: Callable[[], object] = _no_position
        """Returns the position of a loop that cannot afford to call `tick` for each record."""
        self.seconds: dict[str, float] = defaultdict(float)
        self._phase, self._phase_began = "other", time.perf_counter()
        self._counters: dict[tuple[str, str], Counter] = {}
        self._ticks = 0
        self._cancelled = False

    @property
    def output_folder(self) -> str | None:
        """This attempt's private folder. Whatever is written there is committed with it."""
        return self.make_folder() if self.make_folder else None

    @property
    def split(self) -> Any:
        """The InputSplit that the current record came from."""
        call = running_call()
        return self._split if call is None else call.split

    @property
    def input_file(self) -> str | None:
        if self._is_outside_records and self.has_several_files:
            raise RayReduceError(
                "This task reads several files, so it has no one input_file in setup() or "
                "cleanup(). Read rr.context().input_file in the mapper, for each record."
            )
        split = self.split
        return self._input_file if split is self._split else _file_of(split)

    def enter(self, split: Any) -> None:
        """The records that follow are this split's."""
        self._split, self._input_file = split, _file_of(split)
        self._is_outside_records = False

    def leave_records(self) -> None:
        """No record is current until the next `enter`, as in a mapper's hooks."""
        self._is_outside_records = True

    @contextmanager
    def back_in(self, split: Any) -> Iterator[None]:
        """Make an earlier split current for a while, to process records that came from it."""
        reading = self._split
        self.enter(split)
        try:
            yield
        finally:
            self.enter(reading)

    def set_status(self, status: str = "") -> None:
        """Say what the task is doing, which also restarts its `task_timeout`."""
        self.status = beginning(str(status), 1000)
        if call := running_call():
            call.steps += 1
        else:
            self.statuses += 1
        self.tick()

    def tick(self) -> None:
        """Record that the task has made progress, and raise if it has been cancelled."""
        self._ticks += 1
        self.check()

    def check(self) -> None:
        """Raise JobCancelled if the attempt has been cancelled."""
        if self._cancelled:
            raise JobCancelled("The job was cancelled.")

    def cancel(self) -> None:
        self._cancelled = True

    def activity(self) -> object:
        """A value that changes whenever the task reads, yields or sets a status."""
        return self._ticks, self.gauge(), self.meter.read()

    def counter(self, group: str, name: str) -> Counter:
        if (found := self._counters.get((group, name))) is not None:
            return found
        if not (isinstance(group, str) and isinstance(name, str)):
            raise RayReduceError(f"A counter's group and name are text, not {group!r}, {name!r}.")
        if len(group) + len(name) > MAX_COUNTER_NAME:
            raise RayReduceError(
                f"A counter's group and name may have {MAX_COUNTER_NAME:,} characters together. "
                f"One begins {beginning(f'{group}.{name}', 60)!r} "
                f"and has {len(group) + len(name):,}."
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

    def is_in(self, phase: str) -> bool:
        return self._phase == phase

    def _enter_phase(self, name: str) -> str:
        now, left = time.perf_counter(), self._phase
        self.seconds[left] += now - self._phase_began
        self._phase, self._phase_began = name, now
        return left

    @contextmanager
    def active(self) -> Iterator[None]:
        """Make this the running task, which `rr.context()` returns."""
        self.outer = _current.get()
        token, outer_call = _current.set(self), _call.set(None)
        _running.append(self)
        try:
            with ExitStack() as self.at_exit:
                yield
        finally:
            self.ruler = None
            # Drops the meter's gauge, which would keep the user's objects alive.
            self.meter.count_calls()
            _running.remove(self)
            _call.reset(outer_call)
            _current.reset(token)


_current: ContextVar[TaskContext | None] = ContextVar("task", default=None)
_running: list[TaskContext] = []
_call: ContextVar[CallScope | None] = ContextVar("call", default=None)
_counting = threading.Lock()


def running_call() -> CallScope | None:
    call = _call.get()
    return None if call is None or call.is_settled else call


def as_part_of_call(work: Callable[..., _Item]) -> Callable[..., _Item]:
    """`work`, for another thread to run as part of the running call, if there is one."""
    if (call := running_call()) is None:
        return work
    task = _current.get()

    def run(*arguments: Any, **options: Any) -> _Item:
        outer_task, outer_call = _current.set(task), _call.set(call)
        try:
            return work(*arguments, **options)
        finally:
            _call.reset(outer_call)
            _current.reset(outer_task)

    return run


def _file_of(split: Any) -> str | None:
    return None if split is None else shown(split.source)


def in_task() -> bool:
    """Whether this code runs in a task. Unlike `running_task`, it ignores other threads' tasks."""
    return _current.get() is not None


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
    """A counter summed over the job. Only the attempts whose output is used add to it."""
    return context().counter(group, name)
