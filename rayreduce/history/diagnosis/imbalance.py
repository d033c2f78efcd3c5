"""What made a wave's work uneven: a heavy partition, a slow node, or a long task."""

from typing import NamedTuple

from rayreduce.history.diagnosis.counts import heaviest
from rayreduce.history.diagnosis.findings import Cause, Share
from rayreduce.history.diagnosis.wave import TimedWave, on_node
from rayreduce.history.wording import counted, duration
from rayreduce.scheduler.times import LongTask

_MUCH = 2  # times as long, or as large, as the others
_FEW_TASKS = 3


class Imbalance(NamedTuple):
    share: Share
    idle: float
    """How much of the wave's idle time the share takes."""
    work: float


class _Mean(NamedTuple):
    """The mean of some tasks."""

    seconds: float
    size: float
    records: float


def imbalance(wave: TimedWave, idle: float, work: float) -> Imbalance | None:
    """`idle` and `work` are the wall time that is yet to be accounted for."""
    return _skew(wave, idle, work) or _slow_node(wave, idle) or _long_tasks(wave, idle)


def _skew(wave: TimedWave, idle: float, work: float) -> Imbalance | None:
    if wave.is_maps or not (heavy := heaviest(wave.stage)):
        return None
    time, weight = wave.time, wave.weight
    if not time.longest or (task := time.longest[0]).task != heavy.partition:
        return None
    if time.tasks > 1:
        excess = task.seconds - (work / weight - task.seconds) / (time.tasks - 1) if weight else 0
    else:
        excess = task.seconds * heavy.key.records / heavy.records if heavy.key else 0
    waited = min(idle, excess * wave.others)
    # A combiner can remove a hot key's work. A large partition's can only be spread out.
    extra = excess * weight if heavy.key else _work_while_idle(wave, waited, excess, excess)
    saving = waited + extra if heavy.key else waited
    return Imbalance(Share(Cause.SKEW, waited + extra, saving=saving), waited, extra)


def _slow_node(wave: TimedWave, idle: float) -> Imbalance | None:
    time, node = wave.time, wave.time.slowest_node
    if not node or (elsewhere := time.finished - node.tasks) < _FEW_TASKS:
        return None
    usual = (time.working - node.seconds) / elsewhere
    if time.size > node.size:
        usual *= max(node.size / node.tasks / ((time.size - node.size) / elsewhere), 1)
    if (node.seconds - node.longest) / (node.tasks - 1) < _MUCH * usual:
        return None  # it is not slow without its longest task, which may have another cause
    each = node.seconds / node.tasks
    waited = min(idle, (each - usual) * wave.others)
    extra = (each - usual) * node.tasks * wave.weight
    words = (
        f"The {counted(node.tasks, time.kind)}{on_node(node.node)} took {duration(each)} each, "
        f"against {duration(usual)} elsewhere.",
        "Check that node's disks, its network and what else runs on it, or drain it.",
    )
    return Imbalance(Share(Cause.SLOW_NODE, waited + extra, words), waited, extra)


def _long_tasks(wave: TimedWave, idle: float) -> Imbalance | None:
    for count in range(min(len(wave.time.longest), wave.time.tasks // 2), 0, -1):
        tasks = wave.time.longest[:count]
        if (usual := _mean_without(wave, tasks)) and tasks[-1].seconds > _MUCH * usual.seconds:
            return _held_up_by(wave, tasks, usual, idle)
    return None


def _mean_without(wave: TimedWave, tasks: tuple[LongTask, ...]) -> _Mean | None:
    time = wave.time
    finished = [task for task in tasks if task.state != "unfinished"]
    if (others := time.finished - len(finished)) < 1:
        return None
    records = wave.count(f"{time.kind}_input_records")
    return _Mean(
        max(time.working - sum(task.seconds for task in finished), 0) / others,
        (time.size - sum(task.size for task in finished)) / others,
        (records - sum(task.records for task in finished)) / (others + wave.kept),
    )


def _held_up_by(
    wave: TimedWave, tasks: tuple[LongTask, ...], usual: _Mean, idle: float
) -> Imbalance:
    task = tasks[0]
    longest = task.seconds - usual.seconds
    excess = sum(each.seconds - usual.seconds for each in tasks)
    waited = min(idle, max(longest - excess / wave.time.slots, 0))
    took = "had run for" if task.state == "unfinished" else "took"
    fact = (
        f"{wave.name_of(task)} {took} {duration(task.seconds)}{on_node(task.node)}, "
        f"against {duration(usual.seconds)} for the others."
    )
    if more := [each for each in tasks[1:] if _MUCH * each.seconds > task.seconds]:
        fact += f" {len(more)} more took over half as long."

    larger = max(_times(task.size, usual.size), _times(task.records, usual.records))
    if larger >= _MUCH and _MUCH**2 * larger * usual.seconds >= task.seconds:
        extra = _work_while_idle(wave, waited, longest, excess)
        advice = f"It has {larger:,.0f} times their input. {wave.how_to_split(task)}"
        return Imbalance(
            Share(Cause.LONG_TASK, waited + extra, (fact, advice), waited), waited, extra
        )
    if task.state == "overtaken":
        advice = "A copy of it finished first, so its input is not the cause. Check that node."
    else:
        advice = (
            "The size of its input does not explain it. Look for a slow record, a call that "
            "waits or a busy node: its log and --profile may show which."
        )
    extra = excess * wave.weight
    return Imbalance(Share(Cause.LONG_TASK, waited + extra, (fact, advice)), waited, extra)


def _work_while_idle(wave: TimedWave, waited: float, longest: float, excess: float) -> float:
    """The large tasks' extra work, counted only while other slots had nothing to do."""
    most = longest - excess / wave.time.slots
    return excess * wave.weight * waited / most if most > 0 else 0


def _times(amount: float, usual: float) -> float:
    return amount / usual if usual > 0 else 1
