"""Where a job's wall time went, as the scheduler saw it. All of it is plain data."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class LongTask(NamedTuple):
    task: int
    label: str
    node: str
    seconds: float
    size: int
    """The bytes of a map's input."""
    records: int
    """The records that it read, if it finished."""
    state: Literal["finished", "unfinished", "overtaken"]
    """It was overtaken if a speculative copy finished first."""


class NodeTime(NamedTuple):
    """Totals over the tasks that one node finished."""

    node: str
    tasks: int = 0
    seconds: float = 0.0
    size: int = 0
    longest: float = 0.0


class LostAttempt(NamedTuple):
    attempt: str
    node: str
    ending: str
    seconds: float


@dataclass
class WaveTime:
    """The time spent on one stage's plan, maps, reduces, commit or abort."""

    stage: int
    kind: str
    tasks: int = 0
    slots: int = 1
    """The most of these tasks that the cluster had room to run at once."""

    # Wall time. A second in which three of four slots ran the job's attempts is 0.75 s `busy`.
    busy: float = 0.0
    idle: float = 0.0
    """Slots had nothing to do, since no task was waiting."""
    crowded: float = 0.0
    """Tasks waited while other jobs held the cores, or no node had what they need."""
    unplaced: float = 0.0
    """Tasks waited beside free cores, as for the node that has their block."""

    # The time of attempts, summed.
    starting: float = 0.0
    """From their launch until a slot took them up."""
    working: float = 0.0
    """The run time of the `finished` tasks."""
    unfinished: float = 0.0
    lost: float = 0.0
    """The time of attempts that failed or were lost, and of maps that had to run again."""
    copying: float = 0.0
    """The time of speculative copies."""

    finished: int = 0
    size: int = 0
    """The input of the finished tasks, in bytes."""
    losses: int = 0
    """How many attempts `lost` counts."""
    worst_loss: LostAttempt | None = None
    last_starting: float = 0.0
    """The share of `starting` of the task that ended last, and so held up the job."""
    last_lost: float = 0.0
    longest: tuple[LongTask, ...] = ()
    """The few longest tasks, longest first."""
    slowest_node: NodeTime | None = None
