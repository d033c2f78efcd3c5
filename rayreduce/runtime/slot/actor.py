"""The actors that run attempts: each a process, with one attempt at a time on its main thread."""

import gc
import logging
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, NamedTuple, cast

import ray

from rayreduce.runtime.shuffle import Stored
from rayreduce.runtime.slot.capture import Capture, slot_folder
from rayreduce.runtime.slot.fetch import Fetcher
from rayreduce.runtime.slot.heartbeat import Heartbeat, Pulse, kill_children
from rayreduce.scheduler import events
from rayreduce.scheduler.commands import Launch
from rayreduce.spec.work import Cause, Failure


class Outcome(NamedTuple):
    ending: events.AttemptEnded
    segments: list[Stored]
    """The objects that came before, but for their places."""
    printed: str


class Slot:
    def __init__(self, name: str, tracker: Any, local: bool) -> None:
        # The JobTracker imports this module too, and has no use for the tasks or for Arrow.
        import pyarrow

        import rayreduce.runtime.attempt  # noqa: F401

        gc.freeze()
        gc.set_threshold(50_000)  # by default, each batch of tuples or dicts is swept many times
        pyarrow.set_cpu_count(1)  # the node's other cores have slots of their own
        if not local:  # Ray lends every worker the folders of the driver that made the tracker
            worker: Any = ray._private.worker.global_worker
            for folder in worker.core_worker.get_job_config().py_driver_sys_path:
                sys.path.remove(folder)
        os.environ["TMPDIR"] = tempfile.tempdir = slot_folder(name)
        os.mkdir(tempfile.tempdir, 0o700)
        logging.getLogger("ray._raylet").setLevel(logging.ERROR)  # or users get its store dumps
        self._tracker = tracker
        self._heartbeat = Heartbeat(tracker, Capture(name))
        self._kits: dict[str, dict[str, Any]] = {}

    def stream(self, launch: Launch, fresh: Mapping[str, Any]) -> Iterator[Any]:
        """Run an attempt. Yield each segment, which becomes the tracker's object, then the Outcome.

        A slot keeps a kit for each job: "package", "environment", "profile", "shared" and "inputs".
        Only the parts that have changed since its last attempt of the job come in `fresh`.
        """
        from rayreduce.runtime.attempt import context_of, perform

        attempt = launch.attempt
        kit = self._kits.setdefault(attempt.job, {})
        kit.update(fresh)
        pulse = Pulse(attempt, context_of(launch))
        fetcher = Fetcher(kit["inputs"], pulse, self._tracker)
        segments = []
        ending: events.AttemptEnded
        self._heartbeat.begin(pulse)
        try:
            if isinstance(kit["package"], ray.ObjectRef):
                with pulse.waiting():
                    kit["package"] = ray.get(kit["package"])
            with ExitStack() as stack:
                if kit["environment"]:
                    stack.enter_context(kit["environment"].entered())
                launch = replace(launch, shared=kit["shared"])
                work = perform(launch, kit["package"], fetcher, pulse.ctx, kit["profile"])
                stack.enter_context(closing(work))
                while True:
                    partitions, data, continues = next(work)
                    segments.append(Stored(partitions, data.size, None, attempt, continues))
                    with pulse.waiting():
                        yield data
                    del data
        except StopIteration as done:
            ending = events.AttemptSucceeded(attempt, done.value, pulse.peak_memory())
        except GeneratorExit:  # Ray could not store a segment, and tells the tracker why
            raise
        except BaseException as error:
            kill_children()
            ending = events.AttemptFailed(attempt, _describe(error), pulse.peak_memory())
        finally:
            printed = self._heartbeat.end(pulse)
        if isinstance(ending, events.AttemptFailed):
            gc.collect()  # its traceback may be in a cycle, and keep the job's segments
        if fetcher.lost:
            ending = events.FetchFailed(attempt, fetcher.lost)
        yield Outcome(ending, segments, printed)

    def run(self, launch: Launch, fresh: Mapping[str, Any]) -> Outcome:
        """Run an attempt that makes no segments."""
        (outcome,) = self.stream(launch, fresh)
        return cast(Outcome, outcome)

    def forget(self, job: str, parts: Iterable[str]) -> None:
        for part in parts:
            self._kits[job].pop(part, None)
        if not self._kits[job]:
            del self._kits[job]


class MapSlot(Slot):
    """Runs maps, and each job's plan and commit."""


class ReduceSlot(Slot):
    """Runs reduces."""


def store_failure(error: BaseException) -> Failure | None:
    """What the user is told when the object store has no room, on its disk either."""
    if not isinstance(error, ray.exceptions.OutOfDiskError | ray.exceptions.ObjectStoreFullError):
        return None
    return Failure(
        Cause.DISK_FULL,
        "The object store is full, and so is the disk that it spills to. Free some space, or set "
        "RAY_TMPDIR to a folder on a larger disk before Ray starts.",
    )


def _describe(error: BaseException) -> Failure:
    from rayreduce import tasks

    return store_failure(error) or tasks.describe_failure(error)
