"""Temporarily patching Ray's private names, which a newer Ray may no longer have."""

import pkgutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest.mock import patch

from rayreduce.errors import RayReduceError

NEWEST_TESTED = (2, 61)


def is_untested() -> bool:
    major, minor, *_ = sys.modules["ray"].__version__.split(".")
    return (int(major), int(minor)) > NEWEST_TESTED


def cannot_close(reason: str) -> RayReduceError:
    major, minor = NEWEST_TESTED
    return RayReduceError(
        f"A local Ray {sys.modules['ray'].__version__} cannot be kept closed to the network, so "
        f"none is running: {reason}. Upgrade rayreduce, or `pip install 'ray<{major}.{minor + 1}'`"
        ", or start a Ray yourself with `ray start --head` and give its address."
    )


def needed(name: str) -> Any:
    """Look up `ray.<name>`. If it is missing, raise the error that refuses to start a local Ray."""
    try:
        return pkgutil.resolve_name(f"ray.{name}")
    except (AttributeError, ImportError):
        raise cannot_close(f"it has no ray.{name}") from None


@contextmanager
def replaced(values: Mapping[str, object]) -> Iterator[None]:
    """Temporarily patch names in `ray._private`. Names that this Ray lacks are skipped."""
    with ExitStack() as patches:
        for name, value in values.items():
            with suppress(AttributeError, ImportError):
                patches.enter_context(patch(f"ray._private.{name}", value))
        yield
