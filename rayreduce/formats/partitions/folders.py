"""Hive's names for folders: `column=value`, with some characters percent-encoded."""

import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from rayreduce.errors import RayReduceError, brief
from rayreduce.formats.spool import check_length

NULL = "__HIVE_DEFAULT_PARTITION__"

# Hive's own list. Other characters must stay as they are: Spark would not decode them as UTF-8.
_ESCAPED = re.compile(r"""[\x00-\x1f\x7f"#%'*/:=?\\{\[\]^]""")
_NOTE = "partition_by="


class FolderColumn(NamedTuple):
    """A column that has one value throughout a file, because a folder above it says so."""

    name: str
    text: str | None
    kind: pa.DataType


def check_name(name: str) -> None:
    """Refuse a column name that other programs would misread in a folder's name.

    pandas skips hidden folders, and DuckDB and Polars do not decode a column's name.
    """
    if not name or name.startswith(("_", ".")) or _ESCAPED.search(name):
        raise RayReduceError(
            f"partition_by cannot use the column {name!r}, since other programs would misread its "
            "folders. Give it a name that starts with a letter, and has no punctuation but _ or -."
        )
    check_length(f"{name}=", f"partition_by names the column {brief(name)}")


def path_for(names: Iterable[str], texts: Iterable[str | None]) -> str:
    steps = []
    for name, text in zip(names, texts, strict=True):
        if text == NULL:
            raise RayReduceError(
                f"The partition column {name!r} holds the text {NULL}, which would be read back "
                "as null. Replace it, by None if that is what it means."
            )
        steps.append(f"{name}={NULL if text is None else _ESCAPED.sub(_encoded, text)}")
    path = "/".join(steps)
    check_length(path, f"partition_by gave the folder {brief(path)}")
    return path


def _encoded(match: re.Match[str]) -> str:
    return f"%{ord(match[0]):02X}"


def column_of(folder: str) -> tuple[str, str | None] | None:
    """The name and the text of a folder's column, if it has one."""
    name, mark, text = folder.partition("=")
    if not (name and mark) or "=" in text:
        return None
    return _decoded(name), None if text == NULL else _decoded(text)


def _decoded(text: str) -> str:
    try:
        return unquote(text, errors="strict")
    except UnicodeError:  # so its writer did not encode it
        return text


def note_for(names: Iterable[str]) -> str:
    """Tells a reader, through the record of a job's files, which columns the folders hold."""
    return _NOTE + "/".join(names)


def noted_columns(notes: Iterable[str]) -> list[str]:
    return next((e.removeprefix(_NOTE).split("/") for e in notes if e.startswith(_NOTE)), [])
