"""From a file's bytes to text."""

import codecs
import io
from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow as pa

from rayreduce.errors import RayReduceError
from rayreduce.formats.buffers import is_utf8
from rayreduce.formats.files import BATCH_BYTES, FileSplit
from rayreduce.formats.lines import Lines
from rayreduce.formats.protocols import BadRecord
from rayreduce.records.arrays import from_numpy
from rayreduce.records.batch import Batch

UTF8 = "utf-8"

_UTF16_MARKS = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE


def checked_encoding(encoding: str, errors: str) -> str:
    """Check the `encoding` and `errors` options, and return the encoding's standard name."""
    try:
        codecs.lookup_error(errors)
    except (LookupError, TypeError):
        raise RayReduceError(
            f'errors must be a Python error handler, such as "replace", not {errors!r}.'
        ) from None
    try:
        "".encode(encoding)
        return codecs.lookup(encoding).name.removesuffix("-sig")
    except (LookupError, TypeError):
        raise RayReduceError(
            f'encoding must be a text encoding, such as "cp1252", not {encoding!r}.'
        ) from None


def can_scan(encoding: str, marks: str) -> bool:
    """Whether the bytes of `marks` can be looked for in a file without decoding it."""
    if encoding == UTF8:
        return True
    if "\r\n".encode(encoding) != b"\r\n":
        return False
    # A multi-byte encoding may use any printable byte inside a character.
    return set(marks) <= set("\t\r\n") or encoding.startswith(("ascii", "iso8859", "cp125"))


def undecodable(encoding: str, error: UnicodeError) -> str:
    found = error.object[error.start : error.end] if isinstance(error, UnicodeDecodeError) else None
    return (
        f"The text is not {encoding} ({f'it holds the bytes {found!r}' if found else error}). "
        'Give the input format the file\'s encoding=, such as "cp1252" or "utf-16", '
        'or errors="replace".'
    )


def text_or_bytes(data: bytes, encoding: str = UTF8) -> str | bytes:
    """A bad record as it stands in its file: text if it decodes, with nothing replaced."""
    try:
        return data.decode(encoding)
    except UnicodeError:
        return data


def decode_lines(lines: Lines, encoding: str | None, errors: str) -> Iterator[Batch | BadRecord]:
    """Batches of each line's offset and its text, or its bytes if there is no encoding."""
    if encoding is None or _is_plain(lines, encoding):
        column, offsets = lines.column(), lines.offsets
        yield Batch(
            from_numpy(offsets), column.view(pa.large_string()) if encoding else column, offsets
        )
        return
    starts: list[int] = []
    texts: list[str] = []
    for offset, line in zip(lines.offsets.tolist(), lines, strict=True):
        try:
            texts.append(line.decode(encoding, errors))
            starts.append(offset)
        except UnicodeError as error:
            if texts:
                yield Batch.of(starts, texts, starts)
                starts, texts = [], []
            yield BadRecord(offset, undecodable(encoding, error), line)
    if texts:
        yield Batch.of(starts, texts, starts)


def _is_plain(lines: Lines, encoding: str) -> bool:
    """Whether the bytes mean in `encoding` what they mean in UTF-8."""
    if encoding == UTF8:  # the buffer's own ends may lie inside a character
        return lines.data.isascii() or is_utf8(lines.span())
    return lines.data.isascii() and lines.data.decode(encoding, "replace") == lines.data.decode()


def scannable(
    file: BinaryIO, split: FileSplit, encoding: str, errors: str, scanned: str
) -> BinaryIO:
    """The file's text in the encoding `scanned`. If that needs transcoding, it cannot seek."""
    if encoding != scanned:
        return io.BufferedReader(_Transcoder(file, encoding, errors, split.source))
    # In UTF-16, only the first line fails to decode, so skipping or replacing gives nonsense.
    is_first = split.start == 0 and errors != "surrogateescape"
    if is_first and file.peek(2).startswith(_UTF16_MARKS):  # type: ignore[attr-defined]
        raise RayReduceError(
            f"{split.source} starts as UTF-16 does, so it is not {encoding}. "
            'Give the input format encoding="utf-16".'
        )
    return file


class _Transcoder(io.RawIOBase):
    def __init__(self, file: BinaryIO, encoding: str, errors: str, source: str) -> None:
        self._file, self._encoding, self._source = file, encoding, source
        self._decoder = codecs.getincrementaldecoder(encoding)(errors)
        self._ready = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (size := self._ready.readinto(buffer)):
            data = self._file.read(BATCH_BYTES)
            try:
                self._ready = io.BytesIO(self._decoder.decode(data, final=not data).encode())
            except UnicodeError as error:
                raise RayReduceError(
                    f"Cannot read {self._source}. {undecodable(self._encoding, error)}"
                ) from None
            if not data:
                return self._ready.readinto(buffer)
        return size
