"""`-reducer aggregate`: the mapper prints `TYPE:ID`, a tab and a value."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import islice, pairwise
from operator import add
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from rayreduce.errors import RayReduceError, brief
from rayreduce.formats.printing import or_empty, print_column
from rayreduce.formats.sequence_file.writables import java_float
from rayreduce.records.batch import Batch
from rayreduce.spec.roles import Transform

_LONG = re.compile(rb"[+-]?0*[0-9]{1,19}")
_DOUBLE = re.compile(
    rb"\s*([+-]?(?:NaN|Infinity|(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?))[dDfF]?\s*"
)
_ROWS = 16_384  # records in each output batch


def _long(text: bytes) -> int:
    if not _LONG.fullmatch(text) or not -(2**63) <= (number := int(text)) < 2**63:
        raise ValueError(f"{brief(text)} is not a whole number of 64 bits")
    return number


def _longs(values: pa.Array) -> list[int]:
    if len(values) > 32 and pc.all(pc.ascii_is_decimal(values.view(pa.large_string()))).as_py():
        try:
            return values.view(pa.large_string()).cast(pa.int64()).to_pylist()  # type: ignore[no-any-return]
        except pa.ArrowInvalid:
            pass
    return [
        int(text) if text.isdigit() and len(text) < 19 else _long(text)
        for text in values.to_pylist()
    ]


def _doubles(values: pa.Array) -> list[float]:
    numbers = []
    for text in values.to_pylist():
        if not (match := _DOUBLE.fullmatch(text)):
            raise ValueError(f"{brief(text)} is not a number")
        numbers.append(float(match[1]))
    return numbers


def _counted(values: pa.Array) -> list[tuple[bytes, int]]:
    pieces = (text.rpartition(b"\t") for text in values.to_pylist())
    return [(value, _long(last)) if tab else (last, 1) for value, tab, last in pieces]


def _tally(counts: Counter[bytes], values: list[tuple[bytes, int]]) -> Counter[bytes]:
    for value, count in values:
        counts[value] += count
    return counts


def _histogram(counts: Counter[bytes]) -> bytes:
    ordered = sorted(counts.values())
    size, mean = len(ordered), sum(ordered) / len(ordered)
    variance = reduce(add, [(count - mean) * (count - mean) for count in ordered]) / size
    spread = java_float(mean), java_float(math.sqrt(variance))
    return b"%d\t%d\t%d\t%d\t%b\t%b" % (size, ordered[0], ordered[size // 2], ordered[-1], *spread)


def _utf16(text: bytes) -> bytes:
    """Java compares strings by their UTF-16."""
    return text.decode(errors="replace").encode("utf-16-be")


def _print_long(number: int) -> bytes:
    return b"%d" % ((number + 2**63) % 2**64 - 2**63)


class _Aggregator(NamedTuple):
    parse: Callable[[pa.Array], list[Any]]
    fold: Callable[[Any, list[Any]], Any]
    """Adds values to a state, which starts as None."""
    report: Callable[[Any], bytes]
    partial: Callable[[Any], list[bytes]] | None = None
    """The values that a combiner passes on. By default it passes on the report."""


def _best(choose: Callable[..., Any], **options: Any) -> Callable[[Any, list[Any]], Any]:
    return lambda best, values: choose(values if best is None else [best, *values], **options)


def _unite(seen: set[bytes] | None, values: list[bytes]) -> set[bytes]:
    seen = seen or set()
    seen.update(values)
    return seen


def _texts(values: pa.Array) -> list[bytes]:
    return values.to_pylist()  # type: ignore[no-any-return]


_AGGREGATORS = {
    "LongValueSum": _Aggregator(_longs, lambda total, new: sum(new, total or 0), _print_long),
    "LongValueMax": _Aggregator(_longs, _best(max), _print_long),
    "LongValueMin": _Aggregator(_longs, _best(min), _print_long),
    # Not sum(), which compensates for rounding from Python 3.12 on.
    "DoubleValueSum": _Aggregator(
        _doubles, lambda total, new: reduce(add, new, total or 0.0), java_float
    ),
    "StringValueMax": _Aggregator(_texts, _best(max, key=_utf16), bytes),
    "StringValueMin": _Aggregator(_texts, _best(min, key=_utf16), bytes),
    "UniqValueCount": _Aggregator(_texts, _unite, lambda seen: b"%d" % len(seen), sorted),
    "ValueHistogram": _Aggregator(
        _counted,
        lambda counts, new: _tally(counts or Counter(), new),
        _histogram,
        lambda counts: [b"%b\t%d" % each for each in counts.items()],
    ),
}
_BY_PREFIX = {name.lower().encode(): each for name, each in _AGGREGATORS.items()}


@dataclass
class Aggregate(Transform):
    """The reducer or, if not `final`, its combiner."""

    final: bool

    def transform(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        records = self._records(batches)
        while chunk := list(islice(records, _ROWS)):
            yield Batch.of(*map(list, zip(*chunk, strict=True)))

    def _records(self, batches: Iterator[Batch]) -> Iterator[tuple[bytes, bytes]]:
        current, state = b"", None
        for key, aggregator, values in (
            group for batch in batches for group in _parsed_groups(batch)
        ):
            if key != current and state is not None:
                yield from self._finish(current, state)
                state = None
            current, state = key, aggregator.fold(state, values)
        if state is not None:
            yield from self._finish(current, state)

    def _finish(self, key: bytes, state: Any) -> list[tuple[bytes, bytes]]:
        kind, _, name = key.partition(b":")
        aggregator = _BY_PREFIX[kind.lower()]
        if self.final:
            return [(name, aggregator.report(state))]
        if aggregator.partial:
            return [(key, value) for value in aggregator.partial(state)]
        return [(key, aggregator.report(state))]


def _parsed_groups(batch: Batch) -> Iterator[tuple[bytes, _Aggregator, list[Any]]]:
    """Each key of a batch, with its parsed values. Values of one type are parsed together."""
    if not len(batch):
        return
    keys, values = (or_empty(print_column(side)) for side in (batch.keys, batch.values))
    runs = pc.run_end_encode(keys)
    names, bounds = runs.values.to_pylist(), [0, *runs.run_ends.to_pylist()]
    aggregators = [_aggregator(name) for name in names]
    changes = [at for at in range(1, len(names)) if aggregators[at] is not aggregators[at - 1]]
    for first, last in pairwise([0, *changes, len(names)]):
        aggregator, base = aggregators[first], bounds[first]
        try:
            parsed = aggregator.parse(values[base : bounds[last]])
        except ValueError as error:
            kind = names[first].partition(b":")[0].decode()
            raise RayReduceError(
                f"aggregate cannot take a value of {kind}: {error}. Correct what the mapper prints."
            ) from None
        for at in range(first, last):
            yield names[at], aggregator, parsed[bounds[at] - base : bounds[at + 1] - base]


def _aggregator(key: bytes) -> _Aggregator:
    kind, colon, _ = key.partition(b":")
    if not colon or (aggregator := _BY_PREFIX.get(kind.lower())) is None:
        raise RayReduceError(
            f"aggregate cannot take the key {brief(key)}. The mapper must print TYPE:ID, a tab and "
            f"a value, where TYPE is one of {', '.join(_AGGREGATORS)}."
        )
    return aggregator
