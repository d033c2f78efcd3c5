"""A batch as the bytes of an Arrow IPC stream, with its own types."""

import pyarrow as pa

from rayreduce.records.batch import Batch
from rayreduce.records.columns import storable


def encode_batch(batch: Batch, codec: str | None = None) -> pa.Buffer:
    columns = pa.RecordBatch.from_arrays([batch.keys, storable(batch.values)], ["key", "value"])
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression=codec, use_threads=False)
    with pa.ipc.new_stream(sink, columns.schema, options=options) as stream:
        stream.write_batch(columns)
    return sink.getvalue()


def decode_batch(payload: bytes) -> Batch:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    return Batch(*pa.ipc.open_stream(payload, options=options).read_next_batch().columns)
