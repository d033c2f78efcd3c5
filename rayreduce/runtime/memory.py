"""How much memory a task's process takes."""

from rayreduce.records.allocator import private_memory

__all__ = ["private_memory"]
