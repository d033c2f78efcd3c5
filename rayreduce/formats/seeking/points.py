"""What a split of a compressed file carries."""

from typing import NamedTuple

from rayreduce.fs.stores import Entry


class SeekPoint(NamedTuple):
    """The start of a compressed block, or either end of the file."""

    bit: int
    """Where it is in the stored file."""
    offset: int
    """Where it is in the content."""
    window: bytes = b""
    """For gzip, the content just before it, which the block may refer to."""
    member_crc: int = 0
    member_size: int = 0
    """For gzip, the checksum and the size of its member's content so far."""


class Section(NamedTuple):
    """A compressed file from one seek point to the next."""

    file: Entry
    """A gzip file of the input, or the copy of a bzip2 file."""
    codec: str
    first: SeekPoint
    last: SeekPoint
    stored: range
    """The stored bytes that its reader is likely to need."""
