"""Keeps Arrow's allocator from holding much more than a task uses.

It returns freed memory to the system only after a delay, and reuses little of it while the sizes
of buffers vary. So the faster a task runs, the more it would hold.
"""

import os
from functools import cache

import psutil
import pyarrow as pa

_others = 0  # bytes of the process that were not Arrow's, when it had nothing to return


def release_excess(memory: int) -> None:
    """Call it after freeing much. Up to half of `memory` stays, since new pages are slow."""
    global _others
    if (beside := _beside_buffers()) > _others + memory // 2:
        pa.default_memory_pool().release_unused()
        _others = _beside_buffers()
    else:
        _others = min(_others, beside)


def _beside_buffers() -> int:
    return private_memory() - int(pa.total_allocated_bytes())


@cache
def _process(pid: int) -> psutil.Process:
    """Making one takes longer than asking it."""
    return psutil.Process(pid)


def private_memory() -> int:
    """Resident bytes, less libraries and the object store, which all processes share."""
    info = _process(os.getpid()).memory_info()
    return int(info.rss - getattr(info, "shared", 0))
