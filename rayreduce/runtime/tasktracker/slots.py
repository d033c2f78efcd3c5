"""All of a node's slots: a pool for each driver, `runtime_env` and kind of need."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from rayreduce.runtime.clock import now
from rayreduce.runtime.messages import JobSetup, Share
from rayreduce.runtime.slot.actor import MapSlot
from rayreduce.runtime.tasktracker.pool import SlotHandle, SlotPool
from rayreduce.spec.resources import CPU, MEMORY

IDLE_SECONDS = 40  # until a slot exits, so that within a minute Ray sees its node as idle
_MOST_SPARES = 4
_IDLE_FOR_A_CORE = 3  # the most idle slots for each core that are kept for future jobs


class SlotKind(NamedTuple):
    """What attempts must have in common to share a slot."""

    owner: str = ""
    """The driver. Spare slots have none yet."""
    runtime_env: str = "{}"
    cores: int = 1
    """The size of its libraries' thread pools."""
    devices: tuple[tuple[str, float], ...] = ()
    """GPUs and custom resources. The slot holds them in Ray, which says which ones it gets."""

    @staticmethod
    def of(setup: JobSetup, resources: Mapping[str, float]) -> "SlotKind":
        devices = sorted(item for item in resources.items() if item[0] not in (CPU, MEMORY))
        cores = max(math.floor(resources.get(CPU, 1)), 1)
        runtime_env = json.dumps(setup.runtime_env, sort_keys=True)
        return SlotKind(setup.owner, runtime_env, cores, tuple(devices))

    @property
    def is_plain(self) -> bool:
        return self._replace(owner="") == _SPARE


_SPARE = SlotKind()


class NodeSlots:
    def __init__(self, new_pool: Callable[[SlotKind], SlotPool], cores: int, local: bool) -> None:
        self.pools: dict[SlotKind, SlotPool] = {}
        self.share: Share | None = None
        self._new_pool, self._cores, self._local = new_pool, cores, local

    def __iter__(self) -> Iterator[SlotHandle]:
        return (slot for pool in self.pools.values() for slot in pool.slots)

    def idle(self) -> set[SlotHandle]:
        return {slot for pool in self.pools.values() for slot in pool.idle}

    def pool(self, kind: SlotKind) -> SlotPool:
        if kind not in self.pools:
            spare = self.pools.pop(_SPARE, None) if kind.is_plain else None
            self.pools[kind] = spare or self._new_pool(kind)
        return self.pools[kind]

    def devices(self) -> dict[str, float]:
        """The GPUs and custom resources that the slots hold in Ray.

        A slot that is starting may still be waiting for its devices, so it counts only up to our
        share.
        """
        wanted, started = self._devices(starting=True), self._devices(starting=False)
        ours = self.share.resources if self.share else wanted
        return {name: max(started[name], min(wanted[name], ours.get(name, 0))) for name in wanted}

    def _devices(self, *, starting: bool) -> dict[str, float]:
        devices: dict[str, float] = defaultdict(float)
        for kind, pool in self.pools.items():
            for name, amount in kind.devices:
                devices[name] += amount * (len(pool.slots) - (0 if starting else pool.starting))
        return devices

    def start_spares(self) -> None:
        """Start slots for the next driver, so that it need not wait for them."""
        if not self._local:
            self.pool(_SPARE).warm(MapSlot, min(self._cores, _MOST_SPARES))

    def tidy(self, in_use: set[str]) -> None:
        """End the idle slots that should go. `in_use` are the drivers that have a job here."""
        idle = [(slot, kind) for kind, pool in self.pools.items() for slot in pool.idle]
        unused = sum(kind.owner not in in_use for _, kind in idle)
        for slot, kind in sorted(idle, key=lambda each: each[0].idle_since):
            is_surplus = kind.owner not in in_use and unused > _IDLE_FOR_A_CORE * self._cores
            lasts = self._local and kind.is_plain  # nothing else has a use for a local Ray's node
            is_stale = not lasts and slot.idle_since < now() - IDLE_SECONDS
            if is_surplus or is_stale or self._is_in_the_way(kind):
                self.pools[kind].retire(slot)
                if kind.owner not in in_use:
                    unused -= 1
        self.pools = {kind: pool for kind, pool in self.pools.items() if pool.slots}

    def _is_in_the_way(self, kind: SlotKind) -> bool:
        """Whether our slots want more of this kind's devices than our share, so others must
        wait."""
        if not (self.share and kind.devices):
            return False
        wanted, ours = self._devices(starting=True), self.share.resources
        return any(round(wanted[name], 4) > ours.get(name, 0) for name, _ in kind.devices)
