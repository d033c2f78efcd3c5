"""A task is a piece of work. An attempt is one try at it, on one node."""

from dataclasses import dataclass, field

from rayreduce.scheduler.cluster import Node
from rayreduce.scheduler.needs import Need
from rayreduce.scheduler.status import AttemptId, AttemptRecord, Ending, Kind, Locality
from rayreduce.scheduler.totals import NO_FIGURES, Figures
from rayreduce.spec.work import MapPlan

_NO_INPUT = MapPlan(splits=b"", size=0)


@dataclass(eq=False, slots=True)
class Task:
    kind: Kind
    index: int = 0
    input: MapPlan = _NO_INPUT
    hosts: tuple[str, ...] = ()
    """The nodes where it prefers to run."""
    attempts: list["Attempt"] = field(default_factory=list)
    winner: "Attempt | None" = None
    """The attempt whose output is used. The task is done while it has one."""
    losses: int = 0

    def running(self) -> list["Attempt"]:
        return [attempt for attempt in self.attempts if attempt.ending is None]

    def failures(self) -> list["Attempt"]:
        return [one for one in self.attempts if one.ending and one.ending.is_failure]

    def failed_on(self) -> set[str]:
        failed = (*self.failures(), *(one for one in self.attempts if one.unreadable))
        return {attempt.holder.id for attempt in failed}


@dataclass(eq=False, slots=True)
class Attempt:
    id: AttemptId
    task: Task
    node: Node
    need: Need
    locality: Locality
    speculative: bool
    launch_time: float
    active_time: float
    """When it last read, yielded or set a status."""
    start_time: float | None = None
    end_time: float | None = None
    ending: Ending | None = None
    """None until the scheduler ends it. A killed attempt keeps its core a little longer."""
    unreadable: bool = False
    """Whether it succeeded, but its output could not be read, so a rerun avoids its node."""
    moved: tuple[Node, float] | None = None
    """The node that took its output over, and when."""
    slot: str = ""
    message: str = ""
    fraction: float = 0.0
    records: int = 0
    seconds: Figures[str] = NO_FIGURES
    peak_memory: int = 0

    @property
    def holder(self) -> Node:
        return self.moved[0] if self.moved else self.node

    def age(self, now: float) -> float:
        return now - (self.launch_time if self.start_time is None else self.start_time)

    def record(self) -> AttemptRecord:
        return AttemptRecord(
            id=self.id,
            label=self.task.input.label,
            node=self.node.id,
            slot=self.slot,
            locality=self.locality,
            speculative=self.speculative,
            launch_time=self.launch_time,
            start_time=self.start_time,
            end_time=self.end_time,
            ending=self.ending,
            message=self.message,
            fraction=self.fraction,
            seconds=dict(self.seconds.items()),
            peak_memory=self.peak_memory,
        )
