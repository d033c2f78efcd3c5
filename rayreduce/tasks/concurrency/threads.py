"""The threads that run concurrent calls of a plain function."""

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue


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
