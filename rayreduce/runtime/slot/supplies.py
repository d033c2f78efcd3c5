"""Broadcasts and the driver's ObjectRefs, as a slot gets them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import ray

from rayreduce.runtime.actors import ask
from rayreduce.runtime.messages import JobSetup
from rayreduce.runtime.slot.heartbeat import ProgressReporter
from rayreduce.spec import layout


@contextmanager
def supplied(progress: ProgressReporter, tasktracker: Any, setup: JobSetup) -> Iterator[None]:
    progress.ctx.supplies = supplies = _Supplies(progress, tasktracker, setup)
    try:
        yield
    finally:
        vars(supplies).pop("_references", None)  # it is in a cycle, which may last for many jobs


class _Supplies:
    """One attempt's. The slot holds no reference between attempts, so the driver can free them."""

    def __init__(self, progress: ProgressReporter, tasktracker: Any, setup: JobSetup) -> None:
        self._waiting, self._tasktracker, self._setup = progress.waiting, tasktracker, setup

    def reference(self, name: str) -> Any:
        return self._references[name]

    def snapshot(self, name: str) -> Any:
        if (packed := layout.mapped(self._setup.package, layout.SNAPSHOTS + name)) is not None:
            return packed
        if name not in self._references:
            return None
        with self._waiting():
            return ray.get(self._references[name])

    @cached_property
    def _references(self) -> dict[str, Any]:
        with self._waiting():
            return dict(ray.get(ask(self._tasktracker, "references", self._setup.id)))
