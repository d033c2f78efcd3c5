"""A commit that replaces some partitions of a table, and keeps the others.

A part's folder is its partition, and a named output may have the same partitions. A run's other
files stay for as long as any of its partitions does. Runs may overlap, but of two that write one
partition, the first to commit wins.
"""

import json
import re
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from urllib.parse import unquote

from rayreduce.commit.areas import PARTS, Area, Staged, area_of
from rayreduce.commit.record import (
    NAMED,
    RECORD,
    SUCCESS,
    TEMPORARY,
    Record,
    areas_among,
    read_record,
)
from rayreduce.errors import RayReduceError
from rayreduce.fs.listing import is_hidden
from rayreduce.fs.stores import Entry
from rayreduce.fs.uris import join, name_of

SEEN = "seen"
"""A file in the run's area, which lists the jobs that had files in the table when it began."""

_ABANDONED = 30 * 24 * 3600  # seconds after which a run that has not committed is taken for dead
_UNKNOWN = ""  # stands for the job that wrote a table with no record

Partition = tuple[str, ...]


def _partition_of(name: str) -> Partition:
    """The folders of a file's path, unescaped, since tools differ in what they escape."""
    return tuple(map(unquote, name.split("/")[:-1]))


def _partition_within_output(name: str) -> Partition:
    """Like `_partition_of`, but without the two folders that hold a named output."""
    partition = _partition_of(name)
    return partition[2:] if name.startswith(f"{NAMED}/") else partition


def _columns_of(partition: Partition) -> list[str]:
    return [step.partition("=")[0] for step in partition]


class PartitionedTable:
    def __init__(self, output: str, columns: Sequence[str], files: Mapping[str, Entry]) -> None:
        """`files` is the output's current content, already checked to be written by jobs."""
        self._output, self._files, self._columns = output, files, list(columns)
        if RECORD in files:
            self._commits = read_record(files[RECORD]).commits
        else:
            sizes = {name: entry.size for name, entry in files.items() if name != SUCCESS}
            checksums = {n: size for n, size in sizes.items() if is_hidden(name_of(n))}
            parts = {name: size for name, size in sizes.items() if name not in checksums}
            self._commits = (Record(_UNKNOWN, parts, checksums),)
        self._parts = [name for each in self._commits for name in each.parts if name in files]
        self._check(list(columns))

    def _check(self, columns: list[str]) -> None:
        if self._parts and SUCCESS not in self._files:
            raise self._refusal(f"it has no {SUCCESS}, so it may not be whole")
        for partition in dict.fromkeys(map(_partition_of, self._parts)):
            if (found := _columns_of(partition)) != columns:
                how = f"partitioned by {found}" if found else "not partitioned"
                raise self._refusal(f"it is {how}, and this job has partition_by={columns}")

    def _refusal(self, why: str) -> RayReduceError:
        return RayReduceError(
            f"Cannot replace partitions of {self._output}: {why}. Name a new folder, or replace "
            "the whole table with overwrite=True."
        )

    def jobs(self) -> bytes:
        """The ids of the jobs that have files in the table, encoded for the `SEEN` file."""
        return json.dumps([each.job for each in self._commits]).encode()

    def examples(self, record: Record) -> dict[str | None, str]:
        """The latest file that will stay beside `record`'s, for each output that has partitions.

        The table's is under None. Each has the same file format as the new ones.
        """
        found: dict[str | None, str] = {}
        earlier = self.after(record, [each.job for each in self._commits]).earlier
        partitioned = set(self._in_partitions(record))
        for output in None, *record.outputs:
            *old, new = (each.parts_of(output) for each in (*earlier, record))
            kinds = {_kind_of(name) for name in new if name in partitioned}
            staying = reversed([name for names in old for name in names if name in self._files])
            if name := next((name for name in staying if _kind_of(name) in kinds), None):
                found[output] = join(self._output, name)
        return found

    def _in_partitions(self, commit: Record) -> list[str]:
        """A commit's parts, and those of its named outputs that have the table's partitions."""
        named = (name for name in commit.side_files if name.startswith(f"{NAMED}/"))
        alike = (n for n in named if _columns_of(_partition_within_output(n)) == self._columns)
        return [*commit.parts, *alike]

    def after(self, record: Record, seen: Collection[str]) -> Record:
        """The record of the whole table after `record`'s files have replaced their partitions."""
        partitions, names = set(map(_partition_of, record.parts)), record.own_files
        written = set(map(_partition_of, self._in_partitions(record)))
        folders = set(map(_partition_of, self._parts))

        def staying(files: Mapping[str, int]) -> dict[str, int]:
            """The files that stay. A lost part stays listed, so that readers notice the loss."""
            return {
                name: size
                for name, size in files.items()
                if (name in self._files or _partition_of(name) in folders)
                and name not in names
                and _partition_within_output(name) not in partitions
                and _partition_of(name) not in written
            }

        earlier = []
        for commit in self._commits:
            left = replace(
                commit,
                parts=staying(commit.parts),
                side_files=staying(commit.side_files),
                earlier=(),
            )
            if going := (commit.own_files.keys() & self._files.keys()) - left.own_files.keys():
                if commit.job not in seen:
                    raise RayReduceError(
                        f"While this job ran, job {commit.job} wrote {min(going)} in "
                        f"{self._output}, which this one would replace. Run it again if it should."
                    )
                left = replace(left, replaced_by=record.job)
            if self._in_partitions(left) or (left.side_files and not self._in_partitions(commit)):
                earlier.append(left)
        values = {_values_in(partition): partition for partition in partitions}
        for name in (name for each in earlier if each.job == _UNKNOWN for name in each.parts):
            if ours := values.get(_values_in(_partition_of(name))):
                raise self._refusal(
                    f"another program wrote {name.rpartition('/')[0]}, which readers may take for "
                    f"this job's {'/'.join(ours)}"
                )
        kinds = {_kind_of(name) for each in (*earlier, record) for name in each.parts}
        if len(kinds) > 1:
            raise self._refusal(f"it would hold both {' and '.join(sorted(kinds))} files")
        return replace(record, earlier=tuple(earlier))


def _values_in(partition: Partition) -> tuple[object, ...]:
    """A partition's values, normalised so that `k=1` equals `k=01`, and `k=true` `k=True`."""

    def value(text: str) -> object:
        if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", text):
            return Decimal(text)
        return text.lower() if text.lower() in ("true", "false") else text

    return tuple(value(step.partition("=")[2]) for step in partition)


def _kind_of(name: str) -> str:
    kinds = {"parquet": "Parquet", "orc": "ORC", "avro": "Avro"}
    found = (kinds[each] for each in name_of(name).split(".") if each in kinds)
    return next(found, "CSV" if ".csv" in name_of(name) else "JSON")


def seen_by(area: Area, parts: Iterable[Staged]) -> set[str]:
    """The jobs that had committed before each of the runs that wrote `parts` began."""
    areas = [area, *(area_of(area.output, name) for name in {p.area for p in parts} if name)]
    seen = [set(json.loads(each.read(SEEN) or b"[]")) for each in areas]
    area.check()
    return set.intersection(*seen)


def superseded_areas(record: Record, found: Collection[str]) -> Iterator[str]:
    """The areas, among the paths `found` in the output, of runs that this commit rules out."""
    partitions = set(map(_partition_of, record.parts))
    oldest = time.strftime("%Y%m%d", time.gmtime(time.time() - _ABANDONED))
    for name in found:
        first, area, *rest = (*name.split("/", 3), "")
        if first == TEMPORARY and areas_among([area]):
            is_draft = len(rest) == 3 and rest[0].startswith(PARTS)
            is_rival = is_draft and _partition_of(rest[1]) in partitions
            if is_rival or area < oldest or join(TEMPORARY, area, SEEN) not in found:
                yield area
