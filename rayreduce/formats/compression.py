"""Whole-file compression."""

import io
import zlib
from functools import partial
from typing import Any, BinaryIO, cast

from rayreduce.errors import RayReduceError
from rayreduce.formats import hadoop_codecs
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
_WRITTEN = {extension[1:]: codec for codec, extension in EXTENSIONS.items()} | {
    codec: codec for codec in EXTENSIONS
}
_READ = _WRITTEN | {"snappy": "snappy"}

LZ4_FRAME = bytes.fromhex("04224d18")
_LONGEST_WINDOW = 31  # bits: what `zstd --long=31` asks of a reader
_PACKED_READ = 128 * KiB
_LEAST_READ, _CONTENT_OF_A_READ = 256, 256 * KiB


def codec_named(name: str | None) -> str | None:
    """The codec that a `compression=` argument means."""
    if name is None or name == "none":
        return None
    if not isinstance(name, str) or name.lower() not in _WRITTEN:
        raise RayReduceError(f"compression must be one of {', '.join(EXTENSIONS)}, not {name!r}.")
    return _WRITTEN[name.lower()]


def codec_of(location: str) -> str | None:
    """The codec that a file's extension names, if any."""
    return _READ.get(location.rpartition(".")[2].lower())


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
        return hadoop_codecs.up_to(limit, _members(io.BytesIO(data), codec))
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
    try:
        yield from (
            hadoop_codecs.blocks(codec, file) if is_hadoops else _members(file, codec, 2 * KiB)
        )
    except ValueError as error:
        raise RayReduceError(
            f"{location} is cut short, damaged or not {codec} data ({str(error).strip()}). "
            "Fetch it again, or correct its extension."
        ) from None


def _members(file: BinaryIO, codec: str, first_read: int = _PACKED_READ) -> Chunks:
    """Raises ValueError on damage. The libraries' own files pass over a damaged later member.

    It reads little more than the next content needs, so the file's position shows the progress.
    """
    taken = given = 0

    def read() -> bytes:
        nonlocal taken
        size = min(taken * _CONTENT_OF_A_READ // given, 4 * taken) if given else taken or first_read
        data = file.read(min(max(size, _LEAST_READ), _PACKED_READ))
        taken += len(data)
        return data

    data, is_first = b"", True
    while data := data or read():
        if not is_first and not (data := data.lstrip(b"\0")):  # as tapes and devices are padded
            continue
        member, is_first = _decompressor(codec), False
        while not member.eof:
            is_hungry = not data and member.needs_input
            if is_hungry:
                data = read()
            try:
                content = member.decompress(data, MiB)
            except MemoryError:
                raise
            except Exception as error:  # each library has its own
                raise ValueError(error) from None
            if is_hungry and not (data or content or member.eof):
                raise ValueError("the stream ends early")
            data, given = b"", given + len(content)
            yield content
        data = member.unused_data or b""


def _decompressor(codec: str) -> Any:
    import bz2
    import lzma

    if codec == "zstd":
        from backports import zstd

        options: Any = {zstd.DecompressionParameter.window_log_max: _LONGEST_WINDOW}
        return zstd.ZstdDecompressor(options=options)
    if codec == "lz4":
        import lz4.frame

        return lz4.frame.LZ4FrameDecompressor()
    return {"bzip2": bz2.BZ2Decompressor, "xz": lzma.LZMADecompressor}.get(codec, _Inflater)()


class _Inflater:
    """zlib or gzip, behind the interface that the other codecs share."""

    def __init__(self) -> None:
        self._stream = zlib.decompressobj(47)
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
