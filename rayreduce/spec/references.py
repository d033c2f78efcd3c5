"""Things that a job's code refers to but does not contain: broadcasts and Ray objects.

Pickling a job replaces each with a name. In a task, the runner looks that name up.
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
    """Collect, by name, the references in everything that is pickled inside this block."""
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
    """Pickle an ObjectRef by name. A plain pickle loses its owner, and `ray.get` would hang."""
    collect(reference.hex(), reference)
    return _object_ref, (reference.hex(),)


def _object_ref(name: str) -> Any:
    """The ObjectRef of that name. None when a finished job is opened just for its formats."""
    task = running_task()
    return task.supplies.reference(name) if task and task.supplies else None
