"""A thread that reports to the TaskTracker while the slot's main thread runs an attempt."""

import os
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import Any

import psutil
import ray

from rayreduce.context import TaskContext
from rayreduce.records.allocator import private_memory
from rayreduce.runtime.actors import ask
from rayreduce.runtime.slot.capture import Capture
from rayreduce.scheduler.events import AttemptProgressed
from rayreduce.scheduler.status import AttemptId

_FIRST_BEAT = 0.05  # seconds until the first beat, so a short attempt sends none
GRACE = 0.5  # for a killed attempt to stop by itself, which keeps its slot warm


class ProgressReporter:
    """Turns one attempt's activity into `AttemptProgressed` events."""

    def __init__(self, attempt: AttemptId, ctx: TaskContext) -> None:
        self.attempt, self.ctx = attempt, ctx
        self.over = threading.Event()
        self._peak_memory = 0
        self._activity: object = None
        self._waiting = False

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Time in this context is spent waiting for Ray, and does not count toward
        `task_timeout`."""
        self._waiting = True
        try:
            yield
        finally:
            self._waiting = False
            self._activity = None

    def peak_memory(self) -> int:
        self._peak_memory = max(self._peak_memory, private_memory())
        return self._peak_memory

    def event(self) -> AttemptProgressed | None:
        before, self._activity = self._activity, self.ctx.activity()
        peak_memory = self.peak_memory()
        if self._activity == before and not self._waiting:
            return None
        fraction, records = self.ctx.meter.read()
        return AttemptProgressed(self.attempt, fraction, self.ctx.status, peak_memory, records)


class Heartbeat:
    """Sends the beats. The TaskTracker answers when the next is due, or the attempt must stop."""

    def __init__(self, tasktracker: Any, capture: Capture) -> None:
        self._tasktracker, self._capture = tasktracker, capture
        self._attempts: SimpleQueue[ProgressReporter] = SimpleQueue()
        self._lock = threading.Lock()
        threading.Thread(target=self._run, name="heartbeat", daemon=True).start()

    def begin(self, progress: ProgressReporter) -> None:
        self._capture.begin_attempt()
        self._attempts.put(progress)

    def end(self, progress: ProgressReporter) -> str:
        """Return what the attempt printed after its last beat."""
        with self._lock:
            progress.over.set()
            progress.ctx = TaskContext()  # the thread may hold `progress` for a while yet
            return self._capture.read()

    def _run(self) -> None:
        try:
            while True:
                self._follow(self._attempts.get())
        finally:  # the TaskTracker is gone, so this slot is of no use
            die()

    def _follow(self, progress: ProgressReporter) -> None:
        if not progress.over.is_set():
            time.sleep(_FIRST_BEAT)  # waking for each short attempt would cost it a millisecond
        stop = False
        while not stop:
            with self._lock:
                if progress.over.is_set():
                    return
                beat = (progress.attempt, progress.event(), self._capture.read())
                reply = ask(self._tasktracker, "heartbeat", *beat)
            stop = ray.get(reply)
        progress.ctx.cancel()
        progress.over.wait(GRACE)
        with self._lock:
            if not progress.over.is_set():
                die()


def kill_children(spared: Collection[psutil.Process] = ()) -> None:
    for child in set(psutil.Process().children(recursive=True)).difference(spared):
        with suppress(psutil.Error):
            child.kill()


def die() -> None:
    kill_children()
    os._exit(1)
