"""What follows when one of a job's attempts ends, or is found to have ended before a restart."""

from collections.abc import Iterable

from rayreduce.scheduler import recovery, verdicts
from rayreduce.scheduler.commands import Prefetch, Release
from rayreduce.scheduler.events import (
    AttemptEnded,
    AttemptFailed,
    AttemptSucceeded,
    FetchFailed,
    HeldOutput,
    SlotDied,
)
from rayreduce.scheduler.job import Job
from rayreduce.scheduler.stage import Stage, Wave
from rayreduce.scheduler.status import Ending, Kind
from rayreduce.scheduler.task import Attempt
from rayreduce.spec.work import Cause, StagePlan, TaskReport

_ENDINGS = {
    Cause.MEMORY: Ending.OUT_OF_MEMORY,
    Cause.DISK_FULL: Ending.DISK_FULL,
    Cause.TIMEOUT: Ending.TIMED_OUT,
}


def begin(job: Job, outputs: Iterable[HeldOutput]) -> None:
    """Go on from the checkpoint, with the map output that has outlived an earlier scheduler."""
    if plan := job.ledger.checkpoint.plan:
        job.begin_stage(plan)
    else:
        job.next_step()
    # The latest attempt at each map is kept, so that later ones get numbers that are new.
    unused = [
        output.attempt
        for output in sorted(outputs, key=lambda output: -output.attempt.number)
        if not _adopt(job, output)
    ]
    if unused:
        job.world.commands.append(Release(tuple(unused)))


def _adopt(job: Job, output: HeldOutput) -> bool:
    name, stage, node = output.attempt, job.stage, job.world.cluster.nodes.get(output.node)
    if not (stage and node and name.stage == job.ledger.index):
        return False
    if (task := stage.maps.tasks[name.task]).winner:
        return False
    stage.maps.queue.discard(task)
    attempt = job.attempts.adopt(name, task, node, sum(output.report.seconds.values()))
    _task_done(job, stage, stage.maps, attempt, output.report)
    return True


def ended(job: Job, attempt: Attempt, wave: Wave, event: AttemptEnded) -> None:
    set_ending = job.attempts.set_ending
    if isinstance(event, AttemptSucceeded | AttemptFailed):
        attempt.peak_memory = max(attempt.peak_memory, event.peak_memory)
    match event:
        case AttemptSucceeded():
            set_ending(attempt, Ending.SUCCEEDED)
        case AttemptFailed(failure=failure):
            set_ending(attempt, _ENDINGS.get(failure.cause, Ending.ERROR), failure.message)
            if failure.partition and attempt.task.kind is Kind.REDUCE:
                wave.totals.put_failure(attempt.task.index, failure.partition)
        case SlotDied(detail=detail):
            set_ending(attempt, Ending.CRASHED, f"its slot died. {detail}".strip())
        case FetchFailed(sources=sources) if sources:
            set_ending(attempt, Ending.INPUT_LOST, f"it could not read the output of {sources[0]}")
        case _:
            why = getattr(event, "detail", "") or "it was stopped from outside"
            set_ending(attempt, Ending.INTERRUPTED, why)
    job.attempts.close(attempt)
    if isinstance(event, AttemptSucceeded):
        _succeeded(job, attempt, wave, event.result)
        return
    hopeless = isinstance(event, AttemptFailed) and event.failure.cause is Cause.HOPELESS
    recovery.retry(job, attempt, wave, hopeless=hopeless)
    if isinstance(event, FetchFailed):
        recovery.fetch_failed(job, attempt, event)


def _succeeded(job: Job, attempt: Attempt, wave: Wave, result: object) -> None:
    attempt.fraction = 1.0
    job.nodes.clear(attempt.node.id)
    for loser in attempt.task.running():
        job.attempts.kill(loser, Ending.SUPERSEDED)
    if job.stage:
        assert isinstance(result, TaskReport)
        _task_done(job, job.stage, wave, attempt, result)
    elif attempt.task.kind is Kind.PLAN:
        assert isinstance(result, StagePlan)
        job.begin_stage(result)
    elif attempt.task.kind is Kind.COMMIT or (result is True and job.ledger.publishing):
        job.ledger.committed(job.world.now)
        job.next_step()
    else:
        if isinstance(result, str):
            job.ledger.add_to_error(result)
        job.finish()


def _task_done(job: Job, stage: Stage, wave: Wave, attempt: Attempt, report: TaskReport) -> None:
    if wave is stage.maps and stage.contradicts(attempt.task, report):
        _roll_back(job, stage)
    wave.accept(attempt, report, job.world.now)
    maps, reduces = stage.maps.totals, stage.reduces.totals
    counters = job.ledger.earlier_counters + len(maps.counters) + len(reduces.counters)
    error = verdicts.after_counting(counters, maps.counts + reduces.counts, job.world.policy)
    if wave is stage.maps:
        stage.begin_reducing()
        if not stage.reduces.tasks:
            job.world.commands.append(Release((attempt.id,)))
        elif len(job.world.cluster.nodes) > 1:
            job.world.commands.append(Prefetch(attempt.id, stage.homes))
        error = error or verdicts.after_map(maps, job.ledger.settings, all_done=wave.all_done)
    if error:
        job.fail(error)
    else:
        job.commit_if_complete(stage)


def _roll_back(job: Job, stage: Stage) -> None:
    running = list(stage.reduces.running.values())
    for attempt in running:
        job.attempts.kill(attempt, Ending.ROLLED_BACK)
    for task in dict.fromkeys(attempt.task for attempt in running):
        stage.reduces.queue.add(task)
    stage.reopen_reduces()
