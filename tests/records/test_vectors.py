import math
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rayreduce.records.columns import byte_ranges, pickled_column, to_python
from rayreduce.records.vectors import float_lists


@pytest.mark.parametrize("length", [4, 17, 1000])
def test_lists_of_floats_are_unpickled_together(length):
    rows = [[row / 3 + place for place in range(length)] for row in range(80)]
    assert float_lists(*byte_ranges(pickled_column(rows)[5:].field(0))) == rows[5:]


ODD = [None, [0.5] * 5, (0.5,) * 4, [0.5, 0.5, 0.5, "sixsix"], [1 << 50, 0.5, 0.5, 0.5], "x" * 37]


@settings(max_examples=40)
@given(
    st.lists(st.floats(), min_size=4, max_size=4),
    st.sampled_from([*ODD, [math.nan, -0.0, math.inf, 5e-324]]),
    st.integers(0, 70),
)
def test_every_value_comes_back_bit_for_bit(vector, odd, place):
    rows = [vector] * 70
    rows.insert(place, odd)
    assert list(map(pickle.dumps, to_python(pickled_column(rows)))) == list(map(pickle.dumps, rows))
