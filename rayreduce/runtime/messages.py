"""What the JobTracker and a TaskTracker say to each other, and a TaskTracker to its slots.

Messages arrive once and in order. Besides those here, the scheduler's `Kill` and `Release` go
down, and its events about attempts come up.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from rayreduce.runtime.environment import DriverEnvironment
from rayreduce.runtime.sharing import SharedPaths
from rayreduce.scheduler import commands, events
from rayreduce.scheduler.policy import Policy
from rayreduce.scheduler.status import AttemptId
from rayreduce.shuffle.segment import Segment

T = TypeVar("T")


@dataclass(frozen=True)
class TaskTrackerConfig:
    name: str
    node: str
    cores: int
    store_size: int
    has_gpus: bool
    token: str
    """The JobTracker's."""
    local: bool
    """Whether Ray is one driver's own."""
    policy: Policy


@dataclass(frozen=True)
class JobSetup:
    """What a node needs of a job."""

    id: str
    package: Any = field(repr=False)
    """Bytes, or a reference to those that each node must unpack."""
    bare: bytes = field(repr=False)
    """Enough of it for an abort."""
    owner: str
    """Its driver. Only jobs of one driver share slots."""
    runtime_env: dict[str, Any]
    environment: DriverEnvironment | None
    paths: SharedPaths | None
    profile: bool
    task_timeout: float
    """The shortest of its stages'."""


class Holder(NamedTuple):
    """A TaskTracker that has some of a reduce's input."""

    name: str
    version: int
    """Of the `Serve` that says which of its maps count."""
    sample: AttemptId
    """One of those maps, to name as lost if the TaskTracker does not answer."""


class Destinations(NamedTuple):
    """Where to copy a stage's segments ahead of their reduces."""

    homes: commands.Homes
    """With the names of TaskTrackers in place of nodes."""
    budget: int
    """The bytes that each may be sent, past which copies would push each other out unread."""


# From the JobTracker. A field that is None is as it last was for that job.


@dataclass(frozen=True, slots=True)
class OpenJob:
    """It comes before any other message about the job, and is answered by `JobOpened`."""

    setup: JobSetup
    slots: int = 0
    """How many to start now, while the job is being planned."""


@dataclass(frozen=True, slots=True)
class Supply:
    """The job's broadcasts and other ObjectRefs, by name. Its driver owns them."""

    job: str
    references: dict[str, Any]


@dataclass(frozen=True, slots=True)
class RunAttempt:
    launch: commands.Launch
    """Without its `shared` and `inputs`."""
    shared: bytes | None
    holders: Any = None
    """For a reduce: a tuple of Holders, or a reference to one."""
    has_peers: bool = False
    """Whether its segments may have to cross a network."""


@dataclass(frozen=True, slots=True)
class Serve:
    """These are the node's maps for the reduces that ask with this version."""

    version: int
    sources: tuple[AttemptId, ...]


@dataclass(frozen=True, slots=True)
class SendAhead:
    source: AttemptId
    destinations: Destinations | None


@dataclass(frozen=True, slots=True)
class TakeOver:
    """Copy the output of these maps, all of one stage. `events.OutputMoved` reports each batch."""

    sources: tuple[AttemptId, ...]
    origin: str
    """The name of the TaskTracker that has it."""


@dataclass(frozen=True, slots=True)
class CloseJob:
    """The job has ended, or has had nothing on this node for a while. It may be opened again."""

    job: str


@dataclass(frozen=True, slots=True)
class Share:
    """What the node's slots may hold, for all jobs. Idle ones give up the rest."""

    resources: dict[str, float]


Instruction = (
    OpenJob
    | Supply
    | RunAttempt
    | commands.Kill
    | Serve
    | SendAhead
    | TakeOver
    | commands.Release
    | CloseJob
)


# From a TaskTracker.


@dataclass(frozen=True, slots=True)
class JobOpened:
    job: str
    secrets: frozenset[str]
    """Those in the node's environment, which the history must hide."""
    unshared: str | None
    """Why the node cannot use one of the job's paths or stores."""


@dataclass(frozen=True, slots=True)
class Printed:
    attempt: AttemptId
    text: str


Report = (
    JobOpened
    | Printed
    | events.JobBroke
    | events.OutputMoved
    | events.NodeUnfit
    | events.AttemptStarted
    | events.AttemptProgressed
    | events.AttemptEnded
)


def job_of(message: Instruction | Report) -> str:
    match message:
        case OpenJob():
            return message.setup.id
        case Supply() | CloseJob() | JobOpened() | events.JobBroke() | events.NodeUnfit():
            return message.job
        case RunAttempt():
            return message.launch.attempt.job
        case SendAhead():
            return message.source.job
        case Serve() | TakeOver() | commands.Release() | events.OutputMoved():
            return message.sources[0].job
        case _:
            return message.attempt.job


class Reply(NamedTuple):
    reports: list[Report]
    is_idle: bool
    """Whether it has neither a job nor a slot."""
    devices: dict[str, float]
    """What its slots hold in Ray."""


# Between a TaskTracker and its slots.


class Peer(NamedTuple):
    holder: Holder
    actor: Any


class Assignment(NamedTuple):
    """An attempt, for a slot. A field that is None is as it last was for that job."""

    launch: commands.Launch
    setup: JobSetup | None
    shared: bytes | None
    peers: tuple[Peer, ...] | None = ()
    """The other nodes that hold a reduce's input."""
    segments: tuple[Segment, ...] = ()
    """This node's part of that input."""
    compress: bool = False


class Outcome(NamedTuple):
    ending: events.AttemptEnded
    segments: list[Segment]
    """Without their data, which the slot has yielded before, an object for each."""
    printed: str


class Sent:
    """What the other end holds for each job, so that nothing large is sent twice."""

    def __init__(self) -> None:
        self._by_job: dict[str, dict[str, object]] = {}

    def __contains__(self, job: str) -> bool:
        return job in self._by_job

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._by_job))

    def __bool__(self) -> bool:
        return bool(self._by_job)

    def if_new(self, job: str, name: str, value: T) -> T | None:
        held = self._by_job.setdefault(job, {})
        if name in held and held[name] is value:
            return None
        held[name] = value
        return value

    def forget(self, job: str) -> None:
        self._by_job.pop(job, None)
