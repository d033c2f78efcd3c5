"""Brings a job of the first release up to date as it is read. Its files stay as they are.

That release knew fewer shapes of secret, and stored an unfinished reduce's partition as empty.
"""

from dataclasses import replace

from rayreduce.history.entries import History, Summary
from rayreduce.history.secrets import Redactor
from rayreduce.scheduler.status import StageStatus


def wrote(summary: Summary) -> bool:
    """It stored no wall times. Nor has a job that has only just begun, which this does not harm."""
    return not summary.status.times


def updated_summary(summary: Summary) -> Summary:
    job = Redactor().status(summary.status)
    return replace(summary, status=replace(job, stages=tuple(map(_stage, job.stages))))


def updated_history(history: History) -> History:
    redact = Redactor()
    return History(
        history.summary,
        [replace(a, label=redact(a.label), message=redact(a.message)) for a in history.attempts],
        {attempt: redact(text) for attempt, text in history.logs.items()},
    )


def _stage(stage: StageStatus) -> StageStatus:
    if stage.reduces.done == stage.reduces.total:
        return stage
    empty = (number for number, records in enumerate(stage.partition_records) if not records)
    return replace(stage, unknown_partitions=tuple(empty))
