"""The times of one wave (a stage's tasks of one kind), with the stage's status and settings."""

import re
from dataclasses import dataclass

from rayreduce.scheduler.status import Kind, StageStatus
from rayreduce.scheduler.times import LongTask, WaveTime
from rayreduce.spec.work import StageSettings

_COMPRESSED = ".gz", ".tgz", ".bz2", ".xz", ".zst", ".lz4", ".snappy", ".deflate"
_PACKED = re.compile(r" and [\d,]+ more$")  # how a plan labels a map of several files


@dataclass(frozen=True)
class TimedWave:
    time: WaveTime
    stage: StageStatus
    settings: StageSettings
    is_profiled: bool
    kept: int = 0
    """How many tasks' output a resume kept. They are in the stage's counters, but not in `time`."""

    @property
    def is_maps(self) -> bool:
        return self.time.kind == Kind.MAP

    @property
    def weight(self) -> float:
        """The wall time that one second of one attempt stands for."""
        time = self.time
        attempts = time.starting + time.working + time.unfinished + time.lost + time.copying
        return time.busy / attempts if attempts else 0

    @property
    def others(self) -> float:
        """The share of the slots that idle while one task runs alone."""
        return 1 - 1 / self.time.slots

    def count(self, name: str) -> float:
        return self.stage.counters.get("task", {}).get(name, 0)

    def timed_count(self, name: str) -> float:
        """A counter, less the share of the kept tasks, which took none of this run's time."""
        return self.count(name) * (1 - self.kept / max(self.time.finished + self.kept, 1))

    def label_of(self, task: LongTask) -> str:
        """The task's input files. Empty after the first stage, as they are then temporary."""
        return "" if self.time.stage else task.label

    def name_of(self, task: LongTask) -> str:
        label = f" ({task.label})" if self.label_of(task) else ""
        return f"{self.time.kind.capitalize()} {task.task}{label}"

    def how_to_split(self, task: LongTask | None) -> str:
        if not self.is_maps:
            return "Raise reducers."
        if self.time.stage:
            return "Lower split_size, or give the stage before it more reducers."
        if task and _PACKED.search(task.label):
            return "Small files are packed into one map. Lower split_size."
        if task and task.label.endswith(_COMPRESSED):
            return "A compressed file is one map's work. Store it as several files, or as Parquet."
        return "Lower split_size or, if the format cannot be split, store the input as more files."


def on_node(node: str) -> str:
    """Names a node by the start of its id, as the pages do. Empty for the inline runner."""
    return "" if node == "inline" else f" on node {node[:6] if len(node) > 32 else node}"
