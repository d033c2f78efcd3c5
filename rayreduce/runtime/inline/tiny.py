"""Runs a job inline for as long as it is tiny, and then stops where a JobTracker can go on."""

from collections import Counter

from rayreduce.runtime.inline.runner import InlineJob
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

    def _returned(self, result: object) -> None:
        if isinstance(result, StagePlan) and (len(result.maps) > 1 or result.reducers > 1):
            self._leave()

    def _leave(self) -> None:
        with self._lock:
            assert self._checkpoint is not None
            if self._checkpoint.outcome != "running":  # a cancel came first
                return
            self._launches.clear()
            self.record.poll(at_once=True)
            self.outcome.set_exception(NotTiny(self._checkpoint))
        raise NotTiny(self._checkpoint)

    def _tell(self, event: events.Event) -> None:
        with self._lock:
            if not self.outcome.done():
                super()._tell(event)
