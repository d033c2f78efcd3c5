"""From the blocks of an Avro file to its records, a bounded number at a time."""

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import Any
from uuid import UUID

import pyarrow as pa

from rayreduce.formats.avro.blocks import SYNC_SIZE, Block, damaged
from rayreduce.formats.avro.schemas import LOGICAL, Schema, rewritten
from rayreduce.formats.decoding import UTF8, text_or_bytes
from rayreduce.formats.extras import library
from rayreduce.formats.protocols import BadRecord
from rayreduce.records.batch import Batch
from rayreduce.sizes import KiB

_PIECE = 32 * KiB  # bytes of Avro, which may take a hundred times as much as Python objects
_USUAL_BLOCK = 80 * KiB  # most writers end a block just past 64 KiB, or sooner
_MAX_ROWS = 4096
_OWN = "rayreduce-"  # starts the names of the logical types that are read here
_SYNC = b"\1" * SYNC_SIZE


@cache
def fastavro() -> Any:
    module = library("fastavro", "avro")
    readers = module.read.LOGICAL_READERS
    readers[f"string-{_OWN}uuid"] = lambda text, *_: UUID(text).bytes
    for (name, logical), kind in LOGICAL.items():
        if logical.endswith("nanos"):
            readers[f"{name}-{_OWN}{logical}"] = lambda n, *_, kind=kind: pa.scalar(n, kind).as_py()
    return module


def _with_logical(leaf: dict[str, Any], logical: str | None) -> Schema:
    plain = {key: value for key, value in leaf.items() if key != "logicalType"}
    if logical:
        return plain | {"logicalType": logical}
    return plain if "name" in plain else plain["type"]


def as_python(leaf: dict[str, Any]) -> Schema:
    """Adapt a type for Python records.

    fastavro would give nanosecond times as an int, and take a duration's months for 30 days.
    """
    logical = leaf.get("logicalType")
    if str(logical).endswith("timestamp-nanos"):
        return _with_logical(leaf, f"{_OWN}{logical}")
    return _with_logical(leaf, None if logical == "duration" else logical)


def as_storage(leaf: dict[str, Any]) -> Schema:
    """Adapt a type for building an Arrow column. Times stay numbers, which can hold any year."""
    logical = leaf.get("logicalType")
    if (leaf["type"], logical) == ("string", "uuid"):
        return _with_logical(leaf, f"{_OWN}uuid")
    return _with_logical(leaf, logical if logical == "decimal" else None)


class Decoder:
    def __init__(self, schema: Schema, form: Callable[[Any], Schema], source: str) -> None:
        """`form` is `as_python` or `as_storage`."""
        self._source, self._avro = source, fastavro()
        self._bare = self._avro.parse_schema(rewritten(schema, lambda e: _with_logical(e, None)))
        # fastavro decodes fastest from a file, so each block is put in one of its own making.
        self._file = io.BytesIO()
        self._avro.writer(self._file, rewritten(schema, form), [], sync_marker=_SYNC)
        self._file.seek(0)
        self._blocks = self._avro.block_reader(self._file)

    def _opened(self, block: Block) -> Any:
        self._file.seek(0)
        self._avro.schemaless_writer(self._file, "long", block.records)
        self._avro.schemaless_writer(self._file, "bytes", block.data)
        self._file.write(_SYNC)
        self._file.seek(0)
        opened = next(self._blocks)
        self._file.truncate(0)
        return opened

    def batches(self, blocks: Iterable[Block]) -> Iterator[Batch | BadRecord]:
        """Each record has the offset of its block."""
        rows: list[Any] = []
        offsets: list[int] = []
        size = 0
        for block in blocks:
            opened, left = self._opened(block), block.records
            while left:
                start = opened.bytes_.tell()
                some, bad = self._decode(opened, min(left, _MAX_ROWS), block.offset)
                rows += some
                offsets += [block.offset] * len(some)
                left -= len(some)
                if bad is not None:
                    left -= 1
                size += opened.bytes_.tell() - start
                if rows and (bad or size >= _PIECE or len(rows) >= _MAX_ROWS):
                    yield Batch.of([None] * len(rows), rows, offsets)
                    rows, offsets, size = [], [], 0
                if bad:
                    yield bad
            if opened.bytes_.tell() != len(block.data):
                error = ValueError("a block has more bytes than its records")
                raise damaged(self._source, block.offset, error)
        if rows:
            yield Batch.of([None] * len(rows), rows, offsets)

    def _decode(self, opened: Any, most: int, offset: int) -> tuple[list[Any], BadRecord | None]:
        """Decode up to `most` records, stopping at the first bad one."""
        rows, tell = [], opened.bytes_.tell
        start = tell()
        if not start and len(opened.bytes_.getvalue()) <= _USUAL_BLOCK:  # no need to watch its size
            with suppress(Exception):  # the loop below finds the bad record
                return list(islice(opened, most)), None
            opened.bytes_.seek(start)
        stop = start + _PIECE
        try:
            for row in islice(opened, most):
                rows.append(row)
                if (start := tell()) >= stop:
                    break
        except Exception as error:  # fastavro raises whatever its decoding runs into
            opened.bytes_.seek(start)
            reason = f"A value of the Avro record cannot be read: {error}."
            return rows, BadRecord(offset, reason, self._as_stored(opened.bytes_, offset))
        return rows, None

    def _as_stored(self, data: io.BytesIO, offset: int) -> Any:
        """Read a record without converting its values. If even that fails, the file is damaged."""
        try:
            read = self._avro.schemaless_reader
            return _with_bytes(read(data, self._bare, handle_unicode_errors="surrogateescape"))
        except Exception as error:
            raise damaged(self._source, offset, error) from None


def _with_bytes(value: Any) -> Any:
    """Replace each string that was not valid UTF-8 with its bytes."""
    if isinstance(value, dict):
        return {_with_bytes(name): _with_bytes(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_with_bytes, value))
    return text_or_bytes(value.encode(UTF8, "surrogateescape")) if isinstance(value, str) else value
