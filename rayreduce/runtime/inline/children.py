"""Redirects the output of an inline task's child processes to its job's log.

Descriptors 1 and 2 of the driver are left alone: they also carry what its other threads print, a
debugger's prompt, and crash reports.
"""

import _posixsubprocess
import os
import subprocess
import threading
from contextlib import suppress
from types import BuiltinFunctionType
from typing import Any

from rayreduce.runtime.inline.log import JobLog, current_log
from rayreduce.runtime.inline.streams import Tee
from rayreduce.tasks.code.watching import Hook

_PLACES = {1: 9, 2: 11}  # the positions of stdout and stderr in the arguments of `fork_exec`

_forking = threading.local()


def _redirected(log: JobLog, target: Any, inherited: int) -> Any:
    """A child's `stdout` or `stderr`, or the log's pipe if it would be the driver's own."""
    if isinstance(target, Tee):
        return log.pipe()
    descriptor = inherited if target is None else target
    with suppress(OSError, ValueError, AttributeError):
        if log.is_the_drivers(descriptor if isinstance(descriptor, int) else descriptor.fileno()):
            return log.pipe()
    return target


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
        stdout, stderr = _redirected(log, stdout, 1), _redirected(log, stderr, 2)
    _POPEN.original(self, args, bufsize, executable, stdin, stdout, stderr, *rest, **options)


def _system(command: Any) -> Any:
    # There is no hook in a process that got this function by pickle.
    original = _SYSTEM.original or os.system
    if not (current_log() and isinstance(original, BuiltinFunctionType)):
        return original(command)
    code = subprocess.call(os.fsdecode(command), shell=True, close_fds=False)
    return code << 8 if code >= 0 else -code  # as `wait` encodes it


def _fork_exec(*given: Any) -> Any:
    """Replaces `_posixsubprocess.fork_exec`, through which `multiprocessing` spawns."""
    arguments = list(given)
    for descriptor, place in _PLACES.items():
        if arguments[place] == -1 and (log := current_log()) and log.is_the_drivers(descriptor):
            arguments[place] = log.pipe()
    return _FORK_EXEC.original(*arguments)


def _before_fork() -> None:
    log = current_log()
    _forking.pipes = {each: log.pipe() for each in (1, 2) if log and log.is_the_drivers(each)}


def _in_fork() -> None:
    for descriptor, pipe in _forking.pipes.items():
        os.dup2(pipe, descriptor)


os.register_at_fork(before=_before_fork, after_in_child=_in_fork)

_POPEN: Hook[JobLog] = Hook(subprocess.Popen, "__init__", _popen)
_SYSTEM: Hook[JobLog] = Hook(os, "system", _system)
_FORK_EXEC: Hook[JobLog] = Hook(_posixsubprocess, "fork_exec", _fork_exec)
HOOKS = (_POPEN, _SYSTEM, _FORK_EXEC)
