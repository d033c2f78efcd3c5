"""TeraSort, the classic test of a cluster: generate 100-byte records, sort them, check the result.

The records and their checksum, the sum of each record's CRC-32, are those of Hadoop's examples.
"""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

import rayreduce as rr
from rayreduce.errors import RayReduceError, brief
from rayreduce.formats.protocols import InputFormat
from rayreduce.records.batch import Batch

RECORD_SIZE, KEY_SIZE = 100, 10
MAX_ROWS = 10**13  # a petabyte

_BATCH_ROWS = 10_000

# The Sort Benchmark's generator: x becomes (A * x + C) mod 2**128, starting from 0.
_A = 0x2360ED051FC65DA44385DF649FCCF645
_C = 0x4A696D47726179524950202020202001
_MASK = 2**128 - 1


def teragen() -> rr.Job:
    """Write 100-byte records. The input is how many."""
    return rr.Job(
        name="teragen", input_format=TeraRows(), reducers=0, output_format=rr.FixedLengthOutput()
    )


def terasort() -> rr.Job:
    """Sort 100-byte records by their first 10 bytes."""
    return rr.Job(
        name="terasort",
        input_format=rr.FixedLengthInput(RECORD_SIZE, key_size=KEY_SIZE),
        partitioner=rr.RangePartitioner(),
        output_format=rr.FixedLengthOutput(),
    )


def teravalidate() -> rr.Job:
    """Fail unless 100-byte records are in order, and write their count and checksum."""
    return rr.Job(
        name="teravalidate",
        input_format=rr.FixedLengthInput(RECORD_SIZE, key_size=KEY_SIZE),
        mapper=_check_batch,
        reducer=_check_seams,
        reducers=1,
    )


@dataclass(frozen=True)
class _Rows:
    numbers: range
    source = "teragen"

    @property
    def length(self) -> int:
        return len(self.numbers) * RECORD_SIZE


class TeraRows(InputFormat):
    """Generates the records. Its source is the number of records."""

    reads_files = False
    has_versions = True

    def find(self, source: str) -> list[_Rows]:
        try:
            count = int(source)
        except ValueError:
            count = 0
        if not 0 < count <= MAX_ROWS:
            raise RayReduceError(
                f"teragen's input is a number of rows, from 1 to {MAX_ROWS:,}, not "
                f"{brief(source)}. Give 10000000 for a gigabyte."
            )
        return [_Rows(range(count))]

    def cut(self, whole: _Rows, size: int) -> Iterator[_Rows]:
        return map(_Rows, _pieces(whole.numbers, max(1, size // RECORD_SIZE)))

    def reader(self, split: _Rows) -> Iterator[Batch]:
        for numbers in _pieces(split.numbers, _BATCH_ROWS):
            records = _generate(numbers)
            _add_to_checksum(records.view(f"V{RECORD_SIZE}").ravel().tolist())
            yield Batch(_column(records[:, :KEY_SIZE]), _column(records[:, KEY_SIZE:]))


def _pieces(numbers: range, size: int) -> Iterator[range]:
    return (numbers[start : start + size] for start in range(0, len(numbers), size))


def _generate(numbers: range) -> NDArray[np.uint8]:
    """A row of bytes for each record: a random key, its number and random filler, with markers."""
    # After n steps x is C * (A**n - 1) / (A - 1), so any map can start anywhere.
    x = _C * ((pow(_A, numbers.start, (_A - 1) << 128) - 1) // (_A - 1))
    random = b"".join([(x := (_A * x + _C) & _MASK).to_bytes(16) for _ in numbers])
    serial = np.arange(numbers.start, numbers.stop, dtype=">u8").tobytes()

    def rows(data: bytes) -> NDArray[np.uint8]:
        return np.frombuffer(data, np.uint8).reshape(len(numbers), -1)

    records = np.empty((len(numbers), RECORD_SIZE), np.uint8)
    records[:, :10] = rows(random)[:, :10]
    records[:, 10:28] = list(b"\x00\x11" + b"0" * 16)
    records[:, 28:44] = rows(serial.hex().upper().encode())
    records[:, 44:48] = list(b"\x88\x99\xaa\xbb")
    records[:, 48:96] = rows(random.hex().upper().encode())[:, 20:].repeat(4, axis=1)
    records[:, 96:] = list(b"\xcc\xdd\xee\xff")
    return records


def _column(rows: NDArray[np.uint8]) -> pa.Array:
    count, width = rows.shape
    fixed = pa.Array.from_buffers(pa.binary(width), count, [None, pa.py_buffer(rows.tobytes())])
    return fixed.cast(pa.large_binary())


def _add_to_checksum(records: Iterable[bytes]) -> int:
    checksum = sum(map(zlib.crc32, records))
    rr.counter("tera", "checksum").add(checksum)
    return checksum


@rr.batch
def _check_batch(records: pa.RecordBatch) -> pa.RecordBatch:
    """Check the order inside a batch, and describe the batch to the one reducer."""
    keys, file = records["key"], rr.context().input_file
    if backward := pc.indices_nonzero(pc.less(keys[1:], keys[:-1])).to_pylist():
        raise _out_of_order(file, *keys[backward[0] :][:2].to_pylist())
    whole = map(bytes.__add__, keys.to_pylist(), records["value"].to_pylist())
    summary = {
        "file": file,
        "first": keys[0].as_py(),
        "last": keys[-1].as_py(),
        "records": len(keys),
        "checksum": _add_to_checksum(whole),
    }
    return pa.record_batch({"key": [0], "value": [summary]})


def _check_seams(_: int, batches: Iterator[dict[str, Any]]) -> Iterator[tuple[str, int | str]]:
    """Check the order between batches, which arrive in the order of the input."""
    last, records, checksum = b"", 0, 0
    for batch in batches:
        if batch["first"] < last:
            raise _out_of_order(batch["file"], last, batch["first"])
        last = batch["last"]
        records += batch["records"]
        checksum += batch["checksum"]
    yield "checksum", f"{checksum:x}"
    yield "records", records


def _out_of_order(file: str | None, earlier: bytes, later: bytes) -> RayReduceError:
    return RayReduceError(
        f"The records are out of order: in {file}, the key {later.hex()} comes after "
        f"{earlier.hex()}. The input should be the output of terasort."
    )
