"""What the scheduler tells the runtime to do. Commands are carried out in the order given."""

from bisect import bisect_right
from dataclasses import dataclass, field

from rayreduce.scheduler.status import AttemptId, Checkpoint, JobStatus
from rayreduce.shuffle.partitions import Span


@dataclass(frozen=True, slots=True)
class Launch:
    """Run an attempt in a slot on `node`. `attempt.kind` says which task, and so which fields."""

    attempt: AttemptId
    node: str
    shared: bytes = field(default=b"", repr=False)
    """For a map or a reduce: `StagePlan.shared`."""
    splits: bytes = field(default=b"", repr=False)
    """For a map: `MapPlan.splits`."""
    inputs: tuple[AttemptId, ...] = field(default=(), repr=False)
    """For a reduce: the map attempts whose segments it reads, in map order.

    Look them up at once, since a later command may release them. All reduces get the same tuple
    object until a map reruns or its output moves, so a look-up can be cached by its identity.
    """
    reducers: int = 0
    """For a reduce: how many the stage has, which may differ from its plan."""
    files: tuple[str, ...] = field(default=(), repr=False)
    """For a commit: what the winning attempts wrote, in task order, maps before reduces."""
    resources: dict[str, float] = field(default_factory=dict, hash=False)
    """What it needs, as the job's settings give it. Empty means one CPU."""
    checksum: int = 0
    """For a reduce: the checksum of all the map output."""
    status: bytes = field(default=b"", repr=False)
    """For a commit other than the last: the stage's status as JSON, to be saved for a resume."""


@dataclass(frozen=True, slots=True)
class Kill:
    """Stop an attempt and its child processes, started or not, and report that it has ended.

    Whichever ending is reported, the result is not used. The core counts as taken until then,
    or for `Policy.kill_wait` at most.
    """

    attempt: AttemptId
    node: str


@dataclass(frozen=True, slots=True)
class Homes:
    """The preferred node of each reduce: `nodes[i]` has the partitions from `starts[i]` on."""

    starts: tuple[int, ...]
    nodes: tuple[str, ...]
    total: int
    """How many partitions there are."""

    def of(self, span: Span) -> tuple[str, ...]:
        partitions = span.among(self.total)
        first = bisect_right(self.starts, partitions.start) - 1
        return self.nodes[first : bisect_right(self.starts, partitions.stop - 1)]


@dataclass(frozen=True, slots=True)
class Prefetch:
    """Begin to copy each segment of a map to `homes.of(segment.span)`.

    It is a hint that needs no answer, and a cluster of one node gets none.
    """

    source: AttemptId
    homes: Homes


@dataclass(frozen=True, slots=True)
class Release:
    """Drop these map attempts' segments, and any prefetched copies. Some may have no segments.

    Every map that succeeds is released: before its job's `Finish`, or at once if it reports later.
    """

    sources: tuple[AttemptId, ...]


@dataclass(frozen=True, slots=True)
class SaveCheckpoint:
    """Store this in place of the job's last checkpoint, durably, before its next command.

    The first is issued on submission, and the Submission must be stored with it. A tracker that has
    been replaced must fail here and go no further, which is what keeps it from committing.
    """

    checkpoint: Checkpoint


@dataclass(frozen=True, slots=True)
class Finish:
    """The job's last command: record its history, drop its journal, and wake its waiters.

    The job's status and attempts stay available until `Scheduler.forget`.
    """

    status: JobStatus


Command = Launch | Kill | Prefetch | Release | SaveCheckpoint | Finish


def job_of(command: Command) -> str:
    match command:
        case Launch(attempt=attempt) | Kill(attempt=attempt) | Prefetch(source=attempt):
            return attempt.job
        case Release():
            return command.sources[0].job
        case SaveCheckpoint():
            return command.checkpoint.job
        case Finish():
            return command.status.id
