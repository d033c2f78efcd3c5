"""Waiting for a database that is down, or that has no connection to spare."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

from rayreduce.context import TaskContext, context
from rayreduce.errors import RayReduceError

_Result = TypeVar("_Result")

OUTAGE_SECONDS = 60.0  # for each attempt: enough for a restart or a failover
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_TICK_SECONDS = 0.1  # a cancelled attempt has half a second to stop
_jitter = random.SystemRandom().uniform  # spreads the maps out, and leaves a mapper's seed alone


class ServerFull(ConnectionError):
    """The server is at its limit of connections."""


def retried(action: Callable[[], _Result]) -> _Result:
    """Call `action` until it raises no ConnectionError, or an outage has lasted too long.

    A full server is waited for without limit: the job's other maps may hold it for hours.
    """
    try:
        task = context()
    except RayReduceError:
        task = TaskContext()
    status, pause, deadline = task.status, _FIRST_PAUSE, None
    while True:
        task.set_status(status)
        try:
            return action()
        except ConnectionError as error:
            if isinstance(error, ServerFull):
                deadline = None
            elif deadline is None:
                deadline = time.monotonic() + OUTAGE_SECONDS
            elif time.monotonic() >= deadline:
                raise
            task.set_status(f"Waiting to try again. {error}")
        until = time.monotonic() + _jitter(pause / 2, pause)
        while time.monotonic() < until:
            time.sleep(_TICK_SECONDS)
            task.tick()
        pause = min(2 * pause, _LONGEST_PAUSE)
