"""What a node's slots hold in Ray, and which of them the watchdog kills."""

import asyncio

from rayreduce.runtime.jobtracker.nodes import _Share
from rayreduce.runtime.messages import Share
from rayreduce.runtime.slot.actor import MapSlot
from rayreduce.runtime.tasktracker.pool import SlotPool
from rayreduce.runtime.tasktracker.slots import NodeSlots, SlotKind

from .test_pool import Starter, asking, settle, warmed


def test_an_idle_slot_gives_its_gpu_to_one_that_waits_while_others_hold_the_rest():
    async def run():
        starter, share = Starter(), _Share("node", {"GPU": 2})
        slots = NodeSlots(lambda _: SlotPool(starter), 4, local=False)
        first, second = (SlotKind(owner, devices=(("GPU", 1),)) for owner in "ab")

        def survey():
            slots.share = Share(share.follow({}, slots.devices(), {"GPU": 0}, []))

        await warmed(slots.pool(first), starter, MapSlot)
        survey()
        await asking(slots.pool(second))
        survey()
        assert slots.share == Share({"GPU": 1})
        slots.tidy({"b"})
        await settle()
        assert starter.stopped == starter.started[:1]

    asyncio.run(run())
