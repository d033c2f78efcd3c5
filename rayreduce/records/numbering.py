"""Numbers the distinct keys of a column without ordering them: all that combining needs."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rayreduce.records.arrays import take, to_numpy
from rayreduce.records.columns import byte_ranges, is_bytes
from rayreduce.records.sorting import sort
from rayreduce.records.words import ODD, Rows, blocks, read_words

_SHORT = 12  # bytes: such a key, its length and its number fit in two words
_NUMBER_BITS = 28
_MAX_SLOT_BITS = 18  # a larger table misses the cache more than it saves in collisions


class Numbering(NamedTuple):
    numbers: Rows
    """For each row, the number of its key."""
    examples: Rows
    """For each number, a row whose key is the one that the group goes by."""


def number_keys(keys: pa.Array) -> Numbering:
    if keys.null_count or not (is_bytes(keys.type) or keys.type == pa.int64()):
        ordering = sort(keys)  # equal keys can differ, as 1 and 1.0 do, and the first must stand
        return Numbering(ordering.ranks(), ordering.rows[ordering.firsts])
    if keys.type == pa.int64() or keys.nbytes > len(keys) * (8 + _SHORT):
        return _number_by_arrow(keys)
    numbers, examples = _number_short_keys(keys)
    if len(left := np.flatnonzero(numbers < 0)):
        rest = (number_keys if 4 * len(left) < len(keys) else _number_by_arrow)(take(keys, left))
        numbers[left] = rest.numbers + len(examples)
        examples = np.append(examples, left[rest.examples])
    return Numbering(numbers, examples)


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
    offsets, data = byte_ranges(keys)
    bits = min(len(keys).bit_length(), _MAX_SLOT_BITS)
    table = np.zeros((1 << bits, 2), np.uint64)
    number_mask = (1 << _NUMBER_BITS) - 1
    numbers, examples, count = np.empty(len(keys), np.int64), [], 0
    for block in blocks(len(keys)):
        starts = offsets[block]
        lengths = np.minimum(offsets[1:][block] - starts, _SHORT + 1)
        in_head = np.minimum(lengths, 8)
        head = read_words(data, starts, in_head)
        tail = (lengths.view(np.uint64) + 1) << _NUMBER_BITS  # never zero, as an empty slot is
        longer = np.flatnonzero(lengths > 8)
        tail[longer] |= read_words(
            data, starts[longer] + 8, np.minimum(lengths[longer], _SHORT) - 8
        )
        slots = (((head ^ (head >> 29) ^ tail * ODD) * ODD) >> (64 - bits)).view(np.int64)

        entries = table.take(slots, axis=0)
        if len(new := np.flatnonzero((entries[:, 1] == 0) & (lengths <= _SHORT))):
            claimed = slots[new]
            table[claimed, 1] = new  # of the rows that want one slot, some one is left standing
            winners = new[table[claimed, 1].view(np.int64) == new]
            table[slots[winners], 0] = head[winners]
            fresh = np.arange(count, count := count + len(winners), dtype=np.uint64)
            table[slots[winners], 1] = tail[winners] | fresh
            examples.append(block.start + winners)
            entries[new] = table.take(claimed, axis=0)

        found = entries[:, 1] ^ tail
        numbers[block] = found
        numbers[block][(entries[:, 0] != head) | (found > number_mask)] = -1
    return Numbering(numbers, np.concatenate([np.empty(0, np.int64), *examples]))
