"""Cutting a compressed file into sections, and reading the content of one."""

import io
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import chain, pairwise
from typing import IO, Any, BinaryIO

from rayreduce.commit.areas import Area, AreaGone
from rayreduce.formats.compression import damage_reported, decompressing, members_of
from rayreduce.formats.seeking import bzip2, gzip
from rayreduce.formats.seeking.points import Section, SeekPoint
from rayreduce.formats.streams import open_raw
from rayreduce.formats.unpacked import Chunks, unpacked
from rayreduce.fs.stores import Entry
from rayreduce.fs.uris import join
from rayreduce.sizes import KiB, MiB

CODECS = ("gzip", "bzip2")
LEAST_SHARE = 0.3
"""How much of a stage's input a file must be to be cut. No map starts until the planner has
decompressed it, which does not pay where other files keep the cores busy."""

_MOST_SECTIONS = 1024  # of a file, since the plan holds a window for each
_LEAD_IN_MEMORY = 2 * MiB
_USUAL_BLOCK = 256 * KiB  # stored: what a reader takes beyond the content that it needs


def cut_sections(
    stored: BinaryIO, file: Entry, codec: str, size: int, lead_in: int, area: Area
) -> Iterator[tuple[range, Section]]:
    """Sections for about `size` stored bytes, each with the range of the content that it serves.

    A range starts `lead_in` bytes after its section, so that its reader can look back.
    There are none if the file cannot be cut. If that is for damage, its one reader will say so.
    """
    size = max(size, file.size // _MOST_SECTIONS)
    if not (places := range(size, file.size - size // 10, size)):
        return
    try:
        if codec == "gzip":
            found = list(gzip.seek_points(stored, file.size, places))
        else:
            codec, (file, found) = "zstd", _copy_of_bzip2(stored, places, area)
    except ValueError:
        return
    points, end = found[:1], found[-1]
    for point in found[1:]:
        if points[-1].offset + lead_in < point.offset < end.offset - lead_in:
            points.append(point)
    if len(points) < 2:
        return
    overrun = 2 * lead_in * file.size // end.offset + _USUAL_BLOCK
    bounds = [0, *(point.offset + lead_in for point in points[1:]), end.offset]
    for span, (first, last) in zip(pairwise(bounds), pairwise([*points, end]), strict=True):
        needed = range(first.bit // 8, last.bit // 8 + overrun)
        yield range(*span), Section(file, codec, first, last._replace(window=b""), needed)


def _copy_of_bzip2(stored: BinaryIO, places: range, area: Area) -> tuple[Entry, list[SeekPoint]]:
    """The copy goes when the job's area does."""
    with area.draft(f"copy-{secrets.token_hex(8)}", None) as draft:
        location = join(draft.folder, "content.zst")
        with draft.create(location) as copy:
            points = list(bzip2.copy_as_zstd(stored, copy, places))
    if (file := area.store.file(location)) is None:
        raise AreaGone(location)
    return file, points


def open_section(stored: BinaryIO, section: Section, start: int) -> BinaryIO:
    """All of a file's content, for a reader of the range from `start`. It closes `stored`."""
    return io.BufferedReader(_Content(stored, section, start))


def _chunks(stored: BinaryIO, section: Section) -> Chunks:
    """The content from the section's first point to the end of the file.

    A reader may stop at the last byte. So each chunk waits for the next, and the last one for
    its checksum.
    """
    if section.codec == "gzip":
        chunks = gzip.content(stored, section)
    else:
        stored.seek(section.first.bit // 8)
        chunks = members_of(stored, section.codec)
    with damage_reported(section.file.location, section.codec):
        for chunk, _ in pairwise(chain(chunks, [b""])):
            yield chunk


class _Content(io.RawIOBase):
    """Any byte can be read, but three stretches are cheap.

    They are the top of the file, where a header may be; the lead-in, from the section's first
    point to `start`, in any order; and the rest, in order.
    """

    def __init__(self, stored: BinaryIO, section: Section, start: int) -> None:
        self._section, self._start, self._position = section, start, 0
        self._opened = ExitStack()
        self._rest = self._opened.enter_context(unpacked(partial(_chunks, stored, section), stored))

    @cached_property
    def _top(self) -> BinaryIO:
        file, codec = self._section.file, self._section.codec
        return self._opened.enter_context(decompressing(open_raw(file), codec, file.location))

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
