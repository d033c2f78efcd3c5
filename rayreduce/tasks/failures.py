"""Turns an attempt's exception into a message for the user."""

import errno
from traceback import StackSummary, TracebackException

from rayreduce.errors import (
    NO_SPACE,
    RECORD_LIMIT,
    JobCancelled,
    LoadFailed,
    OutputMisused,
    RayReduceError,
    shown,
)
from rayreduce.guard import unguarded
from rayreduce.masking.shortening import shortened
from rayreduce.spec.work import Cause, Failure, PartitionReport
from rayreduce.tasks.tracebacks import UsersTraceback

# In characters. Each part of a message has its own limit, so that none crowds out another.
_MAX_EXCEPTION, _MAX_TRACEBACK = 4000, 12_000
_MAX_NOTE = RECORD_LIMIT + 5000  # room for a record and its position
_MAX_MESSAGE = 60_000
_PARTITION = "_rayreduce_partition"
_EXHAUSTED = (*NO_SPACE, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class CallTimedOut(Exception):
    """One of several concurrent calls made no progress for `task_timeout`."""


def blames_record(error: BaseException, causes: int = 10) -> bool:
    """Whether the record may be at fault, and not the code, the installation or the machine."""
    if isinstance(error, ImportError | LoadFailed | MemoryError | JobCancelled | CallTimedOut):
        return False
    if isinstance(error, OutputMisused):
        return False
    if type(error) is NameError or (isinstance(error, OSError) and error.errno in _EXHAUSTED):
        return False
    if isinstance(error, BaseExceptionGroup):
        return all(blames_record(each, causes) for each in error.exceptions)
    cause = error.__cause__
    return cause is None or not causes or blames_record(cause, causes - 1)  # causes may loop


def attach_partition(error: BaseException, report: PartitionReport) -> None:
    """Store `report` on the exception, for `describe_failure` to pick up."""
    vars(error)[_PARTITION] = report


def describe_failure(error: BaseException) -> Failure:
    partition = vars(error).pop(_PARTITION, None)
    error = unguarded(error)
    message = _cut(shown(_message(error)), _MAX_MESSAGE)
    message = message.encode(errors="backslashreplace").decode()
    return Failure(_cause(error), message, partition=partition)


def _cause(error: BaseException) -> Cause:
    if isinstance(error, MemoryError):
        return Cause.MEMORY
    if isinstance(error, CallTimedOut):
        return Cause.TIMEOUT
    if isinstance(error, OSError) and error.errno in NO_SPACE:
        return Cause.DISK_FULL
    return Cause.HOPELESS if isinstance(error, RayReduceError) else Cause.ERROR


def _message(error: BaseException) -> str:
    """The exception, the user's line and the record. The traceback follows, if it adds to them."""
    notes = [_cut(str(note), _MAX_NOTE) for note in getattr(error, "__notes__", ())]
    if type(error).__module__.startswith("rayreduce.") and not isinstance(error, OSError):
        return "\n".join([_cut(str(error), _MAX_NOTE), *notes])
    report = TracebackException.from_exception(error)
    report.__notes__ = None
    traceback = UsersTraceback(report)
    line = traceback.own_line()
    if not (line or notes or isinstance(error, OSError)):
        # With no frame of the user's, the bug may be ours, so show the whole traceback.
        return _cut("".join(report.format()), _MAX_TRACEBACK)
    lines = [_cut("".join(report.format_exception_only()), _MAX_EXCEPTION)]
    if traceback.origin is not report:
        cause = "".join(traceback.origin.format_exception_only())
        lines.append(_cut(f"Its cause was {cause}", _MAX_EXCEPTION))
    if line:
        lines.append(_cut("".join(StackSummary.from_list([line]).format()), _MAX_EXCEPTION))
    lines += notes
    if traceback.has_more():
        lines += "", _cut(traceback.format(), _MAX_TRACEBACK)
    return "\n".join(lines)


def _cut(text: str, limit: int) -> str:
    return shortened(text.rstrip(), limit, "\n...\n")
