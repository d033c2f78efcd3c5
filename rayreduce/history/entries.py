"""The history's stored format, and the classes that it is read into."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any

import msgpack

from rayreduce.errors import RayReduceError
from rayreduce.scheduler.plain import from_plain, to_plain
from rayreduce.scheduler.status import (
    AttemptId,
    AttemptRecord,
    Ending,
    JobStatus,
    Kind,
    Locality,
    NodeStatus,
)

VERSION = 1

_SILENT_SECONDS = 15  # a very large job is saved every 5

# An event is a list that begins with one of these.
ATTEMPTS = "attempts"  # rows, each of which replaces any earlier row of its attempt
PRINTED = "printed"  # an attempt's id, and text
RESUMED = "resumed"  # the time at which a restarted JobTracker continued the job


@dataclass(frozen=True)
class Summary:
    status: JobStatus
    saved: float
    """When it was written."""
    nodes: tuple[NodeStatus, ...] = ()
    addresses: dict[str, str] = field(default_factory=dict)
    """Each node's address by its id, on a cluster."""
    abandoned: bool = False
    """Whether the job's process died before the job ended. Filled in by a reader."""
    kill_pending: bool = False
    """Whether another process has asked for the running job to stop. Filled in by a reader."""
    silence: float = 0
    """For how many seconds the running job has not been saved, by the clock of its machine."""

    @property
    def is_stopping(self) -> bool:
        """A job that has been killed, or has failed, runs until it has cleaned up."""
        return self.status.state == "running" and (self.kill_pending or bool(self.status.error))

    @property
    def is_silent(self) -> bool:
        """Whether the process that runs the job has stalled, so that its figures are old."""
        return self.silence > _SILENT_SECONDS

    @property
    def listed_state(self) -> str:
        if self.is_stopping:
            return "stopping"
        return "silent" if self.is_silent else self.status.state


@dataclass(frozen=True)
class History:
    """All that is known of one job."""

    summary: Summary
    attempts: list[AttemptRecord]
    """In order of launch."""
    logs: dict[AttemptId, str]

    @property
    def status(self) -> JobStatus:
        return self.summary.status


def dump_summary(summary: Summary) -> bytes:
    """JSON, since a counter may be too large for msgpack."""
    return json.dumps({"version": VERSION, **to_plain(summary)}).encode()


def load_summary(data: bytes, name: str) -> Summary:
    try:
        plain = json.loads(data)
        if plain["version"] > VERSION:
            raise RayReduceError(f"{name} was written by a newer rayreduce. Upgrade to read it.")
        return from_plain(Summary, plain)
    except (ValueError, TypeError, LookupError) as error:
        raise damaged(name, error) from None


def damaged(name: str, error: Exception) -> RayReduceError:
    return RayReduceError(f"{name} is damaged ({error!r:.200}). Delete the job's two files.")


def to_row(attempt: AttemptRecord, label: str, message: str) -> list[Any]:
    """The attempt as it is stored. `label` and `message` are its own, with secrets masked."""
    a = attempt
    return [
        *(a.id[1:], label, a.node, a.slot, a.locality, a.speculative),
        *(a.launch_time, a.start_time, a.end_time, a.ending, message),
        *(a.fraction, a.seconds, a.peak_memory),
    ]


_KINDS = {kind.value: kind for kind in Kind}  # many times faster than calling the enum
_LOCALITIES = {locality.value: locality for locality in Locality}
_ENDINGS = {None: None} | {ending.value: ending for ending in Ending}


def from_row(job: str, row: list[Any]) -> AttemptRecord:
    row[0], row[4], row[9] = attempt_id(job, row[0]), _LOCALITIES[row[4]], _ENDINGS[row[9]]
    return AttemptRecord(*row)


def attempt_id(job: str, stored: list[Any]) -> AttemptId:
    stage, kind, task, number = stored
    return AttemptId(job, stage, _KINDS[kind], task, number)


def pack(*event: object) -> bytes:
    packed: bytes = msgpack.packb(event)
    return packed


def unpack(file: IO[bytes]) -> Iterator[tuple[list[Any], int]]:
    """Each whole event from the file's position on, with the offset of its end."""
    start, events = file.tell(), msgpack.Unpacker(file, max_buffer_size=0)
    for event in events:
        yield event, start + events.tell()
