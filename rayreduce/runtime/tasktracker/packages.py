"""Unpacks a job's code and files once for all of a node's slots."""

import asyncio
from dataclasses import replace
from typing import Any

import ray

from rayreduce.runtime.messages import JobSetup
from rayreduce.runtime.slot.capture import slot_folder, slot_name
from rayreduce.spec import layout


class LocalPackage:
    def __init__(self, node: str) -> None:
        self._folder = slot_folder(slot_name("files", node))
        self._unpacking: asyncio.Future[JobSetup] | None = None

    def for_slots(self, setup: JobSetup) -> asyncio.Future[JobSetup]:
        """`setup`, with a package that is ready to run. After a failure, it tries again."""
        earlier = self._unpacking
        if earlier is None or (earlier.done() and earlier.exception()):
            earlier = self._unpacking = asyncio.ensure_future(self._unpack(setup))
        return earlier

    def remove(self) -> None:
        if self._unpacking:
            run = asyncio.get_running_loop().run_in_executor
            self._unpacking.add_done_callback(lambda _: run(None, layout.remove, self._folder))

    async def _unpack(self, setup: JobSetup) -> JobSetup:
        if not isinstance(setup.package, ray.ObjectRef):
            return setup
        package = await asyncio.to_thread(_unpack, await setup.package, self._folder)
        return replace(setup, package=package)


def _unpack(package: Any, folder: str) -> bytes:
    from pyarrow import BufferReader  # which reads it in the object store, with no copy

    layout.remove(folder)
    return layout.unpack(BufferReader(package), folder)
