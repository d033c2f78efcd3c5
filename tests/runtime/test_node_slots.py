"""What a node's slots hold in Ray, and which of them the watchdog kills."""

import asyncio
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest

from rayreduce.runtime.jobtracker.nodes import _Share
from rayreduce.runtime.messages import Share
from rayreduce.runtime.slot.actor import MapSlot
from rayreduce.runtime.tasktracker.pool import SlotHandle, SlotPool
from rayreduce.runtime.tasktracker.slots import NodeSlots, SlotKind
from rayreduce.runtime.tasktracker.watchdog import give_up, kill_largest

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


@pytest.mark.parametrize("is_own_fault", [False, True])
def test_the_watchdog_gives_up_idle_slots_and_then_the_largest(is_own_fault):
    with ExitStack() as stack:
        slots = []
        for size in (1e6, 1e6, 30e6):
            grow = f"held = b'x' * {size:.0f}; print(flush=True); input()"
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            child = stack.enter_context(subprocess.Popen([sys.executable, "-Sc", grow], **pipes))
            stack.callback(child.kill)
            child.stdout.readline()
            slots.append(SlotHandle("slot", MapSlot, child, process=psutil.Process(child.pid)))
        give_up(slots, [slots[1]], 20e6, 30e6 if is_own_fault else 1e9)
        assert [slot.actor.poll() for slot in slots] == [None, -9, -9]
        assert bool(slots[2].size_when_killed) == is_own_fault != slots[2].gave_way


def test_the_watchdog_counts_a_slots_children_and_spares_a_stranger_with_its_pid():
    grow = "held = b'x' * 50_000_000; print(flush=True); input()"
    command = ["sh", "-c", '"$0" -c "$1"; :', sys.executable, grow]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
        shell.stdout.readline()
        slot = SlotHandle("slot", MapSlot, None, process=psutil.Process(shell.pid))
        slot.process.is_running = lambda: False  # as psutil says once a pid has been used again
        kill_largest([slot], 40e6)
        assert shell.poll() is None
        del slot.process.is_running
        kill_largest([slot], 40e6)
        assert shell.wait() == -9 and slot.size_when_killed > 50e6
        assert shell.stdout.read() == b""  # so the child has gone too
