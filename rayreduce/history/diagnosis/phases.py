"""What the tasks did with their time."""

from collections.abc import Iterator

from rayreduce.history.diagnosis.findings import Cause, Share
from rayreduce.history.diagnosis.wave import TimedWave
from rayreduce.history.wording import counted, duration
from rayreduce.sizes import MiB

# Every job spends its time on something. A phase is a finding only if it is slower than these.
_SECONDS_A_RECORD = 5e-6
_BYTES_A_SECOND = 50 * MiB
_LONG = 2.0  # seconds
_MANY_ROUNDS = 10  # of tasks for each slot

_ROLES = "mapper", "combiner", "reducer"
_STORAGE = "Look at its format, its compression and where it is stored."
_SORTING = "Shorter keys and values sort faster, and sort_values costs a call for each value."
_PHASES = {
    "read": (Cause.READING, "reading the input", _STORAGE),
    "write": (Cause.WRITING, "writing the output", _STORAGE),
    "sort": (Cause.SORTING, "sorting", _SORTING),
    "spill": (
        Cause.SORTING,
        "partitioning and spilling",
        "That includes the job's own partitioner. A combiner leaves less to spill.",
    ),
    "shuffle": (
        Cause.SHUFFLE,
        "the shuffle",
        "The object store's disk or the network is the limit. Send less, with a combiner or "
        "smaller values, or give the object store more memory.",
    ),
}


def phase_shares(wave: TimedWave, work: float) -> Iterator[Share]:
    """`work` is the wall time to share out. Only tasks that finished report their phases."""
    time = wave.time
    phases = wave.stage.map_seconds if wave.is_maps else wave.stage.reduce_seconds
    if not (total := max(sum(phases.values()), time.working)):
        yield Share(Cause.UNFINISHED, work)
        return
    unfinished = max(work - time.working * wave.weight, 0)
    yield Share(Cause.UNFINISHED, unfinished)
    overhead = work = work - unfinished
    for phase, seconds in phases.items():
        if phase in _PHASES or _is_user_code(wave, phase):
            cause = _PHASES[phase][0] if phase in _PHASES else Cause.CODE
            words = _words(wave, phase, seconds / total) if _is_slow(wave, phase, seconds) else None
            share = Share(cause, work * seconds / total, words, least_seconds=_LONG)
        elif phase in _ROLES:  # built in, or only passing records on
            share = Share(Cause.SORTING, work * seconds / total)
        else:
            continue
        overhead -= share.seconds
        yield share
    yield _overhead(wave, max(overhead, 0))


def _is_user_code(wave: TimedWave, phase: str) -> bool:
    """A piped command counts as the user's, and a built-in reducer does not."""
    settings = wave.settings
    is_built_in = phase != "mapper" and settings.combines and "combiner" not in settings.shown
    return phase in settings.own_roles or (phase in settings.shown and not is_built_in)


def _is_slow(wave: TimedWave, phase: str, seconds: float) -> bool:
    kind = wave.time.kind
    records = sum(wave.timed_count(f"{kind}_{end}_records") for end in ("input", "output"))
    if phase in _ROLES or phase == "write":
        return seconds > records * _SECONDS_A_RECORD
    size = wave.time.size if phase == "read" else wave.timed_count("shuffle_bytes")
    if phase == "shuffle":  # its cost depends on bytes, not on records
        return seconds > size / _BYTES_A_SECOND
    return seconds > max(records * _SECONDS_A_RECORD, size / _BYTES_A_SECOND)


def _words(wave: TimedWave, phase: str, share: float) -> tuple[str, str]:
    time = wave.time
    fact = f"{share:.0%} of {time.kind} time"
    if phase in _PHASES:
        _, doing, advice = _PHASES[phase]
        fact = f"{fact} goes on {doing}."
    else:
        fact, advice = f"{fact} is in your {phase}.", "That includes what it yields."
        if phase in wave.settings.own_roles:
            advice += (
                " The profile shows where." if wave.is_profiled else " --profile shows which lines."
            )
    if (
        time.tasks > 2
        and time.longest
        and 2 * time.longest[0].seconds > time.working + time.unfinished
    ):
        advice += f" {wave.name_of(time.longest[0])} has over half of the work."
    local = wave.stage.counters.get("job", {}).get("data_local_maps", 0)
    if phase == "read" and 0 < local < time.finished / 2:
        advice = (
            f"Only {local / time.finished:.0%} of the maps ran where their block is. More "
            "replicas of the input would give each map more nodes to choose from."
        )
    return fact, advice


def _overhead(wave: TimedWave, seconds: float) -> Share:
    time = wave.time
    if time.finished < _MANY_ROUNDS * time.slots:
        return Share(Cause.OVERHEAD, seconds)
    fact = (
        f"The {counted(time.finished, time.kind)} took {duration(time.working / time.finished)} "
        "each, much of it to load the job and to report."
    )
    advice = "Raise split_size." if wave.is_maps else "Lower reducers."
    return Share(Cause.OVERHEAD, seconds, (fact, advice), least_seconds=_LONG)
