"""One call of a role, and the plain way to make it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any, Protocol

from rayreduce.context import CallScope, context
from rayreduce.guard import guarded
from rayreduce.spec.roles import hook_of

Convert = Callable[[Any, tuple[Any, ...]], Iterable[Any]]
"""Converts a call's result and arguments to output that the function can no longer modify."""


class Call(CallScope):
    def __init__(
        self,
        arguments: tuple[Any, ...],
        about: Any = None,
        size: int = 0,
        *,
        records: int = 0,
        may_skip: bool = False,
        may_repeat: bool = False,
    ) -> None:
        super().__init__(context().split)
        self.arguments, self.size = arguments, size
        self.records = records
        """How many of the task's input records it stands for."""
        self.values_read = 0
        """How many values of its group a running reducer call has read."""
        self.about = about
        """What the role needs to name the input, if the call fails."""
        self.may_skip = may_skip
        """Whether the task may go on if it fails.

        If so, its output counts only when it succeeds.
        """
        self.may_repeat = may_repeat
        """Whether its input is retried if it fails. If so, a failed call's counts are dropped."""
        self.is_done = False
        self.error: BaseException | None = None


class Caller(Protocol):
    """Makes a role's calls. Each iterator over a call's output raises its `error`, if any."""

    def hook(self, name: str, convert: Convert | None = None) -> Iterator[Any]:
        """Call `setup` or `cleanup`, if the role has it. With no `convert`, drop its result."""

    def each(self, calls: Iterator[Call | None]) -> Iterator[tuple[Call, Iterator[Any]]]:
        """Yield the calls in order, each with its output. None in `calls` means not ready yet."""

    def one(self, call: Call) -> Iterator[Any]:
        """Make a call ahead of any that are waiting, and yield its output."""

    def close(self) -> None: ...


class SerialCaller:
    """One call at a time, on the task's own thread."""

    def __init__(self, function: Any, convert: Convert) -> None:
        self._function, self._convert = function, convert

    def hook(self, name: str, convert: Convert | None = None) -> Iterator[Any]:
        hook = hook_of(self._function, name)
        result = None if hook is None else hook()
        yield from convert(result, ()) if convert else ()

    def each(self, calls: Iterator[Call | None]) -> Iterator[tuple[Call, Iterator[Any]]]:
        return ((call, self.one(call)) for call in calls if call)

    def one(self, call: Call) -> Iterator[Any]:
        task = context()
        counting = task.counting_on_success() if call.may_repeat else nullcontext()
        writing = task.outputs.on_success() if call.may_skip else nullcontext()
        try:
            with task.back_in(call.split), counting:
                with writing:
                    result = guarded(self._function)(*call.arguments)
                    output = self._convert(result, call.arguments)
                    output = list(output) if call.may_skip else output
                yield from output
        except (Exception, SystemExit) as error:
            call.error = error
            raise
        task.meter.finished += call.records

    def close(self) -> None:
        pass
