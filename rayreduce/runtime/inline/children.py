"""Points the output of a task's child processes at its job's log.

Descriptors 1 and 2 of the driver are left alone: they also carry what its other threads print, a
debugger's prompt, and the last words of a crash.
"""

import _posixsubprocess
import os
import subprocess
import sys
import threading
from contextlib import suppress
from types import BuiltinFunctionType
from typing import Any

from rayreduce.runtime.inline.log import JobLog, current_log
from rayreduce.tasks.code.watching import Hook

_STDOUT, _STDERR = 9, 11  # among the arguments of `fork_exec`

_forking = threading.local()


def _is_the_drivers(target: Any) -> bool:
    """Whether a child's `stdout` or `stderr` would be that of this process."""
    streams = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    if target is None or any(target is stream for stream in streams):
        return True
    with suppress(OSError, ValueError, AttributeError):
        return (target if isinstance(target, int) else target.fileno()) in (1, 2)
    return False


def _popen(
    self: Any,
    args: Any,
    bufsize: int = -1,
    executable: Any = None,
    stdin: Any = None,
    stdout: Any = None,
    stderr: Any = None,
    *rest: Any,
    **options: Any,
) -> None:
    if log := current_log():
        stdout, stderr = (log.pipe() if _is_the_drivers(e) else e for e in (stdout, stderr))
    _POPEN.original(self, args, bufsize, executable, stdin, stdout, stderr, *rest, **options)


def _system(command: Any) -> Any:
    if not (current_log() and isinstance(_SYSTEM.original, BuiltinFunctionType)):
        return _SYSTEM.original(command)
    code = subprocess.call(os.fsdecode(command), shell=True, close_fds=False)
    return code << 8 if code >= 0 else -code  # as `wait` encodes it


def _fork_exec(*given: Any) -> Any:
    """How `multiprocessing` spawns."""
    arguments = list(given)
    for place in (_STDOUT, _STDERR):
        if arguments[place] == -1 and (log := current_log()):
            arguments[place] = log.pipe()
    return _FORK_EXEC.original(*arguments)


def _before_fork() -> None:
    _forking.pipe = log.pipe() if (log := current_log()) else None


def _in_fork() -> None:
    for descriptor in () if _forking.pipe is None else (1, 2):
        os.dup2(_forking.pipe, descriptor)


os.register_at_fork(before=_before_fork, after_in_child=_in_fork)

_POPEN: Hook[JobLog] = Hook(subprocess.Popen, "__init__", _popen)
_SYSTEM: Hook[JobLog] = Hook(os, "system", _system)
_FORK_EXEC: Hook[JobLog] = Hook(_posixsubprocess, "fork_exec", _fork_exec)
HOOKS = (_POPEN, _SYSTEM, _FORK_EXEC)
