"""Ways to look at map output and to spoil it, which travel into a TaskTracker by value."""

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


ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
