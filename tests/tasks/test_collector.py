from datetime import date

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rayreduce as rr
from rayreduce.tasks.collector import Collector


def collected(pairs):
    return [pair for batch in Collector("mapper", 1 << 20).batches(iter(pairs)) for pair in batch]


@pytest.mark.parametrize("constant", [1, 1 << 70])
@pytest.mark.parametrize("odd", [1.0, True, 2, None, "1", [1]])
@pytest.mark.parametrize("place", [0, 1, 10, 99])
def test_one_odd_value_in_a_tally_keeps_its_type_and_place(constant, odd, place):
    pairs = [(str(number), odd if number == place else constant) for number in range(100)]
    assert repr(collected(pairs)) == repr(pairs)


@pytest.mark.parametrize("value", [1, 2.5, "text"])
@pytest.mark.parametrize("wrong", ["ab", {"key": 1, "value": 2}, ("a", 1, 2), None])
def test_what_is_no_pair_is_refused_among_pairs(value, wrong):
    with pytest.raises(rr.RayReduceError, match=r"must yield \(key, value\) pairs"):
        collected([("a", value), wrong])


@pytest.mark.parametrize(
    "values",
    [
        [[1], {"a": 2}],
        [0.5, [1], None, 2.5, (1, [2]), (1, (2, 3)), (1, ([],))],
        [[1], 1 << 70, "a", b"b", 1.5, True, (1,), None, {2}],
    ],
)
def test_pickled_values_keep_their_places_among_the_others(values):
    pairs = list(enumerate(values * 20))
    assert repr(collected(pairs)) == repr(pairs)


SHAPES = {
    "counted key": lambda text: (text, 1),
    "key": lambda text: (text.encode(), 0.5),
    "tuple key": lambda text: ((date.min, (text,)), None),
    "int key": lambda text: (1 << 8 * len(text), "v"),
    "int": lambda text: ("k", 1 << 8 * len(text)),
    "int in a tuple": lambda text: ("k", (1 << 8 * len(text), 1)),
    "nested value": lambda text: ("k", (1, ("t", text))),
    "vector": lambda text: ("k", (0.5,) * (len(text) // 8)),
}


@pytest.mark.parametrize("shape", SHAPES)
@settings(max_examples=4)
@given(
    st.lists(st.tuples(st.integers(30, 150), st.integers(10_000, 30_000)), min_size=1, max_size=2)
)
def test_a_batch_is_small_whatever_came_before_it(shape, stretches):
    sizes = [each for count, size in stretches for each in [1] * 1500 + [size] * count]
    pairs = list(map({size: SHAPES[shape]("x" * size) for size in set(sizes)}.get, sizes))
    batches = list(Collector("mapper", 64 << 10).batches(iter(pairs)))
    assert [pair for batch in batches for pair in batch] == pairs
    assert max(batch.nbytes for batch in batches) < (64 << 10) + 6 * max(sizes)
