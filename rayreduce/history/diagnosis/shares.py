"""Shares each wave's wall time out among causes."""

from collections.abc import Iterator
from dataclasses import replace

from rayreduce.history.diagnosis.findings import Cause, Share
from rayreduce.history.diagnosis.imbalance import imbalance
from rayreduce.history.diagnosis.phases import phase_shares
from rayreduce.history.diagnosis.wave import TimedWave
from rayreduce.history.wording import counted, duration, elapsed
from rayreduce.scheduler.status import JobStatus, Kind
from rayreduce.scheduler.times import WaveTime
from rayreduce.spec.work import StageSettings

_SLOW_START = 10  # seconds: a healthy slot takes a few to start Python and import Arrow
_SLOW_SINGLE_TASK = 2
_MUCH_IDLE = 1 / 3  # the last round of tasks seldom fills every slot

_SINGLE_TASKS = {
    Kind.PLAN: (
        Cause.PLANNING,
        "Planning",
        "It lists the input, reads each file's header or footer, and samples keys for a "
        "RangePartitioner. Narrow the input's glob, or merge small files.",
    ),
    Kind.COMMIT: (
        Cause.COMMIT,
        "The commit",
        "It checks and moves each file of the output, and deletes those that it replaces. "
        "Write fewer files, with fewer tasks or folders, or use a faster store.",
    ),
    Kind.ABORT: (
        Cause.COMMIT,
        "The clean-up",
        "It deletes each file that the tasks wrote. Look at the output's store.",
    ),
}


def waves_of(job: JobStatus) -> Iterator[TimedWave]:
    for time in job.times or _estimated_times(job):
        stage = job.stages[time.stage]
        settings = job.settings[time.stage] if job.settings else StageSettings(stage.name)
        writers = Kind.REDUCE if stage.reduces.total else Kind.MAP
        kept = stage.kept_parts if time.kind == writers else 0
        ran = replace(time, tasks=max(time.tasks - kept, time.finished))
        yield TimedWave(ran, stage, settings, bool(job.profile), kept)


def _estimated_times(job: JobStatus) -> Iterator[WaveTime]:
    """The first release stored only the time of tasks, by phase."""
    waves = [
        (index, kind, tasks.done, sum(seconds.values()))
        for index, stage in enumerate(job.stages)
        for kind, tasks, seconds in (
            (Kind.MAP, stage.maps, stage.map_seconds),
            (Kind.REDUCE, stage.reduces, stage.reduce_seconds),
        )
    ]
    total = sum(seconds for *_, seconds in waves)
    for index, kind, tasks, seconds in waves:
        if seconds:
            busy = seconds * min(elapsed(job) / total, 1)
            yield WaveTime(index, kind, tasks, busy=busy, working=seconds, finished=tasks)


def shares_of(wave: TimedWave) -> Iterator[Share]:
    """Slots that idle at a wave's end are charged to whatever held up its last task."""
    time, weight = wave.time, wave.weight
    yield _waiting(wave)
    idle = time.idle + time.copying * weight  # speculative copies use only idle slots
    for_retry = min(idle, time.last_lost * wave.others)
    for_start = min(idle - for_retry, time.last_starting * wave.others)
    idle -= for_retry + for_start
    yield Share(Cause.RETRIES, time.lost * weight + for_retry)
    yield _starting(wave, time.starting * weight + for_start)
    work = (time.working + time.unfinished) * weight
    if single := _SINGLE_TASKS.get(Kind(time.kind)):
        cause, name, advice = single
        words = f"{name} took {duration(work)}.", advice
        yield Share(cause, work + idle, words, least_seconds=_SLOW_SINGLE_TASK)
        return
    if found := imbalance(wave, idle, work):
        yield found.share
        idle, work = idle - found.idle, work - found.work
    yield _idle(wave, idle)
    yield from phase_shares(wave, work)


def _waiting(wave: TimedWave) -> Share:
    time = wave.time
    who = f"The {time.kind}s" if time.kind in (Kind.MAP, Kind.REDUCE) else f"The {time.kind}"
    seconds = time.crowded + time.unplaced
    if time.crowded >= time.unplaced or not wave.is_maps:
        advice = (
            "Other work held the cores, or no node had what the tasks need. "
            "Run fewer jobs at once, or add nodes."
        )
    else:
        advice = (
            "Cores were free, but not on the nodes that have the input's blocks, or not with the "
            "other resources that a map needs. More replicas of the input give a map more choice."
        )
    # With every slot to itself, a wave still takes as long as its longest task.
    longest = time.longest[0].seconds if time.longest else 0
    saving = min(seconds, max(time.busy + time.idle + seconds - longest, 0))
    fact = f"{who} lost {duration(seconds)} waiting for slots."
    return Share(Cause.WAITING, seconds, (fact, advice), saving)


def _starting(wave: TimedWave, seconds: float) -> Share:
    fact = f"Starting slots for the {wave.time.kind} tasks took {duration(seconds)}."
    advice = (
        "A new slot starts Python, and its node first gets the job's files and installs its "
        "runtime_env. Install packages on the nodes, and ship less."
    )
    return Share(Cause.STARTING, seconds, (fact, advice), least_seconds=_SLOW_START)


def _idle(wave: TimedWave, seconds: float) -> Share:
    time = wave.time
    if wave.kept:  # a resume left few tasks to run, so there is nothing to fix
        return Share(Cause.IDLE, seconds)
    fact = f"Cores were idle, with {counted(time.tasks, time.kind)} for {time.slots:,} slots."
    if time.tasks == 1 and time.longest and wave.label_of(time.longest[0]):
        fact = f"Cores were idle: one map read {time.longest[0].label}, with {time.slots:,} slots."
    advice = wave.how_to_split(time.longest[0] if time.longest else None)
    return Share(Cause.IDLE, seconds, (fact, advice), least_share=_MUCH_IDLE)
