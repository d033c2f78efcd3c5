"""Which running attempts deserve a second copy."""

from collections.abc import Iterable

from rayreduce.scheduler.cluster import Node, NodeChooser
from rayreduce.scheduler.policy import Policy
from rayreduce.scheduler.task import Attempt


class Pace:
    """How long the finished tasks of one kind took."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.tasks, self.seconds, self.bytes = 0, 0.0, 0

    def note(self, winner: Attempt, now: float) -> None:
        self.tasks += 1
        self.seconds += winner.age(now)
        self.bytes += winner.task.input.size

    def stragglers(self, running: Iterable[Attempt], now: float) -> list[Attempt]:
        """The attempts that a fresh copy should beat, those with the most time left first.

        There are none until a task has finished, since there is nothing to compare with.
        """
        if not self.tasks:
            return []
        slow = [attempt for attempt in running if self._is_slow(attempt, now)]
        return sorted(slow, key=lambda attempt: -_time_left(attempt, now))

    def _is_slow(self, attempt: Attempt, now: float) -> bool:
        age, policy = attempt.age(now), self._policy
        # One that has not started is most likely waiting for a new process.
        if age < policy.straggler_age * (2 if attempt.start_time is None else 1):
            return False
        expected = self.seconds / self.tasks
        if self.bytes:  # a large split is not late, and a small one has the same fixed costs
            expected *= max(1, attempt.task.input.size * self.tasks / self.bytes)
        return age > policy.straggler_factor * expected and _time_left(attempt, now) > expected


def node_for_copy(slow: Attempt, nodes: NodeChooser, policy: Policy, now: float) -> Node | None:
    """A node for a copy of `slow`. Its own node would be as slow, so that needs it to be stuck."""
    node = nodes.elsewhere(slow.task.hosts, {slow.node.id, *slow.task.failed_on()})
    stuck = now - slow.active_time >= policy.straggler_age
    return node if stuck or node is not slow.node else None


def _time_left(attempt: Attempt, now: float) -> float:
    """The estimate from its rate, or the time it has been silent if more: it may hang at 99%."""
    done = max(attempt.fraction, 0.01)
    return max(attempt.age(now) * (1 - done) / done, now - attempt.active_time)
