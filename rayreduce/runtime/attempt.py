"""From a `Launch` to the task that it names. Both runners come through here."""

from collections.abc import Generator, Iterable

from rayreduce import tasks
from rayreduce.context import TaskContext
from rayreduce.runtime.profiling import profiled
from rayreduce.scheduler.commands import Launch
from rayreduce.scheduler.status import Kind
from rayreduce.spec.work import Delivery, Segment, StagePlan, TaskReport

Result = StagePlan | TaskReport | bool | None


def perform(
    launch: Launch,
    package: bytes,
    inputs: Iterable[Delivery],
    ctx: TaskContext,
    profile: bool = False,
) -> Generator[Segment, None, Result]:
    """Yield a map's segments, and return the task's result. Only a reduce reads `inputs`."""
    work = _task(launch, package, inputs, ctx)
    return profiled(work) if profile else work


def _task(
    launch: Launch, package: bytes, inputs: Iterable[Delivery], ctx: TaskContext
) -> Generator[Segment, None, Result]:
    stage = launch.attempt.stage
    match launch.attempt.kind:
        case Kind.PLAN:
            return tasks.run_plan(package, stage, ctx)
        case Kind.MAP:
            return (yield from tasks.run_map(package, stage, launch.shared, launch.splits, ctx))
        case Kind.REDUCE:
            return tasks.run_reduce(package, stage, launch.shared, inputs, ctx)
        case Kind.COMMIT:
            tasks.run_commit(package, stage, launch.files, ctx)
            return None
        case Kind.ABORT:
            return tasks.run_abort(package, ctx)


def context_of(launch: Launch) -> TaskContext:
    return TaskContext(launch.attempt.job, launch.attempt.task, launch.attempt.number)
