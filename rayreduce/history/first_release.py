"""Brings a job of the first release up to date as it is read. Its files stay as they are.

That release knew fewer shapes of secret, and stored an unfinished reduce's partition as empty.
"""

from dataclasses import replace

from rayreduce.history.entries import Summary
from rayreduce.history.secrets import Redactor
from rayreduce.scheduler.status import StageStatus


def wrote(summary: Summary) -> bool:
    """Whether the first release, which stored no wall times, wrote this summary.

    It is also true of a job that has only just begun, which the update does not harm.
    """
    return not summary.status.times


def updated_summary(summary: Summary) -> Summary:
    job = Redactor().status(summary.status)
    return replace(summary, status=replace(job, stages=tuple(map(_stage, job.stages))))


def _stage(stage: StageStatus) -> StageStatus:
    if stage.reduces.done == stage.reduces.total:
        return stage
    empty = (number for number, records in enumerate(stage.partition_records) if not records)
    return replace(stage, unknown_partitions=tuple(empty))
