"""Concurrent requests, for object stores: each request is slow, but many can run at once."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

REQUESTS = 64
"""How many requests one process keeps in flight."""

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def concurrently(
    action: Callable[[_Item], _Result], items: Iterable[_Item], threads: int
) -> Iterator[_Result]:
    """Yield `action(item)` in order. No call outlives the iterator, even after an exception."""
    if threads <= 1:
        for item in items:
            yield action(item)
        return
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[_Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(action, item))
            if len(pending) >= 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


class Backlog:
    """Runs writes in the background. `add` blocks while more than `limit` bytes are pending.

    A failed write's error is raised by the next call that waits for it, and by every later call.
    """

    def __init__(self, threads: int, limit: int) -> None:
        self._pool, self._limit = ThreadPoolExecutor(threads, "write"), limit
        self._pending: deque[tuple[Future[object], int]] = deque()
        self._held = 0

    def add(self, write: Callable[[], object], size: int) -> None:
        size += 64 * 1024  # a fixed overhead, so that small writes do not pile up either
        self._wait(max(self._limit - size, 0))
        self._pending.append((self._pool.submit(write), size))
        self._held += size

    def _wait(self, left: int) -> None:
        while self._held > left:
            self._pending[0][0].result()
            self._held -= self._pending.popleft()[1]

    def finish(self) -> None:
        try:
            self._wait(0)
        finally:
            self.abandon()

    def abandon(self) -> None:
        self._pool.shutdown(cancel_futures=True)
