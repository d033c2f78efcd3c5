"""Kills the slot that has grown most, just before Ray's memory monitor would kill the newest."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress

import psutil

from rayreduce.ray_internals import memory
from rayreduce.runtime.tasktracker.pool import SlotHandle
from rayreduce.sizes import GiB

_LEAD, _LONGEST_LEAD = 0.02, 1 * GiB  # of the node's memory: how much sooner than Ray it acts
_FASTEST_GROWTH = 8 * GiB  # a second; it looks again before that could use up the room
_SHORTEST_WAIT, _LONGEST_WAIT = 0.02, 1.0
_FREEING_SECONDS = 5


class Watchdog:
    """A thread, since the event loop may be busy for longer than a task takes to fill a node."""

    def __init__(self, slots: Callable[[], Iterable[SlotHandle]]) -> None:
        self._slots = slots
        self._last_short = -math.inf
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def was_short(self) -> bool:
        """Whether memory has just been nearly used up. Ray does not always say why it killed."""
        return time.monotonic() < self._last_short + _FREEING_SECONDS

    def _watch(self) -> None:
        time.sleep(_LONGEST_WAIT / 2)  # no slot is up before that
        if (limit := memory.limit()) is None:
            return
        lead = min(_LEAD * memory.total(), _LONGEST_LEAD)
        while True:
            room = limit - lead - memory.used()
            if room < lead:
                self._last_short = time.monotonic()
            if room < 0:
                with suppress(psutil.Error, RuntimeError):  # a process or a pool has just changed
                    kill_largest(self._slots(), lead)
                room = lead
            time.sleep(min(max(room / _FASTEST_GROWTH, _SHORTEST_WAIT), _LONGEST_WAIT))


def kill_largest(slots: Iterable[SlotHandle], least: float) -> None:
    """If none has `least` bytes, the fault is not a slot's, and Ray will deal with it."""
    families = _families(list(slots))
    sizes = {slot: sum(map(_private, family)) for slot, family in families.items()}
    if sizes and sizes[slot := max(sizes, key=sizes.__getitem__)] > least:
        slot.size_when_killed = sizes[slot]
        for process in families[slot]:
            with suppress(psutil.Error):
                process.kill()
        deadline = time.monotonic() + _FREEING_SECONDS
        while _is_freeing(families[slot][0]) and time.monotonic() < deadline:
            time.sleep(_SHORTEST_WAIT)


def _families(slots: list[SlotHandle]) -> dict[SlotHandle, list[psutil.Process]]:
    """Each living slot's process and its descendants, from one pass over all processes."""
    children = defaultdict(list)
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            children[process.ppid()].append(process)
    families = {
        slot: [slot.process] for slot in slots if slot.process and slot.process.is_running()
    }
    for family in families.values():
        for member in family:  # which grows as it is read
            family.extend(children.pop(member.pid, ()))
    return families


def _private(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        info = process.memory_info()
        return int(info.rss - getattr(info, "shared", 0))
    return 0


def _is_freeing(process: psutil.Process) -> bool:
    """Its threads end one by one, and the last gives the memory back."""
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    return False
