"""A stable sort of key columns, most significant word first.

NumPy sorts 64-bit integers many times faster than anything compares strings. So each pass packs
the next bits of every key above its row number and sorts those. Only rows that still tie go on to
the next pass.
"""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreduce.records.arrays import bytes_column, from_numpy, is_valid, take, to_numpy, zero_filled
from rayreduce.records.columns import PICKLED, byte_ranges, is_bytes, is_mixture, to_python
from rayreduce.records.keys import encode, family, key_at
from rayreduce.records.mixtures import concat, pickled
from rayreduce.records.words import Rows, Words, blocks, numbers, read_words

WORD_BYTES = 7  # a word's last byte holds how many bytes were left, so that "a" < "a\0"
_MANY_TIES = 1 << 12  # with fewer, the search for copies costs more than it saves
_SAMPLE = 64
_TABLE_SIZE = 1 << 12
_MAX_WORDS = 6  # keys that still tie after this many are mostly repeats, which hashing finds faster


class Ordering:
    """The order of some rows under the columns given to `refine` so far."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._rows: Rows | None = None
        self.firsts = np.zeros(count, np.bool_)
        """For each place in the order, whether its row differs from the one before."""
        self.firsts[:1] = True

    @property
    def rows(self) -> Rows:
        """For each place in the order, the row that belongs there."""
        if self._rows is None:
            self._rows = np.arange(self._count)
        return self._rows

    def ranks(self) -> Rows:
        """For each row, how many distinct keys come before its own."""
        ranks = np.empty(self._count, np.int64)
        ranks[self.rows] = np.cumsum(self.firsts) - 1
        return ranks

    def refine(self, keys: pa.Array) -> "Ordering":
        """Order the rows that tie by one more column."""
        kind = keys.type
        if keys.null_count == len(keys) or self.firsts.all():
            return self
        if keys.null_count:
            self.refine(keys.is_valid())
        if is_mixture(kind):
            self._refine_mixture(keys)
        elif kind == PICKLED:
            blobs = keys.flatten()[0].dictionary_encode(null_encoding="encode")
            objects = to_python(pa.StructArray.from_arrays([blobs.dictionary], type=PICKLED))
            codes = bytes_column(list(map(encode, objects)))
            self.refine(from_numpy(sort(codes).ranks()).take(blobs.indices))
        elif pa.types.is_struct(kind):
            for field in keys.flatten():
                self.refine(field)
        elif is_bytes(kind):
            self._refine_bytes(zero_filled(keys.view(pa.large_binary())))
        else:
            ties = self._ties()
            self._split(ties, _number_words(keys)[self._rows_of(ties)])
        return self

    def _refine_mixture(self, keys: pa.Array) -> None:
        members = [member for member in keys.flatten() if member.null_count < len(member)]
        by_family = {family(key_at(member.drop_null(), 0)): member for member in members}
        if len(by_family) < len(members) or any(member.type == PICKLED for member in members):
            self.refine(pickled(keys))  # ints and floats, say, which interleave
            return
        self.refine(from_numpy(np.sum([is_valid(m) * rank for rank, m in by_family.items()], 0)))
        for member in members:
            self.refine(member)

    def _refine_bytes(self, keys: pa.Array) -> None:
        offsets, data = byte_ranges(keys)
        lengths = np.diff(offsets)
        ties, depth = self._ties(), shared_prefix(keys)
        for _ in range(_MAX_WORDS):
            rows = self._rows_of(ties)
            self._split(ties, _byte_words(data, offsets[:-1][rows], lengths[rows], depth))
            depth += WORD_BYTES
            if lengths.max() <= depth:
                return
            ties = self._ties(ties)
            ties = ties.only(lengths[self.rows[ties.starts]] > depth)
            if ties.total >= _MANY_TIES and lengths.max() > depth + WORD_BYTES:
                ties = self._without_copies(keys, ties)
            if not ties:
                return
        distinct = take(keys, self.rows[ties.places]).dictionary_encode()
        self._split(ties, to_numpy(pc.rank(distinct.dictionary).take(distinct.indices), np.uint64))

    def _without_copies(self, keys: pa.Array, ties: "_Ties") -> "_Ties":
        """Drop the runs that only repeat one key, if a sample says that most do.

        To read a whole key once costs about as much as to read one word of it in a pass.
        """
        sample = np.linspace(0, ties.total - 1, _SAMPLE, dtype=np.int64)
        runs = np.searchsorted(ties.heads, sample, side="right") - 1
        starts, sizes = ties.starts[runs], ties.sizes[runs]
        ends = zip(self.rows[starts].tolist(), self.rows[starts + sizes - 1].tolist(), strict=True)
        if 2 * sum(keys[first].equals(keys[last]) for first, last in ends) < _SAMPLE:
            return ties
        rows, changes = self.rows[ties.places], np.zeros(ties.total, np.bool_)
        for block in blocks(ties.total - 1):
            some = take(keys, rows[block.start : block.stop + 1])
            differs = pc.not_equal(some[1:], some[:-1])
            changes[1:][block] = to_numpy(differs.cast(pa.uint8()), np.bool_)
        changes[ties.heads] = False
        return ties.only(np.logical_or.reduceat(changes, ties.heads))

    def _ties(self, within: "_Ties | None" = None) -> "_Ties":
        if within is None or within.total == self._count:
            starts = np.flatnonzero(self.firsts)
            sizes = np.diff(starts, append=self._count)
        else:
            marks = np.flatnonzero(self.firsts[within.places])
            starts, sizes = within.places[marks], np.diff(marks, append=within.total)
        return _Ties(starts, sizes).only(sizes > 1)

    def _rows_of(self, ties: "_Ties") -> Rows | slice:
        return slice(None) if self._rows is None else self._rows[ties.places]

    def _split(self, ties: "_Ties", words: Words) -> None:
        """Order each run of `ties` by `words`, which has one word for each of their places."""
        if self._rows is None:
            self._rows, differs, settled = _sort_words(words, ties)
            self.firsts[1:] = differs
            if settled:
                return
            ties = self._ties()
            words = words[self._rows_of(ties)]
        while ties:
            uneven = np.minimum.reduceat(words, ties.heads) < np.maximum.reduceat(words, ties.heads)
            if not uneven.all():
                ties, words = ties.only(uneven), words[np.repeat(uneven, ties.sizes)]
                if not ties:
                    return
            order, differs, settled = _sort_words(words, ties)
            self._rows[ties.places] = self._rows[ties.places][order]
            self.firsts[ties.places[1:]] = differs
            if settled:
                return
            alone = np.append(differs, True) & np.append(True, differs)
            ties, words = self._ties(ties), words[order[~alone]]


class _Ties:
    """Runs of places in an order, within each of which the rows are alike so far."""

    def __init__(self, starts: Rows, sizes: Rows) -> None:
        self.starts, self.sizes = starts, sizes
        self.total = int(sizes.sum())
        self.heads = np.cumsum(sizes) - sizes
        """Where each run begins among `places`."""
        self._places: Rows | None = None

    def __len__(self) -> int:
        return len(self.starts)

    def only(self, chosen: np.ndarray) -> "_Ties":
        return _Ties(self.starts[chosen], self.sizes[chosen])

    @property
    def places(self) -> Rows:
        if self._places is None:
            self._places = np.repeat(self.starts - self.heads, self.sizes)
            self._places += np.arange(self.total)
        return self._places


def sort(keys: pa.Array) -> Ordering:
    return Ordering(len(keys)).refine(keys)


def search(bounds: pa.Array, keys: pa.Array) -> Rows:
    """For each key, how many of the sorted `bounds` are less than it or equal to it."""
    if keys.type != bounds.type or not is_bytes(keys.type) or keys.null_count + bounds.null_count:
        return _search_by_sorting(bounds, keys)
    bound_words, words = _first_words(bounds), _first_words(keys)
    places = _search_words(bound_words, words)
    if len(unsure := np.flatnonzero(bound_words[places - 1] == words)):
        places[unsure] = _search_by_sorting(bounds, take(keys, unsure))
    return places


def _search_words(bounds: Words, words: Words) -> Rows:
    """A binary search mispredicts half of its branches. So a table, by the first bits in which the
    bounds differ, answers for every word that does not share those bits with a bound."""
    if len(words) < 16 * _TABLE_SIZE or len(bounds) < 2:
        return np.searchsorted(bounds, words, side="right")
    least, most = bounds[0], bounds[-1]
    shift = np.uint64((int(most - least) // _TABLE_SIZE).bit_length())
    taken = ((bounds - least) >> shift).astype(np.int64)
    table = np.searchsorted(taken, np.arange(_TABLE_SIZE))
    table[taken] = -1
    places = np.empty(len(words), np.int64)
    for block in blocks(len(words)):
        found = table[((np.clip(words[block], least, most) - least) >> shift).view(np.int64)]
        unsure = np.flatnonzero(found < 0)
        found[unsure] = np.searchsorted(bounds, words[block][unsure], side="right")
        places[block] = found
    return places


def _search_by_sorting(bounds: pa.Array, keys: pa.Array) -> Rows:
    rows = sort(concat([bounds, keys])).rows
    places = np.empty(len(rows), np.int64)
    places[rows] = np.cumsum(rows < len(bounds))
    return places[len(bounds) :]


def _first_words(keys: pa.Array) -> Words:
    offsets, data = byte_ranges(keys)
    return _byte_words(data, offsets[:-1], np.diff(offsets), depth=0)


def _sort_words(words: Words, ties: _Ties) -> tuple[Rows, np.ndarray, bool]:
    """Sort each run by as many bits of its words as fit between its number and the row's.

    Returns the order, whether each word after the first differs from its predecessor in those
    bits, and whether those were all the bits that matter.
    """
    count, several = len(words), len(ties) > 1
    row_bits, run_bits = int(ties.sizes.max() - 1).bit_length(), (len(ties) - 1).bit_length()
    if several:
        heads = np.repeat(ties.heads, ties.sizes)
        runs = np.repeat(np.arange(len(ties), dtype=np.uint64) << (64 - run_bits), ties.sizes)
    varying = 0
    for block in blocks(count):
        varying |= int(np.bitwise_or.reduce(words[block] ^ words[heads[block] if several else 0]))
    moves, settled = _squeeze(varying, 64 - run_bits, row_bits)

    packed = np.arange(count, dtype=np.uint64)
    for block in blocks(count):
        into = packed[block]
        if several:
            into -= heads[block].view(np.uint64)
            into |= runs[block]
        for mask, shift in moves:
            bits = words[block] & mask
            into |= bits << shift if shift >= 0 else bits >> -shift
    packed.sort()

    row_mask = (1 << row_bits) - 1
    differs = np.empty(count - 1, np.bool_)
    for block in blocks(count - 1):
        differs[block] = (packed[1:][block] ^ packed[block]) > row_mask
    packed &= row_mask
    order = packed.view(np.int64)
    if several:
        order += heads
    return order, differs, settled


def _squeeze(varying: int, top: int, bottom: int) -> tuple[list[tuple[int, int]], bool]:
    """Masks and shifts that move the `varying` bits together, from below `top` down to `bottom`.

    Digits and letters vary in about half of their bits, so this fits twice as many in a pass.
    Also returns whether all of them fitted.
    """
    roomy = varying.bit_length() <= top - bottom
    pattern = "1.*" if roomy else "1+"
    moves = []
    for run in re.finditer(pattern, f"{varying:064b}"):
        high, width = 64 - run.start(), min(len(run[0]), top - bottom)
        if width:
            moves.append((((1 << width) - 1) << (high - width), top - high))
        if width < len(run[0]):
            return moves, False
        top -= width
    return moves, True


def _number_words(keys: pa.Array) -> Words:
    values = numbers(keys)
    bits = values.view(np.int64)
    if values.dtype == np.float64:  # negative floats order backwards as integers
        bits = bits ^ ((bits >> 63) & np.iinfo(np.int64).max)
    words: Words = (bits - bits.min()).view(np.uint64)
    return words


def _byte_words(data: np.ndarray, starts: Rows, lengths: Rows, depth: int) -> Words:
    words = np.empty(len(starts), np.uint64)
    for block in blocks(len(words)):
        left = np.minimum(lengths[block] - depth, WORD_BYTES + 1)
        text = read_words(data, starts[block] + depth, np.minimum(left, WORD_BYTES))
        np.bitwise_or(text, left.view(np.uint64), out=words[block])
    return words


def shared_prefix(keys: pa.Array) -> int:
    """How many leading bytes all of `keys` share, as URLs and ids do."""

    def shared(some: pa.Array) -> int:
        least, most = (np.frombuffer(v, np.uint8) for v in pc.min_max(some).as_py().values())
        same = least[: len(most)] == most[: len(least)]
        return len(same) if same.all() else int(same.argmin())

    return shared(keys[:64]) and shared(keys)
