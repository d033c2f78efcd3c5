"""The nodes, their resources, and which of them a job is willing to use."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field

from rayreduce.scheduler.needs import ABORTS, ONE_CORE, Amount, Need, exact
from rayreduce.scheduler.policy import Policy


@dataclass(eq=False, slots=True)
class Node:
    id: str
    rack: str
    cores: int = 0
    slots: int = 0
    """All its cores, including those that other users of Ray hold.

    An attempt that runs alone on the node may ask for this many.
    """
    resources: dict[str, Amount] = field(default_factory=dict)
    taken: Amount = 0
    """The cores in use. It may exceed `cores`, since an attempt short of memory takes several."""
    used: dict[str, Amount] = field(default_factory=lambda: defaultdict(int))
    """How much of each of `resources` is in use."""
    running: int = 0

    @property
    def has_room_for_abort(self) -> bool:
        return ABORTS in self.resources and not self.running

    def suits(self, need: Need) -> bool:
        """Whether it would have room if it ran nothing."""
        has_others = all(amount <= self.resources.get(name, 0) for name, amount in need.others)
        return has_others and self.cores > 0 and need.cores <= self.slots

    def has_room(self, need: Need) -> bool:
        if not self.running:
            return self.suits(need)
        for name, amount in need.others:
            if self.used[name] + amount > self.resources.get(name, 0):
                return False
        return self.taken + need.cores <= self.cores

    def charge(self, need: Need, attempts: int) -> None:
        self.taken += attempts * need.cores
        self.running += attempts
        for name, amount in need.others:
            self.used[name] += attempts * amount

    def running_only(self, needs: Iterable[Need]) -> "Node":
        """A copy that runs an attempt of each of these needs, and nothing else."""
        node = Node(self.id, self.rack, self.cores, self.slots, self.resources)
        for need in needs:
            node.charge(need, 1)
        return node


class Cluster:
    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.cores = 0
        self.free: dict[str, Node] = {}
        """The nodes with a free core, least recently used first."""
        self.free_in: dict[str, dict[str, Node]] = defaultdict(dict)
        """The same, by rack."""

    def join(
        self, name: str, cores: int, rack: str, slots: int, resources: Mapping[str, float]
    ) -> None:
        node = self.nodes.setdefault(name, Node(name, rack))
        node.slots = max(slots, cores)
        node.resources = {resource: exact(amount) for resource, amount in resources.items()}
        self._resize(node, max(cores, 0))

    def leave(self, name: str) -> None:
        self._resize(self.nodes.pop(name), 0)

    def drain(self, node: Node) -> None:
        self._resize(node, 0)

    def take(self, node: Node, need: Need) -> None:
        node.charge(need, 1)
        self._update_free(node)

    def give_back(self, node: Node, need: Need) -> None:
        node.charge(need, -1)
        self._update_free(node)

    def _resize(self, node: Node, cores: int) -> None:
        self.cores += cores - node.cores
        node.cores = cores
        self._update_free(node)

    def _update_free(self, node: Node) -> None:
        for free in (self.free, self.free_in[node.rack]):
            free.pop(node.id, None)
            if node.taken < node.cores or node.has_room_for_abort:
                free[node.id] = node


class NodeChooser:
    """One job's view of the cluster, without the nodes that are unfit for it or keep failing.

    At most half of the nodes are excluded for failures. If more fail, the job is likely at fault.
    """

    def __init__(self, cluster: Cluster, policy: Policy) -> None:
        self.cluster, self._policy = cluster, policy
        self.need = ONE_CORE
        self.is_for_abort = False
        self.unfit: dict[str, str] = {}
        """The nodes where the job cannot run, each with the reason."""
        self._strikes: dict[str, int] = {}
        self._left_out: dict[str, float] = {}  # the nodes excluded for failures, and until when

    def needing(self, need: Need) -> "NodeChooser":
        """The same view, for attempts with that need."""
        view = copy(self)
        view.need = need
        return view

    def free(self, names: Iterable[str], avoid: Container[str] = ()) -> Node | None:
        """The first of these nodes that has room for an attempt."""
        free = self.cluster.free
        for name in names:
            if (node := free.get(name)) is None:
                continue
            has_room = node.has_room(self.need) or (self.is_for_abort and node.has_room_for_abort)
            if has_room and self._is_allowed(name) and name not in avoid:
                return node
        return None

    def elsewhere(self, prefer: Iterable[str], avoid: Container[str]) -> Node | None:
        """A free node outside `avoid`. One inside it will do only if the job has no other."""
        avoid = avoid if self.has_other_than(avoid) else ()
        return self.free(prefer, avoid) or self.free(self.cluster.free, avoid)

    def has_other_than(self, names: Container[str]) -> bool:
        return any(node.id not in names for node in self.usable())

    def usable(self) -> Iterator[Node]:
        return (node for node in self.cluster.nodes.values() if self.can_use(node))

    def can_use(self, node: Node) -> bool:
        return node.suits(self.need) and self._is_allowed(node.id)

    def stranded(self) -> str | None:
        """Why the job cannot run, if the cluster has nodes and all of them are unfit."""
        nodes = self.cluster.nodes
        if nodes and all(name in self.unfit for name in nodes):
            return self.unfit[next(iter(nodes))]
        return None

    def blame(self, name: str, now: float) -> None:
        """Count a failure on a node, and exclude the node after too many in a row."""
        self._strikes[name] = self._strikes.get(name, 0) + 1
        if (
            self._strikes[name] >= self._policy.strikes
            and len(self._left_out) < self._most_left_out()
        ):
            self._left_out[name] = now + self._policy.left_out_for

    def clear(self, name: str) -> None:
        self._strikes.pop(name, None)

    def readmit(self, now: float) -> list[str]:
        """End the exclusions that have expired or are over the limit. Returns those nodes."""
        if not self._left_out:
            return []
        nodes = self.cluster.nodes
        unexpired = [
            name for name, until in self._left_out.items() if until > now and name in nodes
        ]
        kept = unexpired[: self._most_left_out()]
        back = [name for name in self._left_out if name not in kept]
        for name in back:
            del self._left_out[name]
        return back

    def _is_allowed(self, name: str) -> bool:
        return name not in self._left_out and name not in self.unfit

    def _most_left_out(self) -> int:
        nodes = self.cluster.nodes.values()
        return sum(node.cores > 0 and node.id not in self.unfit for node in nodes) // 2
