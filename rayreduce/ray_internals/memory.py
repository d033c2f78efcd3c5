"""This node's memory, as Ray's memory monitor counts it: that of its container, if it has one."""

import os
import sys

import ray


def total() -> int:
    return int(ray._common.utils.get_system_memory())


def used() -> int:
    return int(ray._private.utils.get_used_memory())


def is_monitors_kill(error: str) -> bool:
    """Whether the text of an actor's death says that the monitor killed it."""
    return "low on memory" in error


def _setting(name: str, default: float) -> float:
    config = ray._private.state.state.get_system_config()
    return float(config.get(name, os.environ.get(f"RAY_{name}", default)))


def is_monitor_idle() -> bool:
    """Whether the monitor runs less than once an hour, as it does on a local Ray."""
    return _setting("memory_monitor_refresh_ms", 250) > 3_600_000


def limit() -> float | None:
    """The memory use in bytes above which the monitor kills workers. None if it is off."""
    if sys.platform != "linux" or not _setting("memory_monitor_refresh_ms", 250):
        return None
    share, least_free = (
        _setting("memory_usage_threshold", 0.95),
        _setting("min_memory_free_bytes", -1),
    )
    return max(share * total(), total() - least_free if least_free >= 0 else 0)
