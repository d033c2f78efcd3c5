"""One job's life: each stage's plan, maps, reduces and commit, or else an abort.

`launching`, `outcomes` and `recovery` decide what becomes of its attempts.
"""

from dataclasses import replace
from math import inf

from rayreduce.scheduler.attempts import Attempts, World
from rayreduce.scheduler.cluster import NodeChooser
from rayreduce.scheduler.commands import Finish, Release, SaveCheckpoint
from rayreduce.scheduler.ledger import Ledger
from rayreduce.scheduler.needs import Need
from rayreduce.scheduler.placement import TaskQueue
from rayreduce.scheduler.progress import seconds_left
from rayreduce.scheduler.stage import Stage, Wave
from rayreduce.scheduler.status import Checkpoint, Ending, JobState, JobStatus, Kind
from rayreduce.scheduler.task import Task
from rayreduce.spec.work import StagePlan, Submission


class Job:
    """Until it finishes, a job runs either a `stage` of maps and reduces or one control task.

    A control task is a plan, a commit or an abort. It waits for the job's killed attempts to stop,
    so that nothing writes to the staging folder while it is published or removed.
    """

    def __init__(self, submission: Submission, checkpoint: Checkpoint | None, world: World) -> None:
        self.id = submission.id
        self.attempts = Attempts(self.id, world)
        self.stage: Stage | None = None
        self.control_wave: Wave | None = None
        self.world = world
        self.nodes = NodeChooser(world.cluster, world.policy)
        self.ledger = Ledger(submission, checkpoint or Checkpoint(self.id, world.now), world.now)
        self.restored = checkpoint is not None
        self.installs = bool(submission.runtime_env)
        self.maps_stuck_since = inf

    @property
    def finished(self) -> bool:
        return self.ledger.end_time is not None

    @property
    def is_stopping(self) -> bool:
        return self.ledger.checkpoint.outcome != "running"

    def status(self) -> JobStatus:
        self.update_timesheet()
        status = self.ledger.status(self.stage)
        return replace(
            status,
            times=self.attempts.timesheet.times(self.attempts.holding.values()),
            seconds_left=seconds_left(self.stage, status.stages, self.world.now),
        )

    def open_wave(self) -> Wave | None:
        if self.stage:
            return self.stage.open_wave()
        return None if self.attempts.stopping else self.control_wave

    def resources_for(self, kind: Kind) -> dict[str, float]:
        settings = self.ledger.settings
        if kind is Kind.MAP or (kind is Kind.PLAN and settings.samples):
            return settings.map_resources
        return settings.reduce_resources if kind is Kind.REDUCE else {}

    def update_timesheet(self) -> None:
        """Bring the timesheet up to date. Call it before an event changes the job."""
        stage = self.stage
        waves = (
            (stage.maps, stage.reduces)
            if stage
            else (self.control_wave,)
            if self.control_wave
            else ()
        )
        turn = (stage.open_wave() or stage.reduces) if stage else self.control_wave
        self.attempts.timesheet.advance(self.world.now, self.ledger.index, waves, turn)

    def cancel(self, reason: str) -> None:
        if not self.is_stopping and not self.ledger.publishing:
            self._stop("cancelled", reason)

    def refuse(self, error: str) -> None:
        if not self.is_stopping and not self.ledger.publishing:
            self._stop("failed", error)

    def fail_internally(self, error: str) -> None:
        """Fail after an internal error, without reading the stage's status, which may be broken."""
        if not self.finished:
            self._release_stage()
            self.fail(error)

    def fail(self, error: str) -> None:
        if not self.is_stopping:
            self._stop("failed", error)
        else:
            self.ledger.abort_failed(error)
            self.finish()

    def _stop(self, outcome: JobState, error: str) -> None:
        self.halt(outcome, error)
        if self.restored or self.attempts.all:
            self.next_step()
        else:  # nothing has run, so there is nothing to abort
            self.finish()

    def halt(self, outcome: JobState, error: str) -> None:
        self.attempts.kill_all(Ending.CANCELLED)
        self.ledger.stopped(self.stage, outcome, error, self.world.now)
        self._release_stage()

    def begin_stage(self, plan: StagePlan) -> None:
        if plan.finished:
            self.ledger.resumed(plan.finished, self.world.now)
            self.next_step()
            return
        self.stage = stage = Stage(plan, self.ledger.settings, self.nodes, self.world.policy)
        self.control_wave = None
        self.ledger.planned(plan)
        self.world.commands.append(SaveCheckpoint(self.ledger.checkpoint))
        self.commit_if_complete(stage)

    def commit_if_complete(self, stage: Stage) -> None:
        if stage.complete:
            self.attempts.kill_all(Ending.SUPERSEDED)
            self.ledger.completed(stage)
            self._release_stage()
            self.next_step()

    def _release_stage(self) -> None:
        if self.stage and (sources := tuple(source.id for source in self.stage.outputs())):
            self.world.commands.append(Release(sources))
        self.stage = None

    def next_step(self) -> None:
        """Journal the checkpoint, and queue the control task that it calls for, or else finish."""
        kind = self.ledger.next_control_task()
        if kind is None:
            self.finish()
            return
        self.world.commands.append(SaveCheckpoint(self.ledger.checkpoint))
        task, nodes = Task(kind), self.nodes.needing(Need.of(self.resources_for(kind)))
        self.control_wave = Wave([task], TaskQueue(nodes), self.world.policy)
        self.control_wave.queue.add(task)

    def finish(self) -> None:
        self.control_wave = None
        self.attempts.kill_all(Ending.CANCELLED)
        self.attempts.write_off(due_by=inf)
        self.ledger.end_time = self.world.now
        self.world.commands.append(Finish(self.status()))
