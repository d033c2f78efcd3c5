"""How a job recovers when an attempt fails or times out, or a node or its map output is lost."""

from math import inf

from rayreduce.scheduler import launching, verdicts
from rayreduce.scheduler.cluster import Node
from rayreduce.scheduler.commands import Release
from rayreduce.scheduler.events import FetchFailed
from rayreduce.scheduler.job import Job
from rayreduce.scheduler.stage import Stage, Wave
from rayreduce.scheduler.status import AttemptId, Ending, Kind
from rayreduce.scheduler.task import Attempt


def retry(job: Job, attempt: Attempt, wave: Wave, *, hopeless: bool = False) -> None:
    """Count an unsuccessful attempt as a failure or a loss. Queue its task, or fail the job."""
    task, settings, error = attempt.task, job.ledger.settings, None
    if attempt.ending and attempt.ending.is_failure:
        job.ledger.count("failed_attempts")
        job.nodes.blame(attempt.node.id, job.world.now)
        if attempt.ending is Ending.OUT_OF_MEMORY and attempt.need.cores <= wave.cores_each:
            wave.cores_each = 2 * attempt.need.cores
        least = job.world.policy.commit_attempts if task.kind in (Kind.COMMIT, Kind.ABORT) else 1
        error = verdicts.after_failure(
            attempt,
            settings,
            limit=max(settings.max_attempts, least),
            hopeless=hopeless,
            untried_node=wave.queue.nodes.has_other_than(task.failed_on()),
        )
    elif attempt.ending in (Ending.NODE_LOST, Ending.INTERRUPTED):
        if attempt.node.id not in job.nodes.unfit:
            task.losses += 1
        error = verdicts.after_loss(task, attempt.message, limit=job.world.policy.max_losses)
    if error:
        job.fail(error)
    elif not task.running():
        wave.queue.add(task)


def node_joined(job: Job) -> None:
    if job.stage:
        job.stage.gain_home()


def node_left(job: Job, node: Node, detail: str) -> None:
    why = f"node {node.id} was lost" + (f" ({detail})" if detail else "")
    here = [held for held in job.attempts.holding.values() if held[0].node is node]
    running = [(attempt, wave) for attempt, wave in here if attempt.ending is None]
    for attempt, _ in running:
        job.attempts.set_ending(attempt, Ending.NODE_LOST, why)
    for attempt, _ in here:
        job.attempts.close(attempt)
    stage = job.stage
    for attempt, wave in {one.task: (one, wave) for one, wave in running}.values():
        if job.stage is stage:  # or else an earlier one has made the job fail
            retry(job, attempt, wave)
    if job.stage:
        job.stage.lose_home(node.id)
        _lose(job, job.stage, [one for one in job.stage.outputs() if one.holder is node], why)
    _review_nodes(job)


def node_draining(job: Job, node: Node) -> None:
    """Requeue the node's attempts that have no slot yet, since Ray starts no process there."""
    for attempt, wave in list(job.attempts.holding.values()):
        if attempt.node is node and attempt.ending is None and attempt.start_time is None:
            job.attempts.kill(attempt, Ending.INTERRUPTED, "its node was draining")
            retry(job, attempt, wave)
    if job.stage:
        job.stage.lose_home(node.id)
    _review_nodes(job)


def node_unfit(job: Job, node: str, reason: str) -> None:
    job.nodes.unfit[node] = reason
    if job.stage:
        job.stage.lose_home(node)
    _review_nodes(job)


def _review_nodes(job: Job) -> None:
    for node in job.nodes.readmit(job.world.now):
        launching.offer(job, node)
    if not job.finished and (reason := job.nodes.stranded()):  # no abort can run either
        if not job.is_stopping:
            job.halt("failed", reason)
        if job.restored or any(
            one.ending is Ending.SUCCEEDED or one.node.id not in job.nodes.unfit
            for one in job.attempts.all
        ):
            job.ledger.abort_failed("No node is left that can remove them.")
        job.finish()


def output_moved(job: Job, sources: tuple[AttemptId, ...], node: Node) -> None:
    for name in sources:
        if job.stage and (source := job.stage.output_of(name)):
            job.stage.move_output(source, node, job.world.now)


def fetch_failed(job: Job, reduce: Attempt, event: FetchFailed) -> None:
    if job.stage is None:
        return
    named = filter(None, map(job.stage.output_of, dict.fromkeys(event.sources)))
    # Output that moved after the reduce's launch is not lost: the reduce looked on the old node.
    lost = [one for one in named if not one.moved or one.moved[1] < reduce.launch_time]
    if event.unreachable:
        nodes = {one.holder for one in lost}
        lost = [one for one in job.stage.outputs() if one.holder in nodes]
    for source in lost:  # one that merely vanished gets a second chance on its node
        source.unreadable = event.corrupt or event.unreachable or source.task.losses > 0
    for node in dict.fromkeys(one.holder.id for one in lost if event.corrupt):
        job.nodes.blame(node, job.world.now)
    why = "its output was damaged" if event.corrupt else "its output could not be fetched"
    _lose(job, job.stage, lost, why)


def _lose(job: Job, stage: Stage, outputs: list[Attempt], why: str) -> None:
    if not outputs:
        return
    for source in outputs:
        source.message = f"Later, {why}."
        source.task.losses += 1
        stage.lose_output(source)
    job.world.commands.append(Release(tuple(source.id for source in outputs)))
    worst = max((source.task for source in outputs), key=lambda task: task.losses)
    if error := verdicts.after_loss(worst, why, limit=job.world.policy.max_losses):
        job.fail(error)


def patrol(job: Job) -> None:
    """The periodic check: time out silent attempts, readmit nodes, and preempt a reduce if
    needed."""
    job.attempts.write_off(due_by=job.world.now)
    _review_nodes(job)
    now, timeout = job.world.now, job.ledger.settings.task_timeout
    held = job.attempts.holding.values()
    for attempt, wave in [one for one in held if now - one[0].active_time > timeout]:
        started = attempt.start_time is not None
        limit = max(timeout, _patience(job, started=started))
        if attempt.ending is not None or now - attempt.active_time <= limit:
            continue
        if started:
            why = f"it timed out after {limit:g} s without reading, yielding or a new status."
            job.attempts.kill(attempt, Ending.TIMED_OUT, why)
        else:
            why = f"no slot began it within {limit:g} s."
            job.attempts.kill(attempt, Ending.NEVER_STARTED, why)
        retry(job, attempt, wave)
    if job.stage:
        _preempt_reduce(job, job.stage)


def _patience(job: Job, *, started: bool) -> float:
    """The least timeout, whatever the job's own."""
    if started and job.stage:
        return 0
    installing = job.installs and not started
    return job.world.policy.install_patience if installing else job.world.policy.patience


def _preempt_reduce(job: Job, stage: Stage) -> None:
    """Preempt a reduce, if reduces hold every core while a lost map waits to run again."""
    now, reduces = job.world.now, stage.reduces
    if stage.open_wave() is not stage.maps or stage.maps.running or not reduces.running:
        job.maps_stuck_since = inf
        return
    job.maps_stuck_since = min(job.maps_stuck_since, now)
    if now - job.maps_stuck_since >= job.world.policy.give_way_wait:
        job.maps_stuck_since = inf
        attempt = min(reversed(reduces.running.values()), key=lambda one: one.fraction)
        job.attempts.kill(attempt, Ending.PREEMPTED, "It gave its core to a map's rerun.")
        retry(job, attempt, reduces)
