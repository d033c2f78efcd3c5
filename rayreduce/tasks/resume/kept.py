"""What an area holds for a resume. Whatever cannot be read is simply not kept.

run                    the `ResumeState`, written by the first plan
stage-N                the `Handover` of each stage that has finished
receipt-N-TOKEN        a `Receipt`, from each attempt that has finished a part of stage N
"""

import json
import secrets
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, takewhile
from typing import NamedTuple, TypeVar

import msgspec

from rayreduce.commit.areas import Area, Staged
from rayreduce.formats.handover import Handover
from rayreduce.fs.stores.base import Entry, FileChanged
from rayreduce.fs.uris import join
from rayreduce.spec.work import KeptPart
from rayreduce.tasks.resume.fingerprints import Fingerprint
from rayreduce.tasks.writing import parts_and_side_files

STATE = "run"
REFUSED = "refused"
"""A marker: the last commit rejected the parts, so a resume must write them again."""

_T = TypeVar("_T")


@dataclass(frozen=True)
class Receipt:
    plan: int
    """A checksum of what the stage's tasks were told."""
    parts: int
    """How many parts the stage has."""
    part: KeptPart


@dataclass(frozen=True)
class ResumeState:
    stages: tuple[Fingerprint, ...]
    sources: str
    """A digest of the names of its inputs."""
    input: str
    """A digest of the inputs' versions."""
    began: int
    resumed: tuple[str, ...] = ()
    """The areas of the earlier runs that it has taken over."""
    kept_stages: int = 0
    kept_parts: tuple[Receipt, ...] = ()
    """The finished parts of the stage after the kept stages."""


class Work(NamedTuple):
    """What a run has finished."""

    stages: list[Handover]
    receipts: list[Receipt]
    """The finished parts of the stage after those in `stages`."""

    def files(self, state: ResumeState) -> Iterator[tuple[list[Staged], list[Staged]]]:
        """For each stage and then each receipt: (files for the next stage, files to publish)."""
        for stage in self.stages:
            yield list(stage.parts), list(stage.side_files)
        number, stages = len(self.stages), len(state.stages)
        for receipt in self.receipts:
            parts, others = parts_and_side_files(receipt.part.report.files, number, stages)
            yield ([], parts + others) if number == stages - 1 else (parts, others)

    def published(self, state: ResumeState) -> list[Staged]:
        return [file for _, files in self.files(state) for file in files]

    def all_files(self, state: ResumeState) -> list[Staged]:
        return [file for lists in self.files(state) for files in lists for file in files]


def encode(value: object) -> bytes:
    # `json` can encode a counter of any size.
    return json.dumps(msgspec.to_builtins(value)).encode()


def decode(data: bytes | None, kind: type[_T]) -> _T | None:
    with suppress(ValueError, msgspec.ValidationError):
        return msgspec.convert(json.loads(data or b""), kind)
    return None


def read_state(area: Area) -> ResumeState | None:
    return decode(area.read(STATE), ResumeState)


def write_receipt(area: Area, stage: int, receipt: Receipt) -> None:
    name = f"receipt-{stage}-{secrets.token_hex(8)}"
    with suppress(FileNotFoundError):  # the area has gone, which the commit will report
        area.store.write(join(area.folder, name), encode(receipt))


def read_work(area: Area, state: ResumeState) -> Work:
    def read(file: Entry) -> bytes:
        with suppress(FileNotFoundError, FileChanged):
            return area.store.read(file)
        return b""

    found = dict(area.store.listing(area.folder, False))
    stages = []
    with suppress(ValueError):  # a power cut may have left a handover empty
        for name in takewhile(found.__contains__, map(Handover.name, count())):
            stages.append(Handover.decode(read(found[name])))
    if REFUSED in found:
        return Work(stages, [])
    files = [file for name, file in found.items() if name.startswith(f"receipt-{len(stages)}-")]
    own = (decode(data, Receipt) for data in area.store.each(read, files))
    taken = state.kept_parts if state.kept_stages == len(stages) else ()
    distinct = {(r.plan, r.part.inputs, r.part.task): r for r in (*taken, *own) if r}
    return Work(stages, list(distinct.values()))
