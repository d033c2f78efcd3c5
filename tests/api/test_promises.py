"""The engine against a plain model of MapReduce, on both runners."""

import random
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from helpers import contents, gather, total, words, write, write_lines, write_records
from hypothesis import given, settings
from hypothesis import strategies as st
from model import any_value, exactly, key_lists, mapreduce, rank

import rayreduce as rr


def identity(key, value):
    yield key, value


def run_on_pairs(pairs, runner, **options):
    with tempfile.TemporaryDirectory() as folder:
        sources = [
            write_records(Path(folder, "in", name), half)
            for name, half in (("a", pairs[: len(pairs) // 2]), ("b", pairs[len(pairs) // 2 :]))
        ]
        job = rr.Job(input_format=rr.RecordInput(), output_format=rr.RecordOutput(), **options)
        return list(job.run(sources, Path(folder, "out"), runner=runner).records())


sizes = {"split_size": st.sampled_from([700, None]), "task_memory": st.sampled_from([2000, None])}


@settings(max_examples=40)
@given(
    keys=key_lists(), reducers=st.integers(1, 3), mapper=st.sampled_from([identity, None]), **sizes
)
def test_equal_keys_are_one_group_with_values_in_input_order(runner, keys, **options):
    pairs = [(key, position) for position, key in enumerate(keys)]
    output = run_on_pairs(pairs, runner, reducer=gather, **options)
    output.sort(key=lambda pair: rank(pair[0]))
    assert exactly(output) == exactly(mapreduce(pairs, identity, gather))


@settings(max_examples=25)
@given(keys=key_lists(), reducers=st.integers(1, 4), **sizes)
def test_ranges_of_keys_make_one_sorted_whole(runner, keys, **options):
    pairs = [(key, position) for position, key in enumerate(keys)]
    output = run_on_pairs(pairs, runner, partitioner=rr.RangePartitioner(), **options)
    expected = mapreduce(pairs, identity, lambda key, values: [(key, v) for v in values])
    assert exactly(output) == exactly(expected)


@settings(max_examples=25)
@given(
    keys=key_lists(),
    folds=st.sampled_from([(total, total), (None, rr.Sum()), (rr.Sum(), total), (total, rr.Sum())]),
    **sizes,
)
def test_combining_changes_nothing(runner, keys, folds, **options):
    pairs = [(key, position) for position, key in enumerate(keys)]
    output = run_on_pairs(pairs, runner, combiner=folds[0], reducer=folds[1], **options)
    assert exactly(output) == exactly(mapreduce(pairs, identity, total))


@settings(max_examples=25)
@given(values=key_lists(), order=st.sampled_from([True, lambda value: rank(value)[0]]), **sizes)
def test_values_sort_stably(runner, values, order, **options):
    pairs = [(position % 2, value) for position, value in enumerate(values)]
    output = run_on_pairs(pairs, runner, reducer=gather, sort_values=order, **options)
    expected = mapreduce(pairs, identity, gather, rank if order is True else order)
    assert exactly(output) == exactly(expected)


@settings(max_examples=30)
@given(values=st.lists(any_value, min_size=1, max_size=12) | key_lists(), **sizes)
def test_values_arrive_type_for_type(runner, values, **options):
    pairs = [("key", value) for value in values]
    output = run_on_pairs(pairs, runner, mapper=identity, reducer=gather, **options)
    assert exactly(output) == exactly([("key", values)])


def test_values_arrive_as_they_were_when_yielded():
    def mapper(_, count):
        seen = []
        for n in range(count):
            seen.append(n)
            yield "list", seen
            yield "tuple", (n, ("inner", seen))
            yield "buffer", bytearray(seen)

    assert dict(rr.Job(mapper, gather).apply([(None, 2)])) == {
        "buffer": [bytearray([0]), bytearray([0, 1])],
        "list": [[0], [0, 1]],
        "tuple": [(0, ("inner", [0])), (1, ("inner", [0, 1]))],
    }


@settings(max_examples=25)
@given(
    lines=st.lists(st.text("aé😀 \t", max_size=6), min_size=1, max_size=6),
    ending=st.sampled_from(["\n", "\r\n"]),
    bom=st.sampled_from(["", "\ufeff"]),
    split_size=st.integers(1, 20),
)
def test_mappers_read_the_same_records_at_every_split_size(runner, lines, ending, bom, split_size):
    with tempfile.TemporaryDirectory() as folder:
        source = write(Path(folder, "in"), bom + ending.join([*lines, "end"]))
        job = rr.Job(identity, reducers=0, split_size=split_size, output_format=rr.RecordOutput())
        records = list(job.run(source, Path(folder, "out"), runner=runner).records())
        assert [line for _, line in records] == [*lines, "end"]
        data = source.read_bytes()
        assert all(data[offset:].startswith(line.encode()) for offset, line in records[1:])


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    generator, folder = random.Random(3), tmp_path_factory.mktemp("corpus")
    for name in "abc":
        lines = (
            " ".join(f"w{int(generator.paretovariate(0.15))}" for _ in range(10))
            for _ in range(15_000)
        )
        write_lines(folder / name, lines)
    return folder


def test_word_count_on_enough_text_for_every_path(corpus, tmp_path, runner):
    expected = Counter(word for path in corpus.iterdir() for word in path.read_text().split())
    job = rr.Job(words, total, combiner=total, reducers=3)
    result = job.run(corpus, tmp_path / "out", runner=runner)
    assert {word: int(count) for word, count in result.records()} == expected
    task = result.counters["task"]
    assert task["map_input_records"] == 45_000
    assert task["map_output_records"] == expected.total()
    saved = task["combine_input_records"] - task["combine_output_records"]
    assert task["reduce_input_records"] == expected.total() - saved < expected.total()
    assert task["reduce_input_groups"] == task["reduce_output_records"] == len(expected)


def test_the_bytes_do_not_depend_on_the_runner_or_on_retries(corpus, tmp_path):
    def fractions(offset, line):
        rr.counter("lines", "weight").add(0.1)
        if flaky and rr.context().attempt == 0 and offset % 1000 == 0:
            raise ConnectionError("try again")
        for word in line.split():
            yield word[:3], 1 / (offset + 3)

    outcomes = []
    for runner, flaky in [("inline", False), ("ray", False), ("ray", True), ("inline", True)]:
        job = rr.Job(fractions, rr.Sum(), split_size="400KiB", task_memory="2MiB", reducers=3)
        result = job.run(corpus, output := tmp_path / f"{runner}-{flaky}", runner=runner)
        assert (result.counters["job"]["failed_attempts"] > 0) == flaky
        outcomes.append((contents(output), result.counters["lines"], result.counters["task"]))
    assert outcomes[1:] == outcomes[:-1]
