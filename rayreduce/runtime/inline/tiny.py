"""Runs a job inline while it is tiny, and otherwise stops at a checkpoint for the JobTracker."""

import threading
from collections import Counter

from rayreduce.runtime.inline.runner import NODE, InlineJob
from rayreduce.scheduler import events
from rayreduce.scheduler.status import AttemptId, Checkpoint, JobStatus
from rayreduce.shuffle.partitions import SMALL_OUTPUT
from rayreduce.spec.work import StagePlan, Submission


class NotTiny(Exception):
    """Ends a `TinyJob` whose remaining work must run on Ray. Its staged files are kept."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint


class TinyJob(InlineJob):
    def __init__(self, submission: Submission, reducers: tuple[int | None, ...]) -> None:
        """`reducers` is each stage's setting.

        If it is set, large map output does not move the job.
        """
        self._reducers = reducers
        self._map_output: Counter[AttemptId] = Counter()
        self.has_stopped = threading.Event()
        """Set once the job has its outcome, and the process has its own settings back."""
        super().__init__(submission)

    def run(self) -> JobStatus:
        try:
            return super().run()
        finally:
            if self.outcome.done():
                self.has_stopped.set()

    def let_go(self) -> None:
        """Give up the job's history. Until then it shows as alive, even before a tracker has it."""
        self.record.let_go()

    def _mapped(self, attempt: AttemptId, size: int) -> None:
        self._map_output[attempt] += size
        if self._map_output[attempt] > SMALL_OUTPUT and self._reducers[attempt.stage] is None:
            self._leave()

    def _end(self, ending: events.AttemptEnded) -> bool:
        """Move the job to Ray if the attempt is a plan with more than one map or reduce."""
        plan = getattr(ending, "result", None)
        if not (isinstance(plan, StagePlan) and (len(plan.maps) > 1 or plan.reducers > 1)):
            return super()._end(ending)
        with self._lock:
            if self._is_running():
                self._tell(events.NodeDraining(NODE))
            is_ours = super()._end(ending)
            self._leave()
        return is_ours

    def _is_running(self) -> bool:
        """False if the job has been cancelled or has failed."""
        return self._checkpoint is not None and self._checkpoint.outcome == "running"

    def _leave(self) -> None:
        with self._lock:
            if not (self._checkpoint and self._is_running()):
                return
            self._launches.clear()
            self.record.poll(at_once=True)
            self.outcome.set_exception(NotTiny(self._checkpoint))
        raise NotTiny(self._checkpoint)

    def _tell(self, event: events.Event) -> None:
        with self._lock:
            if not self.outcome.done():
                super()._tell(event)
