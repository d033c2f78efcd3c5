"""The scheduler alone, on a make-believe cluster of 1,000 nodes, at two sizes of job.

Splits have three replicas. One attempt in 200 fails, one in 500 straggles, and two nodes are
lost, the second while the reduces run. Only the time inside `Scheduler.handle` counts.
"""

import gc
import heapq
import itertools
import pickle
import random
import time
import tracemalloc
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Data, Figure, Probe
from rayreduce.scheduler import commands, events
from rayreduce.scheduler.core import Scheduler
from rayreduce.scheduler.status import JobStatus, Kind
from rayreduce.spec import work

CORES, RACKS, TASK_SECONDS = 8, 25, 10

# Each report is unpickled afresh, as it would be off the wire, so that it takes its own memory.
REPORT = pickle.dumps(
    work.TaskReport(
        counters={"task": {f"counter_{n}": 1_000_000 + n for n in range(10)}},
        seconds={f"phase_{n}": n + 0.5 for n in range(6)},
    )
)


class Run:
    def __init__(self, nodes: int, maps: int, reducers: int) -> None:
        self.nodes = [f"{number:056x}" for number in range(nodes)]
        self.maps, self.reducers = maps, reducers
        self.scheduler, self.rng = Scheduler(), random.Random(0)
        self.agenda: list[tuple[float, int, events.Event]] = []
        self.order = itertools.count()
        self.now = self.seconds = self.longest = 0.0
        self.events = 0
        self.status = self.play()

    def play(self) -> JobStatus:
        for number, node in enumerate(self.nodes):
            self.after(0, events.NodeJoined(node, CORES, f"rack-{number % RACKS}"))
        stages = (work.StageSettings("sort"),)
        self.after(0, events.JobSubmitted(work.Submission("job", "sort", (), "", stages, b"")))
        self.after(0, events.Tick())
        self.after(TASK_SECONDS * 1.5, events.NodeLeft(self.nodes[0]))
        while True:
            self.now, _, event = heapq.heappop(self.agenda)
            if isinstance(event, events.Tick):
                self.after(0.25, event)
            began = time.process_time()
            answer = self.handle(event)
            took = time.process_time() - began
            self.seconds, self.longest = self.seconds + took, max(self.longest, took)
            self.events += 1
            for command in answer:
                match command:
                    case commands.Launch():
                        self.launch(command)
                    case commands.Kill():
                        self.after(0.01, events.AttemptStopped(command.attempt))
                    case commands.Finish():
                        assert command.status.state == "succeeded", command.status.error
                        return command.status

    def handle(self, event: events.Event) -> list[commands.Command]:
        return self.scheduler.handle(event, self.now)

    def seconds_for(self, kind: Kind) -> float:
        return TASK_SECONDS

    def after(self, delay: float, event: events.Event) -> None:
        heapq.heappush(self.agenda, (self.now + delay, next(self.order), event))

    def launch(self, launch: commands.Launch) -> None:
        attempt, rng = launch.attempt, self.rng
        if attempt.kind not in (Kind.MAP, Kind.REDUCE):
            plan = self.plan() if attempt.kind is Kind.PLAN else None
            self.after(1, events.AttemptSucceeded(attempt, plan))
            return
        if attempt[2:] == (Kind.REDUCE, 0, 0):
            self.after(TASK_SECONDS / 2, events.NodeLeft(self.nodes[1]))
        seconds = self.seconds_for(attempt.kind) * rng.uniform(0.7, 1.3)
        seconds *= 10 if rng.random() < 0.002 else 1
        self.after(0.01, events.AttemptStarted(attempt, f"map-{rng.randrange(CORES)}"))
        self.after(seconds / 2, events.AttemptProgressed(attempt, 0.5, "", rng.getrandbits(28)))
        if rng.random() < 0.005:
            self.after(seconds, events.SlotDied(attempt))
        else:
            self.after(seconds, events.AttemptSucceeded(attempt, pickle.loads(REPORT)))

    def plan(self) -> work.StagePlan:
        rng = self.rng
        maps = (
            work.MapPlan(rng.randbytes(300), 128 << 20, tuple(rng.sample(self.nodes, 3)), f"{n:50}")
            for n in range(self.maps)
        )
        return work.StagePlan(tuple(maps), self.reducers)


def bytes_per_task(nodes: int, maps: int, reducers: int) -> float:
    """At the peak, with the plan and the record of every attempt."""
    tracemalloc.start()
    Run(nodes, maps, reducers)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / (maps + reducers)


def measure(data: Data, scratch: Path) -> Iterator[Figure]:
    nodes, maps, reducers = max(data.scaled(1000), 10), data.scaled(200_000), data.scaled(10_000)
    small = Run(nodes, maps // 10, reducers // 10)
    small_cost = small.seconds / small.events
    del small
    gc.collect()
    run = Run(nodes, maps, reducers)
    cost = run.seconds / run.events
    yield Figure(
        f"events, {nodes:,} nodes and {maps:,} maps", 1 / cost, "a second", at_least=20_000
    )
    yield Figure(
        "cost of an event, to that in a job a tenth the size", cost / small_cost, "x", at_most=1.5
    )
    yield Figure("longest event", run.longest, "s")
    yield Figure("data-local maps", 100 * run.status.counters["job"]["data_local_maps"] / maps, "%")
    del run
    gc.collect()
    yield Figure("memory for a task", bytes_per_task(10, maps // 20, reducers // 20), "bytes")


ROWS = [Probe("scheduler", "The scheduler at 1,000 nodes", measure)]
