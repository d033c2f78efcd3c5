"""An attempt's exception, told in the user's terms."""

import errno
import os
from traceback import StackSummary, TracebackException

from rayreduce.errors import (
    NO_SPACE,
    JobCancelled,
    LoadFailed,
    OutputMisused,
    RayReduceError,
    shown,
)
from rayreduce.guard import unguarded
from rayreduce.spec.work import Cause, Failure

_OUR_CODE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PLUMBING = "/contextlib.py", "/concurrent/futures/_base.py", "/concurrent/futures/thread.py"
_MAX_MESSAGE = 20_000
_EXHAUSTED = (*NO_SPACE, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class CallTimedOut(Exception):
    """One call, among several in flight, was silent for `task_timeout`."""


def blames_record(error: BaseException, causes: int = 10) -> bool:
    """False for a fault of the code, the installation or the machine, which any record may meet."""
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


def describe_failure(error: BaseException) -> Failure:
    error = unguarded(error)
    message = shown(_message(error))
    if len(message) > _MAX_MESSAGE:
        message = f"{message[: _MAX_MESSAGE // 2]}\n...\n{message[-_MAX_MESSAGE // 2 :]}"
    return Failure(_cause(error), message.encode(errors="backslashreplace").decode())


def _cause(error: BaseException) -> Cause:
    if isinstance(error, MemoryError):
        return Cause.MEMORY
    if isinstance(error, CallTimedOut):
        return Cause.TIMEOUT
    if isinstance(error, OSError) and error.errno in NO_SPACE:
        return Cause.DISK_FULL
    return Cause.HOPELESS if isinstance(error, RayReduceError) else Cause.ERROR


def _message(error: BaseException) -> str:
    notes = getattr(error, "__notes__", ())
    if type(error).__module__.startswith("rayreduce.") and not isinstance(error, OSError):
        return "\n".join([str(error), *notes])
    report = TracebackException.from_exception(error)
    # With no frame of the user's, the fault may be ours, and then our frames are the evidence.
    if isinstance(error, OSError) or notes or _users_frames(report.stack):
        _drop_our_frames(report)
    return "".join(report.format()).rstrip()


def is_ours(file: str) -> bool:
    return file.startswith(_OUR_CODE) or file.endswith(_PLUMBING)


def _users_frames(stack: StackSummary) -> StackSummary:
    return StackSummary.from_list([frame for frame in stack if not is_ours(frame.filename)])


def _drop_our_frames(report: TracebackException) -> None:
    report.stack = _users_frames(report.stack)
    for earlier in (report.__cause__, report.__context__, *(report.exceptions or ())):
        if earlier is not None:
            _drop_our_frames(earlier)
