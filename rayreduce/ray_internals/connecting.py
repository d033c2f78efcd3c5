"""Connecting this process to Ray, and keeping a forked child off its parent's connection."""

import atexit
import gc
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rayreduce.ray_internals.hooks import needed, replaced

KEEP_GPUS_VISIBLE = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
"""Without it an older Ray hides the GPUs from an actor that has asked for none, and warns of it."""


def start(**options: Any) -> None:
    """Start a local Ray, and connect to it."""
    # Ray ends a process whose raylet has died. Without RAY_RAYLET_PID it takes a parent pid of 1 as
    # the sign of that, which is wrong for a driver in a container. The raylet sets the variable
    # again for its workers.
    with _variables({"RAY_RAYLET_PID": str(os.getpid())}), _asking_for_a_token():
        _init("local", **options)


def join(address: str, *, on_loopback: bool) -> None:
    """Connect to a cluster, with few retries. It still works on a Ray that lacks these settings."""
    settings: dict[str, object] = {"ray_constants.NUM_REDIS_GET_RETRIES": 2}
    if on_loopback:  # Ray would swap the address for the public one, where the head may not listen
        settings["ray_constants.ENABLE_RAY_CLUSTER"] = False
    with replaced(settings):
        _init(address)


def _init(address: str, **options: Any) -> None:
    """Call `ray.init` without letting it change the user's signals, streams or environment."""
    import ray

    overrides = {
        # Under `uv run`, Ray would upload the working directory and build each worker a new venv.
        "ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV": False,
        # It would answer SIGTERM with a native stack trace.
        "ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER": True,
        # It would print every lost worker and node on stdout, which belongs to the user.
        "worker.listen_error_messages": lambda *_: None,
    }
    with replaced(overrides), _variables(KEEP_GPUS_VISIBLE):
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **options)
        except Exception:
            ray.shutdown()  # it may be half connected, and would refuse another try
            raise


@contextmanager
def _variables(values: dict[str, str]) -> Iterator[None]:
    """Temporarily set those of these environment variables that are not set already."""
    added = values.keys() - os.environ.keys()
    os.environ.update({name: values[name] for name in added})
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


@contextmanager
def _asking_for_a_token() -> Iterator[None]:
    """Turn on token authentication, since the machine's other users can reach a loopback port.

    Ray does so by default only from 2.61.
    """
    with _variables({"RAY_AUTH_MODE": "token"}):
        needed("_raylet.Config.initialize")("")  # Ray read its variables when it was imported
        yield


def automatic_address() -> str:
    """What "auto" stands for. Raises ConnectionError if Ray knows of no cluster."""
    try:
        from ray._private.services import get_ray_address_from_environment
    except ImportError:
        return "auto"  # ray.init can find out, but is slow to notice a head that has gone
    return str(get_ray_address_from_environment("auto", None))


def has_raylet() -> bool:
    """Whether this machine is a node of any cluster."""
    import psutil

    found = (each.info for each in psutil.process_iter(["name", "status"]))
    return any(each["name"] == "raylet" and each["status"] != "zombie" for each in found)


def disown() -> None:
    """In a forked child: keep its exit from stopping its parent's Ray, and from crashing."""
    if shutdown := getattr(sys.modules.get("ray"), "shutdown", None):
        atexit.unregister(shutdown)
    atexit.register(_skip_destructors)


def _skip_destructors() -> None:
    """Keep Ray's destructors from running: they would wait for threads that a fork lacks."""
    import ctypes

    ray_objects = [
        each for each in gc.get_objects() if str(type(each).__module__).startswith("ray.")
    ]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(ray_objects))
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):  # the last handler registered runs first, and gets the exit status
        libc.on_exit(libc._exit, None)
