import enum
from collections import namedtuple
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from model import any_key, any_value, exactly, key_lists, rank

from rayreduce import RayReduceError
from rayreduce.records.columns import pickled_column, to_column, to_python
from rayreduce.records.hashing import hash_keys
from rayreduce.records.keys import adopt_keys, encode, key_column
from rayreduce.records.mixtures import concat


@given(st.lists(key_lists(8) | st.lists(any_value, max_size=5), min_size=1, max_size=3))
def test_columns_give_back_what_went_in_type_for_type(lists):
    joined = concat([to_column(values) for values in lists])
    assert exactly(to_python(joined)) == exactly([value for each in lists for value in each])


@settings(max_examples=300)
@given(key_lists(12))
def test_encoded_keys_compare_as_the_keys_do(keys):
    for a in keys:
        for b in keys:
            assert (encode(a) < encode(b)) == (rank(a) < rank(b))


@settings(max_examples=300)
@given(key_lists(), any_key, st.sampled_from([None, 1, 2]))
def test_a_keys_hash_does_not_depend_on_its_neighbours(keys, stranger, fields):
    alone = [hash_keys(key_column([key]), fields)[0] for key in keys]
    assert hash_keys(key_column(keys), fields).tolist() == alone
    assert hash_keys(key_column([stranger, *keys])[1:], fields).tolist() == alone
    assert hash_keys(pickled_column(keys), fields).tolist() == alone


@pytest.mark.parametrize(
    "equals",
    [
        [1, 1.0, True, Decimal("1.00"), np.int8(1), np.float32(1), np.True_],
        [0, -0.0, Decimal("-0")],
        [2**70, 2.0**70, Decimal(2**70)],
        [10**30, Decimal("1E30")],
        [0.5, Decimal("0.50")],
        [float("nan"), -float("nan"), Decimal("NaN"), Decimal("sNaN")],
        ["a", np.str_("a"), enum.StrEnum("Letter", "a").a],
        [(1, "a"), (1.0, "a"), namedtuple("Pair", "n s")(np.int64(1), "a")],
        [datetime(2020, 1, 1), np.datetime64("2020-01-01T00", "ns")],
    ],
    ids=lambda equals: repr(equals[0]),
)
def test_equal_keys_have_one_hash_and_one_place(equals):
    assert len({hash_keys(key_column([key]))[0] for key in equals}) == 1
    assert len(set(map(encode, equals))) == 1


def test_hashes_never_change():
    """They decide which part a key is in, on every machine and in every release."""
    keys = ["the", "x" * 200, b"\xff", 7, 0.25, (1, "a"), date(2020, 1, 1), UUID(int=1)]
    assert (hash_keys(key_column(keys)) >> 48).tolist() == [
        57463,
        20719,
        32278,
        21917,
        55672,
        51053,
        14993,
        50240,
    ]


@pytest.mark.parametrize("length", [1, 8, 9, 64, 128, 129, 1000])
def test_every_byte_of_a_key_counts_in_its_hash(length):
    keys = [b"a" * at + b"b" + b"a" * (length - at - 1) for at in range(length)]
    assert len(set(hash_keys(key_column([*keys, b"a" * length])).tolist())) == length + 1


@pytest.mark.parametrize(
    "column",
    [
        pa.array([3, None, 1], pa.int8()),
        pa.array([2**64 - 1, 1], pa.uint64()),
        pa.array([1.5, None], pa.float32()),
        pa.array(["b", "a", "b"]).dictionary_encode(),
        pa.array(["b", None], pa.string_view()),
        pa.array([b"ab"], pa.binary(2)),
        pa.array([Decimal("1.50")]),
        pa.array([datetime(2020, 1, 1, tzinfo=UTC)], pa.timestamp("ms", "Europe/Paris")),
        pa.array([date(2020, 1, 1)], pa.date64()),
    ],
    ids=lambda column: str(column.type),
)
def test_arrow_keys_hash_as_their_python_values(column):
    objects = column.to_pylist()
    assert to_python(adopt_keys(column)) == objects
    assert hash_keys(adopt_keys(column)).tolist() == hash_keys(key_column(objects)).tolist()


def test_a_struct_of_keys_is_a_tuple():
    column = pa.array([{"city": "Oslo", "year": 2020}, None])
    assert to_python(adopt_keys(column)) == [("Oslo", 2020), None]


@pytest.mark.parametrize(
    "key", [[1], {"a": 1}, frozenset(), 1j, bytearray(), (1, [2]), np.zeros(2)]
)
def test_other_keys_are_refused(key):
    for keys in ([key], ["a", key], [(1, 2), key]):
        with pytest.raises(RayReduceError, match="cannot be a key: its type is"):
            key_column(keys)


def test_a_key_nested_too_deeply_is_refused():
    key = ()
    for _ in range(5000):
        key = (key,)
    with pytest.raises(RayReduceError, match="more than 64 tuples deep"):
        key_column([key])
