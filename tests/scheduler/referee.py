"""What must hold at every step of a simulation, and a model of the jobs that it runs."""

from collections import Counter
from dataclasses import dataclass, field, replace

from rayreduce.scheduler import commands, events
from rayreduce.scheduler.launching import room_to_keep
from rayreduce.scheduler.status import Checkpoint, JobStatus, Kind
from rayreduce.spec.work import StagePlan, Submission, TaskReport

RECORDS = 3  # in each map's split


def weight(task):
    """Floats whose sum depends on the order in which they are added."""
    return (1e16, 1.0, -1e16, 0.1, 3.0, 1e-3)[task]


@dataclass
class ModelStage:
    """A mapper makes one random draw, which decides the partition of each of its records."""

    plan: StagePlan
    deterministic: bool
    written: dict = field(default_factory=dict)
    """Every file that any attempt wrote, with its (map, record, draw) triples."""
    committed: tuple | None = None

    def map(self, task, draw):
        counters = {"model": {"records": RECORDS, "draws": draw, "weight": weight(task)}}
        if self.plan.reducers:
            return TaskReport(counters, checksum=draw)
        return TaskReport(counters, files=self.write([(task, n, draw) for n in range(RECORDS)]))

    def reduce(self, partition, draws):
        records = [
            (task, n, draw)
            for task, draw in enumerate(draws)
            for n in range(RECORDS)
            if (n + draw) % self.plan.reducers == partition
        ]
        return TaskReport({"model": {"reduced": len(records)}}, files=self.write(records))

    def write(self, records):
        name = f"file{len(self.written)}"
        self.written[name] = records
        return (name,)

    def check_exactly_once(self, counters):
        maps = range(len(self.plan.maps))
        output = sorted(record for file in self.committed for record in self.written[file])
        everything = [(task, n) for task in maps for n in range(RECORDS)]
        assert [record[:2] for record in output] == everything, "not exactly once"
        assert len(self.committed) == (self.plan.reducers or len(maps))
        model, in_order = counters.get("model", {}), 0
        for task in maps:
            in_order += weight(task)
        assert model.get("weight", 0) == in_order
        assert model.get("records", 0) == len(output), "not exactly once"
        assert model.get("reduced", 0) == (len(output) if self.plan.reducers else 0)
        draws = sum(draw for *_, draw in output)
        assert model.get("draws", 0) * RECORDS == draws, "not exactly once"


@dataclass
class ModelJob:
    submission: Submission
    stages: list
    submitted: bool = False
    journal: Checkpoint | None = None
    planned_on: set = field(default_factory=set)
    staging: bool = False
    published: bool = False
    status: JobStatus | None = None

    def reach_commit_point(self, stage, files):
        assert self.stages[stage].committed in (None, files), "two different commits"
        self.stages[stage].committed = files

    def commit(self, stage, files):
        self.reach_commit_point(stage, files)
        if stage == len(self.stages) - 1:
            self.published, self.staging = True, False

    def abort(self):
        self.published, self.staging = self.stages[-1].committed is not None, False
        return self.published


class Referee:
    """It keeps books of its own, from nothing but the events and the commands."""

    def __init__(self, policy):
        self.policy, self.jobs, self.now = policy, {}, 0
        self.seen = Counter()
        self.forget_the_tracker()

    def forget_the_tracker(self):
        self.nodes = {}
        self.needs = {}
        self.launched = set()
        self.holding = {}  # attempt: node
        self.killed = {}  # attempt: when
        self.held = set()  # map output not yet released
        self.at_fault = set()
        self.unfit = set()

    def restarted(self):
        self.seen["tracker restarts"] += 1
        self.forget_the_tracker()

    def before(self, event, now):
        self.now = now
        self.seen["events"] += 1
        if isinstance(event, events.AttemptEnded):
            self.holding.pop(event.attempt, None)
            if isinstance(event, events.AttemptSucceeded) and event.attempt.kind is Kind.MAP:
                self.held.add(event.attempt)
        elif isinstance(event, events.JobSubmitted):
            self.seen["maps kept through a restart"] += len(event.outputs)
            self.held.update(output.attempt for output in event.outputs)
            self.launched.update(output.attempt for output in event.outputs)
        elif isinstance(event, events.NodeJoined):
            self.nodes[event.node] = event
        elif isinstance(event, events.NodeDraining) and event.node in self.nodes:
            self.nodes[event.node] = replace(self.nodes[event.node], cores=0)
        elif isinstance(event, events.NodeLeft):
            self.nodes.pop(event.node, None)
            self.holding = {id: node for id, node in self.holding.items() if node != event.node}
        elif isinstance(event, events.NodeUnfit) and self.jobs[event.job].journal:
            self.unfit.add((event.job, event.node))
        elif isinstance(event, events.Tick):
            for attempt, when in self.killed.items():
                if now >= when + self.policy.kill_wait:
                    self.holding.pop(attempt, None)

    def judge(self, command, scheduler):
        match command:
            case commands.Launch():
                self.check_launch(command)
            case commands.Kill(attempt=attempt):
                assert self.holding[attempt] == command.node
                assert attempt not in self.killed
                self.killed[attempt] = self.now
            case commands.Release():
                self.held.difference_update(command.sources)
            case commands.Prefetch():
                assert command.source in self.held
                assert set(command.homes.nodes) <= set(self.nodes)
            case commands.SaveCheckpoint(checkpoint=checkpoint):
                job = self.jobs[checkpoint.job]
                assert job.status is None
                if job.journal:
                    assert len(checkpoint.stages) >= len(job.journal.stages)
                    assert job.journal.outcome in ("running", checkpoint.outcome)
                job.journal = checkpoint
            case commands.Finish():
                self.check_finish(command.status, scheduler.attempts(command.status.id))

    def check_launch(self, launch):
        attempt, job = launch.attempt, self.jobs[launch.attempt.job]
        stage, journal = job.stages[attempt.stage], job.journal
        others = [other for other in self.holding if other.job == attempt.job]
        assert attempt not in self.launched
        assert (attempt.job, launch.node) not in self.unfit
        assert job.status is None
        self.check_room(launch)
        assert (attempt.kind is Kind.ABORT) == (journal.outcome != "running")
        if attempt.kind in (Kind.MAP, Kind.REDUCE):
            twins = [one for one in others if one[:4] == attempt[:4] and one not in self.killed]
            assert len(twins) <= job.submission.stages[attempt.stage].speculative
        else:
            assert not others, "a chore began before the job's attempts had stopped"
        if attempt.kind is Kind.COMMIT:
            assert (attempt.stage + 1, launch.files) == (len(journal.stages), journal.committing)
        elif attempt.kind is not Kind.ABORT:
            assert attempt.stage == len(journal.stages), "a completed stage ran again"
            assert all(earlier.committed is not None for earlier in job.stages[: attempt.stage])
        if attempt.kind is Kind.REDUCE:
            assert [source.task for source in launch.inputs] == list(range(len(stage.plan.maps)))
            assert self.held.issuperset(launch.inputs)
        if attempt.kind is Kind.PLAN:
            job.staging = True
            job.planned_on.add(launch.node)
        self.launched.add(attempt)
        self.holding[attempt] = launch.node

    def check_room(self, launch):
        node = self.nodes[launch.node]
        self.needs[launch.attempt] = launch.resources
        here = [launch.attempt, *(id for id, on in self.holding.items() if on == launch.node)]
        cpus = sum(self.needs[attempt].get("CPU", 1) for attempt in here)
        assert node.cores and cpus <= (node.cores if here[1:] else max(node.cores, node.slots))
        if "GPU" in launch.resources:
            gpus = sum(self.needs[attempt].get("GPU", 0) for attempt in here)
            assert gpus <= node.resources.get("GPU", 0)

    def check_finish(self, status, attempts):
        job = self.jobs[status.id]
        assert job.status is None
        assert "could not go on" not in (status.error or ""), status.error
        job.status = status
        for attempt in [attempt for attempt in self.holding if attempt.job == status.id]:
            assert attempt in self.killed
            del self.holding[attempt]
        assert not any(source.job == status.id for source in self.held)
        assert all(attempt.ending for attempt in attempts)
        self.seen[f"jobs {status.state}"] += 1
        self.seen.update(f"attempts {attempt.ending}" for attempt in attempts)
        self.seen["speculative attempts"] += sum(attempt.speculative for attempt in attempts)
        failures = [attempt for attempt in attempts if attempt.ending.is_failure]
        assert self.at_fault.issuperset(attempt.id for attempt in failures), "blamed unjustly"
        if "may remain" not in (status.error or ""):  # the abort itself ran out of attempts
            assert not job.staging
            assert job.published == (status.state == "succeeded")
        if status.state == "succeeded":
            for stage, shown in zip(job.stages, status.stages, strict=True):
                stage.check_exactly_once(shown.counters)
        elif status.state == "failed" and any(one.id.kind is not Kind.ABORT for one in attempts):
            tries = max(Counter(attempt.id[:4] for attempt in failures).values(), default=0)
            assert (
                tries >= job.submission.stages[0].max_attempts
                or "hopeless" in status.error
                or ("disk full" in status.error and tries > 1)
                or f"lost {self.policy.max_losses} times" in status.error
            ), "gave up too soon"

    def check_books(self, scheduler):
        running = Counter(self.holding.values())
        for node in scheduler._world.cluster.nodes.values():
            assert node.running == running[node.id]
        for job in scheduler._active:
            check_stage(job.stage)
            if not any(room_to_keep(other) for other in scheduler._active if other is not job):
                check_no_core_idles(job)

    def check_nothing_is_left(self, scheduler):
        assert all(job.status for job in self.jobs.values())
        assert not self.holding
        assert not self.held
        check_idle(scheduler)


def check_stage(stage):
    """Every task is in exactly one state: waiting, running or done."""
    if stage is None:
        return
    for wave in (stage.maps, stage.reduces) if stage.is_reducing else (stage.maps,):
        running = {attempt.task for attempt in wave.running.values()}
        done = {task for task in wave.tasks if task.winner}
        assert len(done) == wave.done
        assert len(wave.queue) + len(running) + len(done) == len(wave.tasks)
        assert len({*wave.queue._waiting, *wave.queue._retries, *running, *done}) == len(wave.tasks)


def check_no_core_idles(job):
    """A task waits beside a free core only for its own hosts, or to get away from a failure."""
    wave = job.open_wave()
    for task in wave.queue._waiting if wave else ():
        picky = task.kind is Kind.MAP and task.hosts
        assert not wave.queue.nodes.free(task.hosts if picky else wave.queue.nodes.cluster.free)


def check_idle(scheduler):
    for job in scheduler.jobs():
        scheduler.forget(job)
    assert not scheduler._active
    assert not scheduler.demand()
    for node in scheduler._world.cluster.nodes.values():
        assert node.taken == node.running == 0 and not any(node.used.values())
