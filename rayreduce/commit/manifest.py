"""The list of everything that a commit will do, stored so that any process can finish it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgpack

from rayreduce.commit.areas import Staged
from rayreduce.commit.record import TEMPORARY, Record
from rayreduce.errors import RayReduceError
from rayreduce.fs.stores import Entry, store_of
from rayreduce.fs.uris import join

VERSION = 2


@dataclass(frozen=True)
class Manifest:
    record: Record
    """What the output will hold."""
    new: Sequence[Staged]
    dropped: Sequence[str]
    """The old files to delete before any new file is placed."""
    replaced: Mapping[str, str]
    """The version of each old file that stays until a new one overwrites it.

    On GCS, that is how the old file is told from the new one.
    """
    areas: Sequence[str]
    """The areas to discard at the end: the job's own, and those of the jobs that it supersedes."""

    def encode(self) -> bytes:
        fields = {"version": VERSION, **vars(self), "record": self.record.encode()}
        return bytes(msgpack.packb(fields))


def read_manifest(file: Entry, output: str, job: str) -> Manifest:
    try:
        stored = msgpack.unpackb(store_of(output).read(file))
        if stored["version"] > VERSION:
            raise RayReduceError(
                f"A newer rayreduce left a commit unfinished in {output}. Upgrade this one."
            )
        if stored["version"] == 1:
            manifest = _from_version_1(stored, output, job)
        else:
            record = Record.decode(stored["record"], file.location)
            new = [Staged(*each) for each in stored["new"]]
            manifest = Manifest(record, new, stored["dropped"], stored["replaced"], stored["areas"])
        paths = (
            path for each in manifest.new for path in (each.name, each.source, each.area or job)
        )
        if any(".." in p.split("/") or not p for p in (*paths, *manifest.dropped, *manifest.areas)):
            raise ValueError
    except (ValueError, KeyError, TypeError):
        raise RayReduceError(f"{file.location} is damaged. Remove the output folder.") from None
    return manifest


def _from_version_1(stored: dict[str, Any], output: str, job: str) -> Manifest:
    """Convert a version 1 manifest.

    It has only the `old` names and the folder of each `new` file, so sizes come from a listing.
    """
    found = store_of(output).files(output)
    new = []
    for name, folder in stored["new"].items():
        file = found.get(join(TEMPORARY, job, folder, name)) or found.get(name)
        new.append(Staged(name, file.size if file else -1, f"{folder}/{name}"))
    parts = {f.name: f.size for f in new if f.name.rpartition("/")[2].startswith("part-")}
    record = Record(job, parts, {f.name: f.size for f in new if f.name not in parts})
    # Version 1 had a new file replace the old one of its name, which HDFS cannot do in one step.
    waiting = {f.name for f in new if join(TEMPORARY, job, f.source) in found}
    kept = stored["new"].keys() - (waiting if store_of(output).has_folders else set())
    return Manifest(record, new, [name for name in stored["old"] if name not in kept], {}, [job])
