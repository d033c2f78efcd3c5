"""Hadoop's common Writables, a column at a time."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreduce.errors import RayReduceError, brief
from rayreduce.formats.buffers import (
    Offsets,
    concatenate,
    constant,
    empty_bytes,
    fixed_width,
    gather,
)
from rayreduce.formats.printing import print_column, print_each
from rayreduce.formats.schemas import to_arrow
from rayreduce.records.arrays import bytes_column, from_numpy, to_numpy
from rayreduce.records.columns import PICKLED, adopt, byte_ranges, to_python

PACKAGE = "org.apache.hadoop.io."

_NUMBERS = {
    "BooleanWritable": ">u1",
    "ByteWritable": ">i1",
    "ShortWritable": ">i2",
    "IntWritable": ">i4",
    "LongWritable": ">i8",
    "FloatWritable": ">f4",
    "DoubleWritable": ">f8",
}
_VARIABLE = {"VIntWritable": pa.int32(), "VLongWritable": pa.int64()}
CLASSES = ("Text", "BytesWritable", "NullWritable", *_NUMBERS, *_VARIABLE)


@dataclass(frozen=True)
class Fields:
    """Serialised Writables: ranges of a buffer."""

    data: bytes
    starts: Offsets
    ends: Offsets

    @staticmethod
    def of(data: bytes, sizes: Any) -> "Fields":
        ends = np.cumsum(sizes, dtype=np.int64)
        if len(ends) and (ends[-1] != len(data) or np.min(sizes) < 0):
            raise ValueError("the lengths do not add up")
        return Fields(data, ends - sizes, ends)


def read_vint(data: bytes, position: int) -> tuple[int, int]:
    """Hadoop's variable-length integer, and the position after it."""
    first = data[position]
    if not 128 <= first < 144:
        return first - 256 * (first > 127), position + 1
    end = position + 9 - first % 8
    if end > len(data):
        raise IndexError("a number is cut short")
    number = int.from_bytes(data[position + 1 : end])
    return ~number if first < 136 else number, end


def read_vints(data: bytes, count: int) -> Offsets:
    if len(data) == count:
        return np.frombuffer(data, np.int8).astype(np.int64)
    found, position = [], 0
    for _ in range(count):
        number, position = read_vint(data, position)
        found.append(number)
    return np.array(found, np.int64)


def vints(values: Offsets) -> pa.Array:
    """Each number as a variable-length integer, in large_binary."""
    short = (values >= -112) & (values <= 127)
    if short.all():
        return fixed_width(values.astype(np.int8))
    size = np.where(values < 0, ~values, values)
    widths = np.where(short, 0, (1 << np.arange(0, 64, 8)).searchsorted(size, "right"))
    table = np.empty((len(values), 9), np.uint8)
    table[:, 1:] = size.astype(">i8").view(np.uint8).reshape(-1, 8)
    first = np.where(short, values, np.where(values < 0, -120, -112) - widths)
    table[np.arange(len(values)), 8 - widths] = first.astype(np.uint8)
    ends = np.arange(1, len(values) + 1) * 9
    return gather(table.ravel(), ends - widths - 1, ends)


def int32s(values: Offsets) -> pa.Array:
    return fixed_width(values.astype(">i4"))


def sizes_of(column: pa.Array) -> Offsets:
    return np.diff(byte_ranges(column)[0])


def decode(name: str, fields: Fields) -> pa.Array:
    """A column of a class's values. Text stays large_binary, as Hadoop does not check it."""
    data, starts, ends = fields.data, fields.starts, fields.ends
    view = np.frombuffer(data, np.uint8)
    if name == "NullWritable":
        return pa.nulls(len(starts))
    if name in _VARIABLE:
        return from_numpy(np.array([read_vint(data, at)[0] for at in starts.tolist()], np.int64))
    if name in _NUMBERS:
        kind = np.dtype(_NUMBERS[name])
        if (ends - starts != kind.itemsize).any():
            raise ValueError(f"a {name} has the wrong length")
        values = np.ndarray(len(data) - kind.itemsize + 1, kind, data, strides=(1,))[starts]
        if name == "BooleanWritable":
            return from_numpy(values != 0)
        if kind.kind == "i":
            return from_numpy(values, np.int64)
        return from_numpy(values, np.float64)
    if name == "Text":
        first = view[starts].astype(np.int64)
        starts = starts + np.where(first < 128, 1, 9 - first % 8)
    elif name == "BytesWritable":
        starts = starts + 4
    if (starts > ends).any():
        raise ValueError(f"a {name} has the wrong length")
    return gather(data, starts, ends)


def class_for(column: pa.Array) -> str:
    """The class that holds a column's values."""
    kind, types = adopt(column).type, pa.types
    for fits, name in (
        (types.is_large_string, "Text"),
        (types.is_large_binary, "BytesWritable"),
        (types.is_fixed_size_binary, "BytesWritable"),
        (types.is_boolean, "BooleanWritable"),
        (types.is_integer, "LongWritable"),
        (types.is_floating, "DoubleWritable"),
        (types.is_null, "NullWritable"),
    ):
        if fits(kind):
            return name
    examples = {type(value): value for value in to_python(column)}
    raise RayReduceError(
        "A SequenceFile's keys are all str, bytes, bool, 64-bit int, float or None, and so are its "
        f"values. It cannot hold {' and '.join(map(brief, examples.values()))}. Convert them, or "
        'print them with key_class= or value_class="Text", or use RecordOutput.'
    )


def encode(name: str, column: pa.Array) -> pa.Array:
    """Each value serialised, in large_binary. Raises ValueError if one does not fit the class."""
    if column.null_count != (len(column) if name == "NullWritable" else 0):
        raise ValueError("NullWritable holds None alone, and no other class holds it")
    if name == "NullWritable":
        return empty_bytes(len(column))
    if name in ("Text", "BytesWritable"):
        data = print_column(column)
        return concatenate([(vints if name == "Text" else int32s)(sizes_of(data)), data])
    if column.type == PICKLED:  # ints among floats, perhaps
        column = to_arrow(name, to_python(column))
    kind = np.dtype(_NUMBERS.get(name, ">i8"))
    fitting = {"u": ["BooleanWritable"], "i": ["LongWritable"]}
    if class_for(column) not in fitting.get(kind.kind, ["LongWritable", "DoubleWritable"]):
        raise ValueError(f"it would take a {class_for(column)}")
    if name in _VARIABLE:
        return vints(to_numpy(column.cast(_VARIABLE[name]).cast(pa.int64()), np.int64))
    native = kind.newbyteorder("=")
    return fixed_width(to_numpy(column.cast(pa.from_numpy_dtype(native)), native).astype(kind))


def as_java_text(name: str, column: pa.Array) -> pa.Array:
    """What `toString()` gives for each of the values that `decode` gave, in large_binary."""
    if name == "NullWritable":
        return bytes_column([b"(null)"] * len(column))
    if name == "BooleanWritable":
        return pc.if_else(column, constant(b"true"), constant(b"false"))
    if name == "BytesWritable":
        return print_each(column.to_pylist(), lambda data: data.hex(" ").encode())
    if name in ("FloatWritable", "DoubleWritable"):
        values = to_numpy(column, np.float64).astype(_NUMBERS[name])
        return print_each(list(values), java_float)
    return print_column(column)


def java_float(number: float) -> bytes:
    """A float as Java prints it: `3.0`, `1.0E7`."""
    if not np.isfinite(number):
        return b"NaN" if np.isnan(number) else b"Infinity" if number > 0 else b"-Infinity"
    if number == 0 or 1e-3 <= abs(number) < 1e7:
        return np.format_float_positional(number, trim="0").encode()
    digits, exponent = np.format_float_scientific(number, trim="0").split("e")
    return f"{digits}E{int(exponent)}".encode()
