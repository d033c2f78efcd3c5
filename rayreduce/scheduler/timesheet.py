"""Keeps the account of a job's wall time, at a fixed cost for each event and each attempt."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import astuple, dataclass

from rayreduce.scheduler.cluster import Node
from rayreduce.scheduler.needs import Need
from rayreduce.scheduler.stage import Wave
from rayreduce.scheduler.status import Ending, Kind
from rayreduce.scheduler.task import Attempt
from rayreduce.scheduler.times import LongTask, LostAttempt, NodeTime, WaveTime
from rayreduce.scheduler.totals import NO_FIGURES

_LONGEST = 5
_FEW_TASKS = 3  # a node must finish this many tasks before it can be called the slowest
_NOT_LOST = {None, Ending.SUCCEEDED, Ending.SUPERSEDED, Ending.CANCELLED}


class Timesheet:
    """Call `advance` before each event, so that the time since the last goes to the old state."""

    def __init__(self, now: float) -> None:
        self._now = now
        self._waves: dict[tuple[int, Kind], _Sheet] = {}
        self._ended: deque[tuple[Attempt, Wave]] = deque()

    def ended(self, attempt: Attempt, wave: Wave) -> None:
        """Queue an attempt for the next `advance`, by when the wave has its report."""
        self._ended.append((attempt, wave))

    def advance(self, now: float, stage: int, waves: Sequence[Wave], turn: Wave | None) -> None:
        """Account for the time up to `now`. Unused slots are charged to the wave `turn`."""
        while self._ended:
            attempt, wave = self._ended.popleft()
            self._sheet(attempt.id.stage, wave).enter(attempt, wave)
        left = seconds = now - self._now
        self._now = now
        if not seconds:
            return
        for wave in waves:
            if wave.running:
                sheet = self._sheet(stage, wave)
                busy = min(seconds * len(wave.running) / max(sheet.slots(wave), 1), left)
                sheet.time.busy += busy
                left -= busy
        if left and turn and turn.tasks:
            sheet = self._sheet(stage, turn)
            if not turn.queue:
                sheet.time.idle += left
            elif sheet.slots(turn) and turn.queue.nodes.cluster.free:
                sheet.time.unplaced += left
            else:
                sheet.time.crowded += left

    def times(self, holding: Iterable[tuple[Attempt, Wave]]) -> tuple[WaveTime, ...]:
        """The times as of the last `advance`, including the attempts that are still running."""
        times = {name: sheet.snapshot() for name, sheet in self._waves.items()}
        for attempt, _ in holding:
            time = times.get((attempt.id.stage, attempt.id.kind))
            if time and attempt.ending is None:
                _enter(time, attempt, self._now)
        return tuple(times.values())

    def _sheet(self, stage: int, wave: Wave) -> "_Sheet":
        name = stage, wave.tasks[0].kind
        if (sheet := self._waves.get(name)) is None:
            sheet = self._waves[name] = _Sheet(WaveTime(stage, name[1].value))
        sheet.time.tasks = len(wave.tasks)
        return sheet


@dataclass(slots=True)
class _NodeSums:
    tasks: int = 0
    seconds: float = 0.0
    size: int = 0
    longest: float = 0.0

    def usual_seconds(self) -> float:
        return (self.seconds - self.longest) / (self.tasks - 1)


class _Sheet:
    def __init__(self, time: WaveTime) -> None:
        self.time = time
        self._is_control = time.kind not in (Kind.MAP, Kind.REDUCE)
        self._nodes: dict[str, _NodeSums] = defaultdict(_NodeSums)
        self._slots = 0
        self._counted_for: object = None

    def slots(self, wave: Wave) -> int:
        """How many of the wave's attempts the cluster could run, if it ran nothing else."""
        if self._is_control:
            return 1
        nodes = wave.queue.nodes
        state = nodes.cluster.cores, len(nodes.cluster.nodes), len(nodes.unfit), wave.cores_each
        if state != self._counted_for:
            need = wave.need._replace(cores=wave.cores_each)
            self._slots = sum(_room(node, need) for node in nodes.usable())
            self._counted_for = state
            self.time.slots = max(self.time.slots, self._slots)
        return self._slots

    def enter(self, attempt: Attempt, wave: Wave) -> None:
        assert attempt.end_time is not None
        records = wave.totals.input_records(attempt.id.task)
        if seconds := _enter(self.time, attempt, attempt.end_time, records):
            node = self._nodes[attempt.node.id]
            node.tasks += 1
            node.seconds += seconds
            node.size += attempt.task.input.size
            node.longest = max(node.longest, seconds)

    def snapshot(self) -> WaveTime:
        time, nodes = copy(self.time), self._nodes
        known = [name for name, node in nodes.items() if node.tasks >= _FEW_TASKS]
        if known and len(nodes) > 1:
            slowest = max(known, key=lambda name: nodes[name].usual_seconds())
            time.slowest_node = NodeTime(slowest, *astuple(nodes[slowest]))
        return time


def _room(node: Node, need: Need) -> int:
    limits = (node.resources.get(name, 0) // amount for name, amount in need.others if amount)
    return max(min((node.cores // need.cores, *limits)), 1)


def _enter(time: WaveTime, attempt: Attempt, end: float, records: int = 0) -> float:
    """Add an attempt. Return the seconds that it worked, if its task is finished by now."""
    seconds = end - attempt.launch_time
    if attempt.speculative:
        time.copying += seconds
        return 0
    is_rerun = False
    time.last_starting = time.last_lost = 0
    for earlier in attempt.task.attempts:
        if earlier.id.number < attempt.id.number:
            is_rerun |= earlier.seconds is not NO_FIGURES  # it had a report
            time.last_lost += _lost_seconds(earlier)
    if is_rerun or attempt.ending not in _NOT_LOST:
        why = "ran again" if attempt.ending in _NOT_LOST else str(attempt.ending)
        time.lost += seconds
        time.last_lost += seconds
        time.losses += 1
        if time.worst_loss is None or seconds > time.worst_loss.seconds:
            time.worst_loss = LostAttempt(str(attempt.id), attempt.node.id, why, seconds)
        return 0

    start = attempt.start_time
    if start is None:  # one that is quick enough may end before it is known to have started
        start = attempt.launch_time if attempt.ending is Ending.SUCCEEDED else end
    time.last_starting, seconds = start - attempt.launch_time, end - start
    time.starting += time.last_starting
    if len(time.longest) < _LONGEST or seconds > time.longest[-1].seconds:
        longest = (*time.longest, _long_task(attempt, seconds, records))
        time.longest = tuple(sorted(longest, key=lambda task: -task.seconds)[:_LONGEST])
    if attempt.ending in (None, Ending.CANCELLED):
        time.unfinished += seconds
        return 0
    time.working += seconds
    time.finished += 1
    time.size += attempt.task.input.size
    return seconds


def _lost_seconds(attempt: Attempt) -> float:
    is_lost = attempt.ending not in _NOT_LOST and not attempt.speculative
    return attempt.end_time - attempt.launch_time if is_lost and attempt.end_time else 0


def _long_task(attempt: Attempt, seconds: float, records: int) -> LongTask:
    given = attempt.task.input
    task = LongTask(
        attempt.id.task, given.label, attempt.node.id, seconds, given.size, records, "finished"
    )
    if attempt.ending is Ending.SUCCEEDED:
        return task
    return task._replace(state="overtaken" if attempt.ending is Ending.SUPERSEDED else "unfinished")
