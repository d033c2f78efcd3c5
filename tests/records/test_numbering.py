import random

import pytest
from hypothesis import given, settings
from model import exactly, key_lists, rank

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


@pytest.mark.parametrize("prefix", ["", "customer-", "a prefix too long for sorting to pay "])
def test_many_distinct_keys_of_any_length(prefix):
    generator = random.Random(6)
    check([f"{prefix}{generator.randrange(200_000)}" for _ in range(100_000)])
