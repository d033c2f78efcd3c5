"""Which rayreduce a node has, and whether it can work with this process's."""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, cast

Release = tuple[str, int]
"""The version, and the `PROTOCOL` of its trackers. The protocol is 0 if it is not installed."""

_ANSWER_SECONDS = 60


def _probe() -> Callable[..., Release]:
    """A function that returns the installed release.

    It is nested so that it is pickled by value, and runs where rayreduce differs or is missing.
    """

    def installed(*_: object) -> tuple[str, int]:
        import importlib.metadata
        import importlib.util

        if importlib.util.find_spec("rayreduce") is None:
            return "", 0
        try:
            version = importlib.metadata.version("rayreduce")
        except importlib.metadata.PackageNotFoundError:
            version = "of no version"
        if importlib.util.find_spec(request := "rayreduce.runtime.request") is None:
            return version, 1
        return version, importlib.import_module(request).PROTOCOL

    return installed


def of_node(placement: Mapping[str, Any]) -> Release | None:
    """The release that a Ray task with these options finds, or None if the task fails."""
    with suppress(sys.modules["ray"].exceptions.RayError, TimeoutError):
        # Not ray.get, in which a thread would crash the process if Ray were shut down.
        return cast(Release, _ask_node(placement).future().result(_ANSWER_SECONDS))
    return None


async def of_new_actor(actor: Any, placement: Mapping[str, Any]) -> Release | None:
    """The release on a new actor's node.

    The actor is asked first, so that a healthy node starts no extra process.
    """
    errors = sys.modules["ray"].exceptions.RayError
    with suppress(errors):
        return cast(Release, await actor.__ray_call__.remote(_probe()))
    with suppress(errors):
        return cast(Release, await _ask_node(placement))
    return None


def mismatch(theirs: Release | None, node: str, asker: str) -> str | None:
    """The error message, if `theirs` cannot work with this process's release.

    `node` and `asker` are what the message calls the other node and this process.
    """
    ours = _probe()()
    if theirs is None or theirs[1] == ours[1]:
        return None
    return (
        f"The versions of rayreduce differ: {node} has {_named(theirs)}, and {asker} has "
        f"{_named(ours)}. Install the same version in the Python that runs Ray on every node. "
        "A runtime_env is not enough."
    )


def _named(release: Release) -> str:
    return "{} (protocol {})".format(*release) if release[1] else "none"


def _ask_node(placement: Mapping[str, Any]) -> Any:
    """Run the probe in a worker that then exits. A reused worker would not see an upgrade."""
    options = {"num_cpus": 0, "max_calls": 1, **placement}
    return sys.modules["ray"].remote(**options)(_probe()).remote()
