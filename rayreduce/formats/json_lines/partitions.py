"""The types of partition columns in JSON lines, whose files have nowhere to record them.

Where a folder's name would suggest the wrong type, as for the text "7", the part's name has each
column's: `code=7/hour=1/part-00000.str.int.jsonl`.
"""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

import pyarrow as pa

from rayreduce.formats.files import FileSplit
from rayreduce.formats.partitions.folders import column_of
from rayreduce.formats.partitions.types import JSON_GUESSES, inferred_type
from rayreduce.formats.partitions.values import Texts
from rayreduce.formats.schemas import merge_schemas

_TYPES = {"str": pa.string(), "float": pa.float64(), "int": pa.int64(), "bool": pa.bool_()}
_TAGGED = re.compile(rf"part-\d+((?:\.(?:{'|'.join(_TYPES)}))+)\.jsonl")


def _tag(kind: pa.DataType) -> str:
    """The tag for a type. JSON has dates, decimals and the like only as text."""
    if pa.types.is_integer(kind):
        return "int"
    if pa.types.is_floating(kind):
        return "float"
    return "bool" if kind == pa.bool_() else "str"


@lru_cache(4096)
def _suggested(text: str) -> str:
    return _tag(inferred_type([text], JSON_GUESSES))


def tagged_name(name: str, types: pa.Schema, texts: Texts) -> str:
    tags = list(map(_tag, types.types))
    pairs = zip(texts, tags, strict=True)
    is_plain = all(text is None or _suggested(text) == tag for text, tag in pairs)
    return name if is_plain else ".".join([name, *tags])


def _tags_of(file: str) -> dict[str, str]:
    *folders, name = file.split("/")
    tags = match[1].split(".")[1:] if (match := _TAGGED.match(name)) else []
    columns = zip(map(column_of, reversed(folders)), reversed(tags), strict=False)
    return {column[0]: tag for column, tag in columns if column and column[1] is not None}


def tagged_type(name: str, parts: Iterable[FileSplit]) -> pa.DataType | None:
    tags = {_tags_of(part.source).get(name) for part in parts}
    return next((kind for tag, kind in _TYPES.items() if tag in tags), None)


def check_one_type(files: Sequence[str], depth: int) -> None:
    """Refuse a partition column that is text in one task's parts and numbers in another's."""
    seen: dict[tuple[str, str], None] = {}
    for file in files:
        tags = _tags_of(file)
        for name, text in filter(None, map(column_of, file.split("/")[-depth - 1 : -1])):
            if text is not None:
                seen[name, tags.get(name) or _suggested(text)] = None
    merge_schemas(pa.schema({name: _TYPES[tag]}) for name, tag in seen)
