"""The status of jobs and attempts. All of it is plain data: see `plain` to store it."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal, NamedTuple

from rayreduce.context import Counters
from rayreduce.scheduler.times import WaveTime
from rayreduce.spec.work import StagePlan, StageSettings

JobState = Literal["running", "succeeded", "failed", "cancelled"]


class Kind(StrEnum):
    PLAN = "plan"
    MAP = "map"
    REDUCE = "reduce"
    COMMIT = "commit"
    ABORT = "abort"


class AttemptId(NamedTuple):
    job: str
    stage: int
    kind: Kind
    task: int
    """The task's number among those of its kind: `TaskContext.partition`."""
    number: int
    """Zero for the task's first attempt: `TaskContext.attempt`."""

    def __str__(self) -> str:
        return f"s{self.stage}-{self.kind}-{self.task:05}-{self.number}"


class Locality(StrEnum):
    """Where an attempt ran, relative to a map's split or to a reduce's preferred node."""

    NODE = "node"
    RACK = "rack"
    REMOTE = "remote"
    ANY = "any"
    """The task had no preference."""


class Ending(StrEnum):
    """Why an attempt ended."""

    SUCCEEDED = "succeeded"
    ERROR = "error"
    OUT_OF_MEMORY = "out of memory"
    DISK_FULL = "disk full"
    CRASHED = "crashed"
    TIMED_OUT = "timed out"
    NEVER_STARTED = "never started"
    NODE_LOST = "node lost"
    INPUT_LOST = "input lost"
    INTERRUPTED = "interrupted"
    PREEMPTED = "preempted"
    SUPERSEDED = "superseded"
    """Another attempt finished first, or the stage no longer needs this one."""
    ROLLED_BACK = "rolled back"
    """It read map output that a rerun has replaced with something different."""
    CANCELLED = "cancelled"
    """Its job was cancelled, or failed."""

    @property
    def is_failure(self) -> bool:
        """Whether it spends one of the task's `max_attempts`."""
        return self in _FAILURES


_FAILURES = {
    Ending.ERROR,
    Ending.OUT_OF_MEMORY,
    Ending.DISK_FULL,
    Ending.CRASHED,
    Ending.TIMED_OUT,
    Ending.NEVER_STARTED,
}


@dataclass(frozen=True, slots=True)
class AttemptRecord:
    id: AttemptId
    label: str
    """A map's input, as its plan names it."""
    node: str
    slot: str
    locality: Locality
    speculative: bool
    launch_time: float
    start_time: float | None
    """When a slot began to run it. The slot may have had to start first."""
    end_time: float | None
    ending: Ending | None
    """None while it runs."""
    message: str
    """What went wrong, or else the last status that the task set."""
    fraction: float
    seconds: dict[str, float]
    """Time by phase, if it succeeded."""
    peak_memory: int


@dataclass(frozen=True)
class Progress:
    """Of a stage's maps, or of its reduces. The total is zero until the stage is planned."""

    total: int = 0
    done: int = 0
    running: int = 0
    fraction: float = 0.0


class KeyLoad(NamedTuple):
    key: str
    records: int
    partition: int


class PartitionLoad(NamedTuple):
    partition: int
    records: int


@dataclass(frozen=True)
class StageStatus:
    """Figures count each finished task once, from the attempt whose output is used.

    `map_input_records` and `reduce_input_records` also include the tasks that are running.
    """

    name: str
    phase: Literal["waiting", "plan", "map", "reduce", "commit", "done"] = "waiting"
    """How far it has come. It stays there if the job fails."""
    start_time: float | None = None
    end_time: float | None = None
    counters: Counters = field(default_factory=dict)
    maps: Progress = Progress()
    reduces: Progress = Progress()
    heavy_keys: tuple[KeyLoad, ...] = ()
    """The keys with the most records, heaviest first."""
    partition_records: tuple[int, ...] = ()
    """The records that each reduce read, or had to read, by partition."""
    bad_records: tuple[str, ...] = ()
    """A sample of the skipped records, in input order."""
    map_seconds: dict[str, float] = field(default_factory=dict)
    """Time by phase, summed over the maps."""
    reduce_seconds: dict[str, float] = field(default_factory=dict)
    is_kept: bool = False
    """Whether a resume took the whole stage from an earlier run."""
    kept_parts: int = 0
    """How many parts a resume took from an earlier run, if it did not take the whole stage."""
    unknown_partitions: tuple[int, ...] = ()
    """The partitions that are zero in `partition_records` only because no reduce has reported."""

    @property
    def heavy_partitions(self) -> tuple[PartitionLoad, ...]:
        """The ten partitions with the most records, heaviest first."""
        loads = (PartitionLoad(*load) for load in enumerate(self.partition_records) if load[1])
        return tuple(sorted(loads, key=lambda load: -load.records)[:10])


class HotLine(NamedTuple):
    """A line of the user's code, with the time that went on it and on what it calls."""

    function: str
    file: str
    line: int
    source: str
    seconds: float


@dataclass(frozen=True)
class JobStatus:
    id: str
    name: str
    state: JobState
    """It stays "running" until the output is published, or the clean-up is over."""
    error: str | None
    inputs: tuple[str, ...]
    output: str
    start_time: float
    end_time: float | None
    counters: Counters
    """Summed over the stages."""
    stages: tuple[StageStatus, ...]
    settings: tuple[StageSettings, ...] = ()
    """Each stage's settings. The runtime fills in this and the profile."""
    profile: tuple[HotLine, ...] = ()
    """Slowest first, if the job was run with `profile=True`."""
    seconds_left: float | None = None
    """An estimate, while maps or reduces run and have shown their pace."""
    times: tuple[WaveTime, ...] = ()
    """Where the wall time went, since the JobTracker last started."""


@dataclass(frozen=True)
class NodeStatus:
    id: str
    rack: str
    cores: int
    running: int


@dataclass(frozen=True)
class Checkpoint:
    """With its Submission, all that a new scheduler needs to finish a job.

    A stage that had not reached its commit keeps its plan, and the maps whose output the nodes
    still hold. Its reduces start over.
    """

    job: str
    start_time: float
    stages: tuple[StageStatus, ...] = ()
    """The stages whose tasks have all succeeded, and the one in which the job stopped."""
    committing: tuple[str, ...] | None = None
    """The files of the last of `stages`, while its commit is under way."""
    outcome: JobState = "running"
    """Once "failed" or "cancelled", only the abort remains."""
    error: str | None = None
    plan: StagePlan | None = field(default=None, repr=False)
    """The plan of the stage after `stages`, while its maps and reduces run."""
