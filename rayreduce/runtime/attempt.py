"""Runs the task that a `Launch` names, for both slots and the inline runner."""

from collections.abc import Generator
from typing import TypeVar

import msgspec

from rayreduce import tasks
from rayreduce.context import TaskContext
from rayreduce.errors import RayReduceError
from rayreduce.runtime.profiling import profiled
from rayreduce.scheduler.commands import Launch
from rayreduce.scheduler.status import Kind
from rayreduce.shuffle.segment import Inputs, Segment
from rayreduce.spec.work import KeptPart, StagePlan, TaskReport

Result = StagePlan | TaskReport | bool | str | None
T = TypeVar("T", StagePlan, TaskReport)


def perform(
    launch: Launch,
    package: bytes,
    inputs: Inputs,
    ctx: TaskContext,
    *,
    profile: bool = False,
    compress: bool = False,
) -> Generator[Segment, None, Result]:
    """Yield a map's segments, and return the task's result. Only a reduce reads `inputs`."""
    work = _task(launch, package, inputs, ctx, compress)
    return profiled(work) if profile else work


def _task(
    launch: Launch, package: bytes, inputs: Inputs, ctx: TaskContext, compress: bool
) -> Generator[Segment, None, Result]:
    stage, shared = launch.attempt.stage, launch.shared
    match launch.attempt.kind:
        case Kind.PLAN:
            return _plain_copy(tasks.run_plan(package, stage, ctx))
        case Kind.MAP:
            work = tasks.run_map(package, stage, shared, launch.splits, compress, ctx)
            return _keep_for_resume(launch, package, _plain_copy((yield from work)))
        case Kind.REDUCE:
            report = tasks.run_reduce(package, stage, shared, launch.reducers, inputs, ctx)
            return _keep_for_resume(launch, package, _plain_copy(report))
        case Kind.COMMIT:
            tasks.run_commit(package, stage, launch.files, launch.status, ctx)
            return None
        case Kind.ABORT:
            return tasks.run_abort(package, ctx)


def _keep_for_resume(launch: Launch, package: bytes, report: TaskReport) -> TaskReport:
    """Record a finished task's part for a resume, and return its report."""
    part = KeptPart(launch.attempt.task, launch.checksum, report)
    tasks.keep_part(package, launch.attempt.stage, launch.shared, launch.reducers, part)
    return report


def _plain_copy(result: T) -> T:
    """A copy of `result` that holds only the declared types.

    This keeps objects made by the user's code out of the trackers, which all jobs share.
    """
    try:
        plain = msgspec.to_builtins(result, builtin_types=(bytes,), enc_hook=_as_text)
        return msgspec.convert(plain, type(result))
    except (msgspec.ValidationError, TypeError) as error:
        raise RayReduceError(f"The job gave a value of the wrong type: {error}") from None


def _as_text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{type(value).__name__} is not text or a number.")
    return "".join(value)  # a plain str, even if `value` is of a subclass


def context_of(launch: Launch) -> TaskContext:
    return TaskContext(launch.attempt.job, launch.attempt.task, launch.attempt.number)
