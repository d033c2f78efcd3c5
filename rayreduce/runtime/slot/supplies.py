"""Broadcasts and the driver's ObjectRefs, as a slot gets them."""

import os
from functools import cached_property
from typing import Any

import ray

from rayreduce.context import running_task
from rayreduce.runtime.actors import ask
from rayreduce.runtime.messages import JobSetup
from rayreduce.runtime.slot.heartbeat import ProgressReporter
from rayreduce.spec import layout


class SlotSupplies:
    """The `Supplies` of one attempt. No reference outlives it, so the driver can free them."""

    def __init__(self, progress: ProgressReporter, tasktracker: Any, setup: JobSetup) -> None:
        self._waiting, self._tasktracker, self._setup = progress.waiting, tasktracker, setup
        self._snapshots: dict[str, Any] = {}

    def reference(self, name: str) -> Any:
        return self._references[name]

    def snapshot(self, name: str) -> Any:
        if name not in self._snapshots:
            self._snapshots[name] = self._fetch(name)
        return self._snapshots[name]

    def _fetch(self, name: str) -> Any:
        from rayreduce.tasks.code import freeing  # the trackers import this module, not the tasks

        if (packed := layout.mapped(self._setup.package, layout.SNAPSHOTS + name)) is not None:
            return packed
        if name not in self._references:
            return None
        with self._waiting():
            data = ray.get(self._references[name])
        freeing.note_shared(memoryview(data).nbytes)
        return data

    @cached_property
    def _references(self) -> dict[str, Any]:
        with self._waiting():
            return dict(ray.get(ask(self._tasktracker, "references", self._setup.id)))


def _fetch_snapshots() -> None:
    """Fetch the task's broadcasts before a fork, since the child cannot use Ray."""
    if (task := running_task()) and isinstance(task.supplies, SlotSupplies):
        for name in task.snapshots:
            task.supplies.snapshot(name)


os.register_at_fork(before=_fetch_snapshots)
