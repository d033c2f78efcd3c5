"""Columns to and from one Arrow IPC buffer, for spill files and the shuffle."""

from collections.abc import Sequence

import pyarrow as pa


def serialise(columns: Sequence[pa.Array], note: bytes = b"") -> pa.Buffer:
    """Unlike a pickle, the buffer holds only the rows of a slice, and not all of its parent."""
    names = [str(position) for position in range(len(columns))]
    batch = pa.RecordBatch.from_arrays(list(columns), names, metadata={b"note": note})

    def write(sink: pa.NativeFile) -> None:
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_batch(batch)

    write(counter := pa.MockOutputStream())
    buffer = pa.allocate_buffer(counter.size())
    write(pa.FixedSizeBufferWriter(buffer))
    return buffer


def deserialise(buffer: pa.Buffer | bytes) -> tuple[list[pa.Array], bytes]:
    """The columns, which point into `buffer`, and the note."""
    batch = pa.ipc.open_stream(buffer).read_next_batch()
    return batch.columns, batch.schema.metadata[b"note"]
