"""The names that the first release's packages refer to. A journal may still hold one."""

from rayreduce.tasks.code.pickling import _cached, _dispatching, _fill_class, _new_module
from rayreduce.tasks.code.pickling import _whole as _same

__all__ = ["_cached", "_dispatching", "_fill_class", "_new_module", "_same"]
