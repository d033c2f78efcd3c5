"""Starting a job under each runner, so that it ends with this process unless it is detached."""

import os
import threading
from concurrent.futures import InvalidStateError
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from rayreduce import session
from rayreduce.api import stopping
from rayreduce.api.handle import JobHandle
from rayreduce.api.running import Running
from rayreduce.errors import RayReduceError
from rayreduce.scheduler.status import Checkpoint
from rayreduce.spec.work import Submission

if TYPE_CHECKING:
    from rayreduce.api.moving import MovingJob
    from rayreduce.runtime.inline.runner import InlineJob


def on_ray(submission: Submission, address: str | None, detach: bool) -> JobHandle:
    named = (address or os.environ.get("RAY_ADDRESS", "local")) != "local"
    if detach and (not (named or session.current()) or session.connect(address).embedded):
        raise RayReduceError(
            "A detached job needs a cluster, because a local Ray ends with this process. Start one "
            "with `ray up cluster.yaml` or `ray start --head`, and give its address."
        )
    with stopping.on_signals():
        job = _submit(submission, address, detach)
        return JobHandle(job, submission, detached=True) if detach else _owned(job, submission)


def inline(
    submission: Submission, reducers: tuple[int | None, ...] | None, *, on_this_thread: bool
) -> JobHandle:
    """Start a job in this process.

    If `reducers` gives each stage's setting, the job moves to Ray when it turns out not to be tiny.
    With `on_this_thread`, a debugger and Ctrl-C reach the job's tasks.
    """
    from rayreduce.api.moving import MovingJob
    from rayreduce.runtime.inline.runner import InlineJob

    with stopping.on_signals():
        job: InlineJob | MovingJob
        if reducers is None:
            job = InlineJob(submission)
        else:
            job = MovingJob(submission, reducers, partial(_submit, submission, None, False))
        handle = _owned(job, submission)
        if on_this_thread:
            job.run()
        else:
            threading.Thread(target=_run, args=[job], name=f"job-{job.id}", daemon=True).start()
        return handle


def _run(job: "InlineJob | MovingJob") -> None:
    try:
        job.run()
    except BaseException as error:
        with suppress(InvalidStateError):  # a KeyboardInterrupt in a task has already ended the job
            job.outcome.set_exception(error)


def _owned(job: Running, submission: Submission) -> JobHandle:
    handle = JobHandle(job, submission)
    stopping.add(job.id, handle.cancel)
    job.outcome.add_done_callback(lambda _: stopping.remove(job.id))
    references = submission.references
    job.outcome.add_done_callback(lambda _: references.clear())
    return handle


def _submit(
    submission: Submission, address: str | None, detach: bool, checkpoint: Checkpoint | None = None
) -> Running:
    connection = session.connect(address)
    from rayreduce.runtime.driver.remote import submit

    job = submit(submission, connection, detach, checkpoint)
    if not detach:
        connection.jobs[job.id] = JobHandle(job).cancel
        job.outcome.add_done_callback(lambda _: connection.jobs.pop(job.id))
    return job
