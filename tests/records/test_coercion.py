from datetime import UTC, datetime, timedelta
from decimal import Decimal
from uuid import UUID

import numpy as np
import pytest

import rayreduce as rr

NOON = datetime(2020, 1, 1, 12)
SHAPES = {
    "fields": lambda values: [(None, {"a": value}) for value in values],
    "list": lambda values: [("k", [None, *values])],
    "array": lambda values: [("k", np.array(values, object))],
    "deep": lambda values: [("k", {"a": [None, {"b": value}]}) for value in values],
}


def table_of(pairs):
    return rr.Job(reducers=0).run(rr.Pairs(pairs), runner="inline").to_arrow()


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    "values",
    [
        [NOON.date(), NOON],
        [NOON, NOON.replace(tzinfo=UTC)],
        [1.5, True],
        ["a", b"b"],
        [1, UUID(int=5)],
        [NOON.date(), UUID(int=5)],
        [timedelta(1), UUID(int=5)],
    ],
)
def test_values_that_a_table_would_change_are_refused_at_any_depth(shape, values):
    with pytest.raises(rr.RayReduceError, match=r"they (mix|hold both)"):
        table_of(SHAPES[shape](values))


def test_so_are_bools_in_one_list_and_an_array_of_floats():
    with pytest.raises(rr.RayReduceError, match="bools and numbers"):
        table_of(SHAPES["fields"]([np.array([1.5]), [True]]))


@pytest.mark.parametrize("shape", SHAPES)
def test_so_is_a_time_of_day_that_would_lose_its_zone(shape):
    with pytest.raises(rr.RayReduceError, match="a time of day with a zone"):
        table_of(SHAPES[shape]([NOON.time().replace(tzinfo=UTC)]))


def test_so_are_datetimes_with_and_without_a_zone():
    with pytest.raises(rr.RayReduceError, match="aware datetimes and naive datetimes"):
        table_of([(1, NOON), (2, NOON.replace(tzinfo=UTC))])


@pytest.mark.parametrize(
    "values", [[1, 1.5, np.float32(2), None], [1, Decimal("1.5")], [b"a", bytearray(b"b")]]
)
def test_values_of_one_kind_share_a_column(values):
    assert table_of(SHAPES["fields"](values))["a"].to_pylist() == values


@pytest.mark.long
def test_a_batch_function_cannot_return_a_dataframe_that_would_lose_times():
    import pandas

    def job(*values):
        frame = pandas.DataFrame({"a": pandas.Series(values, dtype=object)})
        return rr.Job(rr.batch(lambda _: frame), reducers=0)

    for null in np.nan, pandas.NaT, pandas.NA, Decimal("NaN"):
        assert job(NOON.date(), null).apply([(0, 0)])[1] == (None, {"a": None})
    with pytest.raises(rr.JobFailed, match="holds both dates and naive datetimes"):
        job(NOON.date(), NOON).apply([(0, 0)])
    with pytest.raises(rr.JobFailed, match="holds both durations and numbers"):
        job(timedelta(1), 1).apply([(0, 0)])
    with pytest.raises(rr.JobFailed, match="holds both numbers and times"):
        job(NOON.time(), 1).apply([(0, 0)])


@pytest.mark.long
@pytest.mark.parametrize("value", [NOON.date(), NOON])
def test_outside_a_dataframe_nat_does_not_become_the_year_one(value):
    import pandas

    with pytest.raises(rr.RayReduceError, match="cannot be one Arrow column"):
        table_of(SHAPES["fields"]([value, pandas.NaT]))


def test_a_masked_array_is_refused_and_not_unmasked():
    with pytest.raises(rr.RayReduceError, match="a masked array"):
        table_of([("k", np.ma.array([1.0, 2.0], mask=[False, True]))])
