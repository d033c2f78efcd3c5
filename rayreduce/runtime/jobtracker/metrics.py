"""A cluster's figures, for Prometheus. Ray's metrics agent serves them from the head.

No metric is labelled by job, since every job would then leave series of its own behind.
"""

from collections.abc import Iterable, Sequence
from functools import cache

from ray.util.metrics import Counter, Gauge, Histogram

from rayreduce.scheduler.status import AttemptRecord, JobStatus, NodeStatus

_SECONDS = [0.01, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000]
_COUNTERS = (
    *("map_input_records", "map_output_records", "reduce_input_records", "reduce_output_records"),
    *("spilled_records", "bad_records", "shuffle_bytes"),
)


class Metrics:
    def __init__(self) -> None:
        self._jobs = Counter("rayreduce_jobs", "Jobs that have ended.", ("state",))
        self._attempts = Counter("rayreduce_attempts", "Attempts ended.", ("kind", "ending"))
        self._seconds = Histogram(
            "rayreduce_attempt_seconds", "How long attempts ran.", _SECONDS, ("kind",)
        )
        self._counters = {
            name: Counter(f"rayreduce_{name}", f"The task counter {name}, over all jobs.")
            for name in _COUNTERS
        }
        self._running_jobs = Gauge("rayreduce_running_jobs", "Jobs that are running.")
        self._tasks = Gauge("rayreduce_tasks", "Tasks of running jobs.", ("kind", "state"))
        self._slots = Gauge("rayreduce_slots", "Slots of the whole cluster.", ("state",))
        self._running: dict[str, JobStatus] = {}
        self._counted: dict[str, dict[str, float]] = {}

    def attempts_ended(self, attempts: Iterable[AttemptRecord]) -> None:
        for attempt in attempts:
            kind = {"kind": str(attempt.id.kind)}
            self._attempts.inc(1, kind | {"ending": str(attempt.ending)})
            if attempt.start_time and attempt.end_time:
                self._seconds.observe(attempt.end_time - attempt.start_time, kind)

    def update(self, job: JobStatus, nodes: Sequence[NodeStatus]) -> None:
        self._running[job.id] = job
        counted = self._counted.setdefault(job.id, dict.fromkeys(_COUNTERS, 0))
        for name, before in counted.items():
            if (value := job.counters.get("task", {}).get(name, 0)) > before:
                self._counters[name].inc(value - before)
                counted[name] = value
        if job.state != "running":
            self._jobs.inc(1, {"state": job.state})
            del self._running[job.id], self._counted[job.id]
        self._running_jobs.set(len(self._running))
        stages = [stage for running in self._running.values() for stage in running.stages]
        for kind in ("map", "reduce"):
            waves = [stage.maps if kind == "map" else stage.reduces for stage in stages]
            running, left = sum(w.running for w in waves), sum(w.total - w.done for w in waves)
            self._tasks.set(running, {"kind": kind, "state": "running"})
            self._tasks.set(max(left - running, 0), {"kind": kind, "state": "waiting"})
        busy = sum(node.running for node in nodes)
        self._slots.set(busy, {"state": "busy"})
        self._slots.set(max(sum(node.cores for node in nodes) - busy, 0), {"state": "idle"})


@cache
def metrics() -> Metrics:
    return Metrics()
