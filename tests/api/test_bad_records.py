"""What `max_bad_records` may excuse, and the values that built-in reducers refuse."""

import errno

import pyarrow as pa
import pytest
from helpers import write_lines, write_records

import rayreduce as rr


def imports():
    import not_installed  # noqa: F401


def wraps():
    try:
        imports()
    except ImportError as error:
        raise ValueError("no parser") from error


def groups():
    raise ExceptionGroup("tasks", [ValueError(), ModuleNotFoundError("not_installed")])


def fills_the_disk():
    raise OSError(errno.ENOSPC, "not_installed")


def misspells():
    return not_installed  # noqa: F821


@pytest.mark.parametrize("fault", [imports, wraps, groups, fills_the_disk, misspells])
@pytest.mark.parametrize("form", ["record", "threads", "batch"])
def test_a_fault_of_the_code_or_the_machine_is_no_bad_record(fault, form):
    def mapper(*_):
        fault()

    role = rr.batch(mapper) if form == "batch" else mapper
    job = rr.Job(role, max_bad_records=9, concurrency=1 + (form == "threads"), max_attempts=1)
    with pytest.raises(rr.JobFailed, match="not_installed"):
        job.apply([(0, "")])


def test_a_fallback_for_a_missing_package_can_meet_a_bad_record():
    def mapper(_, text):
        try:
            imports()
        except ImportError:
            yield int(text), 1

    assert rr.Job(mapper, max_bad_records=1).apply(enumerate("1x")) == [(1, 1)]


@pytest.mark.parametrize("limit", [1000, 1.0])
def test_a_job_whose_every_record_is_bad_fails(limit):
    job = rr.Job(lambda _, line: [(line.splt(), 1)], max_bad_records=limit)
    with pytest.raises(rr.JobFailed, match=r"(?s)All 11 records were bad.*splt"):
        job.apply(enumerate("x" * 11))
    assert job.apply(enumerate("x" * 10)) == []
    job = rr.Job(lambda _, line: [(int(line), 1)], max_bad_records=limit)
    assert job.apply(enumerate("x" * 50 + "1")) == [(1, 1)]


def prices(_, line):
    yield "lines", 1
    yield "price", int(line) if line.isdigit() else {"n/a": line, "-": None, "[]": []}[line]


async def async_prices(offset, line):
    return list(prices(offset, line))


@rr.batch
def batch_prices(rows):
    for line in rows["value"].to_pylist():
        for key, value in prices(0, line):
            yield pa.table({"key": [key], "value": [value]})


@pytest.mark.parametrize("mapper", [prices, async_prices, batch_prices])
@pytest.mark.parametrize("odd", ["n/a", "-", "[]"])
def test_a_value_that_sum_refuses_is_its_records_fault(tmp_path, mapper, odd):
    source = write_lines(tmp_path / "in", ["1", "2", odd, "4"])
    place = "4 records from .*in, offset 0" if mapper is batch_prices else "in, offset 4"
    with pytest.raises(rr.JobFailed, match=rf"(?s)rr.Sum\(\) cannot take the value.*{place}"):
        rr.Job(mapper, rr.Sum()).run(source, tmp_path / "out")
    result = rr.Job(mapper, rr.Sum(), max_bad_records=1).run(source, tmp_path / "out")
    assert dict(result.records()) == {"lines": "3", "price": "7"}
    assert "in, offset 4" in result.bad_records[0]


@pytest.mark.parametrize(
    ("reducer", "odd", "expected"), [(rr.Sum(), "n/a", 4), (rr.Mean(), "", 2), (rr.Max(), None, 3)]
)
def test_so_it_is_with_no_mapper(tmp_path, reducer, odd, expected):
    pairs = [("k", 1), ("k", odd), ("k", 3)]
    with pytest.raises(rr.JobFailed, match=r"(?s)cannot take.*part-00000.*the record \('k', "):
        job = rr.Job(None, reducer, input_format=rr.RecordInput())
        job.run(write_records(tmp_path / "in", pairs), tmp_path / "out")
    assert rr.Job(None, reducer, max_bad_records=1).apply(pairs) == [("k", expected)]
    assert rr.Job(None, rr.Count()).apply(pairs) == [("k", 3)]


def test_values_that_do_not_compare_are_shown():
    with pytest.raises(rr.JobFailed, match=r"comparing values such as \[1, 'n/a'\]"):
        rr.Job(None, rr.Max(), max_attempts=1).apply([("k", 1), ("k", "n/a")])
