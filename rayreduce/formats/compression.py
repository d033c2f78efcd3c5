"""Whole-file compression, chosen by a file's extension."""

import io
import re
import zlib
from typing import Any, BinaryIO, cast

import pyarrow as pa

from rayreduce.errors import RayReduceError

EXTENSIONS = {
    "gzip": ".gz",
    "bzip2": ".bz2",
    "zstd": ".zst",
    "lz4": ".lz4",
    "xz": ".xz",
    "deflate": ".deflate",  # Hadoop's DefaultCodec: a zlib stream
}
_CODECS = {extension[1:]: codec for codec, extension in EXTENSIONS.items()} | {
    codec: codec for codec in EXTENSIONS
}

# Arrow's gzip decoder reads zlib streams too. Its bzip2 one fails on some runs of members.
_ARROW_DECODERS = {"gzip": "gzip", "deflate": "gzip", "zstd": "zstd", "lz4": "lz4"}

# Arrow raises OSError for a damaged stream and for a failing store, which deserves a retry.
_DAMAGE = re.compile(r"truncated compressed|zlib|zstd|lz4|bzip2|xz", re.IGNORECASE)


def codec_named(name: str | None) -> str | None:
    """The codec that a `compression=` argument means."""
    if name is None or name == "none":
        return None
    if not isinstance(name, str) or name.lower() not in _CODECS:
        raise RayReduceError(f"compression must be one of {', '.join(EXTENSIONS)}, not {name!r}.")
    return _CODECS[name.lower()]


def codec_of(location: str) -> str | None:
    """The codec that a file's extension names, if any."""
    return _CODECS.get(location.rpartition(".")[2].lower())


def decompressing(file: BinaryIO, codec: str, location: str) -> BinaryIO:
    """The content of all the members in `file`. Closing the result closes `file`."""
    return io.BufferedReader(_Decompressor(file, codec, location))


def compressing(file: BinaryIO, codec: str) -> BinaryIO:
    """A stream that compresses into `file`, and closes it."""
    if codec in ("zstd", "lz4"):
        return cast(BinaryIO, pa.CompressedOutputStream(file, codec))
    return cast(BinaryIO, _Compressor(file, codec))


class _Decompressor(io.RawIOBase):
    def __init__(self, file: BinaryIO, codec: str, location: str) -> None:
        self._file, self._codec, self._location = file, codec, location
        self._stream = (
            pa.CompressedInputStream(file, _ARROW_DECODERS[codec])
            if codec in _ARROW_DECODERS
            else _Members(file, codec)
        )

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return int(self._stream.readinto(buffer))
        except OSError as error:
            if not _DAMAGE.match(str(error)):
                raise
            raise RayReduceError(
                f"{self._location} is cut short, damaged or not {self._codec} data "
                f"({str(error).strip()}). Fetch it again, or correct its extension."
            ) from None

    def close(self) -> None:
        self._file.close()
        super().close()


class _Members:
    """bzip2 or xz. `BZ2File` and `LZMAFile` would pass over a damaged later member in silence."""

    def __init__(self, file: BinaryIO, codec: str) -> None:
        import bz2
        import lzma

        self._file, self._codec, self._errors = file, codec, (OSError, lzma.LZMAError)
        self._begin = bz2.BZ2Decompressor if codec == "bzip2" else lzma.LZMADecompressor
        self._member: Any = None
        self._unused = b""

    def readinto(self, buffer: Any) -> int:
        while True:
            data = b""
            if self._member is None or self._member.needs_input:
                data, self._unused = self._unused or self._file.read(1 << 16), b""
                if not data and self._member:
                    raise OSError("Truncated compressed stream")
                if not data:
                    return 0
            member = self._member = self._member or self._begin()
            try:
                content = member.decompress(data, len(buffer))
            except self._errors as error:
                raise OSError(f"{self._codec}: {error}") from None
            if member.eof:
                self._member, self._unused = None, member.unused_data
            if content:
                buffer[: len(content)] = content
                return len(content)


class _Compressor(io.RawIOBase):
    """The standard library's codecs, at their command-line tools' levels and with no timestamp."""

    def __init__(self, file: BinaryIO, codec: str) -> None:
        import bz2
        import lzma

        self._file = file
        self._compressor: Any
        if codec in ("gzip", "deflate"):
            self._compressor = zlib.compressobj(wbits=31 if codec == "gzip" else 15)
        else:
            self._compressor = bz2.BZ2Compressor() if codec == "bzip2" else lzma.LZMACompressor()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._file.write(self._compressor.compress(data))
        return memoryview(data).nbytes

    def close(self) -> None:
        if not self.closed:
            super().close()
            with self._file:
                self._file.write(self._compressor.flush())
