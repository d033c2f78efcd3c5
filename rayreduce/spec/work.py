"""What the tasks, the scheduler and the runtime say to each other about a job.

All of it is plain data. User code and formats travel only inside the `bytes` fields, which
nothing but a task opens.
"""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from rayreduce.context import Counters


@dataclass(frozen=True)
class StageSettings:
    """What the scheduler needs to know of one map and reduce. A pipeline has several."""

    name: str
    max_attempts: int = 4
    task_timeout: float = 600
    max_bad_records: int | float = 0
    """An int is a count, and a float a fraction of the records read."""
    speculative: bool = True
    task_memory: int = 0
    combines: bool = False
    """Whether it has a combiner, or a reducer that combines by itself."""
    own_roles: tuple[str, ...] = ()
    """Which of "mapper", "combiner" and "reducer" are the user's own Python code."""
    shown: dict[str, str] = field(default_factory=dict, hash=False)
    """The other settings that were given, as the history shows them."""
    map_resources: dict[str, float] = field(default_factory=dict, hash=False)
    """What one attempt needs. Empty means one CPU."""
    reduce_resources: dict[str, float] = field(default_factory=dict, hash=False)
    samples: bool = False
    """Whether its plan may run the mapper, to sample keys."""


@dataclass(frozen=True)
class Submission:
    id: str
    name: str
    inputs: tuple[str, ...]
    """Absolute locations, without any password."""
    output: str
    stages: tuple[StageSettings, ...]
    package: bytes = field(repr=False)
    """The pickled job with its modules and files."""
    runtime_env: dict[str, Any] | None = None
    profile: bool = False
    locations: tuple[str, ...] = field(default=(), repr=False, kw_only=True)
    """The URIs of its files and of its output, whole, as the package has them."""
    recorded: bool = True
    """Whether it goes into the job history, as all but `job.apply` do."""
    secrets: tuple[str, ...] = field(default=(), repr=False)
    """Those in the environments of its piped commands, which the history must hide."""
    references: dict[str, Any] = field(default_factory=dict, repr=False)
    """By name, what its code refers to. Only the driver has these, and only until the job ends."""


@dataclass(frozen=True, slots=True)
class MapPlan:
    splits: bytes = field(repr=False)
    size: int
    hosts: tuple[str, ...] = ()
    label: str = ""


@dataclass(frozen=True)
class StagePlan:
    maps: tuple[MapPlan, ...]
    reducers: int
    """Zero when the maps write the output themselves."""
    shared: bytes = field(default=b"", repr=False)
    """What every map and reduce needs from planning, such as the sampled key ranges."""
    partition_size: int = 0
    """If it is set, `reducers` is a guess, which gives way to what suits the map output."""
    kept: tuple["KeptPart", ...] = field(default=(), repr=False)
    """The parts that a resume has taken over from an earlier run."""
    finished: bytes = field(default=b"", repr=False)
    """If it has taken over the whole stage: the `status` that was given to that stage's commit."""


class HeavyKey(NamedTuple):
    key: str
    records: int


@dataclass(frozen=True)
class TaskReport:
    """The outcome of a map or a reduce that succeeded."""

    counters: Counters = field(default_factory=dict)
    checksum: int = 0
    """Of a map's segments. Two attempts that agree on it gave the same output."""
    files: tuple[str, ...] = ()
    """What the attempt wrote. The commit publishes the files of each task's winning attempt."""
    seconds: dict[str, float] = field(default_factory=dict)
    """Time by phase."""
    heavy_keys: tuple[HeavyKey, ...] = ()
    bad_records: tuple[str, ...] = ()
    """A sample of the skipped records, each with its file, offset and reason."""


@dataclass(frozen=True)
class KeptPart:
    task: int
    inputs: int
    """Of a reduce: the checksum of all the map output. It stands only if the maps give the same."""
    report: TaskReport


class PartitionReport(NamedTuple):
    """What a reduce that failed had seen."""

    records: int
    heavy_keys: tuple[HeavyKey, ...]
    """Among the groups that it had reached. The last of those may have had more records."""


class Cause(StrEnum):
    ERROR = "error"
    """An exception that another attempt might not meet."""
    HOPELESS = "hopeless"
    """Every attempt would end the same way."""
    DISK_FULL = "disk full"
    MEMORY = "out of memory"
    TIMEOUT = "timed out"


@dataclass(frozen=True)
class Failure:
    cause: Cause
    message: str
    """For the user: what happened, on which record, and their own traceback."""
    exception: bytes = field(default=b"", repr=False)
    """The user's, pickled. Only the job's driver opens it, and it is never stored."""
    partition: PartitionReport | None = None
