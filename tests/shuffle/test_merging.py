"""Whichever segments a node happens to merge, a reduce's sorter is given the same batches."""

import random
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rayreduce.context import TaskContext
from rayreduce.records.batch import Batch
from rayreduce.records.keys import key_column
from rayreduce.records.mixtures import value_column
from rayreduce.shuffle import index, merging
from rayreduce.shuffle.cutting import cut_segments
from rayreduce.shuffle.gathering import Gatherer
from rayreduce.shuffle.index import Index
from rayreduce.shuffle.ordering import Positioned, Reorderer
from rayreduce.shuffle.partitions import Span
from rayreduce.shuffle.segment import Segment, position_of, source_of
from rayreduce.sizes import KiB
from rayreduce.spec.partitioners import HashPartitioner

VALUES = [
    lambda rng: rng.randrange(1000),
    lambda rng: rng.choice([None, rng.randrange(1000)]),
    lambda rng: "v" * rng.randrange(100),
    lambda rng: rng.choice([1.5, "a", (1, "b"), None]),
]
HOT_KEY = 7
assign = HashPartitioner().assign


class InMemory(NamedTuple):
    found: list

    def segments(self):
        return self.found

    def fetch(self, segments, read):
        return (read(segment.data) for segment in segments)


class Recorder(list):
    def add(self, batch: Batch):
        if batch:
            self.append((batch.keys.type, batch.values.type, batch.nbytes, list(batch)))


def run_map(rng, task, attempt, totals):
    """Its segments, and its pairs."""
    segments, pairs = [], []
    for _ in range(rng.randint(1, 3)):
        value, total = rng.choice(VALUES), rng.choice(totals)
        count, hot = rng.choice([1, 30, 300]), rng.choice([0, 0.8])
        keys = [HOT_KEY if rng.random() < hot else rng.randrange(200) for _ in range(count)]
        values = [value(rng) for _ in keys]
        columns = [key_column(keys), value_column(values)]
        segments += cut_segments(
            columns,
            assign(columns[0], total),
            Span(0, total, total),
            memory=rng.choice([16, 1000]) * KiB,
            label=["route", task % 2],
            compress=rng.random() < 0.5,
        )
        pairs += zip(keys, values, strict=True)
    numbered = enumerate(segments)
    return [each._replace(position=position_of(task, attempt, n)) for n, each in numbered], pairs


def gathered(nodes, sources, partition, reducers, memory):
    context, batches, labels = TaskContext(partition=partition), Recorder(), []
    context.reducers = reducers
    listings = (node.listing(frozenset(s for s in sources if s in node)) for node in nodes)
    segments = [each for listing in listings for each in listing.of(partition, reducers)]
    Gatherer(context, assign, labels.append).fill(batches, InMemory(segments), memory)
    return batches, {label[1] for label in labels}


@settings(max_examples=40)
@given(st.integers(), st.sampled_from([5, 32, 64, 128]), st.sampled_from([4 * KiB, 900 * KiB]))
def test_merges_change_nothing_that_a_reduce_sees(seed, reducers, memory):
    rng = random.Random(seed)
    plain, nodes, winners, pairs = Index(), [Index(), Index()], [], {}
    tasks = list(range(rng.randint(2, 8)))
    rng.shuffle(tasks)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(index, "_READS_TO_SAVE", -1000)
        patch.setattr(merging, "_WINDOW", rng.choice([4, 16, 4000]) * KiB)
        for task in tasks:
            for attempt in range(tries := rng.choice([1, 1, 2])):
                segments, pairs[task] = run_map(rng, task, attempt, [64, 64, 128])
                node = rng.choice(nodes)
                node.add(source_of(task, attempt), segments)
                for merge in node.begin_merges(10 * KiB, is_last=rng.random() < 0.3):
                    node.end_merge(merge, list(merging.merge(InMemory(merge.inputs), True)))
                if attempt < tries - 1 and rng.random() < 0.5:
                    node.release([source_of(task, attempt)])
            winners.append(source_of(task, attempt))
            plain.add(winners[-1], segments)
    in_order = [pair for task in sorted(pairs) for pair in pairs[task]]
    partitions = assign(key_column([key for key, _ in in_order]), reducers)
    for partition in [
        *rng.sample(range(reducers), 2),
        int(assign(key_column([HOT_KEY]), reducers)[0]),
    ]:
        batches, labels = gathered(nodes, winners, partition, reducers, memory)
        assert (batches, labels) == gathered([plain], winners, partition, reducers, memory)
        assert labels == {0, 1}
        found = [pair for *_, some in batches for pair in some]
        expected = [in_order[at] for at in np.flatnonzero(partitions == partition)]
        assert sorted(found, key=lambda p: p[0]) == sorted(expected, key=lambda p: p[0])


def test_a_spill_that_a_merge_cut_in_two_keeps_its_order():
    def some(*pairs):
        positions, values = zip(*pairs, strict=True)
        return Positioned(
            Batch(key_column([0] * len(pairs)), value_column(values)), np.array(positions)
        )

    with Reorderer(900 * KiB) as reorderer:
        reorderer.add(some((5, "first half")), pinned=900 * KiB)
        reorderer.add(some((1, "earlier"), (5, "second half")), pinned=900 * KiB)
        (batch,) = reorderer.before(9)
    assert [value for _, value in batch] == ["earlier", "first half", "second half"]


def test_a_few_records_do_not_keep_their_neighbours_blocks_in_memory():
    class Watch(InMemory):
        def fetch(self, segments, read):
            for each in super().fetch(segments, read):
                peaks.append(pa.total_allocated_bytes() - before)
                yield each

    columns = [key_column(range(10)), value_column(["few"] + ["v" * 500_000] * 9)]
    span, peaks = Span(0, 32, 32), []
    (segment,) = cut_segments(columns, np.array([0] + [31] * 9), span, memory=2**30, compress=True)
    context, before = TaskContext(), pa.total_allocated_bytes()
    context.reducers = 32
    inputs = Watch([segment._replace(position=number) for number in range(40)])
    Gatherer(context, assign, None).fill(Recorder(), inputs, 64 * 1024 * KiB)
    assert max(peaks) < 20_000_000


def thin(task, size=100):
    return [Segment(Span(0, 1000, 1000), None, size, size, position_of(task, 0, 0), is_thin=True)]


def test_a_node_merges_when_enough_waits_and_only_where_that_saves_reads():
    node = Index()
    for task in range(13):
        node.add(source_of(task, 0), thin(task))
        assert len(list(node.begin_merges(1000, is_last=False))) == (task == 9)
    assert not list(node.begin_merges(1000, is_last=True))


def test_merged_segments_go_with_the_last_of_their_maps():
    node, sources = Index(), [source_of(task, 0) for task in range(10)]
    for task, source in enumerate(sources):
        node.add(source, thin(task))
    (merge,) = node.begin_merges(1000, is_last=True)
    node.release(sources[:1])  # in mid-merge
    node.end_merge(merge, thin(0, size=700))
    (merged,) = node.listing(frozenset(sources[1:])).of(0, 1000)
    assert merged.left_out == (sources[0],)
    node.release(sources[:-1])
    assert node.size == 700
    node.release(sources)
    assert node.size == 0
