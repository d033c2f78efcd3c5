"""Lets a test hold tasks at a chosen point, in whatever process they run."""

import os
import time
from pathlib import Path
from typing import NamedTuple

import psutil

import rayreduce as rr


class Arrival(NamedTuple):
    task: int
    attempt: int
    pid: int


class Gate:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir()

    def wait(self):
        """Called by a task, which stays silent here until the gate opens."""
        task = rr.context()
        (self.folder / f"{task.partition}-{task.attempt}-{os.getpid()}").touch()
        while self.folder.exists() and not (self.folder / "open").exists():
            time.sleep(0.005)

    def open(self):
        (self.folder / "open").touch()

    def arrivals(self, count=1):
        """Wait until that many attempts have come."""
        deadline = time.monotonic() + 90
        while len(found := list(self.folder.glob("*-*"))) < count:
            assert time.monotonic() < deadline, f"only {found} came"
            time.sleep(0.005)
        return sorted(Arrival(*map(int, path.name.split("-"))) for path in found)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
