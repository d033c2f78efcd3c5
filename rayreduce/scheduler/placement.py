"""Which waiting task goes to which free core."""

from collections import defaultdict, deque
from math import inf

from rayreduce.scheduler.cluster import Cluster, Node, NodeChooser
from rayreduce.scheduler.status import Kind, Locality
from rayreduce.scheduler.task import Task

Placement = tuple[Task, Node]


class TaskQueue:
    """Waiting tasks, assigned by delay scheduling at a cost that does not grow with their number.

    Retries go first, to a node where they have not failed. Then come tasks on their own hosts, and
    tasks that have no host. Only when a core has idled for `node_wait` may it take a task of its
    rack, and `rack_wait` later any task. It takes from the back of the queue, where the tasks are
    that their own hosts would reach last.

    A task is in several deques at once. It is removed only from `_waiting`, and each deque drops it
    lazily, on finding it at one of its ends.
    """

    def __init__(self, nodes: NodeChooser, node_wait: float = 0, rack_wait: float = 0) -> None:
        self.nodes, self._node_wait, self._rack_wait = nodes, node_wait, rack_wait
        self._retries: dict[Task, set[str]] = {}  # with the nodes where each has failed
        self._waiting: set[Task] = set()
        self._by_node: dict[str, deque[Task]] = defaultdict(deque)
        self._by_rack: dict[str, deque[Task]] = defaultdict(deque)
        self._hosted: deque[Task] = deque()
        self._hostless: deque[Task] = deque()
        self._offers: dict[str, None] = {}  # every node that may have both a core and a task
        self._with_room: dict[str, None] | None = None  # see `_node_with_room`
        self._idle_since = inf

    def __len__(self) -> int:
        return len(self._waiting) + len(self._retries)

    def add(self, task: Task) -> None:
        self.nodes.is_for_abort = task.kind is Kind.ABORT  # an abort is always alone in its queue
        if task.attempts and (failed_on := task.failed_on()):
            self._retries[task] = failed_on
            return
        if not self._waiting:
            self._idle_since = inf
        self._waiting.add(task)
        line = self._hostless
        for host in task.hosts:
            self._by_node[host].append(task)
            self._offers[host] = None
            if node := self.nodes.cluster.nodes.get(host):
                if node.rack:
                    self._by_rack[node.rack].append(task)
                if node.rack or self.nodes.can_use(node):
                    line = self._hosted
        line.append(task)

    def discard(self, task: Task) -> None:
        self._waiting.discard(task)

    def offer(self, node: str) -> None:
        """Note that a core may have come free there."""
        if node in self._by_node:
            self._offers[node] = None
        if self._with_room is not None:
            self._with_room[node] = None

    def take(self, now: float) -> Placement | None:
        for task, failed_on in self._retries.items():
            if node := self.nodes.elsewhere(task.hosts, failed_on):
                del self._retries[task]
                return task, node
        placement = (self._on_host() or self._off_host(now)) if self._waiting else None
        if placement:
            self._waiting.remove(placement[0])
        return placement

    def _on_host(self) -> Placement | None:
        while self._offers:
            host, _ = self._offers.popitem()
            if (node := self.nodes.free((host,))) and (task := self._first(self._by_node[host])):
                self._offers[host] = None
                return task, node
        return None

    def _off_host(self, now: float) -> Placement | None:
        cluster = self.nodes.cluster
        if not (node := self._node_with_room()):
            return None
        if task := self._first(self._hostless):
            return task, node
        self._idle_since = min(self._idle_since, now)
        overdue = now - self._idle_since - self._node_wait
        if overdue < 0:
            return None
        for rack, line in self._by_rack.items():
            if (task := self._last(line)) and (near := self.nodes.free(cluster.free_in[rack])):
                return task, near
        if self._by_rack and overdue < self._rack_wait:
            return None
        return (task, node) if (task := self._last(self._hosted)) else None

    def _node_with_room(self) -> Node | None:
        """A node with room for one of the tasks.

        Once a search of all free nodes has failed, as for lack of GPUs, it checks only the nodes
        that have been offered since.
        """
        if self._with_room is None:
            if node := self.nodes.free(self.nodes.cluster.free):
                return node
            self._with_room = {}
        while self._with_room:
            name = next(iter(self._with_room))
            del self._with_room[name]
            if node := self.nodes.free((name,)):
                self._with_room[name] = None  # at the end, so that the nodes take turns
                return node
        return None

    def _first(self, line: deque[Task]) -> Task | None:
        while line and line[0] not in self._waiting:
            line.popleft()
        return line[0] if line else None

    def _last(self, line: deque[Task]) -> Task | None:
        while line and line[-1] not in self._waiting:
            line.pop()
        return line[-1] if line else None


def locality(task: Task, node: Node, cluster: Cluster) -> Locality:
    if not task.hosts:
        return Locality.ANY
    if node.id in task.hosts:
        return Locality.NODE
    racks = (cluster.nodes[host].rack for host in task.hosts if host in cluster.nodes)
    return Locality.RACK if node.rack and node.rack in racks else Locality.REMOTE
