"""Ending a job that no scheduler is left to end: its local Ray has died, or would not start."""

import time
from contextlib import suppress
from dataclasses import replace

from rayreduce import tasks
from rayreduce.context import TaskContext
from rayreduce.errors import RayReduceError
from rayreduce.history.archive import Archive
from rayreduce.history.secrets import Redactor, environment_secrets
from rayreduce.history.writer import Writer
from rayreduce.scheduler.status import JobState, JobStatus
from rayreduce.spec.work import Submission


def abandon(submission: Submission, state: JobState, error: str) -> JobStatus:
    """Remove what the job had staged, and put its end in the history."""
    job = submission
    try:
        if (outcome := tasks.run_abort(job.package, TaskContext())) is True:
            error += " The job had reached its commit, so its output is complete all the same."
        elif outcome:
            error += f"\n\n{outcome}"
    except Exception as problem:
        error += f"\n\nThe job's temporary files may remain. {problem}"
    archive, summary, now = Archive.here(), None, time.time()
    with suppress(RayReduceError):
        summary = archive.summary(job.id)
    if summary is None:
        return JobStatus(job.id, job.name, state, error, job.inputs, job.output, now, now, {}, ())
    status = replace(summary.status, state=state, error=error, end_time=now)
    writer = Writer(archive, job.id, Redactor(environment_secrets()))
    writer.open()
    writer.save(replace(summary, status=status, saved=now, abandoned=False), [])
    return status
