"""MapReduce as plainly as it can be said, and data to try the engine against it."""

from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID

from hypothesis import strategies as st


def mapreduce(pairs, mapper, reducer, sort_values=None):
    groups = {}
    for pair in pairs:
        for key, value in mapper(*pair):
            groups.setdefault(rank(key), (key, []))[1].append(value)
    output = []
    for _, (key, values) in sorted(groups.items(), key=lambda group: group[0]):
        output += reducer(key, iter(sorted(values, key=sort_values) if sort_values else values))
    return output


def rank(key):
    """Python's own equality and order, behind the documented order between types."""
    if key is None:
        return (0,)
    if isinstance(key, int | float | Decimal):
        return (2,) if key != key else (1, key)
    if isinstance(key, datetime):
        return (7 if key.tzinfo else 6, key)
    if isinstance(key, tuple):
        return (9, tuple(map(rank, key)))
    return ({str: 3, bytes: 4, date: 5, UUID: 8}[type(key)], key)


def exactly(value):
    """Tells 1 from 1.0 and True, 0.0 from -0.0, and a tuple from a list."""
    return repr(value)


_ZONES = [UTC, timezone(timedelta(hours=1))]
_EDGES = [2**53, 2**53 + 1, 2**63 - 1, 2**63, -(2**63), -(2**63) - 1, 10**400, -(10**400)]
_PREFIXES = st.sampled_from(["", "https://example.org/", "x" * 60, "y" * 130])

SCALARS = [
    st.booleans(),
    st.integers(-2, 2),
    st.integers(-(2**63), 2**63 - 1),
    st.sampled_from(_EDGES) | st.integers(),
    st.floats() | st.sampled_from([0.0, -0.0, 1.0, 2.0**53, 2.0**63, -(2.0**63)]),
    st.decimals().filter(lambda number: not number.is_snan()) | st.sampled_from([Decimal("1.0")]),
    st.builds(str.__add__, _PREFIXES, st.text("ab\0é😀", max_size=18)),
    st.text(st.characters(), max_size=3) | st.just("\udc80"),
    st.binary(max_size=10),
    st.dates(),
    st.datetimes(),
    st.datetimes(
        datetime(2020, 1, 1), datetime(2020, 1, 1, 2), timezones=st.sampled_from(_ZONES)
    ).map(lambda moment: moment.replace(minute=0, second=0, microsecond=0)),
    st.uuids(),
]
any_key = st.recursive(
    st.one_of(st.none(), *SCALARS), lambda k: st.lists(k, max_size=3).map(tuple), max_leaves=4
)
any_value = st.recursive(
    st.one_of(st.none(), *SCALARS),
    lambda v: (
        st.lists(v, max_size=2)
        | st.tuples(v, v)
        | st.dictionaries(st.text(max_size=2), v, max_size=2)
    ),
    max_leaves=3,
)


@st.composite
def key_lists(draw, max_size=40):
    """Keys with repeats: of one type, so that they stay native to Arrow, or of any."""
    scalar = st.sampled_from(SCALARS)
    first, second = draw(scalar), draw(scalar)
    shapes = [
        first,
        first | st.none(),
        st.tuples(first, second | st.none()),
        first | second,
        any_key,
    ]
    distinct = draw(st.lists(draw(st.sampled_from(shapes)), min_size=1, max_size=12))
    return draw(st.lists(st.sampled_from(distinct), min_size=1, max_size=max_size))
