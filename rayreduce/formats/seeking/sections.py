"""Cutting a compressed file into sections, and reading the content of one."""

import io
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cached_property
from itertools import pairwise
from typing import IO, Any, BinaryIO

from rayreduce.formats.compression import damage_reported, decompressing
from rayreduce.formats.seeking import bzip2, gzip
from rayreduce.formats.seeking.points import Section, SeekPoint
from rayreduce.formats.streams import open_raw
from rayreduce.formats.unpacked import Chunks, unpacked
from rayreduce.fs.stores import Entry
from rayreduce.sizes import KiB, MiB

LEAST_SHARE = {"gzip": 0.3, "bzip2": 0.6}
"""How much of a stage's input a file must be to be cut. No map starts until the planner has
decompressed it, which does not pay where other files keep the cores busy. bzip2 costs the most."""

_MOST_SECTIONS = 1024  # of a file, since the plan holds a window for each
_LEAD_IN_MEMORY = 2 * MiB
_USUAL_BLOCK = 256 * KiB  # stored: what a reader takes beyond the content that it needs

_SEEK_POINTS = {"gzip": gzip.seek_points, "bzip2": bzip2.seek_points}
_CONTENT: dict[str, Callable[[BinaryIO, Section], Chunks]] = {
    "gzip": gzip.content,
    "bzip2": bzip2.content,
}


def cut_sections(
    file: BinaryIO, codec: str, stored_size: int, size: int, lead_in: int
) -> Iterator[tuple[range, Section]]:
    """Sections of about `size` stored bytes, each with the range of the content that it is for.

    A range starts `lead_in` bytes after its section, so that its reader can look back.
    There are none if the file cannot be cut. If that is for damage, its one reader will say so.
    """
    size = max(size, stored_size // _MOST_SECTIONS)
    if not (places := range(size, stored_size - size // 10, size)):
        return
    try:
        *found, end = _SEEK_POINTS[codec](file, stored_size, places)
    except ValueError:
        return
    points: list[SeekPoint] = found[:1]
    for point in found[1:]:
        if points[-1].offset + lead_in < point.offset < end.offset - lead_in:
            points.append(point)
    if len(points) < 2:
        return
    overrun = 2 * lead_in * stored_size // end.offset + _USUAL_BLOCK
    bounds = [0, *(point.offset + lead_in for point in points[1:]), end.offset]
    for span, (first, last) in zip(pairwise(bounds), pairwise([*points, end]), strict=True):
        stored = range(first.bit // 8, last.bit // 8 + overrun)
        yield range(*span), Section(codec, first, last._replace(window=b""), stored)


def open_section(stored: BinaryIO, file: Entry, section: Section, start: int) -> BinaryIO:
    """All of a file's content, for a reader of the range from `start`. It closes `stored`."""
    return io.BufferedReader(_Content(stored, file, section, start))


class _Content(io.RawIOBase):
    """Any byte can be read, but three stretches are cheap.

    They are the top of the file, where a header may be; the lead-in, from the section's first
    point to `start`, in any order; and the rest, in order.
    """

    def __init__(self, stored: BinaryIO, file: Entry, section: Section, start: int) -> None:
        def chunks() -> Chunks:
            with damage_reported(file.location, section.codec):
                yield from _CONTENT[section.codec](stored, section)

        self._file, self._section, self._start, self._position = file, section, start, 0
        self._opened = ExitStack()
        self._rest = self._opened.enter_context(unpacked(chunks, stored))

    @cached_property
    def _top(self) -> BinaryIO:
        top = decompressing(open_raw(self._file), self._section.codec, self._file.location)
        return self._opened.enter_context(top)

    @cached_property
    def _lead_in(self) -> IO[bytes]:
        copy = self._opened.enter_context(tempfile.SpooledTemporaryFile(_LEAD_IN_MEMORY))  # noqa: SIM115
        self._rest.seek(0)
        size = self._start - self._section.first.offset
        for copied in range(0, size, MiB):
            copy.write(self._rest.read(min(size - copied, MiB)))
        return copy

    def readinto(self, buffer: Any) -> int:
        first = self._section.first.offset
        source: Any
        if self._position < first:
            source, base = self._top, 0
        elif self._position < self._start:
            source, base = self._lead_in, first
        else:
            source, base = self._rest, first
        source.seek(self._position - base)
        count: int = source.readinto(buffer)
        self._position += count
        return count

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            offset += self._section.first.offset + self._rest.seek(0, os.SEEK_END)
        self._position = offset + (self._position if whence == os.SEEK_CUR else 0)
        return self._position

    def close(self) -> None:
        self._opened.close()
        super().close()
