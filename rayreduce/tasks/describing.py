"""How an error names the record that a task was on."""

from typing import Any

from rayreduce.context import context
from rayreduce.errors import brief
from rayreduce.guard import unguarded


def position(source: str | None, offset: int | None) -> str:
    return f"{source}" if offset is None else f"{source}, offset {offset}"


def describe_record(offset: int | None, key: Any, value: Any) -> str:
    record = value if key is None or key == offset else (key, value)
    return f"{position(context().input_file, offset)}, the record {brief(record)}"


def describe_key(key: Any) -> str:
    return f"the key {brief(key)}"


def why_bad(error: BaseException, record: Any) -> str:
    error = unguarded(error)
    return f"{type(error).__name__}: {error}, on the record {brief(record)}"
