import random

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from model import exactly, key_lists, rank

from rayreduce.records import key_table
from rayreduce.records.columns import to_python
from rayreduce.records.keys import key_column
from rayreduce.records.numbering import number_keys


def check(keys):
    column = key_column(keys)
    assert exactly(to_python(column)) == exactly(keys)
    numbers, examples = number_keys(column)
    firsts = {}
    expected = [firsts.setdefault(rank(key), key) for key in keys]
    assert len(examples) == len(firsts)
    assert exactly([keys[row] for row in examples[numbers]]) == exactly(expected)


@settings(max_examples=300)
@given(key_lists())
def test_equal_keys_share_a_number_and_go_by_the_first(keys):
    check(keys)


@pytest.mark.parametrize("alphabet", ["ab", "a\0", "aé😀"])
def test_short_keys_that_collide_or_are_too_long_for_the_table(alphabet):
    generator = random.Random(5)
    longest = 16 // max(len(letter.encode()) for letter in alphabet) + 1
    check(
        [
            "".join(generator.choices(alphabet, k=generator.randrange(longest)))
            for _ in range(50_000)
        ]
    )


@pytest.mark.parametrize("count", [50, 100_000, 10**9])
@pytest.mark.parametrize("shape", ["{}", "customer-{}", "{0:032x}-{0}", "{:>130}"])
def test_few_or_many_distinct_keys_of_any_length(shape, count):
    generator = random.Random(6)
    check([shape.format(generator.randrange(count)) for _ in range(40_000)])


@settings(max_examples=200)
@given(
    st.binary(min_size=140, max_size=140),
    st.lists(st.tuples(st.integers(-2, 8), st.sampled_from([b"", b"\0", b"\xff"])), min_size=1),
    st.integers(0, key_table.LONGEST),
)
def test_the_table_tells_apart_keys_that_differ_only_at_the_end(stem, endings, length):
    keys = [stem[: max(length + more, 0)] + last for more, last in endings] * 2
    column = pa.array([b"not in the slice", *keys], pa.large_binary())[1:]
    numbers, examples = key_table.number(column, length, distinct=1)
    by_key = dict(zip(keys, numbers, strict=True))
    assert [by_key[key] for key in keys] == list(numbers)
    assert all(keys[examples[number]] == key for key, number in by_key.items() if number >= 0)
    assert len(examples) == sum(number >= 0 for number in by_key.values())
    assert len(examples) or min(map(len, keys)) > length
