"""Where an async role's calls and hooks run."""

import asyncio
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context, copy_context
from typing import Any

Work = Callable[[], Coroutine[Any, Any, None]]

_SPARE_THREADS = 8


class _Loop(asyncio.SelectorEventLoop):
    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:
        """As with `to_thread`, the function belongs to the call that awaits it."""
        if executor is None or isinstance(executor, ThreadPoolExecutor):
            func, args = copy_context().run, (func, *args)
        return super().run_in_executor(executor, func, *args)


class EventLoop:
    """On a thread of its own. So calls go on while the task reads or spills, and the task's
    thread may be running another loop, as a notebook's is."""

    def __init__(self, concurrency: int) -> None:
        self._loop = _Loop()
        # The default executor has a few threads for each core, which would limit `to_thread`.
        self._loop.set_default_executor(ThreadPoolExecutor(concurrency + _SPARE_THREADS))
        self._closing = self._loop.create_future()
        self._tasks: set[asyncio.Task[None]] = set()  # the loop's own references are weak
        self._thread = threading.Thread(
            target=copy_context().run, args=[self._serve], name="event-loop", daemon=True
        )
        self._thread.start()

    def start(self, work: Work, context: Context) -> None:
        if threading.current_thread() is self._thread:
            self._create_task(work, context)
        else:
            self._loop.call_soon_threadsafe(self._create_task, work, context)

    def close(self, deadline: float) -> None:
        """Cancel what still runs, and wait until `deadline` for that to end."""
        self._loop.call_soon_threadsafe(self._closing.set_result, None)
        self._thread.join(max(deadline - time.monotonic(), 0))

    def _create_task(self, work: Work, context: Context) -> None:
        task = self._loop.create_task(work(), context=context)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop):
            while not self._closing.done():
                # These stop the loop, but also reach whoever awaits the task that raised them.
                with suppress(SystemExit, KeyboardInterrupt):
                    self._loop.run_until_complete(self._closing)
