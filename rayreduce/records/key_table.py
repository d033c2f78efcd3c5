"""A hash table that holds the keys themselves, and so costs one cache miss to Arrow's three.

An entry is a row of words. Its bytes are the key's length plus one, three for the key's number,
and then the key, padded with zeros. An empty slot is all zeros.
"""

import math
from functools import cache

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rayreduce.records.columns import byte_ranges
from rayreduce.records.words import ODD, Rows, Words, blocks

LONGEST = 124
"""The bytes of a key that an entry can hold."""

_HEAD = 4  # bytes before the key
_NUMBER_SHIFT = 8
_BESIDE_NUMBER = 0xFFFFFFFF_000000FF
_LEAST_BITS = 18  # a smaller table loses more in collisions than it gains in the cache
_MOST_BITS = 21


def number(keys: pa.Array, length: int, distinct: int) -> tuple[Rows, Rows]:
    """Each row's number, and a row for each number, with room for `distinct` keys of `length`.

    The first key to come to a slot keeps it. Keys that are too long, and those that find their
    slot taken, get the number -1. The table takes no more memory than `keys`.
    """
    width = math.ceil((_HEAD + length) / 8)
    room = max(keys.nbytes // (8 * width), 2)
    bits = min(max(distinct.bit_length() + 1, _LEAST_BITS), room.bit_length() - 1, _MOST_BITS)
    table = np.zeros((1 << bits, width), np.uint64)
    numbers, examples, count = np.empty(len(keys), np.int64), [], 0
    for block in blocks(len(keys)):
        wanted, fits = _entries(keys[block], width)
        slots = (_hashes(wanted) >> 64 - bits).view(np.int64)

        found = table.take(slots, axis=0)
        if len(new := np.flatnonzero((found[:, 0] == 0) & fits)):
            claimed = slots[new]
            table[claimed, 0] = new  # of the rows that want one slot, some one is left standing
            winners = new[table[claimed, 0].view(np.int64) == new]
            fresh, first = wanted.take(winners, axis=0), count
            count += len(winners)
            fresh[:, 0] |= np.arange(first, count, dtype=np.uint64) << _NUMBER_SHIFT
            _put(table, slots[winners], fresh)
            _put(found, new, table.take(claimed, axis=0))
            examples.append(block.start + winners)

        found ^= wanted  # which leaves only the number, if the key is the same
        differs = found[:, 0] & _BESIDE_NUMBER
        for words in found.T[1:]:
            differs |= words
        found_numbers = (found[:, 0] >> _NUMBER_SHIFT).view(np.int64)
        numbers[block] = np.where((differs == 0) & fits, found_numbers, -1)
    return numbers, np.concatenate([np.empty(0, np.int64), *examples])


def _entries(keys: pa.Array, width: int) -> tuple[Words, NDArray[np.bool_]]:
    """Each key's entry, without a number, and whether all of the key is in it."""
    size = 8 * width
    offsets, data = byte_ranges(keys)
    lengths, zeros = np.diff(offsets), np.zeros(size, np.uint8)
    padded = np.concatenate([zeros[:_HEAD], data[offsets[0] : offsets[-1]], zeros])
    at_every_byte = np.ndarray((len(padded) - size + 1,), f"V{size}", padded, strides=(1,))
    entries = at_every_byte[offsets[:-1] - offsets[0]].view(np.uint64).reshape(-1, width)
    entries &= _masks(size).take(lengths, axis=0, mode="clip")
    entries[:, 0] |= lengths.view(np.uint64) + 1
    return entries, lengths <= size - _HEAD


@cache
def _masks(size: int) -> Words:
    """For each length of key, the bytes that it takes in an entry of `size` bytes."""
    masks = np.zeros((size - _HEAD + 1, size), np.uint8)
    for length, mask in enumerate(masks):
        mask[_HEAD : _HEAD + length] = 0xFF
    return masks.view(np.uint64)


def _hashes(entries: Words) -> Words:
    hashes = entries[:, 0] * ODD
    for words in entries.T[1:]:
        hashes ^= words
        hashes ^= hashes >> 32
        hashes *= ODD
    return hashes


def _put(entries: Words, places: Rows, new: Words) -> None:
    """`entries[places] = new`, which NumPy does much faster if a row is one item."""
    row = f"V{entries.strides[0]}"
    entries.view(row)[:, 0][places] = new.view(row)[:, 0]
