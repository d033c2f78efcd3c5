"""Statuses, attempt records and checkpoints, to and from what msgpack and JSON can hold."""

from collections.abc import Callable
from dataclasses import is_dataclass
from enum import Enum
from functools import cache, partial
from types import UnionType
from typing import Any, TypeVar, cast, get_args, get_origin, get_type_hints

T = TypeVar("T")


def to_plain(value: Any) -> Any:
    """Records become dicts by field name, and tuples lists."""
    if isinstance(value, Enum):
        return value.value
    if fields := _fields(value.__class__):
        return {name: to_plain(getattr(value, name)) for name in fields}
    return [to_plain(item) for item in value] if isinstance(value, tuple) else value


def from_plain(kind: type[T], plain: Any) -> T:
    """The inverse of `to_plain`. A field that is absent takes its default."""
    build = _builder(cast(Any, kind))
    return cast(T, build(plain) if build and plain is not None else plain)


@cache
def _builder(kind: Any) -> Callable[[Any], Any] | None:
    """A function that builds a `kind` from a plain value, or None if the value needs no change."""
    if fields := _fields(kind):
        return partial(_record, kind, {name: _builder(field) for name, field in fields.items()})
    if get_origin(kind) is UnionType:  # always `X | None`
        return _builder(get_args(kind)[0])
    if get_origin(kind) is tuple:
        if build := _builder(get_args(kind)[0]):
            return lambda items: tuple(None if item is None else build(item) for item in items)
        return tuple
    return kind if isinstance(kind, type) and issubclass(kind, Enum) else None


def _record(kind: Any, builders: dict[str, Any], plain: dict[str, Any]) -> Any:
    values = {}
    for name, build in builders.items():
        if name in plain:
            value = plain[name]
            values[name] = build(value) if build and value is not None else value
    return kind(**values)


@cache
def _fields(kind: Any) -> dict[str, Any]:
    return get_type_hints(kind) if is_dataclass(kind) or hasattr(kind, "_fields") else {}
