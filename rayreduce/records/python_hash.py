"""Python's `hash()`, made the same in every process, for a partitioner of the user's to call.

The built-in one takes None and NaN by their address, and salts text, bytes and dates.
"""

import _imp
import builtins
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import date
from decimal import Decimal
from typing import Any

from rayreduce.records.keys import encode, is_nan

_builtin_hash = builtins.hash
_OF_NONE = 0xFCA86420  # as from Python 3.12 on
_wanted = ContextVar("stable hash", default=False)
_lock = threading.Lock()
_users = 0


class _Hash(int):
    """Stands for an item of a tuple, whose hash it is."""

    def __hash__(self) -> int:
        return int(self)


def stable_hash(value: Any) -> int:
    """For numbers, text, bytes and their tuples, this is `hash()` under PYTHONHASHSEED=0."""
    if isinstance(value, str):
        return _of_bytes(value.encode() if value.isascii() else _as_stored(value))
    if isinstance(value, tuple):
        return _builtin_hash(tuple([_Hash(stable_hash(item)) for item in value]))
    if isinstance(value, frozenset):
        return _builtin_hash(frozenset(_Hash(stable_hash(item)) for item in value))
    if isinstance(value, bytes | date):
        return _of_bytes(value if isinstance(value, bytes) else encode(value))
    if isinstance(value, float | Decimal) and is_nan(value):
        return 0
    return _OF_NONE if value is None else _builtin_hash(value)


def _as_stored(text: str) -> bytes:
    """Python holds text in one, two or four bytes a character, and hashes those."""
    widest = ord(max(text))
    encoding = "latin-1" if widest < 0x100 else "utf-16-le" if widest < 0x10000 else "utf-32-le"
    return text.encode(encoding, "surrogatepass")


def _of_bytes(data: bytes) -> int:
    """`source_hash` is the interpreter's SipHash, with a key of the caller's choice."""
    return int.from_bytes(_imp.source_hash(0, data), "little", signed=True) if data else 0


def _hash(value: Any, /) -> int:
    # A `__hash__` method must go on agreeing with the dicts that already hold its object.
    if _wanted.get() and sys._getframe(1).f_code.co_name != "__hash__":
        return stable_hash(value)
    return _builtin_hash(value)


@contextmanager
def stable_builtin_hash() -> Iterator[None]:
    """Inside, `hash()` is `stable_hash`, in whichever function. Other threads see no change."""
    global _users
    token = _wanted.set(True)
    with _lock:
        _users += 1
        builtins.hash = _hash
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                builtins.hash = _builtin_hash
        _wanted.reset(token)
