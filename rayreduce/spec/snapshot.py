"""A value as one block of bytes, from which its arrays are read in place.

The block holds the number of parts, their lengths, and the parts: a pickle, and then the data of
each NumPy or Arrow array. Classes and functions stay outside, to travel as a job's code does.
"""

import io
import mmap
import pickle
import struct
import sys
import tempfile
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import IO, Any

import numpy as np

from rayreduce.errors import RayReduceError
from rayreduce.sizes import MiB
from rayreduce.spec.references import DEFINITION, is_object_ref

_ALIGNMENT = 64
# A larger snapshot goes to a temporary file, whose pages the kernel may drop.
_LARGEST_IN_MEMORY = 1 * MiB


class Snapshot:
    def __init__(self, value: object) -> None:
        arrays: list[pickle.PickleBuffer] = []
        pickler = _Pickler(pickled := io.BytesIO(), protocol=5, buffer_callback=arrays.append)
        self.code = pickler.code = []
        try:
            pickler.dump(value)
        except Exception as error:
            raise RayReduceError(
                f"The value will not pickle: {error}. To make it in each slot instead, as a model "
                "or a connection is made, use rr.broadcast(load=function)."
            ) from None
        self.data = _joined([pickled.getbuffer(), *(array.raw() for array in arrays)])
        self.stored: tuple[object, Any] | None = None
        """Once it is in an object store: the connection to that Ray, and the object's reference."""

    def drop_pages(self) -> None:
        """Release this process's copy from memory. Call it once the object store has the data."""
        if isinstance(self.data, mmap.mmap):
            self.data.madvise(mmap.MADV_DONTNEED)


def restore(data: Any, code: Sequence[Any]) -> Any:
    pickled, *arrays = _parts(memoryview(data).cast("B").toreadonly())
    unpickler = _Unpickler(io.BytesIO(pickled), buffers=arrays)
    unpickler.code = code
    return unpickler.load()


def dumps(value: object) -> tuple[bytes, list[Any]]:
    """Pickle a value with its arrays inside, so that each reader gets its own copy of them.

    Also return the classes and functions that it refers to, which `loads` needs.
    """
    pickler = _Pickler(pickled := io.BytesIO(), protocol=5)
    pickler.code = []
    pickler.dump(value)
    return pickled.getvalue(), pickler.code


def loads(data: Any, code: Sequence[Any]) -> Any:
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.code = code
    return unpickler.load()


def _joined(parts: list[memoryview]) -> bytes | mmap.mmap:
    if sum(map(len, parts)) <= _LARGEST_IN_MEMORY:
        _write(memory := io.BytesIO(), parts)
        return memory.getvalue()
    try:
        with tempfile.TemporaryFile() as file:
            _write(file, parts)
            file.flush()
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise RayReduceError(
            f"Cannot keep the broadcast in {tempfile.gettempdir()}: {error}. Make room there, or "
            "set TMPDIR."
        ) from None


def _write(file: IO[bytes], parts: list[memoryview]) -> None:
    file.write(struct.pack(f"<{1 + len(parts)}Q", len(parts), *map(len, parts)))
    for part in parts:
        file.write(bytes(-file.tell() % _ALIGNMENT))
        file.write(part)


def _parts(data: memoryview) -> Iterator[memoryview]:
    (count,) = struct.unpack_from("<Q", data)
    end = 8 * (1 + count)
    for length in struct.unpack_from(f"<{count}Q", data, 8):
        start = end + -end % _ALIGNMENT
        yield data[start : (end := start + length)]


def _code_at(index: int) -> Any:
    """A placeholder in the pickle. `_Unpickler` replaces it with a lookup in `code`."""


def _masked(data: Any, mask: Any, fill_value: Any, is_hard: bool) -> Any:
    return np.ma.MaskedArray(data, mask, fill_value=fill_value, hard_mask=is_hard)


class _Pickler(pickle.Pickler):
    code: list[Any]

    def reducer_override(self, obj: Any) -> Any:
        from rayreduce.spec.broadcast import Broadcast

        if obj is _code_at:
            return NotImplemented
        if isinstance(obj, DEFINITION | ModuleType | Broadcast) or is_object_ref(obj):
            self.code.append(obj)
            return _code_at, (len(self.code) - 1,)
        # NumPy would copy the data of these arrays into the pickle instead of passing buffers.
        if type(obj) is getattr(sys.modules.get("numpy.ma"), "MaskedArray", None):
            return _masked, (obj.data, obj._mask, obj._fill_value, obj.hardmask)
        if type(obj) is np.ndarray and obj.dtype.kind in "mM":
            return np.ndarray.view, (obj.view(np.int64), obj.dtype)
        if type(obj) is np.ndarray and not obj.flags.forc:
            return np.ascontiguousarray(obj).__reduce_ex__(5)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    code: Sequence[Any]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _code_at.__name__):
            return self.code.__getitem__
        return super().find_class(module, name)
