import pickle
import subprocess
import sys

import numpy as np
import pytest

import rayreduce as rr
from rayreduce.records.arrays import bytes_column
from rayreduce.records.columns import python_slices, to_column, to_python


@pytest.mark.parametrize(
    "values", [[], [None], [b""], [b"a", None, b"", b"\0bc", None], [b"x" * 1000, b"y"]]
)
def test_a_column_of_bytes_tells_none_from_empty(values):
    column = bytes_column(values)
    column.validate(full=True)
    assert column.to_pylist() == values


@pytest.mark.parametrize("odd", ["", "é", "a\0b", "\ud800", "long" * 300, None, b"a"])
def test_one_odd_value_among_short_texts_comes_back_as_it_was(odd):
    values = ["a", odd, "bc"]
    assert to_python(to_column(values)) == values


@pytest.mark.parametrize("values", [[True, False], [True, None], [1, 2], [0.5, 2.0], ["a", "b"]])
def test_a_batch_may_be_made_of_an_array_of_objects(values):
    assert rr.Batch.of([0, 1], np.array(values, object)).values.to_pylist() == values


@pytest.mark.long
def test_plain_values_are_converted_hashed_and_sorted_without_importing_pandas():
    script = """if True:
        import sys
        from datetime import date
        from rayreduce.formats.schemas import to_arrow
        from rayreduce.records.columns import to_column, to_python
        from rayreduce.records.hashing import hash_keys
        from rayreduce.records.keys import key_column
        from rayreduce.records.sorting import sort
        scalars = [b"a", "a", "é" * 999, True, False, date.min, date.max, 7, 0.5, None]
        columns = [[each, *more] for each in scalars for more in ([each], [None, each])]
        for values in *columns, [{"a": 1}, None], [[1], None]:
            assert to_python(to_column(values)) == values == to_arrow("a", values).to_pylist()
        for keys in *columns, scalars, [1, "a", 1], [(1, 2), None]:
            assert to_python(column := key_column(keys)) == keys
            hash_keys(column), sort(column)
        assert "pandas" not in sys.modules
        import pandas  # it is installed, so Arrow would have imported it
    """
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("value", [7, {"a": [1]}, [0.5] * 4, (1, [2])])
@pytest.mark.parametrize("last", [[], [None]])
def test_slices_of_a_column_are_slices_of_its_values(value, last):
    values = [value] * 100 + last
    slices = python_slices(to_column(values), [2, 3, 3, len(values)])
    assert list(slices) == [values[2:3], [], values[3:]]


def test_a_slice_is_not_unpickled_before_its_turn(monkeypatch):
    column, loaded, loads = to_column([{"n": n} for n in range(10)]), [], pickle.loads
    monkeypatch.setattr(pickle, "loads", lambda data: loaded.append(data) or loads(data))
    assert next(python_slices(column, [0, 2, 10])) == [{"n": 0}, {"n": 1}]
    assert len(loaded) == 2
