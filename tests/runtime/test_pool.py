"""The slot pool, with make-believe processes."""

import asyncio

import pytest

from rayreduce.runtime.slot.actor import MapSlot, ReduceSlot
from rayreduce.runtime.tasktracker.pool import SlotHandle, SlotPool


class Starter:
    """A slot is up once its `actor`, a future, is done."""

    patience = 1000

    def __init__(self):
        self.started, self.stopped = [], []

    def start(self, role):
        self.started.append(SlotHandle(str(len(self.started)), role, asyncio.Future()))
        return self.started[-1]

    async def ready(self, slot):
        await slot.actor

    async def stop(self, slot):
        self.stopped.append(slot)


def with_pool(test):
    async def run():
        starter = Starter()
        await asyncio.wait_for(test(SlotPool(starter), starter), 30)

    return lambda: asyncio.run(run())


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


async def asking(pool, role=MapSlot):
    task = asyncio.create_task(pool.acquire(role))
    await settle()
    return task


async def warmed(pool, starter, *roles):
    for role in roles:
        pool.warm(role, pool.count(role) + 1)
        starter.started[-1].actor.set_result(None)
    await settle()
    return starter.started


@with_pool
async def test_an_idle_slot_of_the_role_comes_first_and_then_any(pool, starter):
    reduce, map = await warmed(pool, starter, ReduceSlot, MapSlot)
    assert [await pool.acquire(ReduceSlot) for _ in range(2)] == [reduce, map]
    assert len(starter.started) == 2


@with_pool
async def test_a_waiter_takes_whichever_slot_is_free_first(pool, starter):
    await warmed(pool, starter, MapSlot)
    busy = await pool.acquire(MapSlot)
    waiter = await asking(pool)
    pool.release(busy)
    assert await waiter is busy
    later = await asking(pool)
    assert len(starter.started) == 2  # the one that is starting will do
    starter.started[1].actor.set_result(None)
    assert await later is starter.started[1]


@with_pool
async def test_a_slot_that_fails_to_start_fails_one_waiter(pool, starter):
    first, second = await asking(pool), await asking(pool)
    starter.started[1].actor.set_exception(OSError("no"))
    starter.started[0].actor.set_result(None)
    with pytest.raises(OSError, match="no"):
        await first
    assert pool.slots == {await second}
    assert starter.stopped == starter.started[1:]


@with_pool
async def test_a_slot_that_hangs_while_starting_is_replaced(pool, starter):
    starter.patience = 0.01
    with pytest.raises(TimeoutError):
        await pool.acquire(MapSlot)
    starter.patience = 1000
    pool.warm(ReduceSlot, 5)  # which does nothing until a slot has started
    waiter = await asking(pool)
    hung, fresh = starter.started
    fresh.actor.set_result(None)
    assert await waiter is fresh
    assert starter.stopped == [hung]


@with_pool
async def test_a_waiter_that_is_cancelled_loses_no_slot(pool, starter):
    await warmed(pool, starter, MapSlot)
    slot = await pool.acquire(MapSlot)
    early, late = await asking(pool), await asking(pool)
    early.cancel()
    await settle()
    pool.release(slot)
    late.cancel()  # it has been given the slot, and has not woken yet
    await settle()
    assert await pool.acquire(MapSlot) is slot


@with_pool
async def test_only_idle_slots_retire(pool, starter):
    idle, busy = await warmed(pool, starter, MapSlot, MapSlot)
    assert await pool.acquire(MapSlot) is busy
    assert pool.idle == [idle]
    pool.retire(idle)
    await settle()
    assert (pool.slots, starter.stopped) == ({busy}, [idle])
