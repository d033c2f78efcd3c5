"""Which rayreduce a node has, and whether it can work with this process's."""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, cast

Release = tuple[str, int]
"""The version, and the protocol of its trackers. With no rayreduce, the protocol is 0."""

_ANSWER_SECONDS = 60


def _probe() -> Callable[..., Release]:
    """A nested function is pickled whole, so it runs where rayreduce is another one, or missing."""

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
    """What a task with these options finds. None if it cannot tell."""
    with suppress(sys.modules["ray"].exceptions.RayError, TimeoutError):
        # Not ray.get, in which a thread would crash the process if Ray were shut down.
        return cast(Release, _ask_node(placement).future().result(_ANSWER_SECONDS))
    return None


async def of_new_actor(actor: Any, placement: Mapping[str, Any]) -> Release | None:
    """The actor itself is asked, so that a sound node starts no process for this."""
    errors = sys.modules["ray"].exceptions.RayError
    with suppress(errors):
        return cast(Release, await actor.__ray_call__.remote(_probe()))
    with suppress(errors):
        return cast(Release, await _ask_node(placement))
    return None


def mismatch(theirs: Release | None, node: str, asker: str) -> str | None:
    """What to tell the user, if `node` cannot work with this process, which is `asker`."""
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
    """Its worker then exits, or it would give the same answer after an upgrade."""
    options = {"num_cpus": 0, "max_calls": 1, **placement}
    return sys.modules["ray"].remote(**options)(_probe()).remote()
