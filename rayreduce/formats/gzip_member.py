"""One member of a gzip file (RFC 1952), inflated by ISA-L.

ISA-L gets only the deflate stream, since it misreads a header that comes in two pieces.
"""

import struct

from isal import isal_zlib

from rayreduce.sizes import MiB

MAGIC = b"\x1f\x8b\x08"

_HAS_CRC, _HAS_EXTRA, _HAS_NAME, _HAS_COMMENT, _RESERVED = 2, 4, 8, 16, 0xE0
_FIXED_HEADER, _LONGEST_HEADER = 10, MiB
_TRAILER = struct.Struct("<II")


class GzipMember:
    """It has the interface of `bz2.BZ2Decompressor`, and raises ValueError on damage."""

    def __init__(self) -> None:
        self.needs_input, self.eof, self.unused_data = True, False, b""
        self.crc = self.size = 0
        """Of the content so far."""
        self._inflater: isal_zlib.Decompress | None = None
        self._header = self._trailer = b""

    @classmethod
    def resumed(cls, window: bytes, crc: int, size: int) -> "GzipMember":
        """A member that goes on from the start of a deflate block, after the content `window`."""
        member = cls()
        member._inflater = isal_zlib.decompressobj(-isal_zlib.MAX_WBITS, window)
        member.crc, member.size = crc, size
        return member

    def decompress(self, data: bytes, most: int) -> bytes:
        if self._inflater is None:
            self._header += data
            if (size := _header_size(self._header)) is None:
                if len(self._header) > _LONGEST_HEADER:
                    raise ValueError("the header has no end")
                return b""
            data, self._header = self._header[size:], b""
            self._inflater = isal_zlib.decompressobj(-isal_zlib.MAX_WBITS)
        inflater = self._inflater
        if inflater.eof:
            self._add_to_trailer(data)
            return b""
        content = inflater.decompress(inflater.unconsumed_tail + data, most)
        self.crc, self.size = isal_zlib.crc32(content, self.crc), self.size + len(content)
        self.needs_input = inflater.eof or not inflater.unconsumed_tail
        if inflater.eof:
            self._add_to_trailer(inflater.unused_data)
        return content

    def _add_to_trailer(self, data: bytes) -> None:
        self._trailer += data
        if len(self._trailer) >= _TRAILER.size:
            if _TRAILER.unpack_from(self._trailer) != (self.crc, self.size % 2**32):
                raise ValueError("the checksum is wrong")
            self.eof, self.unused_data = True, self._trailer[_TRAILER.size :]


def _header_size(data: bytes) -> int | None:
    """None if the header goes on after `data`."""
    if len(data) < _FIXED_HEADER:
        return None
    flags, size = data[len(MAGIC)], _FIXED_HEADER
    if not data.startswith(MAGIC) or flags & _RESERVED:
        raise ValueError("the header is wrong")
    if flags & _HAS_EXTRA:
        size += 2 + int.from_bytes(data[size : size + 2], "little")
    for text in (_HAS_NAME, _HAS_COMMENT):
        if flags & text:
            if (end := data.find(b"\0", size)) < 0:
                return None
            size = end + 1
    if flags & _HAS_CRC:
        stored, crc = data[size : size + 2], isal_zlib.crc32(data[:size]) & 0xFFFF
        if len(stored) == 2 and int.from_bytes(stored, "little") != crc:
            raise ValueError("the header's checksum is wrong")
        size += 2
    return size if size <= len(data) else None
