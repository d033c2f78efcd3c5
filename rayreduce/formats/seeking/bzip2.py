"""Copying a bzip2 file, of one stream or many, into zstd frames. Damage raises ValueError.

    stream = "BZh" level block* end padding
    block  = mark:48 crc:32 data          numbers are bits, and a block starts at any bit
    end    = mark:48 crc:32               combined from those of the blocks

Blocks are independent, so each is decompressed as a stream of its own, on one of several threads.
If a block's data holds a mark by chance, the block seems to be damaged, and the file is left whole.
"""

import os
import re
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from rayreduce.formats.compression import Members
from rayreduce.formats.hadoop_codecs import zstd_compressor
from rayreduce.formats.seeking.points import SeekPoint
from rayreduce.formats.streams import task_memory, tick
from rayreduce.fs.threads import concurrently
from rayreduce.sizes import KiB, MiB

_BLOCK, _END = 0x314159265359, 0x177245385090
_MARK_BITS, _CRC_BITS = 48, 32
_HEADER, _HEADER_BITS = re.compile(rb"BZh[1-9]"), 32
_READ = 64 * KiB
_LONGEST_BLOCK = 4 * MiB  # stored: 900,000 symbols of up to 20 bits, and the tables
_THREAD_MEMORY = 16 * MiB


class _Marked(NamedTuple):
    """The bits from one mark to the next, or to the end of the file."""

    start: int
    width: int
    value: int
    is_last: bool

    def field(self, start: int, width: int) -> int:
        if start + width > self.width:
            raise ValueError("the stream ends early")
        return self.value >> (self.width - start - width) & ((1 << width) - 1)

    @property
    def is_block(self) -> bool:
        return self.field(0, _MARK_BITS) == _BLOCK

    @property
    def crc(self) -> int:
        return self.field(_MARK_BITS, _CRC_BITS)


class _Frame(NamedTuple):
    """A block's content, compressed with zstd."""

    place: int
    """The byte of the bzip2 file in which the block starts."""
    content_size: int
    data: bytes


def copy_as_zstd(file: BinaryIO, copy: BinaryIO, places: range) -> Iterator[SeekPoint]:
    """Yields points of the copy: its start, the first block after each place, and its end."""
    if not _HEADER.fullmatch(file.read(_HEADER_BITS // 8)):
        raise ValueError("the header is wrong")
    threads = min(os.cpu_count() or 1, task_memory() // _THREAD_MEMORY)
    blocks = _checked_blocks(_marked(file, _HEADER_BITS))
    copied = offset = next_place = 0
    for frame in concurrently(_as_frame, blocks, threads):
        if next_place <= frame.place and next_place < places.stop:
            yield SeekPoint(8 * copied, offset)
            next_place = (frame.place // places.step + 1) * places.step
        copy.write(frame.data)
        copied += len(frame.data)
        offset += frame.content_size
        tick()
    yield SeekPoint(8 * copied, offset)


def _as_frame(block: _Marked) -> _Frame:
    members, compressor = Members("bzip2"), zstd_compressor()
    size, pieces = 0, []
    for chunk in members.feed(_as_stream(block)):
        size += len(chunk)
        pieces.append(compressor.compress(chunk))
    members.finish()
    return _Frame(block.start // 8, size, b"".join([*pieces, compressor.flush()]))


def _as_stream(block: _Marked) -> bytes:
    value = (block.value << _MARK_BITS | _END) << _CRC_BITS | block.crc
    width = block.width + _MARK_BITS + _CRC_BITS
    padding = -width % 8
    return b"BZh9" + (value << padding).to_bytes((width + padding) // 8)


def _checked_blocks(all_marked: Iterator[_Marked]) -> Iterator[_Marked]:
    """The blocks. It checks what lies between them, so that no lost block goes unseen."""
    crc = 0
    for marked in all_marked:
        if marked.is_block:
            if marked.is_last:
                raise ValueError("the stream ends early")
            crc = (crc << 1 & 0xFFFFFFFF | crc >> 31) ^ marked.crc
            yield marked
            continue
        if marked.crc != crc:
            raise ValueError("the checksum is wrong")
        crc, size = 0, (marked.width - _MARK_BITS - _CRC_BITS) // 8
        after = marked.field(marked.width - 8 * size, 8 * size).to_bytes(size).lstrip(b"\0")
        if not (after == b"" if marked.is_last else _HEADER.fullmatch(after)):
            raise ValueError("something else follows a stream")


def _marked(file: BinaryIO, start: int) -> Iterator[_Marked]:
    """The file from the mark at the bit `start`, cut at each mark."""
    base = 8 * file.seek(start // 8)  # the bit at which `data` starts
    data = file.read(_READ)
    if start - base not in _marks(data[:7], 0):
        raise ValueError("a block is missing")

    def up_to(stop: int, is_last: bool) -> _Marked:
        value = int.from_bytes(data[(start - base) // 8 : (stop - base + 7) // 8]) >> (-stop % 8)
        return _Marked(start, stop - start, value & ((1 << (stop - start)) - 1), is_last)

    searched = 0
    while True:
        for mark in _marks(data, searched):
            if base + mark > start:
                yield up_to(base + mark, is_last=False)
                start = base + mark
        data, base = data[(start - base) // 8 :], start // 8 * 8
        if len(data) > _LONGEST_BLOCK:
            raise ValueError("a block has no end")
        if not (more := file.read(_READ)):
            yield up_to(base + 8 * len(data), is_last=True)
            return
        data, searched = data + more, max(len(data) - _MARK_BITS // 8, 0)


def _marks(data: bytes, start: int) -> list[int]:
    """The bits at which whole marks start, from the byte `start` on."""
    found = []
    for mark in (_BLOCK, _END):
        for skipped in range(8):
            # A mark touches up to seven bytes, and fills the five in the middle.
            middle = (mark << (8 - skipped)).to_bytes(7)[1:6]
            at = start
            while (at := data.find(middle, at + 1)) > 0:
                around = int.from_bytes(data[at - 1 : at + 6].ljust(7, b"\0"))
                bit = 8 * (at - 1) + skipped
                is_whole = bit + _MARK_BITS <= 8 * len(data)
                if is_whole and around >> (8 - skipped) & ((1 << _MARK_BITS) - 1) == mark:
                    found.append(bit)
    return sorted(found)
