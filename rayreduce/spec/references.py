"""What a job's code refers to and does not contain: broadcasts, and Ray's own objects.

Pickling a job puts a name in the place of each. In a task, the runner gives it for that name.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from types import FunctionType
from typing import Any

from rayreduce.context import running_task

CACHED_FUNCTION = type(cache(print))
DEFINITION = FunctionType | type | CACHED_FUNCTION
"""What pickle refers to by its module and name."""

_collected: ContextVar[dict[str, Any] | None] = ContextVar("references", default=None)


@contextmanager
def collected() -> Iterator[dict[str, Any]]:
    """By name, the references of all that is pickled inside."""
    references: dict[str, Any] = {}
    token = _collected.set(references)
    try:
        yield references
    finally:
        _collected.reset(token)


def collect(name: str, referent: object) -> None:
    if (references := _collected.get()) is not None:
        references[name] = referent


def is_object_ref(value: object) -> bool:
    return type(value) is getattr(sys.modules.get("ray"), "ObjectRef", None)


def reduce_object_ref(reference: Any) -> tuple[Any, ...]:
    """Pickled plainly, it would lose the address of its owner, and `ray.get` would never return."""
    collect(reference.hex(), reference)
    return _object_ref, (reference.hex(),)


def _object_ref(name: str) -> Any:
    """None where a finished job is opened only for its formats and classes."""
    task = running_task()
    return task.supplies.reference(name) if task and task.supplies else None
