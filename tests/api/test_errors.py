"""Bad input and faulty code: a clear message, and no output left."""

import sys
import threading

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from helpers import is_cleaned_up, total, words, write, write_lines

import rayreduce as rr


@pytest.fixture
def failure(tmp_path, runner):
    def run(job, content="good one\nbad two\n"):
        with pytest.raises(rr.RayReduceError) as raised:
            job.run(write(tmp_path / "in.txt", content), tmp_path / "out", runner=runner)
        assert is_cleaned_up(tmp_path / "out")
        return str(raised.value)

    return run


def test_an_input_that_matches_nothing(tmp_path, runner):
    with pytest.raises(rr.RayReduceError, match=r"\*.txt matches nothing"):
        rr.Job(words).run(tmp_path / "*.txt", tmp_path / "out", runner=runner)
    assert is_cleaned_up(tmp_path / "out")


def test_a_database_url_without_its_format_keeps_its_password(tmp_path):
    with pytest.raises(rr.RayReduceError, match="SqlInput") as raised:
        rr.Job().run("postgresql://ada:sekret@127.0.0.1:1/db", tmp_path / "out")
    assert "sekret" not in str(raised.value)


def test_a_folder_with_nothing_to_read(tmp_path):
    with pytest.raises(rr.RayReduceError, match="matches nothing: it holds no files"):
        rr.Job(words).run(write(tmp_path / "in" / "_data", "a").parent, tmp_path / "out")


def test_an_unsupported_key_can_be_a_bad_record():
    job = rr.Job(lambda _, user: [(user, 1)], max_bad_records=1)
    assert job.apply(enumerate(["ada", ["not", "a", "key"]])) == [("ada", 1)]


def test_undecodable_bytes(failure):
    message = failure(rr.Job(words), b"fine\ncaf\xe9\n")
    assert "in.txt, offset 5" in message
    assert "encoding=" in message


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"mapper": lambda _, line: [(line.split(), 1)]}, "['good', 'one'] cannot be a key"),
        ({"mapper": lambda _, line: [(line, threading.Lock())]}, "will not pickle"),
        (
            {"mapper": lambda _, line: iter(["ab"])},
            "must yield (key, value) pairs, but it gave 'ab'",
        ),
        ({"mapper": lambda _, line: [(1, 2), (1, 2, 3)]}, "must yield (key, value) pairs"),
        ({"mapper": lambda _, line: ("ab", "cd")}, "returned ('ab', 'cd')"),
        ({"mapper": lambda _, line: [(line, "a\nb")]}, "newline"),
        (
            {"mapper": rr.batch(lambda _: pa.table({"key": [1], "n": [1]})), "reducer": total},
            "columns key and value",
        ),
        ({"combiner": rr.batch(lambda _: pa.table({"word": [1]}))}, "columns key and value"),
        ({"partitioner": lambda key, count: count, "reducers": 2}, "returned 2 for the key 0"),
        ({"partitioner": lambda key, count: -1}, "out of range"),
        ({"partitioner": lambda key, count: 0.5}, "out of range"),
        ({"combiner": lambda key, _: [(key + 1, 1)]}, "combiner changed the key 0 to 1"),
        (
            {"combiner": rr.batch(lambda _: pa.table({"key": [5], "value": [1]}))},
            "changed a key to 5",
        ),
        ({"mapper": lambda *_: [((1, 2), 3)], "reducer": lambda k, _: (k, (4, 5))}, "must yield"),
        ({"reducer": rr.Sum()}, "convert it to a number"),
        ({"mapper": lambda *_: [(1, {})], "sort_values": True}, "Give sort_values a function"),
    ],
)
def test_a_mistake_that_no_retry_can_mend(failure, options, expected):
    message = failure(rr.Job(**options))
    assert expected in message
    assert "Traceback" not in message


def test_a_batch_cannot_smuggle_in_a_pickle():
    @rr.batch
    def mapper(_):
        value = pa.StructArray.from_arrays(
            [pa.array([b"."], pa.large_binary())], ["pickled object"]
        )
        return pa.record_batch({"key": [1], "value": value})

    with pytest.raises(rr.JobFailed, match="Rename them"):
        rr.Job(mapper).apply([(0, "")])


def test_a_function_that_will_not_pickle(failure):
    lock = threading.Lock()
    assert "will not pickle" in failure(rr.Job(lambda *_: lock.locked()))


def stop():
    next(iter(()))


@pytest.mark.parametrize(
    ("fault", "name"),
    [(lambda: 1 / 0, "ZeroDivisionError"), (stop, "StopIteration"), (sys.exit, "SystemExit")],
)
@pytest.mark.parametrize("generator", [True, False])
def test_an_exception_names_the_users_line_and_the_record(failure, fault, name, generator):
    def returning(_, line):
        if "bad" in line:
            fault()  # the user's own line
        return [(line, 1)]

    def yielding(offset, line):
        yield from returning(offset, line)

    message = failure(rr.Job(yielding if generator else returning))
    for expected in (name, "fault()  # the user's own line", "in.txt, offset 9", "'bad two'"):
        assert expected in message
    frames = [line for line in message.splitlines() if line.lstrip().startswith("File ")]
    assert all("test_errors.py" in frame for frame in frames)


@pytest.mark.parametrize("role", ["reducer", "combiner"])
@pytest.mark.parametrize("word", ["good", "two"])
def test_an_exception_in_a_reducer_names_the_key(failure, role, word):
    def reducer(key, values):
        next(values)
        if key == word:
            next(values)

    message = failure(rr.Job(words, **{role: reducer}))
    assert "StopIteration" in message
    assert f"The {role} was on the key '{word}'" in message


def numbers(_, line):
    yield "lines", 1
    yield "sum", int(line)


@rr.batch
def batch_numbers(lines):
    rr.counter("mine", "lines").add(len(lines))
    yield pa.table({"key": ["lines"], "value": [len(lines)]})
    yield pa.table({"key": ["sum"], "value": [pc.sum(lines["value"].cast(pa.int64())).as_py()]})


@pytest.mark.parametrize("mapper", [numbers, batch_numbers])
@pytest.mark.parametrize("limit", [3, 0.5])
def test_bad_records_are_skipped_with_their_partial_output(tmp_path, runner, mapper, limit):
    source = write(tmp_path / "in", b"1\nx\n20\n\xff\n300\ny\n4000\n")
    job = rr.Job(mapper, total, max_bad_records=limit, split_size=12)
    result = job.run(source, tmp_path / "out", runner=runner)
    assert dict(result.records()) == {"lines": "4", "sum": "4321"}
    assert result.counters["task"]["bad_records"] == 3
    assert result.counters.get("mine", {"lines": 4}) == {"lines": 4}
    places = sorted(sample.partition(":")[0] for sample in result.bad_records)
    assert places == sorted(f"{source}, offset {offset}" for offset in (2, 7, 13))


@pytest.mark.parametrize("limit", [2, 0.4])
@pytest.mark.parametrize("split_size", [4, None])
def test_too_many_bad_records_fail_the_job(failure, limit, split_size):
    job = rr.Job(numbers, total, max_bad_records=limit, split_size=split_size)
    message = failure(job, "1\nx\n2\ny\n3\nz\n")
    assert "max_bad_records" in message
    assert "in.txt, offset" in message


def test_a_task_that_fails_once_is_tried_again(tmp_path, runner):
    def reducer(key, values):
        rr.counter("mine", "keys").add(1)
        yield key, sum(values)
        if key == "b" and rr.context().attempt == 0:
            raise TimeoutError

    source = write_lines(tmp_path / "in", "abc")
    result = rr.Job(words, reducer).run(source, tmp_path / "out", runner=runner)
    assert [key for key, _ in result.records()] == ["a", "b", "c"]
    assert result.counters["mine"]["keys"] == 3
    assert result.counters["job"]["failed_attempts"] == 1


def test_counters_exist_only_inside_a_task():
    with pytest.raises(rr.RayReduceError, match="only inside a task"):
        rr.counter("a", "b")
