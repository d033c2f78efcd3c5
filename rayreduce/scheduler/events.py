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
    """Time has passed. Send a few a second while jobs run: no wait or timeout ends without."""


@dataclass(frozen=True, slots=True)
class NodeJoined:
    """Sent again for the same node, it changes what the node has."""

    node: str
    """The name by which `MapPlan.hosts` knows it."""
    cores: int
    """The most attempts, of whatever kind and with one CPU each, that it runs at once."""
    rack: str = ""
    slots: int = 0
    """Its cores with those that others hold, if there are any such."""
    resources: dict[str, float] = field(default_factory=dict, hash=False)
    """What attempts may use besides cores."""


@dataclass(frozen=True, slots=True)
class NodeDraining:
    """It will leave. It gets no more attempts, and those that have begun there go on."""

    node: str


@dataclass(frozen=True, slots=True)
class NodeLeft:
    """Its attempts and the map output that it made are gone. No `Kill` follows."""

    node: str
    detail: str = ""


@dataclass(frozen=True, slots=True)
class NodeUnfit:
    """This job can run nothing there, as when the node does not share its paths.

    Attempts that then stop there are not charged. With no other node, the job fails.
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
    """All that the nodes hold for the job then. Each is met by a `Release`, sooner or later."""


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
    """It loses to a final commit that has begun, and to an earlier failure."""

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
    """How long after its launch that was, since the event itself may come later."""


@dataclass(frozen=True, slots=True)
class AttemptProgressed:
    """Restarts `task_timeout`, so it is no mere heartbeat.

    Send it when `TaskContext.activity()` has changed, or while the attempt waits for something
    that is not its own doing, such as room in the object store.
    """

    attempt: AttemptId
    fraction: float = 0.0
    status: str = ""
    peak_memory: int = 0
    records: int = 0
    """Of its input, that it has done with."""


@dataclass(frozen=True, slots=True)
class AttemptSucceeded:
    """From here the runtime holds a map's segments, under this id, until their `Release`."""

    attempt: AttemptId
    result: StagePlan | TaskReport | bool | str | None = None
    """A plan's StagePlan, a map's or reduce's TaskReport, or True from an abort that found the
    job past its commit point and published the output. An abort's text says what it has kept."""
    peak_memory: int = 0


@dataclass(frozen=True, slots=True)
class AttemptFailed:
    """The task raised, or its slot is known to have been killed for memory."""

    attempt: AttemptId
    failure: Failure
    peak_memory: int = 0


@dataclass(frozen=True, slots=True)
class SlotDied:
    """The process died under the attempt. Output of the slot's earlier maps still stands."""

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
