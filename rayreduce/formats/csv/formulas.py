"""Escapes CSV cells that a spreadsheet would run as formulas, and unescapes them on reading."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreduce.context import running_task
from rayreduce.formats.buffers import concatenate, rewrite_rows
from rayreduce.records.arrays import bytes_column
from rayreduce.records.batch import Batch
from rayreduce.records.columns import byte_ranges

ESCAPED = "escaped formulas"
"""The note, in the record of a job's files, by which a reader knows to remove the apostrophes."""

# Text that a spreadsheet would run: anything after "=", and after "+", "-" or "@" a function call,
# a link to another program, a cell's address or a sum. Numbers, @names and most prose are not.
_FORMULA = (
    r"(?s)'*[\t\r\n ]*(?:=.|[-+@](?:.*[A-Za-z][\w.]*\(|.*\|.*!|[-+@=( ]*\$?[A-Z]{1,3}\$?\d+\b"
    r"|[-+@=( ]*[\d.]+[ )]*[+*/^&]))"
)
_FORMULA_STARTS = np.isin(np.arange(256), list(b"'\t\r\n =-+@"))


def escape_formulas(cells: pa.Array) -> pa.Array:
    """Put an apostrophe, which spreadsheets take to mean text, before each formula-like cell."""
    offsets, data = byte_ranges(cells)
    if (
        not len(data)
        or not (rows := _FORMULA_STARTS.take(data.take(offsets[:-1], mode="clip"))).any()
    ):
        return cells

    def escape(suspects: pa.Array) -> pa.Array:
        runnable = pc.match_substring_regex(suspects, f"^{_FORMULA}")
        if runnable.true_count and (task := running_task()):
            task.counter("task", "escaped_cells").add(runnable.true_count)
        return pc.if_else(runnable, concatenate([b"'", suspects]), suspects)

    return rewrite_rows(cells, rows, escape)


def unescape_formulas(cells: pa.Array) -> pa.Array:
    if not pc.starts_with(cells, "'").true_count:
        return cells
    return pc.replace_substring_regex(cells, f"^'({_FORMULA})", r"\1", max_replacements=1)


def unescape_table(batch: Batch) -> Batch:
    names = bytes_column([name.encode() for name in batch.values.type.names])
    columns = [
        unescape_formulas(column) if column.type in (pa.string(), pa.large_string()) else column
        for column in batch.values.flatten()
    ]
    plain_names = unescape_formulas(names.view(pa.large_string())).to_pylist()
    return Batch.of_table(pa.RecordBatch.from_arrays(columns, plain_names), batch.offsets)
