"""Built-in jobs over lines of text."""

import re
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from rayreduce.api.job import Job
from rayreduce.errors import RayReduceError
from rayreduce.formats.text.plain import TextInput
from rayreduce.spec.aggregators import Count
from rayreduce.spec.partitioners import RangePartitioner
from rayreduce.spec.roles import batch


def _as_keys(keys: pa.Array) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([keys, pa.nulls(len(keys))], ["key", "value"])


@batch
def _words(lines: pa.RecordBatch) -> pa.RecordBatch:
    words = pc.utf8_split_whitespace(lines["value"]).flatten()
    return _as_keys(words.filter(pc.binary_length(words).cast(pa.bool_())))


@batch
def _lines(lines: pa.RecordBatch) -> pa.RecordBatch:
    return _as_keys(lines["value"])


def wordcount(encoding: str = "utf-8", detect: bool = True) -> Job:
    """Count the words, as `str.split` finds them."""
    return Job(_words, Count(), input_format=TextInput(encoding, detect=detect), name="wordcount")


def sort(detect: bool = True) -> Job:
    """Sort the lines by their bytes, as `LC_ALL=C sort` does, into parts that are in order."""
    as_bytes = TextInput(encoding=None, detect=detect)
    return Job(_lines, partitioner=RangePartitioner(), input_format=as_bytes, name="sort")


def grep(
    pattern: str, ignore_case: bool = False, encoding: str = "utf-8", detect: bool = True
) -> Job:
    """Keep the lines in which a Python regular expression matches, in their order."""
    try:
        search = re.compile(pattern, re.IGNORECASE if ignore_case else 0).search
    except re.error as error:
        raise RayReduceError(f"The pattern {pattern!r} is not valid: {error}.") from None

    @batch
    def matching(lines: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        found = list(filter(search, lines["value"].to_pylist()))
        yield _as_keys(pa.array(found, pa.large_string()))

    return Job(matching, reducers=0, input_format=TextInput(encoding, detect=detect), name="grep")
