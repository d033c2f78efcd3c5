"""One stage's maps and reduces: what may run, whose output is used, and what a loss undoes."""

from array import array
from collections.abc import Iterable

from xxhash import xxh3_64_intdigest

from rayreduce.meter import ALMOST_DONE
from rayreduce.scheduler.cluster import Node, NodeChooser
from rayreduce.scheduler.commands import Homes
from rayreduce.scheduler.needs import Need
from rayreduce.scheduler.placement import TaskQueue
from rayreduce.scheduler.policy import Policy
from rayreduce.scheduler.progress import leaders, running_records
from rayreduce.scheduler.speculation import Pace
from rayreduce.scheduler.status import AttemptId, Ending, Kind, Locality, Progress, StageStatus
from rayreduce.scheduler.task import Attempt, Task
from rayreduce.scheduler.totals import Totals, nest, shuffled_records
from rayreduce.shuffle.partitions import Span, fitted
from rayreduce.spec.work import KeptPart, StagePlan, StageSettings, TaskReport


class Wave:
    """The tasks of one kind. Each is waiting in `queue`, or running, or has a winner."""

    def __init__(self, tasks: list[Task], queue: TaskQueue, policy: Policy) -> None:
        self.tasks, self.queue = tasks, queue
        self.running: dict[AttemptId, Attempt] = {}
        self.done = 0
        self.kept: set[int] = set()
        """The tasks that are done because a resume has their parts. They have no winner."""
        self.size = sum(task.input.size for task in tasks)
        self.need = queue.nodes.need
        self.cores_each = self.need.cores
        """The cores for each attempt. It is raised when memory runs out, so fewer share a node."""
        self.totals, self.pace = Totals(), Pace(policy)

    @property
    def all_done(self) -> bool:
        return self.done == len(self.tasks)

    def accept(self, attempt: Attempt, report: TaskReport, now: float) -> None:
        task = attempt.task
        local = task.kind is Kind.MAP and attempt.locality is Locality.NODE
        attempt.seconds = self.totals.put(task.index, report, data_local=local).seconds
        task.winner = attempt
        self.done += 1
        self.pace.note(attempt, now)

    def keep(self, parts: Iterable[KeptPart]) -> None:
        for part in parts:
            self.totals.put(part.task, part.report, data_local=False)
            self.kept.add(part.task)
        self.done = len(self.kept)

    def reopen(self, task: Task) -> None:
        self.kept.discard(task.index)
        task.winner = None
        self.done -= 1
        self.queue.add(task)

    def progress(self, *, complete: bool) -> Progress:
        total = len(self.tasks)
        if complete:
            return Progress(total, total, 0, 1.0)
        best = [attempt.fraction for attempt in leaders(self.running.values())]
        fraction = (self.done + sum(best)) / total if total else 0.0
        return Progress(total, self.done, len(best), min(fraction, ALMOST_DONE))


class Stage:
    """Every reduce reads the output of each map's winning attempt, as of the reduce's launch.

    So no state is kept for a pair of map and reduce. When a rerun's checksum differs from the one
    that it replaces, every reduce launched so far has read the old output, and starts over.
    """

    def __init__(
        self, plan: StagePlan, settings: StageSettings, nodes: NodeChooser, policy: Policy
    ) -> None:
        self.shared, self._partition_size = plan.shared, plan.partition_size
        for_maps = nodes.needing(Need.of(settings.map_resources))
        for_reduces = nodes.needing(Need.of(settings.reduce_resources))
        maps = [Task(Kind.MAP, index, one, one.hosts) for index, one in enumerate(plan.maps)]
        reduces = [Task(Kind.REDUCE, index) for index in range(plan.reducers)]
        self.maps = Wave(maps, TaskQueue(for_maps, policy.node_wait, policy.rack_wait), policy)
        self.reduces = Wave(reduces, TaskQueue(for_reduces), policy)
        self.is_reducing = False
        """Whether all maps have been done once, which settles the number of reduces."""
        self._homes: Homes | None = None
        self._inputs: tuple[AttemptId, ...] | None = None
        self._checksum: int | None = None
        self._kept = plan.kept
        if not reduces:
            self.maps.keep(plan.kept)
        # Large splits go first, so that none is left running alone at the end.
        for task in sorted(maps, key=lambda task: -task.input.size.bit_length()):
            if task.index not in self.maps.kept:
                self.maps.queue.add(task)
        self.begin_reducing()

    @property
    def complete(self) -> bool:
        return (self.reduces if self.reduces.tasks else self.maps).all_done

    def open_wave(self) -> Wave | None:
        """The wave whose tasks may be launched now.

        A lost map is rerun only once a reduce waits for it: the running ones may have read it.
        """
        if self.maps.all_done:
            return self.reduces
        return self.maps if not self.is_reducing or self.reduces.queue else None

    @property
    def homes(self) -> Homes:
        """The partitions, shared out among the nodes that are here."""
        if self._homes is None:
            nodes = list(self.reduces.queue.nodes.usable())
            self._homes = _share_out(len(self.reduces.tasks), nodes)
        return self._homes

    def begin_reducing(self) -> None:
        """Queue the reduces, once all maps have finished for the first time."""
        reduces = self.reduces
        if self.is_reducing or not (self.maps.all_done and reduces.tasks):
            return
        self.is_reducing, count = True, len(reduces.tasks)
        if self._partition_size:
            size = int(self.maps.totals.counters.get(("task", "shuffle_bytes"), 0))
            count = fitted(count, size, self._partition_size)
        if count != len(reduces.tasks):
            reduces.tasks, self._homes = [Task(Kind.REDUCE, index) for index in range(count)], None
        reduces.keep(part for part in self._kept if part.inputs == self.checksum())
        for task in reduces.tasks:
            task.hosts = self.homes.of(Span(task.index, task.index + 1, count))
            if task.index not in reduces.kept:
                reduces.queue.add(task)

    def checksum(self) -> int:
        """A checksum of all map output and the number of reduces. All maps must be done."""
        if self._checksum is None:
            results = self.maps.totals.results
            figures = [len(self.reduces.tasks), *(results[n].checksum for n in sorted(results))]
            self._checksum = xxh3_64_intdigest(array("Q", figures))
        return self._checksum

    def inputs(self) -> tuple[AttemptId, ...]:
        if self._inputs is None:
            self._inputs = tuple(attempt.id for attempt in self.outputs())
        return self._inputs

    def outputs(self) -> Iterable[Attempt]:
        """The map attempts whose segments the runtime holds."""
        tasks = self.maps.tasks if self.reduces.tasks else ()
        return (task.winner for task in tasks if task.winner)

    def output_of(self, source: AttemptId) -> Attempt | None:
        if self.reduces.tasks and source.task < len(self.maps.tasks):
            winner = self.maps.tasks[source.task].winner
            return winner if winner and winner.id == source else None
        return None

    def lose_output(self, source: Attempt) -> None:
        """Queue a map again. Its counters and checksum are kept until the rerun replaces them."""
        self._inputs = None
        self.maps.reopen(source.task)

    def move_output(self, source: Attempt, node: Node, now: float) -> None:
        self._inputs = None
        source.moved = node, now

    def gain_home(self) -> None:
        """Reassign the partitions after a node has joined, unless the reduces are already
        queued."""
        if not self.is_reducing:
            self._homes = None

    def lose_home(self, node: str) -> None:
        """Give a node's partitions to the node that has the neighbouring ones."""
        if (old := self._homes) and node in old.nodes:
            homes = zip(old.starts, old.nodes, strict=True)
            left = {home: start for start, home in homes if home != node}
            self._homes = Homes((0, *list(left.values())[1:]), tuple(left), old.total)

    def contradicts(self, task: Task, report: TaskReport) -> bool:
        """Whether a map's new output differs from its last, which reduces may have read."""
        earlier = self.maps.totals.results.get(task.index)
        return earlier is not None and earlier.checksum != report.checksum

    def reopen_reduces(self) -> None:
        for index in self.reduces.totals.results:
            task = self.reduces.tasks[index]
            if task.winner:
                task.winner.ending = Ending.ROLLED_BACK
            self.reduces.reopen(task)
        self.reduces.totals, self._checksum = Totals(), None

    def status(self, name: str, start_time: float | None) -> StageStatus:
        maps, reduces, complete = self.maps, self.reduces, self.complete
        tasks = (("job", "maps"), len(maps.tasks)), (("job", "reduces"), len(reduces.tasks))
        figures = (*maps.totals.counters.items(), *reduces.totals.counters.items(), *tasks)
        figures += (
            *running_records(maps, "map_input_records"),
            *running_records(reduces, "reduce_input_records"),
        )
        counters, partitions = nest(figures), len(reduces.tasks)
        sent = shuffled_records(counters.get("task", {})) if self.is_reducing else 0
        unknown = reduces.totals.unknown_partitions(partitions) if self.is_reducing else ()
        return StageStatus(
            name,
            phase="commit" if complete else "map" if self.open_wave() is maps else "reduce",
            start_time=start_time,
            counters=counters,
            maps=maps.progress(complete=complete or maps.all_done),
            reduces=reduces.progress(complete=complete),
            heavy_keys=reduces.totals.heavy_keys(),
            partition_records=reduces.totals.partition_records(partitions, sent),
            bad_records=maps.totals.bad_records(),
            map_seconds=dict(maps.totals.seconds),
            reduce_seconds=dict(reduces.totals.seconds),
            kept_parts=len(maps.kept) + len(reduces.kept),
            unknown_partitions=unknown,
        )


def _share_out(partitions: int, nodes: list[Node]) -> Homes:
    """Give each node a range of partitions, in proportion to its cores.

    Neighbouring partitions go to one node because they share segments.
    """
    homes, cores_before, cores = {}, 0, sum(node.cores for node in nodes)
    for node in nodes:  # a later node takes the place of one whose share came to nothing
        homes[partitions * cores_before // cores] = node.id
        cores_before += node.cores
    return Homes(tuple(homes), tuple(homes.values()), partitions)
