"""Runs a job inline for as long as it is tiny, and then stops where a JobTracker can go on."""

from collections import Counter

from rayreduce.runtime.inline.runner import NODE, InlineJob
from rayreduce.scheduler import events
from rayreduce.scheduler.status import AttemptId, Checkpoint
from rayreduce.shuffle.partitions import SMALL_OUTPUT
from rayreduce.spec.work import StagePlan, Submission


class NotTiny(Exception):
    """How a `TinyJob` ends when the rest belongs on Ray. What it has staged stays."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint


class TinyJob(InlineJob):
    def __init__(self, submission: Submission, reducers: tuple[int | None, ...]) -> None:
        """`reducers` is what each stage has set. Ray could do no better with one that set any."""
        self._reducers = reducers
        self._map_output: Counter[AttemptId] = Counter()
        super().__init__(submission)

    def let_go(self) -> None:
        """Until this, the history shows the job as alive, even before its tracker has it."""
        self.record.let_go()

    def _mapped(self, attempt: AttemptId, size: int) -> None:
        self._map_output[attempt] += size
        if self._map_output[attempt] > SMALL_OUTPUT and self._reducers[attempt.stage] is None:
            self._leave()

    def _end(self, ending: events.AttemptEnded) -> bool:
        """A plan with more than one map or reduce goes to Ray with the job."""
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
        """False if a cancel came first."""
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
