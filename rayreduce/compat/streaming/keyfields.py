"""The `-k` options that Hadoop's key-field partitioner and comparator share."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rayreduce.compat.framing import following, occurrences
from rayreduce.errors import RayReduceError
from rayreduce.formats.buffers import Offsets
from rayreduce.records.columns import byte_ranges

_POSITION = r"([0-9]{1,9})(?:\.([0-9]{1,9}))?([nr]*)"
_KEY = re.compile(f"{_POSITION}(?:,{_POSITION})?")


@dataclass(frozen=True)
class KeySpec:
    """A part of a key. Fields and bytes count from 1. A last field or byte of 0 means the end."""

    first_field: int = 1
    first_byte: int = 1
    last_field: int = 0
    last_byte: int = 0
    numeric: bool = False
    reverse: bool = False


class Parts(NamedTuple):
    """Where one spec's part of each key lies in `data`. A missing part is empty."""

    data: NDArray[np.uint8]
    starts: Offsets
    ends: Offsets
    is_present: NDArray[np.bool_]


def parse_specs(options: str) -> tuple[list[KeySpec], list[str]]:
    """The specs in `-k2,2nr -k1`, say, and the words that Hadoop ignores."""
    specs, ignored, flags = [], [], ""
    words = iter(options.split())
    for word in words:
        if word in ("-n", "-r", "-nr"):
            flags += word
        elif not word.startswith("-k"):
            ignored.append(word)
        elif key := word[2:] or next(words, ""):
            specs.append(_parse_key(key))
    shared = {"numeric": "n" in flags, "reverse": "r" in flags}
    return [
        spec if spec.numeric or spec.reverse else replace(spec, **shared)
        for spec in specs or [KeySpec()]
    ], ignored


def _parse_key(key: str) -> KeySpec:
    if not (match := _KEY.fullmatch(key)) or int(match[2] or 1) == 0:
        raise RayReduceError(
            f"-k{key} is not a key. Write FIELD[.BYTE][nr][,FIELD[.BYTE][nr]], counting from 1."
        )
    field, byte, flags, last_field, last_byte, more_flags = match.groups("")
    return KeySpec(
        max(1, int(field)),
        int(byte or 1),
        int(last_field or 0),
        int(last_byte or 0),
        "n" in flags + more_flags,
        "r" in flags + more_flags,
    )


@dataclass(frozen=True)
class KeyFields:
    specs: tuple[KeySpec, ...]
    separator: bytes = b"\t"

    def locate(self, keys: pa.Array) -> Iterator[tuple[KeySpec, Parts]]:
        bounds, data = byte_ranges(keys)
        starts, ends = bounds[:-1], bounds[1:]
        found = occurrences(data, self.separator, int(bounds[0]), int(bounds[-1]))
        surplus, nth = len(self.separator) - 1, cache(partial(following, found, starts))

        def field(number: int) -> tuple[Offsets, Offsets, NDArray[np.bool_]]:
            """Its start and end, and whether it exists.

            Hadoop counts all but the first byte of a separator twice, once in the next field.
            """
            before = nth(number - 1) if number > 1 else starts - 1 - surplus
            after = nth(number)
            drift = (number - 1) * surplus
            start = before + 1 + drift if number > 1 else starts
            return (
                start,
                np.where(after + surplus < ends, after, ends) + drift,
                before + surplus < ends,
            )

        for spec in self.specs:
            first, _, is_present = field(spec.first_field)
            first = first + (spec.first_byte - 1)
            is_present &= first < ends
            last = ends
            if spec.last_field:
                start, end, exists = field(spec.last_field)
                last = np.where(exists, start + spec.last_byte if spec.last_byte else end, ends)
            first = np.where(is_present, first, ends)
            yield spec, Parts(data, first, last.clip(first, ends), is_present)
