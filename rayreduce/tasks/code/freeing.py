"""Frees the memory of finished attempts.

A function and its globals refer to each other, so only the garbage collector can free an attempt's
copy of the code. It is triggered by object counts, not by bytes. A full collection can take longer
than a small attempt, so we run one only when it is likely to free a lot.
"""

import gc
import time
import typing
from collections.abc import Callable
from dataclasses import dataclass

from rayreduce.sizes import MiB

_COPIED_BYTES = 4 * MiB
_GROWTH_BYTES = 16 * MiB
# An attempt this short cannot allocate `_GROWTH_BYTES`, so memory is not measured.
_BRIEF_SECONDS = 0.005
_LEAST_SECONDS = 1.0
_WORK_RATIO = 100  # collect after this many seconds of attempts for each second that it takes


@dataclass
class _SinceCollection:
    cost: float = 0
    memory: int | None = None
    copied: int = 0
    shared: int = 0
    seconds: float = 0


_since = _SinceCollection()


def note_copy(size: int) -> None:
    """Record that `size` bytes of a job's code were unpickled and are now garbage."""
    _since.copied += size


def note_shared(size: int) -> None:
    """Record that `size` bytes of a broadcast are in use, which pins them in the object store."""
    _since.shared += size


def after_job() -> None:
    if _since.shared > _COPIED_BYTES:
        collect()


def before_job() -> None:
    """Collect in the driver, which also copies code when it reads a result or passes it on."""
    if _since.copied > _COPIED_BYTES:
        collect()


def after_attempt(seconds: float, memory: Callable[[], int]) -> None:
    """Call this once nothing refers to the attempt's context. `memory()` is the process's size."""
    _since.seconds += seconds
    now = memory() if seconds > _BRIEF_SECONDS or _since.memory is None else _since.memory
    _since.memory = min(now, _since.memory or now)
    if (
        _since.copied > _COPIED_BYTES
        or now > _since.memory + _GROWTH_BYTES
        # Also collect by time: garbage that reuses freed memory shows no growth.
        or _since.seconds > max(_LEAST_SECONDS, _WORK_RATIO * _since.cost)
    ):
        collect()
        _since.memory = memory()


def collect() -> None:
    began = time.process_time()
    for clear in getattr(typing, "_cleanups", ()):  # caches of such types as Optional[Row]
        clear()
    gc.collect()
    _since.cost = time.process_time() - began
    _since.copied = _since.shared = _since.seconds = 0
