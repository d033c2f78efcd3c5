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
    """Identifies the JobTracker that started it."""
    local: bool
    """Whether this is a driver's embedded Ray, and not a cluster."""
    policy: Policy


@dataclass(frozen=True)
class JobSetup:
    """What a node needs of a job."""

    id: str
    package: Any = field(repr=False)
    """The job's package: its bytes, or an ObjectRef to a package that each node must unpack."""
    bare: bytes = field(repr=False)
    """The part of the package that an abort needs."""
    owner: str
    """The id of the job's driver. Only jobs of one driver share slots."""
    runtime_env: dict[str, Any]
    environment: DriverEnvironment | None
    paths: SharedPaths | None
    profile: bool
    task_timeout: float
    """The shortest `task_timeout` of the job's stages."""


class Holder(NamedTuple):
    """A TaskTracker that has some of a reduce's input."""

    name: str
    version: int
    """The version of the `Serve` that lists which of its maps to read."""
    sample: AttemptId
    """One of those maps, to name as lost if the TaskTracker does not answer."""


class Destinations(NamedTuple):
    """Where to copy a stage's segments ahead of their reduces."""

    homes: commands.Homes
    """The reduces' homes, with the names of TaskTrackers in place of node ids."""
    budget: int
    """The most bytes to send to each. More would evict earlier copies before they are read."""


# From the JobTracker. A field that is None keeps the value last sent for that job.


@dataclass(frozen=True, slots=True)
class OpenJob:
    """The first message about a job on a node. It is answered by `JobOpened`."""

    setup: JobSetup
    slots: int = 0
    """How many slots to start now, while the job is being planned."""


@dataclass(frozen=True, slots=True)
class Supply:
    """The job's broadcasts and other ObjectRefs, by name. Its driver owns them."""

    job: str
    references: dict[str, Any]


@dataclass(frozen=True, slots=True)
class RunAttempt:
    launch: commands.Launch
    """The command, with its `shared` and `inputs` emptied."""
    shared: bytes | None
    holders: Any = None
    """For a reduce: a tuple of Holders, or a reference to one."""
    has_peers: bool = False
    """Whether its segments may have to cross a network."""


@dataclass(frozen=True, slots=True)
class Serve:
    """Lists the maps whose output the node gives to reduces that ask with this version."""

    version: int
    sources: tuple[AttemptId, ...]


@dataclass(frozen=True, slots=True)
class SendAhead:
    """Copy a map's segments to the nodes where their reduces are likely to run."""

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
    """The resources that the node's slots may hold, for all jobs.

    Idle slots beyond it must exit.
    """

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
    """The secrets in the node's environment, which the history must hide."""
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
    """Whether the TaskTracker has neither a job nor a slot."""
    devices: dict[str, float]
    """The GPUs and custom resources that its slots hold in Ray."""


# Between a TaskTracker and its slots.


class Peer(NamedTuple):
    holder: Holder
    actor: Any


class Assignment(NamedTuple):
    """An attempt for a slot to run. A field that is None keeps the value last sent for that job."""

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
    """The segments without their data, which the slot has already yielded as separate objects."""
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
        """`value`, or None if this very object is the last one sent under `name`."""
        held = self._by_job.setdefault(job, {})
        if name in held and held[name] is value:
            return None
        held[name] = value
        return value

    def forget(self, job: str) -> None:
        self._by_job.pop(job, None)
