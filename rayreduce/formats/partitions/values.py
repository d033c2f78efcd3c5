"""A partition's value as text, and back.

The text follows from the value and not from its type, so 1, 1.0 and Decimal("1.00") have one
folder, in whichever task or run they come.
"""

import math
import re
from collections.abc import Sequence
from decimal import Decimal
from uuid import UUID

import pyarrow as pa

Texts = Sequence[str | None]

_types = pa.types
_FRACTION_ZEROS = re.compile(r"(?:(\.\d*[1-9])|\.)0*(?=Z?$)")
_MAX_DIGITS = 38  # a float that needs more has an exponent


def spell(column: pa.Array) -> list[str | None]:
    """The text of each value. Raises ValueError if the type, or a value, has no text form."""
    kind = column.type
    if _types.is_floating(kind) or _types.is_decimal(kind):
        numbers = column.cast(pa.float64()) if _types.is_floating(kind) else column
        return [None if each is None else _number(each) for each in numbers.to_pylist()]
    if kind == pa.uuid():
        return [each and str(each) for each in column.to_pylist()]
    if _types.is_timestamp(kind) or _types.is_date(kind) or _types.is_time(kind):
        return _times(column)
    if _types.is_integer(kind) or kind in (pa.null(), pa.bool_(), pa.string()):
        return _as_text(column)
    raise ValueError(f"a folder's name cannot hold {kind}")


def _as_text(column: pa.Array) -> list[str | None]:
    return list(column.cast(pa.string()).to_pylist())


def _number(number: float | Decimal) -> str:
    if isinstance(number, float):
        if not math.isfinite(number):
            return str(Decimal(number))  # as Java spells them
        if number and abs(math.log10(abs(number))) >= _MAX_DIGITS:
            return repr(number)
        number = Decimal(int(number) if number.is_integer() else repr(number))
    return _FRACTION_ZEROS.sub(r"\1", f"{number:f}")


def _times(column: pa.Array) -> list[str | None]:
    if getattr(column.type, "tz", None):
        column = column.cast(pa.timestamp(column.type.unit, "UTC"))
    texts = [each and _FRACTION_ZEROS.sub(r"\1", each) for each in _as_text(column)]
    try:
        parse(texts, column.type)
    except ValueError:
        raise ValueError("a year is outside 0 to 9999") from None
    return texts


def parse(texts: Texts, kind: pa.DataType) -> pa.Array:
    """Parse texts into a column. Raises ValueError if a text does not fit the type."""
    try:
        if all(each is None for each in texts):
            return pa.nulls(len(texts), kind)
        if kind == pa.uuid():
            ids = [None if each is None else UUID(each).bytes for each in texts]
            return pa.ExtensionArray.from_storage(kind, pa.array(ids, kind.storage_type))
        if _types.is_time(kind):
            dated = [None if each is None else f"1970-01-01 {each}" for each in texts]
            return parse(dated, pa.timestamp(kind.unit)).cast(kind)
        return pa.array(texts, pa.string()).cast(kind)
    except pa.ArrowException as error:
        raise ValueError(str(error)) from None


def are_spelled_as(texts: Texts, kind: pa.DataType) -> bool:
    """Whether `spell` would give exactly these texts for a column of this type."""
    try:
        return spell(parse(texts, kind)) == list(texts)
    except ValueError:
        return False
