"""The scheduler: routes each event to its job, then shares the free cores among the jobs."""

import traceback
from collections import Counter
from collections.abc import Callable, Iterable
from heapq import heapify, heappop, heapreplace
from itertools import count
from math import inf
from typing import Any

from rayreduce.scheduler import launching, outcomes, recovery
from rayreduce.scheduler.attempts import World
from rayreduce.scheduler.commands import Command, Release
from rayreduce.scheduler.events import (
    AttemptEnded,
    AttemptProgressed,
    AttemptStarted,
    AttemptSucceeded,
    CancelRequested,
    Event,
    JobBroke,
    JobSubmitted,
    NeedUnmet,
    NodeDraining,
    NodeJoined,
    NodeLeft,
    NodeUnfit,
    OutputMoved,
    Tick,
)
from rayreduce.scheduler.job import Job
from rayreduce.scheduler.needs import Need, Setting
from rayreduce.scheduler.policy import Policy
from rayreduce.scheduler.status import AttemptId, AttemptRecord, JobStatus, Kind, NodeStatus
from rayreduce.scheduler.task import Attempt
from rayreduce.spec.resources import CPU


class Scheduler:
    """The same events at the same times give the same commands. It is not thread-safe."""

    def __init__(self, policy: Policy | None = None) -> None:
        self._world = World(policy or Policy())
        self._jobs: dict[str, Job] = {}
        self._active: dict[Job, int] = {}  # with the turn on which each last got a core
        self._turns = count(1)
        self._next_patrol = -inf

    def handle(self, event: Event, now: float) -> list[Command]:
        """`now` is seconds since the epoch, from a clock that does not jump."""
        world = self._world
        world.now = max(world.now, now)
        if isinstance(event, AttemptProgressed | AttemptStarted):
            self._note(event)
            return []
        for job in self._active:
            _guarded(job, Job.update_timesheet)
        patrolling = isinstance(event, Tick) and now >= self._next_patrol
        if patrolling:
            self._next_patrol = now + world.policy.patrol_every
            for job in self._active:
                _guarded(job, recovery.patrol)
        else:
            self._apply(event)
        self._dispatch()
        if patrolling:
            for job in self._active:
                _guarded(job, launching.speculate)
        commands, world.commands = world.commands, []
        return commands

    def jobs(self) -> list[str]:
        """The ids of the running and finished jobs, in order of submission."""
        return list(self._jobs)

    def status(self, job: str) -> JobStatus:
        """The cost grows with the running attempts and the reducers, but not with the maps."""
        return self._jobs[job].status()

    def attempts(self, job: str, since: int = 0, also: Iterable[int] = ()) -> list[AttemptRecord]:
        """The job's attempts in launch order, from position `since` on.

        Those at the positions in `also` are put before them.
        """
        launched = self._jobs[job].attempts.all
        return [one.record() for one in (*(launched[at] for at in also), *launched[since:])]

    def forget(self, job: str) -> None:
        if not self._jobs[job].finished:
            raise ValueError(f"Job {job} is still running.")
        del self._jobs[job]

    def nodes(self) -> list[NodeStatus]:
        nodes = self._world.cluster.nodes.values()
        return [NodeStatus(node.id, node.rack, node.cores, node.running) for node in nodes]

    def used(self) -> dict[str, dict[str, float]]:
        """The resources that attempts are using, by node."""
        return {
            node.id: {
                name: float(amount) for name, amount in ((CPU, node.taken), *node.used.items())
            }
            for node in self._world.cluster.nodes.values()
        }

    def demand(self) -> Counter[Need]:
        """How many tasks are ready to run and waiting for a node, by what each needs."""
        demand: Counter[Need] = Counter()
        for job in self._active:
            if (wave := job.open_wave()) and wave.queue:
                demand[wave.need] += len(wave.queue)
        return demand

    def needs(self, job: str) -> list[Setting]:
        """The resource settings of the job's tasks that have yet to be launched."""
        return launching.needs(self._jobs[job])

    def waiting(self, job: str) -> Need | None:
        """What the job's tasks need, if some are ready to run and none is running."""
        wave = self._jobs[job].open_wave()
        return wave.need if wave and wave.queue and not wave.running else None

    def _apply(self, event: Event) -> None:
        cluster = self._world.cluster
        match event:
            case _ if isinstance(event, AttemptEnded):
                self._ended(event)
            case NodeJoined(node=name):
                if name not in cluster.nodes:
                    for job in self._active:
                        _guarded(job, recovery.node_joined)
                cluster.join(name, event.cores, event.rack, event.slots, event.resources)
                self._world.freed.append(name)
            case NodeDraining(node=name):
                if node := cluster.nodes.get(name):
                    cluster.drain(node)
                    for job in self._active:
                        _guarded(job, recovery.node_draining, node)
            case NodeLeft(node=name):
                if node := cluster.nodes.get(name):
                    cluster.leave(name)
                    for job in self._active:
                        _guarded(job, recovery.node_left, node, event.detail)
            case NodeUnfit(job=name):
                if (named := self._jobs.get(name)) and named in self._active:
                    _guarded(named, recovery.node_unfit, event.node, event.reason)
            case JobSubmitted(submission=submission):
                if submission.id not in self._jobs:
                    job = self._jobs[submission.id] = Job(submission, event.checkpoint, self._world)
                    self._active[job] = 0
                    _guarded(job, outcomes.begin, event.outputs)
            case JobBroke(job=name):
                if (named := self._jobs.get(name)) and not named.is_stopping:
                    named.fail_internally(event.error)
            case NeedUnmet(job=name):
                if named := self._jobs.get(name):
                    _guarded(named, Job.refuse, event.error)
            case CancelRequested(job=name):
                if named := self._jobs.get(name):
                    _guarded(named, Job.cancel, event.reason)
            case OutputMoved(sources=sources):
                if (named := self._jobs.get(sources[0].job)) and event.node in cluster.nodes:
                    _guarded(named, recovery.output_moved, sources, cluster.nodes[event.node])

    def _ended(self, event: AttemptEnded) -> None:
        name = event.attempt
        job = self._jobs.get(name.job)
        if job and (held := job.attempts.holding.get(name)):
            if held[0].ending is None:
                _guarded(job, outcomes.ended, *held, event)
                return
            job.attempts.close(held[0])
        # The attempt was killed or given up on, so its output is released. But a repeated report
        # from the winner must not release the output that the stage uses.
        stands = job and job.stage and job.stage.output_of(name)
        if isinstance(event, AttemptSucceeded) and name.kind == Kind.MAP and not stands:
            self._world.commands.append(Release((name,)))

    def _note(self, event: AttemptStarted | AttemptProgressed) -> None:
        if (attempt := self._running(event.attempt)) is None:
            return
        attempt.active_time = self._world.now
        if attempt.start_time is None:
            attempt.start_time = self._world.now
        if isinstance(event, AttemptStarted):
            attempt.slot = event.slot
            if event.waited is not None:
                attempt.start_time = min(attempt.launch_time + event.waited, self._world.now)
        else:
            attempt.fraction = min(max(attempt.fraction, event.fraction), 1.0)
            attempt.records = max(attempt.records, event.records)
            attempt.message = event.status
            attempt.peak_memory = max(attempt.peak_memory, event.peak_memory)

    def _running(self, name: AttemptId) -> Attempt | None:
        job = self._jobs.get(name.job)
        held = job.attempts.holding.get(name) if job else None
        return held[0] if held and held[0].ending is None else None

    def _dispatch(self) -> None:
        """Each free core goes to the job that holds the fewest, and equals take turns."""
        world = self._world
        claims = []
        for order, (job, turn) in enumerate(list(self._active.items())):
            if job.finished:
                del self._active[job]
                continue
            for node in world.freed:
                _guarded(job, launching.offer, node)
            if _guarded(job, launching.has_waiting_tasks):
                claims.append((job.attempts.cores, turn, order, job))
        world.freed.clear()
        heapify(claims)
        kept = []
        while claims and world.cluster.free:
            _, _, order, job = claims[0]
            if _guarded(job, launching.launch_next):
                turn = self._active[job] = next(self._turns)
                heapreplace(claims, (job.attempts.cores, turn, order, job))
            else:
                heappop(claims)
                # Reserve it, or jobs that already hold more cores would take it.
                if claims and (room := launching.room_to_keep(job)):
                    world.cluster.take(*room)
                    kept.append(room)
        for place, need in kept:
            world.cluster.give_back(place, need)
            world.freed.append(place.id)


def internal_error_message(error: BaseException) -> str:
    """The job's error message for an unexpected exception in rayreduce itself."""
    told = "".join(traceback.format_exception(error))
    return f"rayreduce could not go on with the job.\n{told}"


def _guarded(job: Job, step: Callable[..., bool | None], *args: Any) -> bool | None:
    """Call `step(job, *args)`. An exception fails that job, and no other."""
    try:
        return step(job, *args)
    except Exception as error:
        job.fail_internally(internal_error_message(error))
        return None
