"""What the runtime tells the scheduler.

Every `Launch` is answered by one `AttemptEnded` event, killed or not, unless its node leaves
first. Events that are late, repeated or about something unknown are harmless.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from rayreduce.scheduler.status import AttemptId, Checkpoint
from rayreduce.spec.work import Failure, StagePlan, Submission, TaskReport


@dataclass(frozen=True, slots=True)
class Tick:
    """Time has passed. Send a few a second while jobs run, since waits and timeouts need them."""


@dataclass(frozen=True, slots=True)
class NodeJoined:
    """A node is available. If the node is already known, this updates its resources."""

    node: str
    """The name by which `MapPlan.hosts` knows it."""
    cores: int
    """The most attempts, of whatever kind and with one CPU each, that it runs at once."""
    rack: str = ""
    slots: int = 0
    """Its cores including those that other users of Ray hold, if that is more than `cores`."""
    resources: dict[str, float] = field(default_factory=dict, hash=False)
    """What attempts may use besides cores."""


@dataclass(frozen=True, slots=True)
class NodeDraining:
    """A node is about to leave. It gets no more attempts, but those that have begun go on."""

    node: str


@dataclass(frozen=True, slots=True)
class NodeLeft:
    """A node is gone, with its attempts and its map output. No `Kill` follows."""

    node: str
    detail: str = ""


@dataclass(frozen=True, slots=True)
class NodeUnfit:
    """A job can run nothing on a node, for example because the node does not share its paths.

    Attempts that then stop there do not count as losses. With no other node, the job fails.
    """

    job: str
    node: str
    reason: str


class HeldOutput(NamedTuple):
    """A map that succeeded under an earlier JobTracker, and whose node still has its segments."""

    attempt: AttemptId
    node: str
    report: TaskReport


@dataclass(frozen=True, slots=True)
class JobSubmitted:
    submission: Submission
    checkpoint: Checkpoint | None = None
    """The last one journalled, when a restarted tracker takes the job up again."""
    outputs: tuple[HeldOutput, ...] = ()
    """The job's map output that nodes still hold after a restart. Each gets a `Release` later."""


@dataclass(frozen=True, slots=True)
class JobBroke:
    """The runtime cannot go on with the job. It fails, unless it is stopping already."""

    job: str
    error: str


@dataclass(frozen=True, slots=True)
class NeedUnmet:
    """No node has what some of the job's tasks need, and none is coming. The job fails."""

    job: str
    error: str


@dataclass(frozen=True, slots=True)
class CancelRequested:
    """It is ignored if the final commit has begun, or if the job has already failed."""

    job: str
    reason: str = "The job was cancelled."


@dataclass(frozen=True, slots=True)
class OutputMoved:
    """From now on, this node holds the segments of these maps, all of one job."""

    sources: tuple[AttemptId, ...]
    node: str


@dataclass(frozen=True, slots=True)
class AttemptStarted:
    """A slot has taken the attempt up. Its `task_timeout` counts from here."""

    attempt: AttemptId
    slot: str = ""
    waited: float | None = None
    """Seconds from the launch to the start. The event itself may arrive later."""


@dataclass(frozen=True, slots=True)
class AttemptProgressed:
    """The attempt has made progress. This restarts `task_timeout`, so it is not a heartbeat.

    Send it when `TaskContext.activity()` has changed, or while the attempt waits for something
    outside its control, such as room in the object store.
    """

    attempt: AttemptId
    fraction: float = 0.0
    status: str = ""
    peak_memory: int = 0
    records: int = 0
    """How many input records it has processed."""


@dataclass(frozen=True, slots=True)
class AttemptSucceeded:
    """From here the runtime holds a map's segments, under this id, until their `Release`."""

    attempt: AttemptId
    result: StagePlan | TaskReport | bool | str | None = None
    """A plan's StagePlan, or a map's or reduce's TaskReport.

    An abort gives True if it found the job past its commit point and published the output, or a
    message that says what it kept for a resume.
    """
    peak_memory: int = 0


@dataclass(frozen=True, slots=True)
class AttemptFailed:
    """The task raised, or its slot is known to have been killed for memory."""

    attempt: AttemptId
    failure: Failure
    peak_memory: int = 0


@dataclass(frozen=True, slots=True)
class SlotDied:
    """The slot's process died during the attempt. The output of its earlier maps is not lost."""

    attempt: AttemptId
    detail: str = ""


@dataclass(frozen=True, slots=True)
class FetchFailed:
    """A reduce ended because it could not read map output. It spends no retry."""

    attempt: AttemptId
    sources: tuple[AttemptId, ...]
    """The members of `Launch.inputs` that it found missing, or some of them."""
    corrupt: bool = False
    """The data was there but damaged, which counts against the node that made it."""
    unreachable: bool = False
    """Their nodes did not answer, so all map output there counts as lost, and is made elsewhere."""


@dataclass(frozen=True, slots=True)
class AttemptStopped:
    """It obeyed a `Kill`, or ended through no fault of its own. It spends no retry."""

    attempt: AttemptId
    detail: str = ""


AttemptEnded = AttemptSucceeded | AttemptFailed | SlotDied | FetchFailed | AttemptStopped
Event = (
    Tick
    | NodeJoined
    | NodeDraining
    | NodeLeft
    | NodeUnfit
    | JobSubmitted
    | JobBroke
    | NeedUnmet
    | CancelRequested
    | OutputMoved
    | AttemptStarted
    | AttemptProgressed
    | AttemptEnded
)
