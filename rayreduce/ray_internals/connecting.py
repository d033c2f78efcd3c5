"""Connecting this process to Ray, and keeping a forked child off its parent's connection."""

import atexit
import gc
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch


def init(address: str, **options: Any) -> None:
    """`ray.init`, which leaves the user's signals, streams and environment alone."""
    import ray

    with (
        _outliving_the_raylet() if address == "local" else nullcontext(),
        # Under `uv run`, Ray would upload the working directory and build each worker a new venv.
        patch("ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        # It would answer SIGTERM with a native stack trace.
        patch("ray._private.ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
        # It would print every lost worker and node on stdout, which belongs to the user.
        patch("ray._private.worker.listen_error_messages", lambda *_: None),
    ):
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **options)


@contextmanager
def _outliving_the_raylet() -> Iterator[None]:
    """Ray ends a process that cannot reach a dead raylet. Unless it is told the raylet's id, it
    takes any child of process 1 for an orphan of one, as a driver in a container would be."""
    os.environ["RAY_RAYLET_PID"] = str(os.getpid())  # the raylet sets its own for its workers
    try:
        yield
    finally:
        del os.environ["RAY_RAYLET_PID"]


def join(address: str, *, on_loopback: bool) -> None:
    """`init` for a cluster, which gives up soon."""
    from ray._private import ray_constants

    # Ray would swap a loopback address for the public one, where the head may not listen.
    public = ray_constants.ENABLE_RAY_CLUSTER and not on_loopback
    with patch.multiple(ray_constants, ENABLE_RAY_CLUSTER=public, NUM_REDIS_GET_RETRIES=2):
        init(address)


def automatic_address() -> str:
    """What "auto" stands for. Raises ConnectionError if Ray knows of no cluster."""
    from ray._private import services

    return str(services.get_ray_address_from_environment("auto", None))


def has_raylet() -> bool:
    """Whether this machine is a node of any cluster."""
    from ray._private import services

    return bool(services.find_node_ids())


def disown() -> None:
    """In a forked child: keep its exit from stopping its parent's Ray, and from crashing."""
    if shutdown := getattr(sys.modules.get("ray"), "shutdown", None):
        atexit.unregister(shutdown)
    atexit.register(_skip_destructors)


def _skip_destructors() -> None:
    """Ray's own would wait for threads that the fork did not copy."""
    import ctypes

    rays = [each for each in gc.get_objects() if str(type(each).__module__).startswith("ray.")]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(rays))
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):  # the last to be registered runs first, and is given the status
        libc.on_exit(libc._exit, None)
