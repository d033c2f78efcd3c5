"""Hadoop's partitioners, so that each key lands in the part where Hadoop puts it."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rayreduce.compat.streaming import hashing
from rayreduce.compat.streaming.keyfields import KeyFields
from rayreduce.compat.streaming.ordering import plain_keys
from rayreduce.formats.buffers import concatenate, gather
from rayreduce.formats.printing import or_empty, print_column
from rayreduce.spec.partitioners import Partitioner


class HadoopPartitioner(Partitioner):
    """Hadoop's HashPartitioner."""

    def assign(self, keys: pa.Array, reducers: int) -> np.ndarray:
        if reducers == 1 or not len(keys):
            return np.zeros(len(keys), np.int64)
        return ((self.hash(plain_keys(keys)) & 0x7FFFFFFF) % reducers).astype(np.int64)

    def hash(self, keys: pa.Array) -> hashing.Hashes:
        return hashing.hash_writables(keys)


@dataclass(frozen=True)
class KeyFieldPartitioner(HadoopPartitioner):
    """Hadoop's KeyFieldBasedPartitioner."""

    fields: KeyFields | None

    def hash(self, keys: pa.Array) -> hashing.Hashes:
        keys = or_empty(print_column(keys))
        if self.fields is None:
            return hashing.hash_strings(keys)
        located = self.fields.locate(hashing.through_strings(keys))
        chosen = [gather(parts.data, parts.starts, parts.ends) for _, parts in located]
        return hashing.hash_bytes(concatenate(chosen) if chosen[1:] else chosen[0], seed=0)
