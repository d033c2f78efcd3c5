"""Reads a cluster's history from any of its nodes.

The history is on the head's disk. A plain Ray task reads it there, which takes none of the
JobTracker's time, and works when a restarted cluster has no tracker yet.
"""

from functools import cache
from typing import Any

import ray

from rayreduce.errors import RayReduceError
from rayreduce.history.archive import Archive
from rayreduce.session import ON_HEAD, mismatch_with_head

_ANSWER_SECONDS = 60


def read_on_head(method: str, *args: Any) -> Any:
    """Call a method of the head's `Archive`."""
    try:
        return ray.get(_task().remote(method, *args), timeout=_ANSWER_SECONDS)
    except ray.exceptions.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), RayReduceError):
            raise cause from None
        told = None if isinstance(error, TimeoutError) else mismatch_with_head()
        raise RayReduceError(f"The head does not give its job history. {told or error}") from None


def addresses() -> dict[str, str]:
    return {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}


@cache
def _task() -> Any:
    return ray.remote(num_cpus=0, resources=ON_HEAD)(_read)


def _read(method: str, *args: Any) -> Any:
    return getattr(Archive.here(), method)(*args)
