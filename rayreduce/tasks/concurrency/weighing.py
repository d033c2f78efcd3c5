"""Estimates the memory that a call's input or output takes."""

from sys import getsizeof
from typing import Any

_FLAT = frozenset({str, bytes, int, float, bool, type(None)})
_CONTAINERS = (tuple, dict, list, set, frozenset)


def weigh(value: Any, depth: int = 6) -> int:
    size = getsizeof(value)
    if type(value) in _FLAT or not depth:
        return size
    if isinstance(value, _CONTAINERS):
        for item in value.values() if isinstance(value, dict) else value:
            size += item.__sizeof__() if type(item) in _FLAT else weigh(item, depth - 1)
        return size
    if isinstance(nbytes := getattr(value, "nbytes", None), int):  # an array or a batch
        return max(size, nbytes)
    return size + weigh(getattr(value, "__dict__", None), depth - 1)
