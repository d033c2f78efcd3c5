"""How much memory a task's process takes."""

import psutil


def private_memory() -> int:
    """Resident bytes, less libraries and the object store, which all processes share."""
    info = psutil.Process().memory_info()
    return int(info.rss - getattr(info, "shared", 0))
