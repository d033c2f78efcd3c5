"""Seek points in a gzip file, of one member or many. Damage raises ValueError."""

from collections.abc import Iterator
from typing import BinaryIO

from rayreduce.formats.compression import Members
from rayreduce.formats.gzip_member import MAGIC, GzipMember
from rayreduce.formats.seeking.deflate import (
    TRIAL,
    WINDOW,
    likely_blocks,
    trial_content,
    without_first_bits,
)
from rayreduce.formats.seeking.points import Section, SeekPoint
from rayreduce.formats.streams import BUFFER, tick
from rayreduce.formats.unpacked import Chunks
from rayreduce.sizes import KiB

_SEARCH_STEP, _LONGEST_SEARCH = 8 * KiB, 512 * KiB  # a block is usually under 100 KiB
_LEAST_PROOF = 64  # bytes of content that a trial must get right
# An inflater that has so many bytes of a block's header has given all the content before the
# block, and none of the block's own.
_INTO_HEADER = 8


def seek_points(file: BinaryIO, size: int, places: range) -> Iterator[SeekPoint]:
    """The start of the file, a block soon after each of some stored bytes, and the end."""
    if file.read(len(MAGIC)) != MAGIC:
        raise ValueError("the header is wrong")
    yield SeekPoint(0, 0)
    scan = _Scan(file)
    for place in places:
        if place < scan.position:
            continue
        scan.advance(place)
        if point := scan.next_point(min(place + _LONGEST_SEARCH, size)):
            yield point
        elif place == places[0]:  # rather than decompress it all for nothing
            raise ValueError("its blocks cannot be found")
    scan.advance(size)
    scan.members.finish()
    yield SeekPoint(8 * size, scan.offset)


def content(file: BinaryIO, section: Section) -> Chunks:
    """From a section's first point to the end of the file. It is checked at the last point."""
    first, last = section.first, section.last
    member = None
    if first.bit:
        member = GzipMember.resumed(first.window, first.member_crc, first.member_size)
    members = Members("gzip", member)
    file.seek(first.bit // 8)
    yield from members.feed(without_first_bits(file.read(1), first.bit % 8))
    yield from _content_up_to(last.bit // 8 + _INTO_HEADER, file, members)
    if members.current and _checksum(members) != (last.member_crc, last.member_size):
        raise ValueError("the checksum is wrong")
    while data := file.read(BUFFER):
        yield from members.feed(data)
    members.finish()


def _content_up_to(stop: int, file: BinaryIO, members: Members) -> Chunks:
    while file.tell() < stop and (data := file.read(min(BUFFER, stop - file.tell()))):
        yield from members.feed(data)


def _checksum(members: Members) -> tuple[int, int] | None:
    member = members.current
    return (member.crc, member.size) if isinstance(member, GzipMember) else None


class _Scan:
    """Decompresses a file from its start, and so knows the true content at each place."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._window = file, b""
        self.members = Members("gzip")
        self.position = self.offset = 0
        """How far it has come in the stored file, and in the content."""

    def advance(self, position: int) -> bytes:
        """Go on to a stored byte. Returns the first of the content on the way, a window at most."""
        first = b""
        self._file.seek(self.position)
        for chunk in _content_up_to(position, self._file, self.members):
            first += chunk[: WINDOW - len(first)]
            self._window = (self._window + chunk[-WINDOW:])[-WINDOW:]
            self.offset += len(chunk)
            tick()
        self.position = self._file.tell()
        return first

    def next_point(self, stop: int) -> SeekPoint | None:
        """The first likely block, before the byte `stop`, that gives the true content."""
        for start in range(self.position, stop, _SEARCH_STEP):
            data = self._read(start, _SEARCH_STEP + TRIAL)
            for bit in likely_blocks(data, _SEARCH_STEP):
                if point := self._point_at(8 * start + bit):
                    return point
        return None

    def _point_at(self, bit: int) -> SeekPoint | None:
        start = bit // 8
        if start < self.position:
            return None
        self.advance(start + _INTO_HEADER)
        if (checksum := _checksum(self.members)) is None:
            return None
        point = SeekPoint(bit, self.offset, self._window, *checksum)
        tried = trial_content(self._read(start, TRIAL), bit % 8, point.window)
        true = self.advance(start + 2 * TRIAL)
        return point if len(tried) >= _LEAST_PROOF and true.startswith(tried) else None

    def _read(self, start: int, size: int) -> bytes:
        self._file.seek(start)
        return self._file.read(size)
