"""Numbers the distinct keys of a column without ordering them: all that combining needs."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rayreduce.records.arrays import take, to_numpy
from rayreduce.records.columns import byte_ranges, is_bytes
from rayreduce.records.sorting import sort
from rayreduce.records.words import ODD, Rows, Words, blocks

_SHORT = 12  # bytes: such a key, its length and its number fit in two words
_LENGTH_BITS = 4  # of the 32 that a view has for it. The table keeps a number in the others.
_BESIDE_NUMBER = 0xFFFFFFFF_0000000F
_LONGEST_SORTED = 16  # bytes
_SAMPLE = 1 << 14
_MAX_SLOT_BITS = 18  # a larger table misses the cache more than it saves in collisions


class Numbering(NamedTuple):
    numbers: Rows
    """For each row, the number of its key."""
    examples: Rows
    """For each number, a row whose key is the one that the group goes by."""


def number_keys(keys: pa.Array) -> Numbering:
    if keys.null_count or not (is_bytes(keys.type) or keys.type == pa.int64()):
        return _number_by_sorting(keys)  # 1 equals 1.0, and of such keys the first must stand
    if keys.type == pa.int64():
        return _number_by_arrow(keys)
    if _mean_length(keys) > _SHORT:
        return _number_other_keys(keys)
    numbers, examples = _number_short_keys(keys)
    if len(left := np.flatnonzero(numbers < 0)):
        rest = (number_keys if 4 * len(left) < len(keys) else _number_other_keys)(take(keys, left))
        numbers[left] = rest.numbers + len(examples)
        examples = np.append(examples, left[rest.examples])
    return Numbering(numbers, examples)


def _mean_length(keys: pa.Array) -> float:
    return int(keys.nbytes) / max(len(keys), 1) - 8


def _number_other_keys(keys: pa.Array) -> Numbering:
    """Hashing slows as distinct keys outgrow the cache, and sorting as they get longer."""
    is_varied = len(keys) > 4 * _SAMPLE and len(keys[:_SAMPLE].unique()) > 0.9 * _SAMPLE
    sorts = is_varied and _mean_length(keys) <= _LONGEST_SORTED
    return _number_by_sorting(keys) if sorts else _number_by_arrow(keys)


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


def _number_short_keys(keys: pa.Array) -> Numbering:
    """A hash table that holds the keys themselves, and so costs one cache miss to Arrow's three.

    The first key to come to a slot keeps it. Long keys, and those that find their slot taken, get
    the number -1.
    """
    bits = min(len(keys).bit_length(), _MAX_SLOT_BITS)
    table = np.zeros((1 << bits, 2), np.uint64)
    numbers, examples, count = np.empty(len(keys), np.int64), [], 0
    for block in blocks(len(keys)):
        head, tail = _as_two_words(keys, block)
        head = head + 1  # never zero, as an empty slot is
        is_short = head.astype(np.uint32) <= _SHORT + 1
        mixed = head * ODD ^ tail
        slots = ((mixed ^ mixed >> 32) * ODD >> 64 - bits).view(np.int64)

        entries = table.take(slots, axis=0)
        if len(new := np.flatnonzero((entries[:, 0] == 0) & is_short)):
            claimed = slots[new]
            table[claimed, 1] = new  # of the rows that want one slot, some one is left standing
            winners = new[table[claimed, 1].view(np.int64) == new]
            fresh = np.arange(count, count := count + len(winners), dtype=np.uint64)
            table[slots[winners], 0] = head[winners] | fresh << _LENGTH_BITS
            table[slots[winners], 1] = tail[winners]
            examples.append(block.start + winners)
            entries[new] = table.take(claimed, axis=0)

        found = entries[:, 0] ^ head
        is_same = (found & _BESIDE_NUMBER == 0) & (entries[:, 1] == tail) & is_short
        numbers[block] = np.where(is_same, (found >> _LENGTH_BITS).view(np.int64), -1)
    return Numbering(numbers, np.concatenate([np.empty(0, np.int64), *examples]))


def _as_two_words(keys: pa.Array, block: slice) -> Words:
    """Arrow's view of each key: a length of 32 bits and, if the key is short, its bytes."""
    offsets, data = byte_ranges(keys[block])  # to cast a slice costs as much as all before it
    buffers = [
        None,
        pa.py_buffer(offsets - offsets[0]),
        pa.py_buffer(data[offsets[0] : offsets[-1]]),
    ]
    views = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers).cast("binary_view")
    return np.frombuffer(views.buffers()[1], np.uint64, 2 * len(views)).reshape(-1, 2).T
