"""The files of `result.outputs["bad_records"]`: a JSON object on each line.

It has the `file`, `offset`, `reason`, `key` and `record`. Where JSON cannot hold the key and the
record as they are, it has them as text, and their `pickle` too.
"""

import base64
import json
import math
import pickle
from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow as pa

from rayreduce.formats.files import FileInputFormat, FileOutputFormat, FileSplit
from rayreduce.formats.protocols import BadRecord
from rayreduce.records.batch import Batch
from rayreduce.records.columns import dumps
from rayreduce.sizes import MiB

_TEXT = pa.large_string()
_SCHEMA = pa.schema(
    {"file": _TEXT, "offset": pa.int64(), "reason": _TEXT, "key": _TEXT, "record": _TEXT}
)


class RejectsOutput(FileOutputFormat):
    _extension = ".ndjson"  # so that no table's `**/*.jsonl` matches it

    def write(self, file: BinaryIO, batch: Batch) -> None:
        for _, reject in batch:
            pair = reject["key"], reject["record"]
            if not all(map(_fits_json, pair)):
                reject["key"], reject["record"] = map(_as_text, pair)
                reject["pickle"] = base64.b64encode(dumps(pair)).decode()
            file.write(json.dumps(reject, ensure_ascii=False).encode(errors="replace") + b"\n")

    def empty_schema(self) -> pa.Schema:
        return _SCHEMA

    def input_format(self) -> "RejectsInput":
        return RejectsInput()


class RejectsInput(FileInputFormat):
    """Reads bad records back as `None` and a dict. As a table, keys and records are text."""

    def _rejects(self, file: BinaryIO) -> Iterator[list[dict[str, Any]]]:
        while lines := file.readlines(MiB):
            yield list(map(json.loads, lines))

    def read(self, file: BinaryIO, split: FileSplit) -> Iterator[Batch]:
        for rejects in self._rejects(file):
            for reject in rejects:
                if pickled := reject.pop("pickle", None):
                    reject["key"], reject["record"] = pickle.loads(base64.b64decode(pickled))
            yield Batch.of([None] * len(rejects), rejects)

    def batch_reader(self, split: FileSplit) -> Iterator[Batch | BadRecord]:
        def tables(file: BinaryIO, _: FileSplit) -> Iterator[Batch]:
            for rejects in self._rejects(file):
                for reject in rejects:
                    reject.update({name: _as_text(reject[name]) for name in ("key", "record")})
                yield Batch.of_table(pa.RecordBatch.from_pylist(rejects, _SCHEMA))

        return self._read_each(split, tables)


def _fits_json(value: Any, depth: int = 50) -> bool:
    """Whether `value` would survive a round trip through JSON unchanged."""
    kind = type(value)
    if kind is dict and depth:
        names = all(type(name) is str and _fits_json(name) for name in value)
        return names and all(_fits_json(each, depth - 1) for each in value.values())
    if kind is list and depth:
        return all(_fits_json(each, depth - 1) for each in value)
    if kind is str:
        return bool(value.isascii() or value.encode(errors="replace").decode() == value)
    if kind is int:
        return bool(value.bit_length() < 10_000)  # Python will not print a much longer one
    return math.isfinite(value) if kind is float else value is None or kind is bool


def _as_text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value and value.encode(errors="backslashreplace").decode()
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    try:
        return json.dumps(value, ensure_ascii=False, default=str)
    except (TypeError, ValueError, RecursionError):
        return f"<{type(value).__name__}>"
