"""A batch as the bytes of an Arrow IPC stream, with its own types."""

import pyarrow as pa

from rayreduce.records.batch import Batch
from rayreduce.records.columns import storable


def as_rows(batch: Batch) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([batch.keys, storable(batch.values)], ["key", "value"])


def encode_rows(rows: pa.RecordBatch, codec: str | None = None) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression=codec, use_threads=False)
    with pa.ipc.new_stream(sink, rows.schema, options=options) as stream:
        stream.write_batch(rows)
    return sink.getvalue()


def decode_rows(payload: bytes) -> pa.RecordBatch:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    return pa.ipc.open_stream(payload, options=options).read_next_batch()


def encode_batch(batch: Batch, codec: str | None = None) -> pa.Buffer:
    return encode_rows(as_rows(batch), codec)


def decode_batch(payload: bytes) -> Batch:
    return Batch(*decode_rows(payload).columns)
