import random
import tracemalloc
from functools import partial, reduce

import pyarrow as pa
import pytest
from click.testing import CliRunner
from helpers import is_cleaned_up, total, write, write_lines, write_records

import rayreduce as rr
from rayreduce.cli import run


@rr.cogroup
def sides(key, *inputs):
    yield key, [list(each) for each in inputs]


@rr.cogroup
async def sides_later(key, *inputs):
    return [(key, [list(each) for each in inputs])]


class Sides:
    @rr.cogroup
    def __call__(self, key, *inputs):
        return [(key, [list(each) for each in inputs])]


def expected(inputs, order=list):
    keys = sorted({key for pairs in inputs for key, _ in pairs})
    return [(key, [order(v for k, v in pairs if k == key) for pairs in inputs]) for key in keys]


@pytest.mark.parametrize("reducer", [sides, sides_later, Sides(), partial(sides)])
def test_each_input_comes_apart_in_order_and_empty_where_it_lacks_the_key(reducer):
    inputs = [(1, "a"), (2, None), (1, "b")], [], [(3, {"x": 1}), (1, (0, 2.5)), (1, 7)]
    assert rr.Job(reducer=reducer).apply(*inputs) == expected(inputs)


@pytest.mark.parametrize("sort", [False, pytest.param(True, marks=pytest.mark.long)])
def test_groups_that_span_batches_and_spills(tmp_path, runner, sort):
    rng = random.Random(1)
    inputs = [
        [(rng.choice(keys), make(rng.random())) for _ in range(6000)]
        for keys, make in [([0, 1, 2, 9], repr), ([1, 3, *range(9, 40)], float), ([1, 2, 4], repr)]
    ]
    folders = [write_records(tmp_path / str(n), each, 500) for n, each in enumerate(inputs)]
    job = rr.Job(
        reducer=sides,
        input_format=rr.RecordInput(),
        output_format=rr.RecordOutput(),
        sort_values=sort,
        task_memory="256KiB",
        split_size="64KiB",
        reducers=2,
    )
    got = sorted(job.run(folders, tmp_path / "out", runner=runner).records())
    assert got == expected(inputs, sorted if sort else list)


def test_values_that_nest_too_deep_for_the_shuffle():
    deep = reduce(lambda inner, _: [inner], range(62), 1)
    nest = rr.batch(lambda rows: pa.table({"key": rows["key"], "value": [deep]}))
    inputs = [rr.Input(rr.Pairs([(1, 0)]), mapper=nest), rr.Pairs([(1, "flat")])]
    assert rr.Job(reducer=sides).preview(inputs) == [(1, [[deep], ["flat"]])]


def test_a_reducer_may_leave_values_unread():
    first = rr.cogroup(lambda key, left, right: [(key, (len(left), next(right, None)))])
    left, right = ([(n % keys, n) for n in range(9000)] for keys in (3, 2))
    got = rr.Job(reducer=first, task_memory="128KiB").apply(left, right)
    assert got == [(0, (3000, 0)), (1, (3000, 1)), (2, (3000, None))]


@pytest.mark.long
def test_the_last_input_streams(tmp_path):
    @rr.cogroup
    def measure(key, names, texts):
        tracemalloc.start()
        size = sum(map(len, texts))
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        yield size, peak

    one = write_lines(tmp_path / "one", ["k\tname"])
    many = write_lines(tmp_path / "many", ["k\t" + "x" * 10_000] * 6000)
    job = rr.Job(reducer=measure, input_format=rr.KeyValueInput(), task_memory="8MiB", reducers=1)
    ((size, peak),) = job.run([one, many], tmp_path / "out", runner="inline").records()
    assert int(size) == 60_000_000 and int(peak) < 8 << 20


def test_a_nested_list_is_one_input_and_a_combiner_keeps_to_its_own(tmp_path):
    a, b = write(tmp_path / "a", "x\nx\n"), write(tmp_path / "b", "x\ny\n")
    sums = rr.cogroup(lambda key, left, right: [(key, (sum(left), sum(right)))])
    job = rr.Job(lambda _, line: [(line, 1)], sums, combiner=total)
    both = rr.Pipeline(job, rr.Job(reducer=sides, output_format=rr.RecordOutput()))
    got = both.run([[a, b], a], tmp_path / "out", runner="inline").records()
    assert list(got) == [("x", [[(3, 2)]]), ("y", [[(1, 0)]])]


def test_each_argument_of_the_command_is_an_input(tmp_path):
    code = """import rayreduce as rr
join = rr.cogroup(lambda key, left, right: [(key, f"{left}{list(right)}")])
job = rr.Job(reducer=join, input_format=rr.KeyValueInput())
"""
    files = {"joining.py": code, "a": "k\t1\n", "b": "j\t2\nk\t3\n"}
    paths = [str(write(tmp_path / name, text)) for name, text in files.items()]
    assert CliRunner().invoke(run.command, [*paths, str(tmp_path / "out")]).exit_code == 0
    assert (tmp_path / "out/part-00000").read_text() == "j\t[]['2']\nk\t['1']['3']\n"


def test_mistakes_are_refused_before_the_job_starts(tmp_path):
    two = rr.Job(reducer=rr.cogroup(lambda key, left, right: None))
    a = write(tmp_path / "a", "x\n")
    for job, inputs, message in [
        (two, a, r"With 1 input, .*\(key, input1\).*'right'"),
        (two, [a, a, a], "With 3 inputs"),
        (two, [a, []], "is an empty list"),
        (two, [], "list of inputs is empty"),
        (rr.Pipeline(rr.Job(), two), [a, a], "With 1 input"),
    ]:
        with pytest.raises(rr.RayReduceError, match=message):
            job.run(inputs, tmp_path / "out")
    assert is_cleaned_up(tmp_path / "out")
    for role in ("mapper", "combiner"):
        with pytest.raises(rr.RayReduceError, match=f"not a {role}"):
            rr.Job(**{role: sides})
    with pytest.raises(rr.RayReduceError, match="not a batch reducer"):
        rr.Job(reducer=rr.batch(rr.cogroup(lambda rows: None)))


def test_an_input_that_is_an_empty_list_is_named_and_one_without_pairs_is_empty():
    job = rr.Job(reducer=rr.cogroup(lambda key, a, b: [(key, (a, list(b)))]))
    with pytest.raises(rr.RayReduceError, match="Input 2 of the cogroup"):
        job.run([rr.Pairs([(1, 2)]), []])
    assert list(job.run([rr.Pairs([(1, 2)]), rr.Pairs([])]).records()) == [(1, ([2], []))]


class Later:
    """Keeps each key's iterator, and reads them all at the end."""

    def setup(self):
        self.kept = []

    def __call__(self, key, *inputs):
        self.kept.append((key, inputs[-1]))

    def cleanup(self):
        return [(key, sum(values)) for key, values in self.kept]


@pytest.mark.parametrize("is_join", [False, True])
def test_values_that_are_read_too_late_are_never_cut_short(is_join):
    pairs = rr.Pairs([(n % 3, 1) for n in range(100_000)])
    job = rr.Job(reducer=rr.cogroup(Later()) if is_join else Later(), max_attempts=1)
    with pytest.raises(rr.JobFailed, match="after its call for that key had ended"):
        job.run([rr.Pairs([(0, 1)]), pairs], runner="inline")
