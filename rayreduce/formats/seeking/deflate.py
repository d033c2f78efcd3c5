"""Where the blocks of a deflate stream (RFC 1951) start, which Python's inflaters do not tell.

A block may start at any bit, and nothing marks it. But most blocks begin with their own Huffman
codes, and few other strings of bits describe complete codes.
"""

import zlib

import numpy as np

from rayreduce.sizes import KiB

WINDOW = 32 * KiB
"""How far back in the content a block may refer."""
TRIAL = 2 * KiB
"""How many stored bytes are inflated to try a place."""

_OWN_CODES = 2  # a block's type
_ANY_WINDOW = bytes(WINDOW)
_SHARE_OF_CODES = np.array([0, 64, 32, 16, 8, 4, 2, 1], np.uint8)  # of 128, by a code's length

# Two blocks with no content, as fields of a value and a width in bits.
_EMPTY_BLOCK_OF_10_BITS = [(0, 1), (1, 2), (0, 7)]  # not last, fixed codes, end of block
_EMPTY_BLOCK_OF_95_BITS = [
    *[(0, 1), (_OWN_CODES, 2), (0, 5), (1, 5), (15, 4)],  # 257, 2 and 19 codes
    *[(int(place in (2, 17)), 3) for place in range(19)],  # 0 is "length 1", 1 is "many unused"
    *[(0, 1), (1, 1), (127, 7), (1, 1), (106, 7), (0, 1)],  # a literal, 255 unused, end of block
    *[(0, 1), (0, 1)],  # two distances
    (1, 1),  # end of block
]


def likely_blocks(data: bytes, size: int) -> list[int]:
    """The bits in the first `size` bytes at which a block with its own codes seems to start."""
    return [
        bit
        for bit in _plausible_headers(data, size)
        if trial_content(data[bit // 8 : bit // 8 + TRIAL], bit % 8, _ANY_WINDOW)
    ]


def _plausible_headers(data: bytes, size: int) -> list[int]:
    """A quick test of every bit: the type, the numbers of codes, and the first of three codes."""
    padded = data[: size + 16].ljust(size + 16, b"\0")
    words = np.ndarray(size + 8, "<u8", padded, strides=(1,))  # one starts at every byte
    heads = (words[:size, None].astype(np.uint32) >> np.arange(8, dtype=np.uint32)).ravel()
    kind, literals, distances = heads >> 1 & 3, heads >> 3 & 31, heads >> 8 & 31
    bits = np.flatnonzero((kind == _OWN_CODES) & (literals < 30) & (distances < 30))
    counts, starts = (heads[bits] >> 13 & 15) + 4, bits + 17
    lengths = words[starts // 8] >> (starts % 8).astype(np.uint64)
    shares = np.zeros(len(bits), np.uint16)
    for place in range(19):
        shares += _SHARE_OF_CODES[lengths >> 3 * place & 7] * (place < counts)
    found: list[int] = bits[shares == 128].tolist()
    return found


def trial_content(data: bytes, skipped: int, window: bytes) -> bytes:
    """The first content of a block that starts `skipped` bits into `data`. Empty if none does."""
    inflater = zlib.decompressobj(-zlib.MAX_WBITS, window)
    try:
        return inflater.decompress(without_first_bits(data, skipped), WINDOW)
    except zlib.error:
        return b""


def without_first_bits(data: bytes, count: int) -> bytes:
    """A stream with empty blocks in place of the first `count` bits of `data`, fewer than 8.

    Shifting the bits would not do, since a block that is not compressed is aligned to a byte.
    """
    value, width = _PADDING[count]
    value |= int.from_bytes(data[:1]) >> count << width
    return value.to_bytes(width // 8 + 1, "little") + data[1:]


def _empty_blocks(spare_bits: int) -> tuple[int, int]:
    """The value and the width of blocks that fill some bytes and `spare_bits` more."""
    fields = _EMPTY_BLOCK_OF_95_BITS.copy() if spare_bits % 2 else []
    while sum(bits for _, bits in fields) % 8 != spare_bits:
        fields += _EMPTY_BLOCK_OF_10_BITS
    value = width = 0
    for field, bits in fields:
        value |= field << width
        width += bits
    return value, width


_PADDING = [_empty_blocks(spare_bits) for spare_bits in range(8)]
