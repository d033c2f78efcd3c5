"""Numbers the distinct keys of a column without ordering them: all that combining needs."""

import math
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreduce.records import key_table
from rayreduce.records.arrays import take, to_numpy
from rayreduce.records.columns import byte_ranges, is_bytes
from rayreduce.records.sorting import WORD_BYTES, shared_prefix, sort
from rayreduce.records.words import Rows, blocks

_SAMPLE = 1 << 13
_STRETCH = 512  # neighbouring rows of the sample, which show repeats in sorted input too
_SHORT = 20  # bytes
_FEW = 30_000  # distinct keys: Arrow's table of them stays in the cache
_MANY = 500_000  # distinct keys: no table of them does


class Numbering(NamedTuple):
    numbers: Rows
    """For each row, the number of its key."""
    examples: Rows
    """For each number, a row whose key is the one that the group goes by."""


def number_keys(keys: pa.Array) -> Numbering:
    if keys.null_count or not (is_bytes(keys.type) or keys.type == pa.int64()):
        return _number_by_sorting(keys)  # 1 equals 1.0, and of such keys the first must stand
    if keys.type == pa.int64() or len(keys) < 4 * _SAMPLE:
        return _number_by_arrow(keys)
    return _number_bytes(keys)


def _number_bytes(keys: pa.Array) -> Numbering:
    """Hashing slows as distinct keys outgrow the cache, and the other ways as keys get longer."""
    starts = np.linspace(0, len(keys) - _STRETCH, _SAMPLE // _STRETCH, dtype=np.int64)
    rows = np.add.outer(starts, np.arange(_STRETCH)).ravel()
    offsets, _ = byte_ranges(keys)
    length = math.ceil(np.quantile(offsets[rows + 1] - offsets[rows], 0.9))
    if length > key_table.LONGEST:
        return _number_by_arrow(keys)
    sample = take(keys, rows).view(pa.large_binary())
    repeats = _SAMPLE - len(sample.unique())
    distinct = _SAMPLE**2 // (2 * repeats + 1)  # if all keys are as likely as each other
    if distinct > _MANY and _sorts_in_one_pass(sample, length):
        return _number_by_sorting(keys)
    if distinct < _FEW and length > _SHORT:
        return _number_by_arrow(keys)
    numbers, examples = key_table.number(keys, length, distinct)
    if len(left := np.flatnonzero(numbers < 0)):
        rest = (number_keys if 2 * len(left) < len(keys) else _number_by_arrow)(take(keys, left))
        numbers[left] = rest.numbers + len(examples)
        examples = np.append(examples, left[rest.examples])
    return Numbering(numbers, examples)


def _sorts_in_one_pass(sample: pa.Array, length: int) -> bool:
    """Whether the first bytes that vary are all that a key has, or else tell the rows apart."""
    read = shared_prefix(sample) + WORD_BYTES
    return length <= read or len(pc.binary_slice(sample, 0, read).unique()) == len(sample)


def _number_by_sorting(keys: pa.Array) -> Numbering:
    ordering = sort(keys)
    return Numbering(ordering.ranks(), ordering.rows[ordering.firsts])


def _number_by_arrow(keys: pa.Array) -> Numbering:
    encoded = keys.dictionary_encode()
    numbers = to_numpy(encoded.indices, np.int32).astype(np.int64)
    examples = np.empty(len(encoded.dictionary), np.int64)
    for block in blocks(len(keys)):
        examples[numbers[block]] = np.arange(block.start, block.stop)
    return Numbering(numbers, examples)
