"""Where a job's wall time went, as the scheduler saw it. All of it is plain data."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class LongTask(NamedTuple):
    task: int
    label: str
    node: str
    seconds: float
    size: int
    """Of a map's input, in bytes."""
    records: int
    """That it read, if it finished."""
    state: Literal["finished", "unfinished", "overtaken"]
    """It was overtaken if a speculative copy finished first."""


class NodeTime(NamedTuple):
    """Of the tasks that a node finished."""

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
    """Of one stage's plan, maps, reduces, commit or abort."""

    stage: int
    kind: str
    tasks: int = 0
    slots: int = 1
    """The most of them for which the cluster had room at once."""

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
    """Of the `finished` tasks."""
    unfinished: float = 0.0
    lost: float = 0.0
    """Of attempts that failed or were lost, and of maps that had to run again."""
    copying: float = 0.0
    """Of speculative copies."""

    finished: int = 0
    size: int = 0
    """The input of the finished tasks, in bytes."""
    losses: int = 0
    """How many attempts `lost` counts."""
    worst_loss: LostAttempt | None = None
    last_starting: float = 0.0
    """What the task that ended last, and so held up the others, added to `starting`."""
    last_lost: float = 0.0
    longest: tuple[LongTask, ...] = ()
    """The first few, longest first."""
    slowest_node: NodeTime | None = None
