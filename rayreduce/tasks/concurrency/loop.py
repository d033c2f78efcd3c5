"""The event loops that run an async role's calls and hooks."""

import asyncio
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from contextvars import Context, ContextVar, copy_context
from typing import Any

from rayreduce.spec import broadcast
from rayreduce.tasks.code.ownership import is_users

Work = Callable[[], Coroutine[Any, Any, None]]

SHARED_LOOP = "shared-loop"
"""The prefix of the names of the shared loop's threads."""
_SPARE_THREADS = 8
_SHARED_THREADS = 10_000  # they start on demand
_DRAIN_SECONDS = 1.0  # seconds for an earlier attempt's calls to end

_attempts_tasks: ContextVar[set[asyncio.Task[Any]] | None] = ContextVar("tasks", default=None)


class _Loop(asyncio.SelectorEventLoop):
    """An event loop on its own thread.

    Calls then continue while the task reads or spills, and the task's thread may run another loop,
    as it does in a notebook.
    """

    def __init__(self, name: str, threads: int, context: Context) -> None:
        super().__init__()
        # The default executor has a few threads for each core, which would limit `to_thread`.
        self.set_default_executor(ThreadPoolExecutor(threads, name))
        self.closing = self.create_future()
        self.thread = threading.Thread(
            target=context.run, args=[self._serve], name=name, daemon=True
        )
        self.thread.start()

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        """Run `func` in the context of the call that awaits it, as `to_thread` does."""
        if executor is None or isinstance(executor, ThreadPoolExecutor):
            func, args = copy_context().run, (func, *args)
        return super().run_in_executor(executor, func, *args)

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self):
            while not self.closing.done():
                # These stop the loop, but also reach whoever awaits the task that raised them.
                with suppress(SystemExit, KeyboardInterrupt):
                    self.run_until_complete(self.closing)


class _SharedLoop(_Loop):
    """The process-wide loop.

    A client that a `load` made works only on the loop that first used it.
    """

    def __init__(self) -> None:
        self.endings: set[Future[None]] = set()
        """A future for each attempt whose calls were cancelled but are still running."""
        self._of_loads: dict[ExitStack, set[asyncio.Task[Any]]] = {}
        super().__init__(SHARED_LOOP, _SHARED_THREADS, Context())

    def create_task(self, coro: Any, **options: Any) -> Any:
        """Create a task and decide when to cancel it.

        A `load`'s task ends when its value is dropped, and a task of the user's ends with its
        attempt. A library's own task is left running, since it may serve a client.
        """
        task = super().create_task(coro, **options)
        frame = getattr(coro, "cr_frame", None)
        if load := broadcast.running_load.get():
            if load not in self._of_loads:
                self._of_loads[load] = set()
                load.callback(self.call_soon_threadsafe, self._cancel_those_of, load)
            _hold(task, self._of_loads[load])
        elif (tasks := _attempts_tasks.get()) is not None and frame and is_users(frame.f_globals):
            _hold(task, tasks)
        return task

    def _cancel_those_of(self, load: ExitStack) -> None:
        for task in self._of_loads.pop(load):
            task.cancel()


_lock = threading.Lock()
_shared: list[_SharedLoop] = []
os.register_at_fork(after_in_child=_shared.clear)


def _shared_loop() -> _SharedLoop:
    """The shared loop. If a stuck call blocks it, drop it and all loaded values, and start anew."""
    with _lock:
        if _shared and wait(_shared[0].endings.copy(), _DRAIN_SECONDS).not_done:
            _shared.clear()
            broadcast.unload_all()
        if not _shared:
            _shared.append(_SharedLoop())
        return _shared[0]


def _hold(task: asyncio.Task[Any], tasks: set[asyncio.Task[Any]]) -> None:
    tasks.add(task)
    task.add_done_callback(tasks.discard)


class EventLoop:
    """One attempt's use of a loop."""

    def __init__(self, concurrency: int, *, is_shared: bool) -> None:
        threads = concurrency + _SPARE_THREADS
        self._loop = _shared_loop() if is_shared else _Loop("event-loop", threads, copy_context())
        self._tasks: set[asyncio.Task[Any]] = set()  # the loop's own references are weak
        self._to_start: deque[tuple[Work, Context]] = deque()
        self._is_awake = self._is_closed = False

    def start(self, work: Work, context: Context) -> None:
        """Run `work` as a task. Waking the loop costs a thread switch, so starts share one."""
        self._to_start.append((work, context))
        if not self._is_awake:
            self._is_awake = True
            if threading.current_thread() is self._loop.thread:
                self._loop.call_soon(self._create_tasks)
            else:
                self._loop.call_soon_threadsafe(self._create_tasks)

    def close(self, deadline: float) -> None:
        """Cancel the running tasks, and wait until `deadline` for them to end."""
        loop, self._is_closed = self._loop, True
        if not isinstance(loop, _SharedLoop):
            loop.call_soon_threadsafe(loop.closing.set_result, None)
            loop.thread.join(max(deadline - time.monotonic(), 0))
        elif self._tasks:
            ending = asyncio.run_coroutine_threadsafe(self._cancel(), loop)
            loop.endings.add(ending)
            ending.add_done_callback(loop.endings.discard)
            wait([ending], max(deadline - time.monotonic(), 0))

    def _create_tasks(self) -> None:
        self._is_awake = False
        while self._to_start and not self._is_closed:
            work, context = self._to_start.popleft()
            self._tasks.add(self._loop.create_task(self._run(work), context=context))

    async def _run(self, work: Work) -> None:
        _attempts_tasks.set(self._tasks)
        try:
            await work()
        finally:  # a done callback would take the loop another turn
            self._tasks.discard(asyncio.current_task(self._loop))

    async def _cancel(self) -> None:
        while tasks := [task for task in self._tasks if task.cancel()]:
            await asyncio.gather(*tasks, return_exceptions=True)
