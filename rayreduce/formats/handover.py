"""The records that one stage of a pipeline leaves for the next. They stay where it wrote them."""

from collections.abc import Sequence
from typing import NamedTuple

import msgpack

from rayreduce.commit.areas import AreaGone, Staged, area_of
from rayreduce.formats.files import FileSplit, whole_splits
from rayreduce.formats.finding import InputFile
from rayreduce.formats.record_file import RecordInput
from rayreduce.fs.stores import store_of


class Handover(NamedTuple):
    """What the stage's winning attempts wrote. It is kept in the job's area, as a file."""

    parts: Sequence[Staged]
    side_files: Sequence[Staged]
    status: bytes = b""
    """The stage's figures, which a resume gives back to the scheduler."""

    @staticmethod
    def name(stage: int) -> str:
        return f"stage-{stage}"

    def encode(self) -> bytes:
        return bytes(msgpack.packb(self))

    @staticmethod
    def decode(data: bytes) -> "Handover":
        parts, side_files, *status = msgpack.unpackb(data)
        return Handover([Staged(*f) for f in parts], [Staged(*f) for f in side_files], *status)

    @staticmethod
    def read(location: str) -> "Handover":
        store = store_of(location)
        if (file := store.file(location)) is None:
            raise AreaGone(location)
        return Handover.decode(store.read(file))


class HandoverInput(RecordInput):
    """Reads the parts that a `Handover` lists. Its source is the location of that file."""

    def find(self, source: str) -> Sequence[FileSplit]:
        output, _, job, _ = source.rsplit("/", 3)
        area, parts = area_of(output, job), Handover.read(source).parts
        found = area.find(parts)
        for part in parts:
            if part.source not in found or found[part.source].size != part.size:
                raise AreaGone(area.location_of(part))
        return whole_splits([InputFile(found[part.source]) for part in parts])
