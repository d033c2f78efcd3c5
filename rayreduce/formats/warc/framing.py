"""Finding where the records of a WARC file start and end.

    record = "WARC/1.1" CRLF (field CRLF)* CRLF block CRLF CRLF

warcio's own loop gives a short record for a file that is cut short, and only warns of a wrong
length.
"""

import os
import re
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from rayreduce.errors import RayReduceError
from rayreduce.formats.files import too_large
from rayreduce.formats.streams import read_exactly
from rayreduce.sizes import MiB

_MAX_HEAD = MiB
_BLANK = (b"\r\n", b"\n")
_LENGTH = re.compile(rb"^content-length[ \t]*:[ \t]*(\d{1,18})[ \t]*\r?$", re.I | re.M)


class Frame(NamedTuple):
    offset: int
    head: bytes
    length: int
    """The length of the record's block."""


def frames(file: BinaryIO, source: str, end: float = float("inf")) -> Iterator[Frame]:
    """Yield the records that start before `end`.

    At each one, `file` is at the start of its block, which the caller may read or leave.
    """
    while (offset := file.tell()) < end and (line := file.readline(_MAX_HEAD)):
        if line in _BLANK:
            continue
        if not line.startswith(b"WARC/"):
            raise _damaged(source, offset, "no record starts there")
        head = bytearray(line)
        while line not in _BLANK:
            head += (line := file.readline(_MAX_HEAD))
            if not line or len(head) > _MAX_HEAD:
                raise _damaged(source, offset, "a record's header does not end")
        if (found := _LENGTH.search(head)) is None:
            raise _damaged(source, offset, "a record has no Content-Length")
        yield Frame(offset, bytes(head), length := int(found[1]))
        if unread := offset + len(head) + length - file.tell():
            file.seek(unread, os.SEEK_CUR)
        if file.readline(2) not in _BLANK or file.readline(2) not in _BLANK:
            raise _damaged(source, offset, "a record does not end where its Content-Length says")


def read_block(file: BinaryIO, frame: Frame, source: str, limit: int) -> bytes:
    if frame.length > limit:
        raise too_large(source, frame.offset, limit)
    if (block := read_exactly(file, frame.length)) is None:
        raise _damaged(source, frame.offset, "it ends inside a record")
    return block


def _damaged(source: str, offset: int, reason: str) -> RayReduceError:
    return RayReduceError(
        f"{source} is cut short, damaged or not WARC at offset {offset} ({reason}). "
        "Fetch it again, or choose the input format that suits it."
    )
