"""Frees memory just before Ray's monitor would.

The monitor never asks who has grown. It takes what Ray can restart and then the rest, the newest
first, and from Ray 2.56 goes on until it has freed 5% of the node. No actor is exempt, so once it
acts it may take a tracker or a block store. Giving up slots sooner is the only defence.
"""

import asyncio
import math
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from concurrent.futures import Future
from contextlib import suppress

import psutil

from rayreduce.ray_internals import memory
from rayreduce.runtime.tasktracker.pool import SlotHandle
from rayreduce.runtime.tasktracker.slots import NodeSlots
from rayreduce.sizes import GiB, MiB

_LEAD, _LONGEST_LEAD = 0.02, 1 * GiB  # of the node's memory: how much sooner than Ray it acts
_PLAIN_SLOT = 256 * MiB  # one that has less has not grown, however small its node
_OWN_FAULT = 0.05  # of the node's memory; slots that hold more between them should be fewer
_FASTEST_GROWTH = 8 * GiB  # a second; it looks again before that could use up the room
_SHORTEST_WAIT, _LONGEST_WAIT = 0.02, 1.0
_FREEING_SECONDS = 5
_CALM_SECONDS = 20  # with no slot given up, after which a node within the lead is tried again


class Watchdog:
    """A thread, since the event loop may be busy for longer than a task takes to fill a node."""

    def __init__(self, slots: NodeSlots) -> None:
        self._slots = slots
        self._last_short = self._last_full = -math.inf
        self._is_full: bool | None = None  # until it has looked
        self._changed: Future[None] = Future()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def was_short(self) -> bool:
        """Whether memory has just been nearly used up. Ray does not always say why it killed."""
        return time.monotonic() < self._last_short + _FREEING_SECONDS

    async def wait_until(self, is_full: bool) -> None:
        """A node is full from when it has to give up slots until it has room again."""
        while True:
            changed = self._changed
            if self._is_full == is_full:
                return
            await asyncio.shield(asyncio.wrap_future(changed))

    def _note(self, is_full: bool) -> None:
        if is_full != self._is_full:
            self._is_full = is_full
            changed, self._changed = self._changed, Future()
            changed.set_result(None)

    def _watch(self) -> None:
        time.sleep(_LONGEST_WAIT / 2)  # no slot is up before that
        if (limit := memory.limit()) is None:
            self._note(is_full=False)
            return
        total = memory.total()
        lead = min(_LEAD * total, _LONGEST_LEAD)
        leeway = lead if memory.is_monitor_idle() else lead / 2
        while True:
            room = limit - lead - memory.used()
            if room < lead:
                self._last_short = time.monotonic()
            if room >= 0:
                self._note(is_full=False)
            else:
                with suppress(psutil.Error, RuntimeError):  # a process or a pool has just changed
                    self._free(-room, lead, leeway, total)
                room = lead
            time.sleep(min(max(room / _FASTEST_GROWTH, _SHORTEST_WAIT), _LONGEST_WAIT))

    def _free(self, excess: float, lead: float, leeway: float, total: int) -> None:
        """A slot that has grown goes at once, and the others when `leeway` is used up too."""
        if kill_largest(self._slots, max(lead, _PLAIN_SLOT)):
            return
        if excess > leeway:
            self._last_full = time.monotonic()
            self._note(is_full=True)
            give_up(self._slots, self._slots.idle(), excess, max(_OWN_FAULT * total, _PLAIN_SLOT))
        elif time.monotonic() > self._last_full + _CALM_SECONDS:
            self._note(is_full=False)


def kill_largest(slots: Iterable[SlotHandle], least: float) -> bool:
    """If none has `least` bytes, the fault is not one slot's, and it returns False."""
    families = _families(list(slots))
    sizes = {slot: sum(map(_private, family)) for slot, family in families.items()}
    if not sizes or sizes[slot := max(sizes, key=sizes.__getitem__)] <= least:
        return False
    slot.size_when_killed = sizes[slot]
    _kill([families[slot]])
    return True


def give_up(
    slots: Iterable[SlotHandle], idle: Collection[SlotHandle], excess: float, own_fault: float
) -> None:
    """Kill idle slots, and then the largest, to free `excess` bytes.

    Their attempts are to blame only if the busy slots hold over `own_fault` bytes between them.
    """
    families = _families([slot for slot in slots if not slot.is_cleaning_up])
    sizes = {slot: sum(map(_private, family)) for slot, family in families.items()}
    is_own_fault = sum(size for slot, size in sizes.items() if slot not in idle) > own_fault
    doomed = []
    for slot in sorted(sizes, key=lambda slot: (slot not in idle, -sizes[slot])):
        if excess <= 0:
            break
        excess -= sizes[slot]
        if is_own_fault:
            slot.size_when_killed = sizes[slot]
        else:
            slot.gave_way = True
        doomed.append(families[slot])
    _kill(doomed)


def _kill(families: list[list[psutil.Process]]) -> None:
    for family in families:
        for process in family:
            with suppress(psutil.Error):
                process.kill()
    deadline = time.monotonic() + _FREEING_SECONDS
    while any(_is_freeing(family[0]) for family in families) and time.monotonic() < deadline:
        time.sleep(_SHORTEST_WAIT)


def _families(slots: list[SlotHandle]) -> dict[SlotHandle, list[psutil.Process]]:
    """Each living slot's process and its descendants, from one pass over all processes."""
    families = {
        slot: [slot.process] for slot in slots if slot.process and slot.process.is_running()
    }
    children = defaultdict(list)
    for process in psutil.process_iter() if families else ():
        with suppress(psutil.Error):
            children[process.ppid()].append(process)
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
