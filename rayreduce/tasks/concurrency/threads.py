"""The threads that run concurrent calls of a plain function."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from queue import SimpleQueue
from typing import Any

from rayreduce.context import as_part_of_call
from rayreduce.tasks.code.watching import Hook


def _submit(pool: ThreadPoolExecutor, work: Any, /, *arguments: Any, **options: Any) -> Any:
    return _submits.original(pool, as_part_of_call(work), *arguments, **options)


_submits: Hook[object] = Hook(ThreadPoolExecutor, "submit", _submit)


def pools_working_for_calls() -> AbstractContextManager[None]:
    """Make the work that a call gives to a thread pool part of that call.

    It then has the call's input file, and its writes are dropped with a bad record's.
    """
    return _submits.watched(object())


class Threads:
    """A pool that grows on demand.

    Unlike in a ThreadPoolExecutor, a hung call cannot keep the process from exiting.
    """

    def __init__(self) -> None:
        self._work: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []

    def __len__(self) -> int:
        return len(self._threads)

    def grow_to(self, count: int) -> None:
        while len(self._threads) < count:
            name = f"call-{len(self._threads)}"
            thread = threading.Thread(target=self._serve, name=name, daemon=True)
            thread.start()
            self._threads.append(thread)

    def start(self, work: Callable[[], None]) -> None:
        self._work.put(work)

    def close(self, deadline: float) -> None:
        for _ in self._threads:
            self._work.put(None)
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _serve(self) -> None:
        while work := self._work.get():
            work()
            del work
