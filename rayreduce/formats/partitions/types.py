"""The type of a folder's column: as our writer recorded it, or else as its texts suggest."""

import math
import re
from base64 import b64decode, b64encode
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from decimal import Decimal

import pyarrow as pa

from rayreduce.formats.partitions.values import parse

_KEY = b"rayreduce.partition_types"

_INTEGER = re.compile(r"0|-?[1-9][0-9]*")
_FRACTION = re.compile(r"-?(0|[1-9][0-9]*)(\.(0|[0-9]*[1-9]))?")
_EXPONENT = re.compile(r"-?[1-9](\.[0-9]+[eE][-+]?|e[-+])[0-9]{1,3}")  # but not the code 1e5
_NOT_FINITE = re.compile(r"NaN|nan|-?inf|-?Infinity")
_DATE = r"[0-9]{4}-[0-9]{2}-[0-9]{2}"
_TIME = re.compile(_DATE + r"[ T][0-9:]{8}(\.[0-9]+)?(Z|\+00(:?00)?)?")


def with_partition_types(schema: pa.Schema, types: pa.Schema | None) -> pa.Schema:
    """A file's schema, with the types of the columns that were left out as its metadata."""
    return schema.with_metadata({_KEY: b64encode(types.serialize())}) if types else schema


def partition_types(schema: pa.Schema | None) -> pa.Schema:
    if schema is not None and (stored := (schema.metadata or {}).get(_KEY)):
        with suppress(pa.ArrowException, OSError, ValueError):
            return pa.ipc.read_schema(pa.py_buffer(b64decode(stored)))
    return pa.schema([])


def _is_float(text: str) -> bool:
    if _FRACTION.fullmatch(text) or _EXPONENT.fullmatch(text):
        is_long_integer = bool(_INTEGER.fullmatch(text)) and abs(int(text)) > 2**53
        return not is_long_integer and Decimal(text) == Decimal(repr(float(text)))
    return bool(_NOT_FINITE.fullmatch(text))


Guess = tuple[pa.DataType, Callable[[str], object]]
"""A type, and a test of whether a text converts to it without loss."""

JSON_GUESSES: tuple[Guess, ...] = (
    (pa.int64(), _INTEGER.fullmatch),
    (pa.uint64(), _INTEGER.fullmatch),
    (pa.float64(), _is_float),
    (pa.bool_(), ("true", "false").__contains__),
)
GUESSES: tuple[Guess, ...] = (
    *JSON_GUESSES,
    (pa.date32(), re.compile(_DATE).fullmatch),
    *((pa.timestamp(unit, tz), _TIME.fullmatch) for unit in ("us", "ns") for tz in (None, "UTC")),
)


def inferred_type(texts: Collection[str], guesses: Sequence[Guess]) -> pa.DataType:
    """The first type that holds these distinct texts and keeps them distinct. Otherwise text."""
    for kind, fits in guesses if texts else ():
        if all(map(fits, texts)):
            with suppress(ValueError):
                values = parse(list(texts), kind)
                are_words = kind == pa.float64() and not any(map(math.isfinite, map(float, texts)))
                if len(values.unique()) == len(texts) and not are_words:
                    return kind
    return pa.string()
