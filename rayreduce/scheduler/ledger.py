"""Where a job stands: the checkpoint that it journals, and the status that it shows."""

import json
from dataclasses import replace

from rayreduce.scheduler.plain import from_plain, to_plain
from rayreduce.scheduler.stage import Stage
from rayreduce.scheduler.status import Checkpoint, JobState, JobStatus, Kind, StageStatus
from rayreduce.scheduler.totals import add_counters
from rayreduce.spec.work import StagePlan, StageSettings, Submission

_JOB_COUNTERS = ("maps", "reduces", "data_local_maps", "failed_attempts", "speculative_attempts")


class Ledger:
    def __init__(self, submission: Submission, checkpoint: Checkpoint, now: float) -> None:
        self._submission = replace(submission, package=b"")
        self.checkpoint = checkpoint
        self.end_time: float | None = None
        self.earlier_counters = 0
        """How many counters the stages before the current one had."""
        self._stage_began = now
        self._counts: dict[str, int | float] = dict.fromkeys(_JOB_COUNTERS, 0)
        """The current stage's job counters, since its status was last put in the checkpoint."""

    @property
    def index(self) -> int:
        """The number of the current stage, or of the one in which the job ended."""
        at = self.checkpoint
        is_listed = at.committing is not None or at.outcome != "running"
        index = len(at.stages) - 1 if is_listed else len(at.stages)
        return min(index, len(self._submission.stages) - 1)

    @property
    def settings(self) -> StageSettings:
        return self._submission.stages[self.index]

    @property
    def stages_left(self) -> tuple[StageSettings, ...]:
        """The stages that have not reached their commit."""
        return self._submission.stages[len(self.checkpoint.stages) :]

    @property
    def publishing(self) -> bool:
        """Whether the last stage has reached its commit."""
        stages = self.checkpoint.stages
        has_all = len(stages) == len(self._submission.stages)
        return has_all and stages[-1].phase in ("commit", "done")

    def next_control_task(self) -> Kind | None:
        if self.checkpoint.outcome != "running":
            return Kind.ABORT
        if self.checkpoint.committing is not None:
            return Kind.COMMIT
        return None if self.publishing else Kind.PLAN

    def count(self, counter: str) -> None:
        self._counts[counter] += 1

    def planned(self, plan: StagePlan) -> None:
        self.checkpoint = replace(self.checkpoint, plan=plan)
        earlier = add_counters(*(status.counters for status in self.checkpoint.stages))
        self.earlier_counters = sum(map(len, earlier.values()))

    def completed(self, stage: Stage) -> None:
        stage.maps.totals.settle()
        stage.reduces.totals.settle()
        files = stage.maps.totals.files() + stage.reduces.totals.files()
        self._enter(self._current(stage), committing=files)

    def committed(self, now: float) -> None:
        self._enter(replace(self._current(None), phase="done", end_time=now))
        self._stage_began = now

    def status_to_keep(self) -> bytes:
        """The committing stage's status as JSON, for a resume. The last stage needs none."""
        return b"" if self.publishing else json.dumps(to_plain(self._current(None))).encode()

    def resumed(self, kept: bytes, now: float) -> None:
        """Mark the current stage as done, with the status that an earlier run saved."""
        status = replace(from_plain(StageStatus, json.loads(kept)), name=self.settings.name)
        status = replace(status, map_seconds={}, reduce_seconds={}, is_kept=True, kept_parts=0)
        self._enter(replace(status, phase="done", start_time=self._stage_began, end_time=now))
        self._stage_began = now

    def stopped(self, stage: Stage | None, outcome: JobState, error: str, now: float) -> None:
        if outcome == "failed" and len(self._submission.stages) > 1:
            error = f"In stage {self.index + 1} ({self.settings.name}): {error}"
        status = replace(self._current(stage), end_time=now)
        if stage and status.phase == "commit":  # its last map took it past max_bad_records
            status = replace(status, phase="map")
        self._enter(status, outcome=outcome, error=error)

    def abort_failed(self, why: str) -> None:
        self.add_to_error(f"The job's temporary files may remain. {why}")

    def add_to_error(self, text: str) -> None:
        self.checkpoint = replace(self.checkpoint, error=f"{self.checkpoint.error}\n\n{text}")

    def status(self, stage: Stage | None) -> JobStatus:
        job, at = self._submission, self.checkpoint
        to_come = (StageStatus(settings.name) for settings in job.stages[self.index + 1 :])
        stages = (*at.stages[: self.index], self._current(stage), *to_come)
        outcome = "succeeded" if at.outcome == "running" else at.outcome
        return JobStatus(
            id=job.id,
            name=job.name,
            state="running" if self.end_time is None else outcome,
            error=at.error,
            inputs=job.inputs,
            output=job.output,
            start_time=at.start_time,
            end_time=self.end_time,
            counters=add_counters(*(status.counters for status in stages)),
            stages=stages,
        )

    def _current(self, stage: Stage | None) -> StageStatus:
        if stage:
            status = stage.status(self.settings.name, self._stage_began)
        elif self.index < len(self.checkpoint.stages):
            status = self.checkpoint.stages[self.index]
        else:
            status = StageStatus(self.settings.name, "plan", self._stage_began)
        return replace(status, counters=add_counters(status.counters, {"job": self._counts}))

    def _enter(
        self,
        status: StageStatus,
        committing: tuple[str, ...] | None = None,
        outcome: JobState = "running",
        error: str | None = None,
    ) -> None:
        at = self.checkpoint
        stages = (*at.stages[: self.index], status)
        self.checkpoint = Checkpoint(at.job, at.start_time, stages, committing, outcome, error)
        self._counts = dict.fromkeys(_JOB_COUNTERS, 0)


def given_up(submission: Submission, checkpoint: Checkpoint, error: str, now: float) -> JobStatus:
    """The final status of a job that is abandoned without being scheduled again."""
    ledger = Ledger(submission, checkpoint, now)
    if checkpoint.outcome == "running":
        ledger.stopped(None, "failed", error, now)
    ledger.abort_failed(error if checkpoint.outcome != "running" else "")
    ledger.end_time = now
    return ledger.status(None)
