"""One job's life: each stage's plan, maps, reduces and commit, or else an abort."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import compress
from math import inf

from rayreduce.scheduler import verdicts
from rayreduce.scheduler.attempts import Attempts, World
from rayreduce.scheduler.cluster import Node, NodeChooser
from rayreduce.scheduler.commands import Finish, Journal, Launch, Prefetch, Release
from rayreduce.scheduler.events import (
    AttemptEnded,
    AttemptFailed,
    AttemptSucceeded,
    FetchFailed,
    HeldOutput,
    SlotDied,
)
from rayreduce.scheduler.ledger import Ledger
from rayreduce.scheduler.needs import Need, Setting, needs_of
from rayreduce.scheduler.placement import TaskQueue
from rayreduce.scheduler.progress import seconds_left
from rayreduce.scheduler.speculation import node_for_copy
from rayreduce.scheduler.stage import Stage, Wave
from rayreduce.scheduler.status import AttemptId, Checkpoint, Ending, JobState, JobStatus, Kind
from rayreduce.scheduler.task import Attempt, Task
from rayreduce.spec.work import Cause, StagePlan, Submission, TaskReport

_ENDINGS = {
    Cause.MEMORY: Ending.OUT_OF_MEMORY,
    Cause.DISK_FULL: Ending.DISK_FULL,
    Cause.TIMEOUT: Ending.TIMED_OUT,
}


class Job:
    """Until it finishes, it has either a `stage` of maps and reduces or a chore.

    A chore is a plan, a commit or an abort. It waits for the job's killed attempts to stop, so
    that nothing writes to the staging folder while it is published or removed.
    """

    def __init__(self, submission: Submission, checkpoint: Checkpoint | None, world: World) -> None:
        self.id = submission.id
        self.attempts = Attempts(self.id, world)
        self.stage: Stage | None = None
        self._chore: Wave | None = None
        self._world, self._policy = world, world.policy
        self._nodes = NodeChooser(world.cluster, world.policy)
        self._ledger = Ledger(submission, checkpoint or Checkpoint(self.id, world.now), world.now)
        self._restored = checkpoint is not None
        self._installs = bool(submission.runtime_env)
        self._maps_stuck_since = inf

    def begin(self, outputs: Iterable[HeldOutput]) -> None:
        """Go on from the checkpoint, with the map output that has outlived an earlier scheduler."""
        if plan := self._ledger.checkpoint.plan:
            self._begin_stage(plan)
        else:
            self._go_on()
        # The latest attempt at each map is kept, so that later ones get numbers that are new.
        unused = [
            output.attempt
            for output in sorted(outputs, key=lambda output: -output.attempt.number)
            if not self._adopt(output)
        ]
        if unused:
            self._world.commands.append(Release(tuple(unused)))

    def _adopt(self, output: HeldOutput) -> bool:
        name, stage, node = output.attempt, self.stage, self._world.cluster.nodes.get(output.node)
        if not (stage and node and name.stage == self._ledger.index):
            return False
        if (task := stage.maps.tasks[name.task]).winner:
            return False
        stage.maps.queue.discard(task)
        attempt = self.attempts.adopt(name, task, node, sum(output.report.seconds.values()))
        self._task_done(stage, stage.maps, attempt, output.report)
        return True

    @property
    def finished(self) -> bool:
        return self._ledger.end_time is not None

    @property
    def is_stopping(self) -> bool:
        return self._ledger.checkpoint.outcome != "running"

    def status(self) -> JobStatus:
        self.keep_time()
        status = self._ledger.status(self.stage)
        return replace(
            status,
            times=self.attempts.timesheet.times(self.attempts.holding.values()),
            seconds_left=seconds_left(self.stage, status.stages, self._world.now),
        )

    # Launching

    def open_wave(self) -> Wave | None:
        if self.stage:
            return self.stage.open_wave()
        return None if self.attempts.stopping else self._chore

    def needs(self) -> list[Setting]:
        if self.is_stopping:
            return []
        needs = needs_of(self._ledger.stages_left)
        if not (stage := self.stage):
            return needs
        maps_wait = stage.maps.queue and self.open_wave() is stage.maps
        reduces_wait = stage.reduces.queue or not stage.is_reducing
        return [*compress(needs, (maps_wait, reduces_wait)), *needs[2:]]

    def offer(self, node: str) -> None:
        if self.stage:
            self.stage.maps.queue.offer(node)
            self.stage.reduces.queue.offer(node)
        elif self._chore:
            self._chore.queue.offer(node)

    def has_waiting_tasks(self) -> bool:
        return bool((wave := self.open_wave()) and wave.queue)

    def launch_next(self) -> bool:
        if (wave := self.open_wave()) and (placement := wave.queue.take(self._world.now)):
            self._launch(wave, *placement)
            return True
        return False

    def room_to_keep(self) -> tuple[Node, Need] | None:
        """A node that only other jobs' attempts keep its waiting task from, if the task is large.

        Unless that room is kept, smaller attempts would take each part of it as it comes free.
        """
        wave = self.open_wave()
        if not (wave and wave.queue) or (wave.need.cores <= 1 and not wave.need.others):
            return None
        free = self._world.cluster.free  # on the other nodes, no job could take anything
        for name in sorted(free):  # a fixed order, so that it is the same node each time
            node = free[name]
            own = self.attempts.on_node.get(node, ())
            if node.running == len(own) or not wave.queue.nodes.can_use(node):
                continue
            alone = node.running_only(attempt.need for attempt in own)
            if alone.has_room(wave.need) and not node.has_room(wave.need):
                return node, wave.need
        return None

    def speculate(self) -> None:
        """Copy stragglers onto cores that no waiting task wants."""
        wave, settings, cluster = self.open_wave(), self._ledger.settings, self._world.cluster
        if not (settings.speculative and wave and not wave.queue and cluster.free):
            return
        if not (stragglers := wave.pace.stragglers(wave.running.values(), self._world.now)):
            return
        copies = len(wave.running) - len({one.task for one in wave.running.values()})
        room = max(1, int(cluster.cores * self._policy.speculative_share)) - copies
        for slow in stragglers:
            task = slow.task
            spent = (
                len(task.failures()) >= settings.max_attempts
                or task.losses >= self._policy.max_losses
            )
            if room <= 0 or spent or len(task.running()) > 1:
                continue
            if node := node_for_copy(slow, wave.queue.nodes, self._policy, self._world.now):
                self._launch(wave, task, node, speculative=True)
                self._ledger.count("speculative_attempts")
                room -= 1

    def _launch(self, wave: Wave, task: Task, node: Node, *, speculative: bool = False) -> None:
        name = self.attempts.open(self._ledger.index, wave, task, node, speculative=speculative).id
        launch = partial(Launch, name, node.id, resources=self._resources_for(task.kind))
        if task.kind is Kind.COMMIT:
            files = self._ledger.checkpoint.committing
            command = launch(files=files or (), status=self._ledger.status_to_keep())
        elif self.stage is None:
            command = launch()
        elif task.kind is Kind.MAP:
            command = launch(self.stage.shared, task.input.splits)
        else:
            launch = partial(launch, inputs=self.stage.inputs(), checksum=self.stage.checksum())
            command = launch(self.stage.shared, reducers=len(wave.tasks))
        self._world.commands.append(command)

    def _resources_for(self, kind: Kind) -> dict[str, float]:
        settings = self._ledger.settings
        if kind is Kind.MAP or (kind is Kind.PLAN and settings.samples):
            return settings.map_resources
        return settings.reduce_resources if kind is Kind.REDUCE else {}

    # What happens to attempts

    def ended(self, attempt: Attempt, wave: Wave, event: AttemptEnded) -> None:
        judge = self.attempts.judge
        if isinstance(event, AttemptSucceeded | AttemptFailed):
            attempt.peak_memory = max(attempt.peak_memory, event.peak_memory)
        match event:
            case AttemptSucceeded():
                judge(attempt, Ending.SUCCEEDED)
            case AttemptFailed(failure=failure):
                judge(attempt, _ENDINGS.get(failure.cause, Ending.ERROR), failure.message)
                if failure.partition and attempt.task.kind is Kind.REDUCE:
                    wave.totals.put_failure(attempt.task.index, failure.partition)
            case SlotDied(detail=detail):
                judge(attempt, Ending.CRASHED, f"its slot died. {detail}".strip())
            case FetchFailed(sources=sources) if sources:
                judge(attempt, Ending.INPUT_LOST, f"it could not read the output of {sources[0]}")
            case _:
                why = getattr(event, "detail", "") or "it was stopped from outside"
                judge(attempt, Ending.INTERRUPTED, why)
        self.attempts.close(attempt)
        if isinstance(event, AttemptSucceeded):
            self._succeeded(attempt, wave, event.result)
            return
        hopeless = isinstance(event, AttemptFailed) and event.failure.cause is Cause.HOPELESS
        self._retry(attempt, wave, hopeless=hopeless)
        if isinstance(event, FetchFailed):
            self._fetch_failed(attempt, event)

    def _succeeded(self, attempt: Attempt, wave: Wave, result: object) -> None:
        attempt.fraction = 1.0
        self._nodes.clear(attempt.node.id)
        for loser in attempt.task.running():
            self.attempts.kill(loser, Ending.SUPERSEDED)
        if self.stage:
            assert isinstance(result, TaskReport)
            self._task_done(self.stage, wave, attempt, result)
        elif attempt.task.kind is Kind.PLAN:
            assert isinstance(result, StagePlan)
            self._begin_stage(result)
        elif attempt.task.kind is Kind.COMMIT or (result is True and self._ledger.publishing):
            self._ledger.committed(self._world.now)
            self._go_on()
        else:
            if isinstance(result, str):
                self._ledger.add_to_error(result)
            self._finish()

    def _task_done(self, stage: Stage, wave: Wave, attempt: Attempt, report: TaskReport) -> None:
        if wave is stage.maps and stage.contradicts(attempt.task, report):
            self._roll_back(stage)
        wave.accept(attempt, report, self._world.now)
        maps, reduces = stage.maps.totals, stage.reduces.totals
        counters = self._ledger.earlier_counters + len(maps.counters) + len(reduces.counters)
        error = verdicts.after_counting(counters, maps.counts + reduces.counts, self._policy)
        if wave is stage.maps:
            stage.begin_reducing()
            if not stage.reduces.tasks:
                self._world.commands.append(Release((attempt.id,)))
            elif len(self._world.cluster.nodes) > 1:
                self._world.commands.append(Prefetch(attempt.id, stage.homes))
            error = error or verdicts.after_map(maps, self._ledger.settings, all_done=wave.all_done)
        if error:
            self._fail(error)
        else:
            self._commit_if_complete(stage)

    def _roll_back(self, stage: Stage) -> None:
        running = list(stage.reduces.running.values())
        for attempt in running:
            self.attempts.kill(attempt, Ending.ROLLED_BACK)
        for task in dict.fromkeys(attempt.task for attempt in running):
            stage.reduces.queue.add(task)
        stage.reopen_reduces()

    def _retry(self, attempt: Attempt, wave: Wave, *, hopeless: bool = False) -> None:
        """Charge an attempt that did not succeed to the right budget, and try again or give up."""
        task, settings, error = attempt.task, self._ledger.settings, None
        if attempt.ending and attempt.ending.is_failure:
            self._ledger.count("failed_attempts")
            self._nodes.blame(attempt.node.id, self._world.now)
            if attempt.ending is Ending.OUT_OF_MEMORY and attempt.need.cores <= wave.cores_each:
                wave.cores_each = 2 * attempt.need.cores
            least = self._policy.commit_attempts if task.kind in (Kind.COMMIT, Kind.ABORT) else 1
            error = verdicts.after_failure(
                attempt,
                settings,
                limit=max(settings.max_attempts, least),
                hopeless=hopeless,
                untried_node=wave.queue.nodes.has_other_than(task.failed_on()),
            )
        elif attempt.ending in (Ending.NODE_LOST, Ending.INTERRUPTED):
            task.losses += attempt.node.id not in self._nodes.unfit
            error = verdicts.after_loss(task, attempt.message, limit=self._policy.max_losses)
        if error:
            self._fail(error)
        elif not task.running():
            wave.queue.add(task)

    # Losses

    def node_joined(self) -> None:
        if self.stage:
            self.stage.gain_home()

    def node_left(self, node: Node, detail: str) -> None:
        why = f"node {node.id} was lost" + (detail and f" ({detail})")
        here = [held for held in self.attempts.holding.values() if held[0].node is node]
        running = [(attempt, wave) for attempt, wave in here if attempt.ending is None]
        for attempt, _ in running:
            self.attempts.judge(attempt, Ending.NODE_LOST, why)
        for attempt, _ in here:
            self.attempts.close(attempt)
        stage = self.stage
        for attempt, wave in {one.task: (one, wave) for one, wave in running}.values():
            if self.stage is stage:  # or else an earlier one has made the job fail
                self._retry(attempt, wave)
        if self.stage:
            self.stage.lose_home(node.id)
            self._lose(self.stage, [one for one in self.stage.outputs() if one.holder is node], why)
        self._review_nodes()

    def node_draining(self, node: Node) -> None:
        """Ray starts no process there, so an attempt that has no slot may never get one."""
        for attempt, wave in list(self.attempts.holding.values()):
            if attempt.node is node and attempt.ending is None and attempt.start_time is None:
                self.attempts.kill(attempt, Ending.INTERRUPTED, "its node was draining")
                self._retry(attempt, wave)
        if self.stage:
            self.stage.lose_home(node.id)
        self._review_nodes()

    def node_unfit(self, node: str, reason: str) -> None:
        self._nodes.unfit[node] = reason
        if self.stage:
            self.stage.lose_home(node)
        self._review_nodes()

    def _review_nodes(self) -> None:
        for node in self._nodes.readmit(self._world.now):
            self.offer(node)
        if not self.finished and (reason := self._nodes.stranded()):  # no abort can run either
            if not self.is_stopping:
                self._halt("failed", reason)
            if self._restored or any(
                one.ending is Ending.SUCCEEDED or one.node.id not in self._nodes.unfit
                for one in self.attempts.all
            ):
                self._ledger.abort_failed("No node is left that can remove them.")
            self._finish()

    def output_moved(self, sources: tuple[AttemptId, ...], node: Node) -> None:
        for name in sources:
            if self.stage and (source := self.stage.output_of(name)):
                self.stage.move_output(source, node, self._world.now)

    def _fetch_failed(self, reduce: Attempt, event: FetchFailed) -> None:
        if self.stage is None:
            return
        named = filter(None, map(self.stage.output_of, dict.fromkeys(event.sources)))
        # What has moved since the reduce was launched, it looked for in the old place.
        lost = [one for one in named if not one.moved or one.moved[1] < reduce.launch_time]
        if event.unreachable:
            nodes = {one.holder for one in lost}
            lost = [one for one in self.stage.outputs() if one.holder in nodes]
        for source in lost:  # one that merely vanished gets a second chance on its node
            source.unreadable = event.corrupt or event.unreachable or source.task.losses > 0
        for node in dict.fromkeys(one.holder.id for one in lost if event.corrupt):
            self._nodes.blame(node, self._world.now)
        why = "its output was damaged" if event.corrupt else "its output could not be fetched"
        self._lose(self.stage, lost, why)

    def _lose(self, stage: Stage, outputs: list[Attempt], why: str) -> None:
        if not outputs:
            return
        for source in outputs:
            source.message = f"Later, {why}."
            source.task.losses += 1
            stage.lose_output(source)
        self._world.commands.append(Release(tuple(source.id for source in outputs)))
        worst = max((source.task for source in outputs), key=lambda task: task.losses)
        if error := verdicts.after_loss(worst, why, limit=self._policy.max_losses):
            self._fail(error)

    # Time

    def keep_time(self) -> None:
        """Call it before anything changes."""
        stage = self.stage
        waves = (stage.maps, stage.reduces) if stage else (self._chore,) if self._chore else ()
        turn = (stage.open_wave() or stage.reduces) if stage else self._chore
        self.attempts.timesheet.advance(self._world.now, self._ledger.index, waves, turn)

    def patrol(self) -> None:
        self.attempts.write_off(due_by=self._world.now)
        self._review_nodes()
        now, timeout = self._world.now, self._ledger.settings.task_timeout
        held = self.attempts.holding.values()
        for attempt, wave in [one for one in held if now - one[0].active_time > timeout]:
            started = attempt.start_time is not None
            limit = max(timeout, self._patience(started=started))
            if attempt.ending is not None or now - attempt.active_time <= limit:
                continue
            if started:
                why = f"it timed out after {limit:g} s without reading, yielding or a new status."
                self.attempts.kill(attempt, Ending.TIMED_OUT, why)
            else:
                why = f"no slot began it within {limit:g} s."
                self.attempts.kill(attempt, Ending.NEVER_STARTED, why)
            self._retry(attempt, wave)
        if self.stage:
            self._give_way(self.stage)

    def _patience(self, *, started: bool) -> float:
        """The least timeout, whatever the job's own."""
        if started and self.stage:
            return 0
        installing = self._installs and not started
        return self._policy.install_patience if installing else self._policy.patience

    def _give_way(self, stage: Stage) -> None:
        """Reduces that wait for lost output may hold every core that its rerun could use."""
        now, reduces = self._world.now, stage.reduces
        if stage.open_wave() is not stage.maps or stage.maps.running or not reduces.running:
            self._maps_stuck_since = inf
            return
        self._maps_stuck_since = min(self._maps_stuck_since, now)
        if now - self._maps_stuck_since >= self._policy.give_way_wait:
            self._maps_stuck_since = inf
            attempt = min(reversed(reduces.running.values()), key=lambda one: one.fraction)
            self.attempts.kill(attempt, Ending.PREEMPTED, "It gave its core to a map's rerun.")
            self._retry(attempt, reduces)

    # From one step to the next

    def cancel(self, reason: str) -> None:
        if not self.is_stopping and not self._ledger.publishing:
            self._stop("cancelled", reason)

    def refuse(self, error: str) -> None:
        if not self.is_stopping and not self._ledger.publishing:
            self._stop("failed", error)

    def break_down(self, error: str) -> None:
        """Fail without a look at the stage, whose state is in doubt."""
        if not self.finished:
            self._release_stage()
            self._fail(error)

    def _fail(self, error: str) -> None:
        if not self.is_stopping:
            self._stop("failed", error)
        else:
            self._ledger.abort_failed(error)
            self._finish()

    def _stop(self, outcome: JobState, error: str) -> None:
        self._halt(outcome, error)
        if self._restored or self.attempts.all:
            self._go_on()
        else:  # nothing has run, so there is nothing to abort
            self._finish()

    def _halt(self, outcome: JobState, error: str) -> None:
        self.attempts.kill_all(Ending.CANCELLED)
        self._ledger.stopped(self.stage, outcome, error, self._world.now)
        self._release_stage()

    def _begin_stage(self, plan: StagePlan) -> None:
        if plan.finished:
            self._ledger.resumed(plan.finished, self._world.now)
            self._go_on()
            return
        self.stage = stage = Stage(plan, self._ledger.settings, self._nodes, self._policy)
        self._chore = None
        self._ledger.planned(plan)
        self._world.commands.append(Journal(self._ledger.checkpoint))
        maps, settings = stage.maps, self._ledger.settings
        if error := verdicts.after_map(maps.totals, settings, all_done=maps.all_done):  # kept ones
            self._fail(error)
        else:
            self._commit_if_complete(stage)

    def _commit_if_complete(self, stage: Stage) -> None:
        if stage.complete:
            self.attempts.kill_all(Ending.SUPERSEDED)
            self._ledger.completed(stage)
            self._release_stage()
            self._go_on()

    def _release_stage(self) -> None:
        if self.stage and (sources := tuple(source.id for source in self.stage.outputs())):
            self._world.commands.append(Release(sources))
        self.stage = None

    def _go_on(self) -> None:
        """Journal where the job stands, and queue the chore that follows from that alone."""
        kind = self._ledger.next_chore()
        if kind is None:
            self._finish()
            return
        self._world.commands.append(Journal(self._ledger.checkpoint))
        task, nodes = Task(kind), self._nodes.needing(Need.of(self._resources_for(kind)))
        self._chore = Wave([task], TaskQueue(nodes), self._policy)
        self._chore.queue.add(task)

    def _finish(self) -> None:
        self._chore = None
        self.attempts.kill_all(Ending.CANCELLED)
        self.attempts.write_off(due_by=inf)
        self._ledger.end_time = self._world.now
        self._world.commands.append(Finish(self.status()))
