"""The record of a job's files, which stays beside them.

It is JSON: the `version`, and the fields of `Record`. Files are given by relative path and size.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from rayreduce.errors import RayReduceError
from rayreduce.fs.stores import Entry, store_of

SUCCESS = "_SUCCESS"
TEMPORARY = "_temporary"
MANIFEST = ".manifest"
RECORD = ".rayreduce/_files"  # in a folder, so that no tool's `OUTPUT/*` takes it for data
NAMED = "_outputs"  # holds a folder for each named output
VERSION = 1

OURS = re.compile(r"\d{8}-\d{6}-[0-9a-f]{6}(\.manifest|\.lock-\w+)?")
"""The names that jobs create in _temporary. Each starts with a job's id."""


@dataclass(frozen=True)
class Record:
    job: str
    parts: Mapping[str, int]
    side_files: Mapping[str, int] = field(default_factory=dict)
    """The files that are not main parts, including those of the named outputs."""
    notes: tuple[str, ...] = ()
    """Notes from the output format, for whatever reads the parts."""
    outputs: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The notes of each named output."""
    earlier: tuple["Record", ...] = ()
    """In a table whose partitions were replaced: what is left of each earlier commit."""
    replaced_by: str = ""
    """In an `earlier` record: the job that replaced some of its files."""

    @property
    def commits(self) -> tuple["Record", ...]:
        return (*self.earlier, self)

    @property
    def own_files(self) -> dict[str, int]:
        return {**self.parts, **self.side_files}

    @cached_property
    def files(self) -> dict[str, int]:
        return {name: size for each in self.commits for name, size in each.own_files.items()}

    def parts_of(self, output: str | None) -> list[str]:
        """The files of a named output, or with None the main parts."""
        if output is None:
            return list(self.parts)
        return [name for name in self.side_files if name.startswith(named_folder(output))]

    @cached_property
    def notes_by_part(self) -> dict[str, tuple[str, ...]]:
        """The notes of each data file, including those of named outputs and earlier commits."""
        notes = {}
        for each in self.commits:
            notes.update(dict.fromkeys(each.parts, each.notes))
            for output, its_notes in each.outputs.items():
                notes.update(dict.fromkeys(each.parts_of(output), its_notes))
        return notes

    def encode(self) -> bytes:
        return json.dumps({"version": VERSION, **asdict(self)}, indent=0).encode()

    @staticmethod
    def decode(data: bytes, location: str) -> "Record":
        try:
            stored = json.loads(data)
            if stored["version"] > VERSION:
                raise RayReduceError(f"A newer rayreduce wrote {location}. Upgrade this one.")
            return _record(stored)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise RayReduceError(
                f"{location}, the record of a job's files, is damaged. Delete it, and the folder "
                "is taken as it stands."
            ) from None


def _record(stored: dict[str, Any]) -> Record:
    return Record(
        stored["job"],
        dict(stored["parts"]),
        dict(stored["side_files"]),
        tuple(stored["notes"]),
        {name: tuple(notes) for name, notes in dict(stored.get("outputs", {})).items()},
        tuple(map(_record, stored.get("earlier", ()))),
        stored.get("replaced_by", ""),
    )


def areas_among(names: Iterable[str]) -> list[str]:
    """Of the names in _temporary, those that are jobs' areas and not locks or manifests."""
    return [name for name in names if OURS.fullmatch(name) and "." not in name]


def named_folder(output: str) -> str:
    return f"{NAMED}/{output}/"


@lru_cache(8)
def read_record(file: Entry) -> Record:
    return Record.decode(store_of(file.location).read(file), file.location)
