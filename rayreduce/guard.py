"""Keeps a StopIteration in the user's code from silently ending the input."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])


def guarded(function: _Function) -> _Function:
    """Wrap `function` so that a StopIteration from it becomes a RuntimeError.

    Iterators such as `map` and `chain` take any StopIteration for the end of the input, wherever it
    was raised. So we wrap each of the user's callbacks, and each function of ours that calls
    methods of the user's values. Generators need no wrapper, since Python does the same for them.
    """

    @wraps(function, updated=())
    def call(*args: Any, **options: Any) -> Any:
        try:
            return function(*args, **options)
        except StopIteration as error:
            raise RuntimeError("A function raised StopIteration.") from error

    return cast(_Function, call)


def unguarded(error: BaseException) -> BaseException:
    """The StopIteration that `guarded` wrapped in `error`, with its notes. Otherwise `error`."""
    if not (isinstance(error, RuntimeError) and isinstance(error.__cause__, StopIteration)):
        return error
    for note in vars(error).pop("__notes__", ()):
        error.__cause__.add_note(note)
    return error.__cause__
