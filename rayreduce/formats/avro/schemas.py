"""Between Avro's schemas and Arrow's types."""

import re
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import pyarrow as pa

from rayreduce.errors import RayReduceError

Schema = Any
"""An Avro schema, as parsed JSON."""

_PRIMITIVES = {
    "null": pa.null(),
    "boolean": pa.bool_(),
    "int": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "bytes": pa.binary(),
    "string": pa.string(),
}
LOGICAL = {
    ("int", "date"): pa.date32(),
    ("int", "time-millis"): pa.time32("ms"),
    ("long", "time-micros"): pa.time64("us"),
    ("string", "uuid"): pa.uuid(),
    **{
        ("long", f"{prefix}timestamp-{word}"): pa.timestamp(unit, zone)
        for prefix, zone in (("", "UTC"), ("local-", None))
        for word, unit in (("millis", "ms"), ("micros", "us"), ("nanos", "ns"))
    },
}
_WRITTEN: dict[pa.DataType, Schema] = {kind: name for name, kind in _PRIMITIVES.items()} | {
    kind: {"type": name, "logicalType": logical} for (name, logical), kind in LOGICAL.items()
}
_WIDENED = {frozenset(["int", "long"]): pa.int64(), frozenset(["float", "double"]): pa.float64()}
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class NoArrowType(Exception):
    pass


def is_record(schema: Schema) -> bool:
    return isinstance(schema, dict) and schema["type"] in ("record", "error")


def rewritten(schema: Schema, change: Callable[[dict[str, Any]], Schema]) -> Schema:
    """A schema with each of its innermost types changed, and without fields' defaults.

    A reader never needs the writer's defaults, and older tools wrote invalid ones.
    """
    if isinstance(schema, list):
        return [rewritten(each, change) for each in schema]
    if isinstance(schema, str):
        return change({"type": schema}) if schema in _PRIMITIVES else schema
    if is_record(schema):
        fields = [
            {"name": each["name"], "type": rewritten(each["type"], change)}
            for each in schema["fields"]
        ]
        return schema | {"fields": fields}
    if inner := {"array": "items", "map": "values"}.get(schema["type"]):
        return schema | {inner: rewritten(schema[inner], change)}
    return change(schema)


def arrow_type(schema: Schema, named: dict[str, Schema], within: tuple[str, ...] = ()) -> Any:
    """The Arrow type for a schema that fastavro has parsed. `named` holds its named types."""
    if isinstance(schema, list):
        branches = [each for each in schema if each != "null"] or ["null"]
        if len(branches) == 1:
            return arrow_type(branches[0], named, within)
        if (widened := _WIDENED.get(frozenset(map(str, branches)))) is None:
            raise NoArrowType("a union of several types")
        return widened
    if isinstance(schema, str):
        is_named = schema not in _PRIMITIVES
        return arrow_type(named[schema], named, within) if is_named else _PRIMITIVES[schema]
    kind, logical = schema["type"], schema.get("logicalType")
    if is_record(schema):
        if schema["name"] in within:
            raise NoArrowType("a record that contains itself")
        within = (*within, schema["name"])
        fields = ((f["name"], arrow_type(f["type"], named, within)) for f in schema["fields"])
        return pa.struct(fields)
    if kind == "array":
        return pa.list_(arrow_type(schema["items"], named, within))
    if kind == "map":
        return pa.map_(pa.string(), arrow_type(schema["values"], named, within))
    if logical == "decimal" and kind in ("bytes", "fixed"):
        if (digits := schema["precision"]) > 76:
            raise NoArrowType("a decimal of over 76 digits")
        return (pa.decimal128 if digits <= 38 else pa.decimal256)(digits, schema.get("scale", 0))
    if kind == "fixed":
        return pa.uuid() if logical == "uuid" else pa.binary(schema["size"])
    if kind == "enum":
        return pa.string()
    return LOGICAL.get((kind, logical)) or arrow_type(kind, named, within)


def avro_schema(columns: pa.Schema) -> Schema:
    """The Avro schema for `columns`, all nullable. Raises ValueError for a type that Avro lacks."""
    return _record(columns, count())


def _record(fields: Any, numbers: Iterator[int]) -> Schema:
    for name in fields.names:
        if not _NAME.fullmatch(name):
            raise RayReduceError(
                f"Avro cannot store a field named {name!r}: its names are ASCII letters, digits "
                "and _, and start with no digit. Rename it."
            )
    number = next(numbers)
    return {
        "type": "record",
        "name": f"Struct{number}" if number else "Row",
        "fields": [
            {"name": each.name, "type": _nullable(each.type, numbers), "default": None}
            for each in fields
        ],
    }


def _nullable(kind: pa.DataType, numbers: Iterator[int]) -> Schema:
    return "null" if kind == pa.null() else ["null", _avro_type(kind, numbers)]


def _avro_type(kind: pa.DataType, numbers: Iterator[int]) -> Schema:
    types = pa.types
    if types.is_struct(kind):
        return _record(kind, numbers)
    if types.is_list(kind):
        return {"type": "array", "items": _nullable(kind.value_type, numbers)}
    if types.is_map(kind) and kind.key_type == pa.string():
        return {"type": "map", "values": _nullable(kind.item_type, numbers)}
    if types.is_fixed_size_binary(kind):
        return {"type": "fixed", "name": f"Fixed{next(numbers)}", "size": kind.byte_width}
    if types.is_decimal(kind) and 0 <= kind.scale <= kind.precision:
        digits = {"precision": kind.precision, "scale": kind.scale}
        return {"type": "bytes", "logicalType": "decimal"} | digits
    if kind not in _WRITTEN:
        raise ValueError(f"it has no {kind}")
    return _WRITTEN[kind]
