"""Tracks the calls whose output has not been passed on yet. Any thread may use it.

It decides which calls may start, and which must pause so that memory stays bounded.
"""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import Context
from dataclasses import dataclass, field
from typing import Any

from rayreduce.tasks.concurrency.call import Call, Convert
from rayreduce.tasks.concurrency.weighing import weigh

_ENTRY_BYTES = 1000  # the overhead of a call here, besides its input and output
_READ_AHEAD = 256  # calls, so that there are some to start while the task's thread is busy


@dataclass(eq=False, slots=True)
class PendingCall:
    call: Call
    function: Any
    convert: Convert | None
    is_on_loop: bool
    context: Context | None = None
    """The context to run in. By default the call gets a copy of the role's."""
    output: list[Any] = field(default_factory=list)
    output_bytes: int = 0


class Window:
    """The calls in flight. The *head* is the one whose output the task is waiting for.

    The output limit never blocks the head indefinitely, so the window always advances.
    """

    def __init__(self, concurrency: int, limit: int, start: Callable[[PendingCall], None]) -> None:
        """`limit` bounds the input bytes, and separately the output. `start` must not block."""
        self._concurrency, self._limit, self._start = concurrency, limit, start
        self._enough = 2 * concurrency + _READ_AHEAD
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._waiting: deque[PendingCall] = deque()
        self._paused: dict[PendingCall, Future[None]] = {}
        self._head: PendingCall | None = None
        self._running: set[Call] = set()
        self._records = self._input_bytes = self._output_bytes = 0
        self._has_failed = self.is_closed = False

    @property
    def unfinished(self) -> int:
        return len(self._running) + len(self._waiting)

    def records_done(self) -> int:
        """The records finished in any order, so that one slow call does not hide progress."""
        with self._lock:
            return self._records + sum(call.values_read for call in self._running)

    def wants_more(self, entries: deque[PendingCall]) -> bool:
        """Whether to add a call after `entries`, whose output has not been passed on yet.

        Finished calls make room only behind a slow one. Otherwise quick calls would pile up to the
        limit, out of the cache and in the garbage collector's way.
        """
        if not entries:
            return True
        count = len(entries) if entries[0].call.is_done else self.unfinished
        return count < self._enough and max(self._input_bytes, self._output_bytes) < self._limit

    def add(self, entry: PendingCall, *, first: bool = False) -> None:
        with self._lock:
            self._input_bytes += entry.call.size
            if first:
                self._waiting.appendleft(entry)
            else:
                self._waiting.append(entry)
            self._start_some()

    def put(self, entry: PendingCall, item: Any) -> Future[None] | None:
        """Store an item of a call's output. If this returns a future, the call must wait for it."""
        size = weigh(item)
        with self._lock:
            entry.call.steps += 1
            entry.output.append(item)
            entry.output_bytes += size
            self._output_bytes += size
            if entry.call.may_skip or self.is_closed:
                return None
            if entry is self._head:
                self._changed.notify()
            if self._output_bytes < self._limit:
                return None
            resumed = self._paused[entry] = Future()
            resumed.set_running_or_notify_cancel()  # so that no waiter can cancel it
            return resumed

    def finish(self, entry: PendingCall, error: BaseException | None) -> None:
        call = entry.call
        with self._lock:
            self._running.remove(call)
            if not (error and call.may_repeat):
                self._records += call.records
            call.error, call.is_done = error, True
            kept = _ENTRY_BYTES
            if error is None:
                call.arguments, call.about = (), None
            else:
                kept += call.size + _ENTRY_BYTES * 10  # its traceback holds frames
                self._has_failed |= not call.may_skip
            self._input_bytes -= call.size
            entry.output_bytes += kept
            self._output_bytes += kept
            self._start_some()
            self._changed.notify()

    def take(self, head: PendingCall, seconds: float) -> tuple[list[Any], bool]:
        """Return the new output of `head`, and whether the call has finished.

        If there is none, first wait up to `seconds` for any call to make progress.
        """
        with self._lock:
            self._head = head
            if not self._is_ready(head):
                self._start_some()
                self._changed.wait(seconds)
                if not self._is_ready(head):
                    return [], False
            output, head.output = head.output, []
            self._output_bytes -= head.output_bytes
            head.output_bytes = 0
            if self._paused:
                self._resume(list(self._paused) if self._output_bytes < self._limit else [head])
            self._start_some()
            return output, head.call.is_done

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
            self._waiting.clear()
            self._resume(list(self._paused))

    @staticmethod
    def _is_ready(entry: PendingCall) -> bool:
        return entry.call.is_done or (bool(entry.output) and not entry.call.may_skip)

    def _resume(self, entries: list[PendingCall]) -> None:
        for entry in entries:
            if resumed := self._paused.pop(entry, None):
                resumed.set_result(None)

    def _start_some(self) -> None:
        """Start waiting calls, unless one has failed fatally: all calls before it have started."""
        while self._waiting and len(self._running) < self._concurrency and not self._has_failed:
            if self._output_bytes >= self._limit and self._waiting[0] is not self._head:
                return
            self._running.add(self._waiting[0].call)
            self._start(self._waiting.popleft())
