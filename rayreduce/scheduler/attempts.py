"""The attempts that hold cores, and the commands that start and stop them."""

from collections import defaultdict

from rayreduce.scheduler.cluster import Cluster, Node
from rayreduce.scheduler.commands import Command, Kill
from rayreduce.scheduler.needs import Amount, Need
from rayreduce.scheduler.placement import locality
from rayreduce.scheduler.policy import Policy
from rayreduce.scheduler.stage import Wave
from rayreduce.scheduler.status import AttemptId, Ending
from rayreduce.scheduler.task import Attempt, Task
from rayreduce.scheduler.timesheet import Timesheet


class World:
    """The scheduler's state that all jobs share."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.cluster = Cluster()
        self.now = 0.0
        self.commands: list[Command] = []
        """The commands issued so far for the event that is being handled."""
        self.freed: list[str] = []
        """The nodes where a core has come free since the last dispatch."""


class Attempts:
    """One job's attempts. Each is opened, given an ending, and closed to free its core, once
    each."""

    def __init__(self, job: str, world: World) -> None:
        self._job, self._world = job, world
        self.all: list[Attempt] = []
        self.holding: dict[AttemptId, tuple[Attempt, Wave]] = {}
        """The attempts that hold a core: running, or killed and not yet known to have stopped."""
        self.stopping: dict[Attempt, float] = {}
        """The killed ones among them, with the time at which to stop waiting for each."""
        self.on_node: dict[Node, set[Attempt]] = defaultdict(set)
        """The attempts in `holding`, by node."""
        self.cores: Amount = 0
        self.timesheet = Timesheet(world.now)

    def open(self, stage: int, wave: Wave, task: Task, node: Node, *, speculative: bool) -> Attempt:
        world = self._world
        ran_out_of_memory = any(one.ending is Ending.OUT_OF_MEMORY for one in task.attempts)
        number = task.attempts[-1].id.number + 1 if task.attempts else 0
        need = wave.need
        if ran_out_of_memory or wave.cores_each > need.cores:
            cores = node.cores if ran_out_of_memory else min(wave.cores_each, node.cores)
            need = need._replace(cores=max(cores, need.cores))
        attempt = Attempt(
            AttemptId(self._job, stage, task.kind, task.index, number),
            task,
            node,
            need,
            locality=locality(task, node, world.cluster),
            speculative=speculative,
            launch_time=world.now,
            active_time=world.now,
        )
        task.attempts.append(attempt)
        self.all.append(attempt)
        wave.running[attempt.id] = attempt
        self.holding[attempt.id] = attempt, wave
        self.on_node[node].add(attempt)
        self.cores += need.cores
        world.cluster.take(node, need)
        return attempt

    def adopt(self, name: AttemptId, task: Task, node: Node, seconds: float) -> Attempt:
        """Record an attempt that succeeded under an earlier scheduler. It holds no core."""
        now, where = self._world.now, locality(task, node, self._world.cluster)
        attempt = Attempt(name, task, node, Need(0), where, False, now - seconds, now)
        attempt.ending, attempt.fraction = Ending.SUCCEEDED, 1.0
        attempt.start_time, attempt.end_time = attempt.launch_time, now
        task.attempts.append(attempt)
        self.all.append(attempt)
        return attempt

    def set_ending(self, attempt: Attempt, ending: Ending, message: str = "") -> None:
        attempt.ending, attempt.end_time = ending, self._world.now
        attempt.message = message or attempt.message
        wave = self.holding[attempt.id][1]
        del wave.running[attempt.id]
        self.timesheet.ended(attempt, wave)

    def kill(self, attempt: Attempt, ending: Ending, message: str = "") -> None:
        self.set_ending(attempt, ending, message)
        self.stopping[attempt] = self._world.now + self._world.policy.kill_wait
        self._world.commands.append(Kill(attempt.id, attempt.node.id))

    def kill_all(self, ending: Ending) -> None:
        for attempt, _ in self.holding.values():
            if attempt.ending is None:
                self.kill(attempt, ending)

    def close(self, attempt: Attempt) -> None:
        del self.holding[attempt.id]
        self.stopping.pop(attempt, None)
        self.on_node[attempt.node].remove(attempt)
        self.cores -= attempt.need.cores
        self._world.cluster.give_back(attempt.node, attempt.need)
        self._world.freed.append(attempt.node.id)

    def write_off(self, due_by: float) -> None:
        """Free the cores of killed attempts that were due to stop by `due_by`."""
        for attempt in [one for one, due in self.stopping.items() if due <= due_by]:
            self.close(attempt)
