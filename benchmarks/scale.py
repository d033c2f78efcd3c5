"""A sort of 100 TB on 1,000 nodes, simulated with sizes in place of data, and the JobTracker's
memory on a real cluster.

The simulation runs the real scheduler, the JobTracker's record of the job and its messages, which
are pickled both ways. Each call that it would make through Ray is charged what one costs here. One
node's map output goes through the real index, with its merges.
"""

import asyncio
import math
import pickle
import resource
import shutil
import time
import tracemalloc
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil
import ray

import rayreduce as rr
from benchmarks import scheduler
from benchmarks.harness import CORES, Data, Figure, Probe, datasets
from rayreduce import session
from rayreduce.jobs import text
from rayreduce.runtime import messages
from rayreduce.runtime.jobtracker.nodes import SurveyedNode
from rayreduce.runtime.jobtracker.tasktrackers import REPORTS_A_SECOND
from rayreduce.runtime.jobtracker.tracked import TrackedJob
from rayreduce.runtime.request import JobRequest
from rayreduce.runtime.tasktracker.actor import LARGEST_MERGE
from rayreduce.scheduler import commands, events
from rayreduce.scheduler.status import Kind
from rayreduce.shuffle.index import Index
from rayreduce.shuffle.partitions import Span, reducers_for
from rayreduce.shuffle.segment import Segment, position_of, source_of
from rayreduce.sizes import GiB, MiB
from rayreduce.tasks.plan import split_size_for

MB, TB = 10**6, 10**12
PACE = 60 * MB  # what a core maps in a second, and what it reduces
SEGMENT, SPILL = 2 * MiB, 200 * MiB
OBJECT_COST = 2300  # bytes that Ray keeps in an object's owner


class Wire:
    """Stands in for a link."""

    def __init__(self, node: str) -> None:
        self.name, self.node, self.sent = f"TaskTracker-{node[-17:]}", node, messages.Sent()

    def send(self, instruction: messages.Instruction) -> None:
        ray.cloudpickle.dumps(instruction)


class Sort(scheduler.Run):
    def __init__(self, nodes: int, size: int, split_size: int) -> None:
        self.size, self.calls, self.next_save = size, 0, 0.0
        self.job: TrackedJob
        links: dict[str, Wire] = {}
        self.tasktrackers: Any = SimpleNamespace(
            links=links,
            nodes={},
            link=lambda node: links.get(node) or links.setdefault(node, Wire(node)),
        )
        self.last_call: dict[str, float] = {}
        self.where: dict[Any, str] = {}
        super().__init__(nodes, math.ceil(size / split_size), reducers_for(size, 128 * MiB))

    def seconds_for(self, kind: Kind) -> float:
        return self.size / (self.maps if kind is Kind.MAP else self.reducers) / PACE

    def count_calls(self, node: str) -> None:
        """One that the node answers now, and those that it has answered with progress alone."""
        between_reports = len(self.nodes) / REPORTS_A_SECOND
        self.calls += 1 + int((self.now - self.last_call.get(node, 0)) / between_reports)
        self.last_call[node] = self.now

    def handle(self, event: events.Event) -> list[commands.Command]:
        match event:
            case events.NodeJoined():
                self.tasktrackers.nodes[event.node] = SurveyedNode(
                    "", "", event.cores, event.cores, 32 * GiB
                )
            case events.NodeLeft():
                del self.tasktrackers.nodes[event.node]
            case events.JobSubmitted():
                self.job = TrackedJob(
                    JobRequest(event.submission), self.scheduler, self.tasktrackers
                )
                self.job.record.open(event.submission)
            case events.AttemptSucceeded() | events.SlotDied() | events.AttemptStopped():
                self.count_calls(self.where[event.attempt])
                self.job.note(self.tasktrackers.link(self.where[event.attempt]), event)
        answer = super().handle(event)
        for command in answer:
            if isinstance(command, commands.Launch):
                self.where[command.attempt] = command.node
            if isinstance(command, commands.Finish):
                self.job.record.close(command.status)
                self.job.disk.shutdown()
            elif not isinstance(command, commands.SaveCheckpoint):
                self.job.carry_out(command)
        if isinstance(event, events.Tick) and self.now > self.next_save:
            self.next_save = self.now + 5
            self.job.record.poll(at_once=True)
        return answer


def seconds_for_a_call() -> float:
    """Of the caller's processor time, with a launch going one way and a report the other."""

    @ray.remote(num_cpus=0)
    class Echo:
        async def exchange(self, _: bytes) -> Any:
            return pickle.loads(scheduler.REPORT)

    async def call(times: int) -> None:
        for _ in range(times):
            await asyncio.wrap_future(echo.exchange.remote(bytes(600)).future())

    echo = Echo.options(enable_task_events=False).remote()
    asyncio.run(call(100))
    began = time.process_time()
    asyncio.run(call(2000))
    return (time.process_time() - began) / 2000


def jobtracker(data: Data, split_size: int | None) -> Iterator[Figure]:
    nodes, size = max(data.scaled(1000), 10), data.scaled(100 * TB)
    session.connect()
    call = seconds_for_a_call()
    run = Sort(nodes, size, split_size or split_size_for(size))
    for node in run.nodes:
        run.count_calls(node)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    yield Figure(f"{run.maps:,} maps by {run.reducers:,} reducers: the job", run.now, "s")
    yield Figure("JobTracker's processor time", run.seconds + run.calls * call, "s")
    yield Figure("JobTracker's memory", peak / MB, "MB", at_most=4000)
    yield Figure(
        "JobTracker's share of a core", (run.seconds + run.calls * call) / run.now, at_most=0.1
    )


def tasktracker(data: Data) -> Iterator[Figure]:
    """Its peak is when it holds all its output and has listed that for the reduces."""
    nodes, size = max(data.scaled(1000), 10), data.scaled(100 * TB)
    reducers, split_size = reducers_for(size, 128 * MiB), split_size_for(size)

    def cut(size: int) -> list[Segment]:
        count = min(max(size // SEGMENT, 1), reducers)
        spans = (
            Span(reducers * n // count, reducers * (n + 1) // count, reducers) for n in range(count)
        )
        return [
            Segment(span, bytes(OBJECT_COST), size // count, size // count, is_thin=True)
            for span in spans
        ]

    tracemalloc.start()
    index, maps = Index(), range(math.ceil(size / nodes / split_size))
    for task in maps:
        spills = [each for _ in range(math.ceil(split_size / SPILL)) for each in cut(SPILL)]
        numbered = [s._replace(position=position_of(task, 0, n)) for n, s in enumerate(spills)]
        index.add(source_of(task, 0), numbered)
        for merge in index.begin_merges(LARGEST_MERGE, is_last=task == maps[-1]):
            index.end_merge(merge, cut(sum(segment.size for segment in merge.inputs)))
    listing = index.listing(frozenset(source_of(task, 0) for task in maps))
    read = listing.of(reducers // 2, reducers)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    yield Figure("a TaskTracker's memory, beyond an idle one's", peak / MB, "MB", at_most=900)
    yield Figure("segments that a reduce reads from a node", len(read))


def default_splits(data: Data, scratch: Path) -> Iterator[Figure]:
    yield from jobtracker(data, None)
    yield from tasktracker(data)


def small_splits(data: Data, scratch: Path) -> Iterator[Figure]:
    return jobtracker(data, 128 * MiB)


def _private_memory(name: str) -> float:
    from tests.clusters import actors

    memory = psutil.Process(actors(name)[0]["Pid"]).memory_info()
    return float(memory.rss - memory.shared) / MB


def by_bytes(data: Data, scratch: Path) -> Iterator[Figure]:
    """Each is read when all map output exists."""
    from tests.clusters import Cluster, wait_until

    found = []
    for times in (1, 10):
        source = datasets.records(replace(data, scale=data.scale * times))
        size = sum(path.stat().st_size for path in source.iterdir())
        job = replace(text.sort(), split_size=math.ceil(size / 80), reducers=80)
        with Cluster(scratch, nodes=1, cpus=CORES):
            handle = job.submit(source, scratch / "sorted")
            wait_until(lambda h=handle: h.status().stages[0].reduces.done, 3600)
            found.append(_private_memory("JobTracker"))
            yield Figure(f"{size / 1e9:g} GB: JobTracker", found[-1], "MB")
            yield Figure(f"{size / 1e9:g} GB: TaskTracker", _private_memory("TaskTracker"), "MB")
            handle.cancel()
        shutil.rmtree(scratch / "sorted", ignore_errors=True)
    yield Figure("JobTracker, large over small", found[1] / found[0], "x", at_most=1.05)


def by_jobs(data: Data, scratch: Path) -> Iterator[Figure]:
    (scratch / "in").write_text("line\n" * 4)
    job = rr.Job(lambda _, line: [(line, rr.counter("test", line).add())], split_size=10)
    found = []
    _private_memory("JobTracker")  # what this imports travels with every later job
    for number in range(1, (count := data.scaled(1000)) + 1):
        job.run(scratch / "in", scratch / "out", overwrite=True, runner="ray")
        if number in (math.ceil(count / 4), count):
            found.append(_private_memory("JobTracker"))
            yield Figure(f"after {number:,} jobs", found[-1], "MB")
    yield Figure("the second over the first", found[-1] / found[0], "x", at_most=1.1)


ROWS = [
    Probe("100-tb", "A simulated sort of 100 TB on 1,000 nodes", default_splits),
    Probe("100-tb-small-splits", "The same in splits of 128 MiB", small_splits),
    Probe("memory-by-bytes", "The trackers' memory for 80 maps by 80 reducers", by_bytes),
    Probe("memory-by-jobs", "The JobTracker's memory over many jobs", by_jobs, "rayreduce"),
]
