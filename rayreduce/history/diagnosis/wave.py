"""A wave's times, with what else the job's status says of it."""

from dataclasses import dataclass

from rayreduce.scheduler.status import Kind, StageStatus
from rayreduce.scheduler.times import LongTask, WaveTime
from rayreduce.spec.work import StageSettings

_COMPRESSED = ".gz", ".tgz", ".bz2", ".xz", ".zst", ".lz4", ".snappy", ".deflate"


@dataclass(frozen=True)
class TimedWave:
    time: WaveTime
    stage: StageStatus
    settings: StageSettings
    is_profiled: bool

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

    def name_of(self, task: LongTask) -> str:
        label = f" ({task.label})" if task.label else ""
        return f"{self.time.kind.capitalize()} {task.task}{label}"

    def how_to_split(self, task: LongTask | None) -> str:
        if not self.is_maps:
            return "Raise reducers."
        if task and task.label.endswith(_COMPRESSED):
            return "A compressed file is one map's work. Store it as several files, or as Parquet."
        return "Lower split_size or, if the format cannot be split, store the input as more files."


def on_node(node: str) -> str:
    """As much of Ray's long id as the pages show. The inline runner has no node to speak of."""
    return "" if node == "inline" else f" on node {node[:6] if len(node) > 32 else node}"
