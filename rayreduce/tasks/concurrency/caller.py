"""Makes a role's calls on threads or on an event loop, and waits for them in input order."""

import asyncio
import inspect
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import aclosing
from contextvars import copy_context
from functools import partial
from typing import Any

from rayreduce.context import context
from rayreduce.guard import guarded
from rayreduce.sizes import KiB
from rayreduce.spec.job import JobSpec
from rayreduce.spec.roles import hook_of, is_async, needs_loop
from rayreduce.tasks.concurrency.call import Call, Convert
from rayreduce.tasks.concurrency.loop import EventLoop
from rayreduce.tasks.concurrency.threads import Threads, pools_working_for_calls
from rayreduce.tasks.concurrency.window import PendingCall, Window
from rayreduce.tasks.failures import CallTimedOut

_POLL = 0.05  # seconds between checks for a cancel or a timeout
_STOP_SECONDS = 3.0  # seconds for the calls in flight to end, so that a retry does not overlap them
_URGENT_STOP_SECONDS = 0.1


class ConcurrentCaller:
    """A `Caller`. Only the task's thread uses it."""

    def __init__(self, function: Any, convert: Convert, job: JobSpec) -> None:
        self._role, self._convert, self._task = function, convert, context()
        self._concurrency, self._timeout = job.concurrency_of(function), job.task_timeout
        self._is_async = is_async(function)
        self._function = function if self._is_async else guarded(function)
        self.limit = max(job.memory // 8, 256 * KiB)
        """The limit on buffered input, in bytes. Buffered output has the same limit."""
        self._window = Window(self._concurrency, self.limit, self._start)
        self._task.meter.gauge = self._window.records_done
        self._variables = copy_context()
        self._threads = Threads()
        self._loop: EventLoop | None = None
        if needs_loop(function):
            # A job inside a task needs its own loop: that task may be blocking the shared one.
            is_shared = self._task.has_loads and not self._task.outer
            self._loop = EventLoop(self._concurrency, is_shared=is_shared)
        self._task.at_exit.enter_context(pools_working_for_calls())
        self._task.at_exit.push(self._stop)

    def hook(self, name: str, convert: Convert | None = None) -> Iterator[Any]:
        """The calls see the context variables that `setup` has set."""
        if (hook := hook_of(self._role, name)) is not None:
            is_on_loop = self._loop is not None
            function = hook if is_on_loop else guarded(hook)
            entry = PendingCall(Call(()), function, convert, is_on_loop, self._variables)
            yield from self._output(self._add(entry))

    def each(self, calls: Iterator[Call | None]) -> Iterator[tuple[Call, Iterator[Any]]]:
        entries: deque[PendingCall] = deque()

        def read_ahead() -> None:
            while self._window.wants_more(entries) and (call := next(calls, None)):
                entries.append(self._add(self._pending(call)))

        read_ahead()
        while entries:
            yield entries[0].call, self._output(entries[0], read_ahead)
            entries.popleft()
            read_ahead()

    def one(self, call: Call) -> Iterator[Any]:
        return self._output(self._add(self._pending(call), first=True))

    def close(self) -> None:
        self._stop(None, None, None)

    def _stop(self, _: object, error: BaseException | None, __: object) -> None:
        if self._window.is_closed:
            return
        self._window.close()
        is_urgent = isinstance(error, KeyboardInterrupt | CallTimedOut)
        seconds = _URGENT_STOP_SECONDS if is_urgent else min(_STOP_SECONDS, self._timeout / 4)
        deadline = time.monotonic() + seconds
        if self._loop:
            self._loop.close(deadline)
        self._threads.close(deadline)

    def _pending(self, call: Call) -> PendingCall:
        return PendingCall(call, self._function, self._convert, self._is_async)

    def _add(self, entry: PendingCall, *, first: bool = False) -> PendingCall:
        if not entry.is_on_loop and len(self._threads) < self._concurrency:
            self._threads.grow_to(min(self._window.unfinished + 1, self._concurrency))
        self._window.add(entry, first=first)
        return entry

    def _output(
        self, entry: PendingCall, read_ahead: Callable[[], object] = tuple
    ) -> Iterator[Any]:
        """Yield a call's output. Only this call's own progress resets its timeout."""
        task, call = self._task, entry.call
        signs, since = None, 0.0
        while True:
            output, is_over = self._window.take(entry, _POLL)
            if is_over:
                break
            if call.writes and not call.may_skip:
                task.outputs.take_from(call)
            yield from output
            before, signs = signs, (call.steps, task.statuses)
            if output or signs != before:
                since = time.monotonic()
                task.tick()
            elif time.monotonic() - since > self._timeout:
                call.error = CallTimedOut(
                    f"A call timed out: it made no progress for {self._timeout:g} s (task_timeout)."
                )
                raise call.error
            task.check()
            read_ahead()
        task.tick()
        call.settle(keep=not (call.error and call.may_repeat))
        if not (call.error and call.may_skip):
            if call.writes:
                task.outputs.take_from(call)
            yield from output
        if call.error:
            raise call.error

    def _start(self, entry: PendingCall) -> None:
        variables = self._variables.copy() if entry.context is None else entry.context
        if self._loop and entry.is_on_loop:
            self._loop.start(partial(self._run_async, entry), variables)
        else:
            self._threads.start(partial(self._run, entry, variables.run))

    def _run(self, entry: PendingCall, run_in_context: Callable[..., None]) -> None:
        try:
            run_in_context(self._call, entry)
        except BaseException as error:
            self._window.finish(entry, error)
        else:
            self._window.finish(entry, None)

    def _call(self, entry: PendingCall) -> None:
        entry.call.enter()
        result = entry.function(*entry.call.arguments)
        for item in entry.convert(result, entry.call.arguments) if entry.convert else ():
            if resumed := self._window.put(entry, item):
                resumed.result()
            if self._window.is_closed:
                return

    async def _run_async(self, entry: PendingCall) -> None:
        try:
            await self._call_async(entry)
        except asyncio.CancelledError as cancelled:  # something that the call awaited was cancelled
            error = RuntimeError("The call was cancelled.")
            error.__cause__ = cancelled
            self._window.finish(entry, error)
        except BaseException as error:
            self._window.finish(entry, error)
        else:
            self._window.finish(entry, None)

    async def _call_async(self, entry: PendingCall) -> None:
        entry.call.enter()
        result = entry.function(*entry.call.arguments)
        if not inspect.isasyncgen(result) and inspect.isawaitable(result):  # the second is slow
            result = await result
        if inspect.isasyncgen(result):
            async with aclosing(result):
                async for item in result:
                    await self._put(entry, [item])
        else:
            await self._put(entry, result)

    async def _put(self, entry: PendingCall, result: Any) -> None:
        for item in entry.convert(result, entry.call.arguments) if entry.convert else ():
            if resumed := self._window.put(entry, item):
                await asyncio.wrap_future(resumed)
            if self._window.is_closed:
                raise asyncio.CancelledError
