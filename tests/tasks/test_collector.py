import pickle
from collections import namedtuple
from datetime import date
from decimal import Decimal
from itertools import islice, repeat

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
    "counted int": lambda text: (1 << 8 * len(text), 1),
    "field of a key": lambda text: ((1, text), 1),
    "int field of a key": lambda text: (("k", 1 << 8 * len(text)), 1),
    "wide key": lambda text: ((0.5,) * (len(text) // 8 + 1), 1),
    "tuple among words": lambda text: ((text,) if len(text) > 1 else text, 1),
    "named tuple key": lambda text: (Named(text), 1),
    "decimal key": lambda text: (Decimal("1" * len(text)), 1),
}
Named = namedtuple("Named", "text")
LARGEST = 20_000


def largest_batch(shape, sizes, batch_bytes):
    """The sum of the sizes of its records."""
    pairs = list(map({size: SHAPES[shape]("x" * size) for size in set(sizes)}.get, sizes))
    batches = list(Collector("mapper", batch_bytes).batches(iter(pairs)))
    assert [pair for batch in batches for pair in batch] == pairs
    left = iter(sizes)
    return max(sum(islice(left, len(batch))) for batch in batches)


@pytest.mark.parametrize("shape", SHAPES)
@settings(max_examples=3)
@given(
    st.lists(
        st.tuples(st.integers(20, 40), st.integers(10_000, LARGEST), st.integers(0, 3)),
        min_size=1,
        max_size=2,
    )
)
def test_a_batch_is_small_whatever_came_before_it(shape, stretches):
    sizes = []
    for count, size, gap in stretches:  # with gaps, so that a sample of the records would not do
        sizes += [1] * 400 + [size, *[1] * gap] * count
    assert largest_batch(shape, sizes, 64 << 10) < 1.1 * (64 << 10) + LARGEST


@pytest.mark.parametrize("shape", SHAPES)
def test_the_measure_shows_a_collector_that_has_no_limit(shape):
    assert largest_batch(shape, [1] * 400 + [10_000] * 20, 1 << 40) > 1.1 * (64 << 10) + LARGEST


def test_batches_do_not_depend_on_what_python_has_cached_of_a_text():
    text = "é".center(100, "è")
    keys = ["a", text] * 25_000

    def lengths():
        return [len(each) for each in Collector("mapper", 4 << 20).batches(zip(keys, repeat(1)))]

    size, before = text.__sizeof__(), lengths()
    pickle.dumps(text)  # which keeps its UTF-8
    assert text.__sizeof__() > size
    assert lengths() == before
