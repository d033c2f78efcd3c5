"""When a job must fail, and what its owner is told. Each function gives the error, or None."""

from rayreduce.scheduler.policy import Policy
from rayreduce.scheduler.status import Ending, Kind
from rayreduce.scheduler.task import Attempt, Task
from rayreduce.scheduler.totals import Totals
from rayreduce.sizes import format_size
from rayreduce.spec.work import StageSettings

_FEW_RECORDS = 10  # so few records may all be bad by chance, or in a test


def after_failure(
    attempt: Attempt, settings: StageSettings, *, limit: int, hopeless: bool, untried_node: bool
) -> str | None:
    task, failures = attempt.task, attempt.task.failures()
    if hopeless and task.kind is Kind.PLAN:
        return attempt.message  # it is about the input or the output, and needs no prefix
    # A full disk gets a second try, since the first one's files are gone by now, but no third.
    full = sum(one.ending is Ending.DISK_FULL for one in failures)
    nowhere_left = attempt.ending is Ending.DISK_FULL and full > 1 and not untried_node
    if not hopeless and (task.running() or (len(failures) < limit and not nowhere_left)):
        return None
    times = f" after {len(failures)} attempts" if len(failures) > 1 else ""
    lines = (f"{_name(task)} failed{times}: {attempt.message}", _advice(attempt, settings))
    return "\n".join(filter(None, lines))


def after_loss(task: Task, why: str, *, limit: int) -> str | None:
    if task.losses < limit or task.running():
        return None
    return (
        f"{_name(task)} was lost {task.losses} times, the last because {why}.\n"
        "Check the nodes' memory, disks and network. If the task itself brings its node down, "
        "lower split_size or task_memory, or raise reducers."
    )


def after_map(maps: Totals, settings: StageSettings, *, all_done: bool) -> str | None:
    """Check `max_bad_records`: a count after every map, and a fraction once all maps are done."""
    bad, limit = maps.counters.get(("task", "bad_records"), 0), settings.max_bad_records
    if not bad:
        return None
    read = max(maps.counters.get(("task", "map_input_records"), 0), bad)
    if all_done and bad == read > _FEW_RECORDS and limit:
        return "\n".join(
            (
                f"All {read:,} records were bad, so the fault is likely in the mapper or the "
                "input format, and max_bad_records does not excuse it. Among them:",
                *(f"  {record}" for record in maps.bad_records()),
            )
        )
    if isinstance(limit, float) and limit > 0:
        if not all_done or bad / read <= limit:
            return None
    elif bad <= limit:
        return None
    return "\n".join(
        (
            f"{bad:,} of the {read:,} records read{'' if all_done else ' so far'} were bad "
            f"({bad / read:.2%}), more than max_bad_records={limit} allows. "
            "Fix the input or the mapper, or raise max_bad_records. Among them:",
            *(f"  {record}" for record in maps.bad_records()),
        )
    )


def after_counting(counters: int, counts: int, policy: Policy) -> str | None:
    if counters > policy.max_counters:
        return f"The job made more than {policy.max_counters:,} counters. Yield them as records."
    if counts > policy.max_counts:
        return (
            f"The stage's tasks have more than {policy.max_counts:,} counters between them. "
            "Yield such counts as records, or raise split_size."
        )
    return None


def _name(task: Task) -> str:
    if task.kind not in (Kind.MAP, Kind.REDUCE):
        return f"The {task.kind} task"
    label = f" ({task.input.label})" if task.input.label else ""
    return f"{task.kind.capitalize()} task {task.index}{label}"


def _advice(attempt: Attempt, settings: StageSettings) -> str:
    node = attempt.node.id
    smaller = "raise reducers" if attempt.task.kind is Kind.REDUCE else "lower split_size"
    memory = f" (now {format_size(settings.task_memory)})" if settings.task_memory else ""
    match attempt.ending:
        case Ending.OUT_OF_MEMORY:
            peak = f" at {format_size(attempt.peak_memory)}" if attempt.peak_memory else ""
            return (
                f"It ran out of memory{peak} on node {node}. Lower task_memory{memory}, which "
                f"bounds the engine's buffers. If your own code holds the records, {smaller}."
            )
        case Ending.DISK_FULL:
            return (
                f"A disk is full on node {node}. Free some space there or under the output, or "
                "set TMPDIR, where tasks spill, to a larger disk."
            )
        case Ending.CRASHED:
            return (
                "Either native code crashed, which the attempt's log may show, or the system "
                f"killed the process for its memory: then lower task_memory{memory} or {smaller}."
            )
        case Ending.TIMED_OUT:
            return (
                f"If it is only slow, raise task_timeout (now {settings.task_timeout:g}) or call "
                "rr.context().set_status() as it works."
            )
        case Ending.NEVER_STARTED:
            return (
                f"Check that node {node} is healthy and that other work does not hold its CPUs. "
                "If the job's runtime_env is slow to install, raise task_timeout."
            )
    return ""
