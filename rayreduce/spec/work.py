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
    """What the scheduler needs to know about one stage. A pipeline has several stages."""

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
    """The resources that one attempt needs. Empty means one CPU."""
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
    """The full URIs of its input files and output, including any passwords."""
    recorded: bool = True
    """Whether it goes into the job history. `job.apply` and `job.preview` do not."""
    secrets: tuple[str, ...] = field(default=(), repr=False)
    """Secrets in the environments of its piped commands, which the history must hide."""
    references: dict[str, Any] = field(default_factory=dict, repr=False)
    """What its code refers to, by name. Only the driver has these, and only until the job ends."""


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
    """If set, `reducers` is only a guess, to be replaced once the map output's size is known."""
    kept: tuple["KeptPart", ...] = field(default=(), repr=False)
    """The parts that a resume has taken over from an earlier run."""
    finished: bytes = field(default=b"", repr=False)
    """If a resume has taken over the whole stage: the `status` passed to that stage's commit."""


class HeavyKey(NamedTuple):
    key: str
    records: int


@dataclass(frozen=True)
class TaskReport:
    """The outcome of a map or a reduce that succeeded."""

    counters: Counters = field(default_factory=dict)
    checksum: int = 0
    """The checksum of a map's segments. Two attempts with the same one gave the same output."""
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
    """For a reduce, the checksum of all map output. The part is valid only if that is unchanged."""
    report: TaskReport


class PartitionReport(NamedTuple):
    """What a reduce that failed had seen."""

    records: int
    heavy_keys: tuple[HeavyKey, ...]
    """The heaviest keys that it had reached. The count of the last key read may be too low."""


class Cause(StrEnum):
    ERROR = "error"
    """An exception that may not happen on another attempt."""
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
    """The user's exception, pickled. Only the job's driver loads it, and it is never stored."""
    partition: PartitionReport | None = None
