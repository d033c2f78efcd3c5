"""What a wave's running attempts add to a job's status, and how long the job still needs."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rayreduce.scheduler.status import StageStatus
from rayreduce.scheduler.task import Attempt, Task

if TYPE_CHECKING:
    from rayreduce.scheduler.stage import Stage, Wave


def leaders(running: Iterable[Attempt]) -> list[Attempt]:
    """Of each task's attempts, the one that has come furthest."""
    ranked = sorted(running, key=lambda attempt: (attempt.fraction, attempt.records))
    return list({attempt.task: attempt for attempt in ranked}.values())


def running_records(wave: "Wave", counter: str) -> list[tuple[tuple[str, str], int]]:
    """The records that running attempts have read, as zero or one figures for `counter`."""
    most: dict[Task, int] = {}
    for attempt in wave.running.values():
        if attempt.task.index not in wave.totals.results:  # a lost map's counters still stand
            most[attempt.task] = max(attempt.records, most.get(attempt.task, 0))
    records = sum(most.values())
    return [(("task", counter), records)] if records else []


def seconds_left(stage: "Stage | None", stages: Sequence[StageStatus], now: float) -> float | None:
    """An estimate of the job's remaining time, or None if there is nothing to base it on.

    A stage's reduces count only once they run. A future stage counts as the mean of the others.
    """
    if stage is None:
        return None
    wave = stage.reduces if stage.maps.all_done else stage.maps
    if (left := _left_of(wave, now)) is None:
        return None
    ran = [stage for stage in stages if not stage.is_kept]
    took = [(s.end_time or now + left) - s.start_time for s in ran if s.start_time is not None]
    return left + (len(ran) - len(took)) * sum(took) / len(took)


def _left_of(wave: "Wave", now: float) -> float | None:
    """The wave's remaining seconds, if as many tasks keep running as do now.

    Maps are weighted by the size of their input, and reduces equally.
    """
    running = [(one, one.task.input.size + 1) for one in leaders(wave.running.values())]
    finished = wave.pace.bytes + wave.pace.tasks
    done = finished + sum(weight * one.fraction for one, weight in running)
    if not (done and running):
        return None
    pace = (wave.pace.seconds + sum(one.age(now) for one, _ in running if one.fraction)) / done
    each = [_left_for(one, weight * pace, now) for one, weight in running]
    waiting: float = wave.size + len(wave.tasks) - finished - sum(weight for _, weight in running)
    if wave.kept:  # resumed tasks need no work; assume that they are the size of the queued ones
        queued = len(wave.tasks) - wave.done - len(running)
        waiting *= queued / max(queued + len(wave.kept), 1)
    return max(*each, (sum(each) + max(waiting, 0) * pace) / len(running))


def _left_for(attempt: Attempt, usual: float, now: float) -> float:
    age = attempt.age(now)
    if attempt.fraction:
        return age * (1 - attempt.fraction) / attempt.fraction
    return abs(usual - age)  # one that is overdue may take as long again
