"""Frees memory just before Ray's monitor would.

The monitor does not choose by size. It kills restartable workers and then the rest, newest first,
and from Ray 2.56 goes on until it has freed 5% of the node. No actor is exempt, so it may kill a
tracker or a block store. Killing slots sooner is the only defence.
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
_PLAIN_SLOT = 256 * MiB  # a smaller slot is never blamed, however small its node
_OWN_FAULT = 0.05  # if busy slots hold more of the node's memory than this, they are blamed
_FASTEST_GROWTH = 8 * GiB  # bytes a second; it checks again before such growth could fill the node
_SHORTEST_WAIT, _LONGEST_WAIT = 0.02, 1.0
_FREEING_SECONDS = 5
_CALM_SECONDS = 20  # a nearly full node is used again after this long without a kill


class Watchdog:
    """Runs on a thread, since the event loop may be busy for longer than a node takes to fill."""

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
        """Wait for that state. A node is full from when slots are killed until it has room
        again."""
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
        """Kill an oversized slot at once. Kill other slots only if `excess` is over `leeway`."""
        if kill_largest(self._slots, max(lead, _PLAIN_SLOT)):
            return
        if excess > leeway:
            self._last_full = time.monotonic()
            self._note(is_full=True)
            give_up(self._slots, self._slots.idle(), excess, max(_OWN_FAULT * total, _PLAIN_SLOT))
        elif time.monotonic() > self._last_full + _CALM_SECONDS:
            self._note(is_full=False)


def kill_largest(slots: Iterable[SlotHandle], least: float) -> bool:
    """Kill the largest slot if it has over `least` bytes. Returns whether it did."""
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
    to_kill = []
    for slot in sorted(sizes, key=lambda slot: (slot not in idle, -sizes[slot])):
        if excess <= 0:
            break
        excess -= sizes[slot]
        if is_own_fault:
            slot.size_when_killed = sizes[slot]
        else:
            slot.gave_way = True
        to_kill.append(families[slot])
    _kill(to_kill)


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
    if not families:
        return {}
    children = defaultdict(list)
    for process in psutil.process_iter():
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
    """Whether a killed process still holds memory, which is freed when its last thread ends."""
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    return False
