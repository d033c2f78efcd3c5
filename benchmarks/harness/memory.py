"""The peak memory of a process tree."""

import threading
from contextlib import suppress
from typing import Self

import psutil

_INTERVAL = 0.2  # a sample costs a few milliseconds


def _shared() -> int:
    return getattr(psutil.virtual_memory(), "shared", 0)


_SHARED_AT_START = _shared()


class PeakMemory:
    """While open, samples this process and its descendants into `bytes`.

    That is their private memory, plus the growth of the machine's shared memory, so that Ray's
    object store counts once. Proportional set sizes would be neater, but reading them walks
    every page table and slows the job.
    """

    def __init__(self) -> None:
        self.bytes = 0
        self._closed = threading.Event()
        self._sampler = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._sampler.join()
        self._sample()

    def _watch(self) -> None:
        while not self._closed.wait(_INTERVAL):
            self._sample()

    def _sample(self) -> None:
        total, root = max(0, _shared() - _SHARED_AT_START), psutil.Process()
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):
                memory = process.memory_info()
                total += memory.rss - getattr(memory, "shared", 0)
        self.bytes = max(self.bytes, total)
