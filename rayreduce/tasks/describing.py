"""How an error names the record that a task was on."""

from typing import Any

from rayreduce.context import context
from rayreduce.errors import brief, in_full
from rayreduce.guard import unguarded
from rayreduce.masking.shortening import shortened

# In characters. A job may skip millions of records, and a message lists ten.
_SKIPPED_RECORD, _SKIPPED_ERROR = 1200, 400


def position(source: str | None, offset: int | None) -> str:
    return f"{source}" if offset is None else f"{source}, offset {offset}"


def describe_record(offset: int | None, key: Any, value: Any) -> str:
    record = value if key is None or key == offset else (key, value)
    return f"{position(context().input_file, offset)}, the record {in_full(record)}"


def describe_key(key: Any) -> str:
    return f"the key {in_full(key)}"


def why_bad(error: BaseException, record: Any) -> str:
    error = unguarded(error)
    said = shortened(str(error), _SKIPPED_ERROR)
    return f"{type(error).__name__}: {said}, on the record {brief(record, _SKIPPED_RECORD)}"
