"""Statuses, attempt records and checkpoints, to and from what msgpack and JSON can hold."""

from dataclasses import is_dataclass
from enum import Enum
from functools import cache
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
    return cast(T, _build(kind, plain))


def _build(kind: Any, plain: Any) -> Any:
    if plain is None:
        return None
    if fields := _fields(kind):
        return kind(**{name: _build(fields[name], plain[name]) for name in fields if name in plain})
    if get_origin(kind) is UnionType:  # always `X | None`
        return _build(get_args(kind)[0], plain)
    if get_origin(kind) is tuple:
        return tuple(_build(get_args(kind)[0], item) for item in plain)
    return kind(plain) if isinstance(kind, type) and issubclass(kind, Enum) else plain


@cache
def _fields(kind: Any) -> dict[str, Any]:
    return get_type_hints(kind) if is_dataclass(kind) or hasattr(kind, "_fields") else {}
