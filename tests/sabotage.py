"""Ways to look at map output and to spoil it, which travel into a TaskTracker by value."""

import os
import sys

import ray


def indexes(tasktracker):
    return [each.index for job in tasktracker._jobs.values() for each in job.outputs.values()]


def segments_of(tasktracker):
    """All that it holds."""
    lists = [some for index in indexes(tasktracker) for some in index._own.values()]
    lists += (merge.outputs for index in indexes(tasktracker) for merge in index._merges.values())
    return [segment for some in lists for segment in some]


def replace_data(tasktracker, new_data, task=None):
    """Give one map's unmerged segments, or else any one merged segment, other objects."""
    for job in tasktracker._jobs.values():
        for output in job.outputs.values():
            index = output.index
            lists = [index._own[s] for s, (name, _) in output.maps.items() if name.task == task]
            lists += [merge.outputs for merge in index._merges.values() if task is None][:1]
            for segments in lists:
                segments[:] = [each._replace(data=new_data(each.data)) for each in segments]
            index._listings.clear()


def with_a_bit_flipped(reference):
    import pyarrow as pa

    data = reference.future().result()
    blocks = [bytearray(block) for block in data.blocks]
    for block in blocks:
        block[len(block) // 2] ^= 1
    return ray.put(data._replace(blocks=list(map(pa.py_buffer, blocks))))


def damage_any(tasktracker):
    tasks = [
        name.task
        for job in tasktracker._jobs.values()
        for each in job.outputs.values()
        for name, _ in each.maps.values()
    ]
    for task in (None, *tasks[:1]):
        replace_data(tasktracker, with_a_bit_flipped, task)


def merge_eagerly(tasktracker, node, fault):
    """From now on it merges whatever it can. On `node`, `fault` is a signal and its victim."""
    from rayreduce.runtime.tasktracker import dispatch
    from rayreduce.shuffle import index

    index._READS_TO_SAVE, index._MOST_AT_ONCE, dispatch._MERGE_SECONDS = -100, 2, 4

    own_pid = os.getpid()

    def arm(_):
        from rayreduce.shuffle import merging

        def merge(*args, real=merging.merge):
            merging.merge = real
            for segment in real(*args):
                yield segment
                os.kill(own_pid if fault[1] == "tasktracker" else os.getpid(), fault[0])

        merging.merge = merge

    async def merge_once(pool, *args, real=dispatch.merge):
        dispatch.merge = real
        slot = await pool.acquire(dispatch.ReduceSlot)
        await slot.actor.__ray_call__.remote(arm)
        pool.release(slot)
        return await real(pool, *args)

    if fault and tasktracker._config.node == node:
        dispatch.merge = merge_once


ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
