"""Opening a location as a stream of bytes."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, cast

import pyarrow as pa

from rayreduce.errors import RayReduceError
from rayreduce.formats.compression import codec_of, compressing, decompressing
from rayreduce.fs.uris import is_local, resolve
from rayreduce.sizes import KiB, MiB

# Each read of an object store is a request, so it should be large.
_REMOTE_READ = 8 * MiB


@contextmanager
def _opening(location: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, PermissionError) as error:
        reason = "it may not be read" if isinstance(error, PermissionError) else "it is gone"
        raise RayReduceError(
            f"Cannot open {location}: {reason}. Every node that runs the job must be able to."
        ) from None


def open_native(location: str) -> pa.NativeFile:
    """A file as Arrow's own readers want it."""
    filesystem, path = resolve(location)
    with _opening(location):
        return filesystem.open_input_file(path)


def open_raw(location: str, expected: int = _REMOTE_READ) -> BinaryIO:
    """A file's bytes as they are stored. `expected` is about how many will be read in a row."""
    if not is_local(location):
        return io.BufferedReader(open_native(location), min(expected + 16 * KiB, _REMOTE_READ))
    with _opening(location):
        return open(location, "rb")


def open_file(location: str, expected: int = _REMOTE_READ) -> BinaryIO:
    """A file's content, decompressed if its extension says so. Only then can it not seek."""
    file, codec = open_raw(location, expected), codec_of(location)
    return decompressing(file, codec, location) if codec else file


def create_file(location: str, codec: str | None = None) -> BinaryIO:
    """A new file, in a folder that is made if need be."""
    file: BinaryIO
    if is_local(location):
        os.makedirs(os.path.dirname(location), exist_ok=True)
        file = open(location, "wb")  # noqa: SIM115
    else:
        filesystem, path = resolve(location)
        if filesystem.type_name not in ("s3", "gcs"):  # these have no folders
            filesystem.create_dir(path.rpartition("/")[0])
        file = cast(BinaryIO, filesystem.open_output_stream(path, compression=None))
    return compressing(file, codec) if codec else file


def scratch_beside(location: str) -> str:
    """A hidden, unused name in the same folder, with the same extension."""
    folder, _, name = location.rpartition("/")
    return f"{folder}/.{os.urandom(8).hex()}-{name}"


def move_file(source: str, target: str) -> None:
    filesystem, path = resolve(source)
    filesystem.move(path, resolve(target)[1])


def delete_file(location: str) -> None:
    filesystem, path = resolve(location)
    filesystem.delete_file(path)


def read_exactly(file: BinaryIO, size: int) -> bytes | None:
    """`size` bytes, or None if the file ends first. A damaged `size` does not exhaust memory."""
    pieces = []
    while size > 0:
        if not (piece := file.read(min(size, 64 * MiB))):
            return None
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)
