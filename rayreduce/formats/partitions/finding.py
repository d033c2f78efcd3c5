"""Which of the folders above an input's files are columns."""

from collections.abc import Collection, Sequence
from functools import cache

from rayreduce.errors import RayReduceError
from rayreduce.formats.files import FileSplit
from rayreduce.formats.partitions.folders import column_of, noted_columns
from rayreduce.fs.uris import path_of

MAX_NAMES = 100  # more means that the folders only happen to have = in their names
TURN_OFF = "To read the files without their folders' columns, pass partitioning=False."

Found = dict[str, str | None]
"""The text of each column that a file's folders give it."""


def folder_texts(source: str, files: Sequence[FileSplit], named: Collection[str]) -> list[Found]:
    """For each file, the columns from its folders below the literal prefix of `source`.

    A folder within that prefix counts only if its column is `named`, or `partition_by` made it.
    """
    start = path_of(source).split("/")

    @cache
    def texts(folder: str, notes: tuple[str, ...]) -> Found:
        steps = path_of(folder).split("/")
        columns, noted = list(map(column_of, steps)), noted_columns(notes)
        first = next((n for n, step in enumerate(steps) if [step] != start[n : n + 1]), len(steps))
        if noted and [each and each[0] for each in columns[-len(noted) :]] == noted:
            first = min(first, len(steps) - len(noted))
        below = list(filter(None, columns[first:]))
        if len(found := dict(below)) < len(below):
            raise RayReduceError(f"Two folders of {folder} name the same column. {TURN_OFF}")
        above = filter(None, columns[:first])
        return {name: text for name, text in above if name in named} | found

    return [texts(file.source.rpartition("/")[0], file.notes) for file in files]


def texts_by_column(found: Sequence[Found], source: str) -> dict[str, list[str]]:
    """The distinct texts of each column, without null."""
    columns: dict[str, dict[str | None, None]] = {}
    for each in found:
        for name, text in each.items():
            columns.setdefault(name, {})[text] = None
    if len(columns) > MAX_NAMES:
        raise RayReduceError(f"The folders of {source} name over {MAX_NAMES} columns. {TURN_OFF}")
    return {name: [e for e in texts if e is not None] for name, texts in columns.items()}
