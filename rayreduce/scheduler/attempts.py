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
    """What the jobs share."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.cluster = Cluster()
        self.now = 0.0
        self.commands: list[Command] = []
        """The answer so far to the event in hand."""
        self.freed: list[str] = []
        """The nodes where a core has come free since the queues were last told."""


class Attempts:
    """One job's attempts. Each is opened, judged once, and gives its core back once."""

    def __init__(self, job: str, world: World) -> None:
        self._job, self._world = job, world
        self.all: list[Attempt] = []
        self.holding: dict[AttemptId, tuple[Attempt, Wave]] = {}
        """Those with a core: running, or killed and not yet heard from."""
        self.stopping: dict[Attempt, float] = {}
        """The killed ones among them, with when to write each off."""
        self.on_node: dict[Node, set[Attempt]] = defaultdict(set)
        """Those with a core, by node."""
        self.cores: Amount = 0
        self.timesheet = Timesheet(world.now)

    def open(self, stage: int, wave: Wave, task: Task, node: Node, *, speculative: bool) -> Attempt:
        world = self._world
        starved = any(one.ending is Ending.OUT_OF_MEMORY for one in task.attempts)
        number = task.attempts[-1].id.number + 1 if task.attempts else 0
        need = wave.need
        if starved or wave.cores_each > need.cores:
            cores = node.cores if starved else min(wave.cores_each, node.cores)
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
        """An attempt that succeeded under an earlier scheduler. It has no slot."""
        now, where = self._world.now, locality(task, node, self._world.cluster)
        attempt = Attempt(name, task, node, Need(0), where, False, now - seconds, now)
        attempt.ending, attempt.fraction = Ending.SUCCEEDED, 1.0
        attempt.start_time, attempt.end_time = attempt.launch_time, now
        task.attempts.append(attempt)
        self.all.append(attempt)
        return attempt

    def judge(self, attempt: Attempt, ending: Ending, message: str = "") -> None:
        attempt.ending, attempt.end_time = ending, self._world.now
        attempt.message = message or attempt.message
        wave = self.holding[attempt.id][1]
        del wave.running[attempt.id]
        self.timesheet.ended(attempt, wave)

    def kill(self, attempt: Attempt, ending: Ending, message: str = "") -> None:
        self.judge(attempt, ending, message)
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
        for attempt in [one for one, due in self.stopping.items() if due <= due_by]:
            self.close(attempt)
