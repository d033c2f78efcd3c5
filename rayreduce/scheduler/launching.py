"""Which of a job's tasks are waiting for a node, and launching their attempts."""

from functools import partial

from rayreduce.scheduler.cluster import Node
from rayreduce.scheduler.commands import Launch
from rayreduce.scheduler.job import Job
from rayreduce.scheduler.needs import Need, Setting, needs_of
from rayreduce.scheduler.speculation import node_for_copy
from rayreduce.scheduler.stage import Wave
from rayreduce.scheduler.status import Kind
from rayreduce.scheduler.task import Task


def needs(job: Job) -> list[Setting]:
    if job.is_stopping:
        return []
    needs = needs_of(job.ledger.stages_left)
    if not (stage := job.stage):
        return needs
    of_maps, of_reduces, *of_later_stages = needs
    waiting = []
    if stage.maps.queue and job.open_wave() is stage.maps:
        waiting.append(of_maps)
    if stage.reduces.queue or not stage.is_reducing:
        waiting.append(of_reduces)
    return waiting + of_later_stages


def offer(job: Job, node: str) -> None:
    if job.stage:
        job.stage.maps.queue.offer(node)
        job.stage.reduces.queue.offer(node)
    elif job.control_wave:
        job.control_wave.queue.offer(node)


def has_waiting_tasks(job: Job) -> bool:
    return bool((wave := job.open_wave()) and wave.queue)


def launch_next(job: Job) -> bool:
    if (wave := job.open_wave()) and (placement := wave.queue.take(job.world.now)):
        _launch(job, wave, *placement)
        return True
    return False


def room_to_keep(job: Job) -> tuple[Node, Need] | None:
    """A node to reserve for a large waiting task, which would fit there but for other jobs.

    Without the reservation, smaller attempts would take each core as it came free.
    """
    wave = job.open_wave()
    if not (wave and wave.queue) or (wave.need.cores <= 1 and not wave.need.others):
        return None
    free = job.world.cluster.free  # on the other nodes, no job could take anything
    for name in sorted(free):  # a fixed order, so that it is the same node each time
        node = free[name]
        own = job.attempts.on_node.get(node, ())
        if node.running == len(own) or not wave.queue.nodes.can_use(node):
            continue
        alone = node.running_only(attempt.need for attempt in own)
        if alone.has_room(wave.need) and not node.has_room(wave.need):
            return node, wave.need
    return None


def speculate(job: Job) -> None:
    """Launch speculative copies of stragglers, on cores that no waiting task wants."""
    wave, settings, cluster = job.open_wave(), job.ledger.settings, job.world.cluster
    if not (settings.speculative and wave and not wave.queue and cluster.free):
        return
    if not (stragglers := wave.pace.stragglers(wave.running.values(), job.world.now)):
        return
    copies = len(wave.running) - len({one.task for one in wave.running.values()})
    room = max(1, int(cluster.cores * job.world.policy.speculative_share)) - copies
    for slow in stragglers:
        task = slow.task
        spent = (
            len(task.failures()) >= settings.max_attempts
            or task.losses >= job.world.policy.max_losses
        )
        if room <= 0 or spent or len(task.running()) > 1:
            continue
        if node := node_for_copy(slow, wave.queue.nodes, job.world.policy, job.world.now):
            _launch(job, wave, task, node, speculative=True)
            job.ledger.count("speculative_attempts")
            room -= 1


def _launch(job: Job, wave: Wave, task: Task, node: Node, *, speculative: bool = False) -> None:
    name = job.attempts.open(job.ledger.index, wave, task, node, speculative=speculative).id
    launch = partial(Launch, name, node.id, resources=job.resources_for(task.kind))
    if task.kind is Kind.COMMIT:
        files = job.ledger.checkpoint.committing
        command = launch(files=files or (), status=job.ledger.status_to_keep())
    elif job.stage is None:
        command = launch()
    elif task.kind is Kind.MAP:
        command = launch(job.stage.shared, task.input.splits)
    else:
        launch = partial(launch, inputs=job.stage.inputs(), checksum=job.stage.checksum())
        command = launch(job.stage.shared, reducers=len(wave.tasks))
    job.world.commands.append(command)
