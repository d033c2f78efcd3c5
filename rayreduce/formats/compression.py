"""Whole-file compression."""

import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, BinaryIO, cast

from rayreduce.errors import RayReduceError
from rayreduce.formats import hadoop_codecs
from rayreduce.formats.gzip_member import MAGIC, GzipMember
from rayreduce.formats.unpacked import Chunks, unpacked
from rayreduce.sizes import KiB, MiB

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

LZ4_FRAME = bytes.fromhex("04224d18")
_LONGEST_WINDOW = 31  # bits: what `zstd --long=31` asks of a reader
_SMALLEST_READ, _LARGEST_READ = 256, 128 * KiB
_CONTENT_OF_A_READ = 256 * KiB


def codec_named(name: str | None) -> str | None:
    """The codec that a `compression=` argument means."""
    if name is None or name == "none":
        return None
    if not isinstance(name, str) or name.lower() not in _CODECS:
        raise RayReduceError(f"compression must be one of {', '.join(EXTENSIONS)}, not {name!r}.")
    return _CODECS[name.lower()]


def codec_of(location: str) -> str | None:
    """The codec that a file's extension names, if any. `.snappy` names several, so gives None."""
    return _CODECS.get(location.rpartition(".")[2].lower())


def decompressing(file: BinaryIO, codec: str, location: str) -> BinaryIO:
    """The content of all the members in `file`. Closing the result closes `file`."""
    return unpacked(partial(_content, file, codec, location), file)


def decompressed_up_to(limit: int, data: bytes, codec: str) -> bytes:
    """The content, or a little more than `limit` bytes of it. Raises ValueError on damage.

    It also takes "brotli" and "raw deflate".
    """
    if codec == "brotli":
        return hadoop_codecs.decompress(codec, data, limit)
    if codec != "raw deflate":
        return hadoop_codecs.up_to(limit, members_of(io.BytesIO(data), codec))
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    try:
        content = inflater.decompress(data, limit + 1)
    except zlib.error as error:
        raise ValueError(error) from None
    if not inflater.eof and len(content) <= limit:
        raise ValueError("the stream ends early")
    return content


def compressing(file: BinaryIO, codec: str) -> BinaryIO:
    """A stream that compresses into `file`, and closes it."""
    return cast(BinaryIO, _Compressor(file, codec))


def _content(file: BinaryIO, codec: str, location: str) -> Chunks:
    file.seek(0)
    is_hadoops = codec == "snappy" or (codec == "lz4" and file.read(4) != LZ4_FRAME)
    file.seek(0)
    with damage_reported(location, codec):
        if is_hadoops:
            yield from hadoop_codecs.blocks(codec, file)
        else:
            yield from members_of(file, codec, first_read=2 * KiB)


@contextmanager
def damage_reported(location: str, codec: str) -> Iterator[None]:
    """Turn a decompressor's ValueError into an error that names the file."""
    try:
        yield
    except ValueError as error:
        raise RayReduceError(
            f"{location} is cut short, damaged or not {codec} data ({str(error).strip()}). "
            "Fetch it again, or correct its extension."
        ) from None


def members_of(file: BinaryIO, codec: str, first_read: int = _LARGEST_READ) -> Chunks:
    """The content of the members from the file's position on. Raises ValueError on damage.

    It reads little more than the next content needs, so the file's position shows the progress.
    """
    members, size = Members(codec), first_read
    stored = content = 0
    while data := file.read(min(max(size, _SMALLEST_READ), _LARGEST_READ)):
        stored += len(data)
        for chunk in members.feed(data):
            content += len(chunk)
            yield chunk
        size = min(stored * _CONTENT_OF_A_READ // content, 4 * stored) if content else stored
    members.finish()


class Members:
    """Decompresses one member after another, as their bytes come. Raises ValueError on damage.

    The libraries' own file classes will not do: they pass over a damaged later member.
    """

    def __init__(self, codec: str, current: Any = None) -> None:
        self.current = current
        """The decompressor of the member that has begun and not ended, if there is one."""
        self._codec, self._follows_member = codec, False

    def feed(self, data: bytes) -> Chunks:
        """All the content that these bytes complete, in chunks of up to 1 MiB."""
        while True:
            if self.current is None:
                if self._follows_member:  # tapes and devices are padded with zeros
                    data = data.lstrip(b"\0")
                if not data:
                    return
                self.current = _decompressor(self._codec, data)
            try:
                chunk = self.current.decompress(data, MiB)
            except MemoryError:
                raise
            except Exception as error:  # each library has its own
                raise ValueError(error) from None
            data = b""
            if chunk:
                yield chunk
            if self.current.eof:
                data = self.current.unused_data or b""
                self.current, self._follows_member = None, True
            elif self.current.needs_input and not chunk:
                return

    def finish(self) -> None:
        if self.current is not None:
            raise ValueError("the stream ends early")


def _decompressor(codec: str, first_bytes: bytes) -> Any:
    import bz2
    import lzma

    if codec == "zstd":
        from backports import zstd

        options: Any = {zstd.DecompressionParameter.window_log_max: _LONGEST_WINDOW}
        return zstd.ZstdDecompressor(options=options)
    if codec == "lz4":
        import lz4.frame

        return lz4.frame.LZ4FrameDecompressor()
    if codec == "bzip2":
        return bz2.BZ2Decompressor()
    if codec == "xz":
        return lzma.LZMADecompressor()
    # gzip and zlib streams are often given each other's names.
    return GzipMember() if first_bytes[0] == MAGIC[0] else _ZlibMember()


class _ZlibMember:
    """A zlib stream, behind the interface that the other codecs share."""

    def __init__(self) -> None:
        self._stream = zlib.decompressobj()
        self.needs_input, self.eof, self.unused_data = True, False, b""

    def decompress(self, data: bytes, most: int) -> bytes:
        stream = self._stream
        content = stream.decompress(stream.unconsumed_tail + data, most)
        self.needs_input = not stream.unconsumed_tail
        self.eof, self.unused_data = stream.eof, stream.unused_data
        return content


class _Compressor(io.RawIOBase):
    """Each codec with its checksum, and with no timestamp."""

    def __init__(self, file: BinaryIO, codec: str) -> None:
        import bz2
        import lzma

        self._file, self._size = file, 0
        self._compressor: Any
        if codec in ("gzip", "deflate"):
            self._compressor = zlib.compressobj(wbits=31 if codec == "gzip" else 15)
        elif codec == "zstd":
            self._compressor = hadoop_codecs.zstd_compressor()
        elif codec == "lz4":
            import lz4.frame

            self._compressor = lz4.frame.LZ4FrameCompressor(content_checksum=True)
            file.write(self._compressor.begin())
        else:
            self._compressor = bz2.BZ2Compressor() if codec == "bzip2" else lzma.LZMACompressor()

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: Any) -> int:
        view = memoryview(data)
        self._file.write(self._compressor.compress(view))
        self._size += view.nbytes
        return view.nbytes

    def close(self) -> None:
        if not self.closed:
            super().close()
            with self._file:
                self._file.write(self._compressor.flush())
