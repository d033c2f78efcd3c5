import asyncio
import dataclasses
import functools
from collections import Counter
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from helpers import contents, gather, total, words, write, write_lines

import rayreduce as rr

LINES = ["the cat sat", "on the mat", "the end"]
COUNTS = dict(sorted(Counter(" ".join(LINES).split()).items()))


@pytest.fixture
def text(tmp_path):
    return write_lines(tmp_path / "in" / "text", LINES).parent


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_word_count(text, out, runner):
    result = rr.Job(mapper=words, combiner=total, reducer=total).run(text, out, runner=runner)
    assert contents(out) == {
        "_SUCCESS": b"",
        "part-00000": b"cat\t1\nend\t1\nmat\t1\non\t1\nsat\t1\nthe\t3\n",
    }
    assert result.to_arrow().to_pylist()[-1] == {"key": "the", "value": "3"}
    assert (result.counters["job"]["maps"], result.counters["job"]["reduces"]) == (1, 1)
    assert result.counters["task"]["bad_records"] == 0


def test_submit_and_await(text, tmp_path, runner):
    job = rr.Job(words, rr.Sum())

    async def main():
        handles = [job.submit(text, tmp_path / name, runner=runner) for name in "ab"]
        blocking = job.run(text, tmp_path / "c", runner=runner)
        return [blocking, *await asyncio.gather(*handles)]

    assert [dict(result.records())["the"] for result in asyncio.run(main())] == ["3"] * 3


def test_folders_are_read_recursively_in_order_without_hidden_names(tmp_path, out):
    for name in ["b/2", "a", "b/1", "_log", ".hidden", "_temporary/x", "b/.git/y"]:
        write(tmp_path / "in" / name, name)
    last = write(tmp_path / "0", "listed last")
    result = rr.Job(lambda _, line: [("all", line)], gather, output_format=rr.RecordOutput()).run(
        [tmp_path / "in", last], out
    )
    assert list(result.records()) == [("all", ["a", "b/1", "b/2", "listed last"])]
    assert result.counters["job"]["maps"] == 1


def test_a_modest_input_gets_enough_tasks_for_a_workstation(tmp_path, out):
    source = write(tmp_path / "in", ("x" * 9999 + "\n") * 4000)
    counters = rr.Job(lambda *_: None).run(source, out, runner="inline").counters["job"]
    assert (counters["maps"], counters["reduces"]) == (16, 10)


def test_an_empty_input_gives_empty_parts(tmp_path, out, runner):
    write(tmp_path / "in", "")
    job = rr.Job(words, total, reducers=2, partitioner=rr.RangePartitioner())
    assert list(job.run(tmp_path / "in", out, runner=runner).records()) == []
    assert contents(out) == {"_SUCCESS": b"", "part-00000": b"", "part-00001": b""}


def test_a_map_only_job_keeps_the_order_and_writes_a_part_per_map(text, out, runner):
    job = rr.Job(lambda _, line: [(None, line.upper())], reducers=0, split_size=12)
    job.run(text, out, runner=runner)
    _, *parts = contents(out).values()
    assert len(parts) == 3
    assert b"".join(parts).decode().splitlines() == [line.upper() for line in LINES]


class Tally:
    def setup(self):
        assert not hasattr(self, "counts"), "not a fresh copy"
        self.counts = Counter()

    def __call__(self, _, line):
        self.counts.update(line.split())

    def cleanup(self):
        yield from self.counts.items()


class Commonest:
    def setup(self):
        self.best = (0, "")

    def __call__(self, word, counts):
        self.best = max(self.best, (sum(counts), word))

    def cleanup(self):
        yield self.best[::-1]


def test_objects_with_setup_and_cleanup(text, out, runner):
    result = rr.Job(Tally(), Commonest(), split_size=12).run(text, out, runner=runner)
    assert list(result.records()) == [("the", "3")]


def test_context_counters_and_files(tmp_path, out, runner):
    for name in "ab":
        write(tmp_path / "in" / name, "the cat\n")
    stop_words = write(tmp_path / "stop.txt", "the")
    write(tmp_path / "tables" / "deep" / "n", "7")

    def mapper(_, line):
        task = rr.context()
        task.set_status("reading")
        with open(task.files["stop.txt"]) as stop, open(task.files["tables"] + "/deep/n") as n:
            rr.counter("mine", "whole").add(np.int64(n.read()))
            rr.counter("mine", "halves").add(0.5)
            yield (
                task.input_file,
                (line.replace(stop.read(), "").strip(), task.partition, task.attempt),
            )

    job = rr.Job(mapper, files=[stop_words, tmp_path / "tables"], output_format=rr.RecordOutput())
    result = job.run(tmp_path / "in", out, runner=runner)
    assert list(result.records()) == [(str(tmp_path / "in" / n), ("cat", 0, 0)) for n in "ab"]
    assert result.counters["mine"] == {"whole": 14, "halves": 1.0}


def test_a_function_chooses_the_partition(text, out, runner):
    job = rr.Job(words, total, reducers=3, partitioner=lambda word, count: len(word) % count)
    job.run(text, out, runner=runner)
    assert [part.count(b"\n") for part in contents(out).values()] == [0, 5, 0, 1]


def test_tuples_that_share_their_first_field_share_a_reducer():
    def reducer(key, _):
        yield key[0], rr.context().partition

    job = rr.Job(reducer=reducer, reducers=4, partitioner=rr.HashPartitioner(fields=1))
    placed = set(job.apply(((n % 20, n), None) for n in range(200)))
    assert len(placed) == 20
    assert len({partition for _, partition in placed}) == 4


def test_ranges_are_balanced_even_on_sorted_input(tmp_path, out):
    source = write_lines(tmp_path / "in", (f"{n:08}" for n in range(200_000)))
    job = rr.Job(lambda _, line: [(line, None)], partitioner=rr.RangePartitioner(), reducers=8)
    sizes = job.run(source, out, runner="inline").stages[0].partition_records
    assert max(sizes) < 1.3 * min(sizes)


@rr.batch
def batch_words(lines):
    found = pc.split_pattern(lines["value"], " ").flatten()
    return pa.record_batch({"key": found, "value": np.ones(len(found), np.int32)})


@rr.batch
def batch_total(groups):
    table = pa.table(groups).group_by("key", use_threads=False).aggregate([("value", "sum")])
    yield table.rename_columns(["key", "value"]).sort_by("key")


@pytest.mark.parametrize("mapper", [words, batch_words])
@pytest.mark.parametrize("combiner", [None, total, batch_total, rr.Sum()])
@pytest.mark.parametrize("reducer", [total, batch_total, rr.Sum()])
def test_record_and_batch_functions_mix(mapper, combiner, reducer):
    job = rr.Job(mapper, reducer, combiner=combiner)
    assert job.apply(enumerate(LINES * 2)) == [(word, 2 * n) for word, n in COUNTS.items()]


def test_batch_functions_on_ray(text, out):
    result = rr.Job(batch_words, batch_total, reducers=2).run(text, out, runner="ray")
    assert {word: int(count) for word, count in result.records()} == COUNTS


def test_a_batch_reducer_sees_dicts_as_structs():
    @rr.batch
    def reducer(groups):
        return pa.record_batch({"key": groups["key"], "value": groups["value"].field("n")})

    assert rr.Job(reducer=reducer).apply([("b", {"n": 1}), ("a", {"n": 2})]) == [("a", 2), ("b", 1)]


def test_a_batch_function_may_reuse_its_buffer():
    @rr.batch
    def mapper(_):
        buffer = np.zeros(1, int)
        for buffer[0] in range(3):
            yield pa.record_batch({"key": buffer, "value": buffer})

    assert rr.Job(mapper).apply([(0, "")]) == [(0, 0), (1, 1), (2, 2)]


@pytest.mark.parametrize("reused", [[0], {0: 0}], ids=type)
def test_a_reader_may_reuse_its_record(reused, text, out):
    class Reusing(rr.FileInputFormat):
        def read(self, file, split):
            for reused[0] in range(3):
                yield "k", reused

    job = rr.Job(lambda key, record: [(key, record[0])], gather, input_format=Reusing())
    assert list(job.run(text, out).records()) == [("k", "[0, 1, 2]")]


def test_globs_and_uris_under_a_folder_with_an_awkward_name(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "my [old] files" / "a.txt", "one").parent)
    out = tmp_path / "my output"
    assert list(rr.Job(words).run("*.txt", out.as_uri()).records()) == [("one", "1")]
    assert (out / "_SUCCESS").exists()


def test_a_key_too_large_to_print():
    assert rr.Job(reducer=rr.Count()).apply([(10**5000, "")]) == [(10**5000, 1)]


def test_partials_and_returned_lists_are_functions_too():
    def scaled(factor, key, value):
        return [(key, value * factor)] if value else None

    assert rr.Job(functools.partial(scaled, 3)).apply([("a", 2), ("b", 0)]) == [("a", 6)]


@pytest.mark.parametrize("memory", [None, 3000])
@pytest.mark.parametrize(
    "values",
    [
        list(range(-300, 700)),
        [2**62] * 9,
        [10**30, 1, -5],
        [1, 2.5, True],
        [True, True, False],
        [0.25, -4.0, 8.5],
        [Decimal("0.1")] * 3,
    ],
    ids=lambda values: repr(values[-1]),
)
def test_built_in_reducers_agree_with_python(values, memory):
    expected = {
        rr.Sum(): sum(values),
        rr.Count(): len(values),
        rr.Min(): min(values),
        rr.Max(): max(values),
        rr.Mean(): sum(values) / len(values),
    }
    for reducer, answer in expected.items():
        job = rr.Job(lambda k, v: [(k, v)], reducer, task_memory=memory)
        assert repr(job.apply(("k", value) for value in values)) == repr([("k", answer)])
        assert list(reducer("k", iter(values))) == [("k", answer)]


@pytest.mark.parametrize("value", [np.True_, np.uint8(200), np.int32(2_000_000_000)])
def test_numpy_scalars_add_as_python_numbers(value):
    pairs = [("k", value)] * 6
    assert rr.Job(reducer=rr.Sum()).apply(pairs) == [("k", 6 * value.item())]
    assert rr.Job(reducer=rr.Mean()).apply(pairs) == [("k", value.item())]


def test_sum_adds_whatever_has_a_plus():
    pairs = [("k", Counter(word)) for word in ["ab", "b", "c", "a", "b"] * 3]
    assert rr.Job(reducer=rr.Sum()).apply(pairs) == [("k", Counter(a=6, b=9, c=3))]


@pytest.mark.parametrize("array", [np.array([200, 1], np.uint8), np.array([True, False])])
def test_sums_and_means_of_small_integer_arrays_do_not_wrap(array):
    for reducer, expected in (rr.Sum(), np.sum), (rr.Mean(), np.mean):
        [(_, result)] = rr.Job(reducer=reducer).apply([("k", array)] * 5)
        assert result.tolist() == expected([array] * 5, axis=0).tolist()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0, np.uint8([200]), np.uint8([200])], [400]),
        ([np.array(100, np.int8)] * 3, 300),
        ([np.uint32([1]), np.uint64([2**60])], [2**60 + 1]),
        ([np.uint8([200]), np.uint8([200]), np.float32([0.5])], [400.5]),
    ],
)
def test_arrays_of_several_types_add_up_in_one_that_holds_all(values, expected):
    [(_, result)] = rr.Sum()("k", values)
    assert np.asarray(result).tolist() == expected


def test_min_max_and_count_take_more_than_numbers():
    pairs = [("k", (2, "b")), ("k", (2, "a")), ("k", (1, "z"))]
    results = [rr.Job(reducer=r).apply(pairs)[0][1] for r in (rr.Min(), rr.Max(), rr.Count())]
    assert results == [(1, "z"), (2, "b"), 3]


def test_apply_forces_several_splits_and_combines():
    def wrong_as_a_combiner(key, values):
        yield key, sum(1 for _ in values)

    job = rr.Job(reducer=wrong_as_a_combiner, combiner=wrong_as_a_combiner)
    assert job.apply([("k", 1)] * 12) == [("k", 1 + 1 + 4)]  # once, twice, and not at all


def test_the_result_names_the_heaviest_keys_and_partitions(tmp_path, out):
    source = write_lines(tmp_path / "in", ["hot"] * 9000 + ["warm"] * 50 + list(range(500)))
    job = rr.Job(words, total, reducers=3, task_memory="200KiB")
    result = job.run(source, out, runner="inline")
    hot, warm, *_ = result.heavy_keys
    assert (hot.key, hot.records, warm.key, warm.records) == ("'hot'", 9000, "'warm'", 50)
    assert result.heavy_partitions[0].partition == hot.partition


def test_a_job_cannot_be_changed():
    with pytest.raises(dataclasses.FrozenInstanceError):
        rr.Job(words).reducers = 3


async def asynchronous(key, value):
    yield key, value


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mapper": "cat"}, r"mapper must be a function of \(key, value\)"),
        ({"mapper": lambda line: line}, r"function of \(key, value\), but: too many"),
        ({"mapper": Tally}, r"Pass an instance: Tally\(\)"),
        ({"combiner": asynchronous}, "combiner is async"),
        ({"partitioner": asynchronous}, "partitioner is async"),
        ({"concurrency": 0}, "concurrency must be"),
        ({"reducer": rr.batch(size=5)(lambda rows: rows)}, "cannot have a size"),
        ({"runtime_env": {"env_var": {}}}, "no key 'env_var'. Did you mean 'env_vars'"),
        ({"reducer": rr.Sum}, r"Pass an instance: Sum\(\)"),
        ({"combiner": rr.Mean(), "reducer": total}, "cannot be a combiner"),
        ({"reducer": total, "reducers": 0}, "map-only"),
        ({"combiner": rr.Sum(), "reducer": rr.Count()}, "would count the combiner's output"),
        ({"reducers": -1}, "reducers must be"),
        ({"reducers": 2.5}, "reducers must be"),
        ({"split_size": "lots"}, "split_size must be a positive size"),
        ({"task_memory": 0}, "task_memory must be a positive size"),
        ({"max_attempts": 0}, "max_attempts must be"),
        ({"task_timeout": -1}, "task_timeout must be"),
        ({"max_bad_records": 1.5}, "max_bad_records must be"),
        ({"input_format": "csv"}, "input_format must be a format"),
        ({"partitioner": rr.RangePartitioner}, "Pass an instance"),
        ({"files": ["a/x", "b/x"]}, "Two of the job's files are called x"),
        ({"files": {"../x": "y"}}, "plain file name"),
    ],
)
def test_mistakes_are_refused_when_the_job_is_built(options, message):
    with pytest.raises(rr.RayReduceError, match=message):
        rr.Job(**options)
