"""Frees what finished attempts held.

A function and its globals refer to each other, so only the garbage collector frees an attempt's
copy of the code, and it counts objects, not bytes. A full collection can take longer than a small
attempt, so one is made only when there is a sign that it will pay.
"""

import gc
import time
import typing
from collections.abc import Callable
from dataclasses import dataclass

from rayreduce.sizes import MiB

_COPIED_BYTES = 4 * MiB
_GROWTH_BYTES = 16 * MiB
_BRIEF_SECONDS = 0.005  # too few to fill that much, so the memory is not even read
_LEAST_SECONDS = 1.0
_WORK_RATIO = 100  # the seconds of attempts that pay for one of collecting


@dataclass
class _SinceCollection:
    cost: float = 0
    memory: int | None = None
    copied: int = 0
    shared: int = 0
    seconds: float = 0


_since = _SinceCollection()


def note_copy(size: int) -> None:
    """So many bytes of a job's code have been unpickled, and are no longer needed."""
    _since.copied += size


def note_shared(size: int) -> None:
    """So many bytes of a broadcast are in use. They stay in the object store until that ends."""
    _since.shared += size


def after_job() -> None:
    if _since.shared > _COPIED_BYTES:
        collect()


def before_job() -> None:
    """A driver makes copies too, when it reads a result or passes it to the next job."""
    if _since.copied > _COPIED_BYTES:
        collect()


def after_attempt(seconds: float, memory: Callable[[], int]) -> None:
    """Call it once nothing refers to the attempt's context. `memory` gives the process's bytes."""
    _since.seconds += seconds
    now = memory() if seconds > _BRIEF_SECONDS or _since.memory is None else _since.memory
    _since.memory = min(now, _since.memory or now)
    if (
        _since.copied > _COPIED_BYTES
        or now > _since.memory + _GROWTH_BYTES
        # Garbage that fits in memory which was freed before shows no growth.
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
