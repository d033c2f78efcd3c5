import random
from bisect import bisect_right
from itertools import groupby

import pyarrow as pa
import pytest
from hypothesis import given, settings
from model import key_lists, rank

from rayreduce.records import merging
from rayreduce.records.batch import Batch
from rayreduce.records.columns import to_column
from rayreduce.records.grouping import key_values, whole_groups
from rayreduce.records.keys import key_column
from rayreduce.records.merging import Sorter
from rayreduce.records.sorting import search, sort

HUGE_KEYS_POOL = pa.proxy_memory_pool(pa.default_memory_pool())  # must outlive its buffers
KINDS = {
    "words": lambda r: "".join(r.choices("abc\0", k=r.randrange(12))),
    "random bytes": lambda r: r.randbytes(r.randrange(1, 20)),
    "urls": lambda r: f"https://example.org/{'deep/' * r.randrange(14)}{r.randrange(300)}",
    "ints": lambda r: r.getrandbits(64) - 2**63 if r.random() < 0.5 else r.randrange(-99, 99),
    "floats": lambda r: 1 + r.randrange(999) * 2.0**-52 if r.random() < 0.5 else r.gauss(0, 1e9),
    "tuples": lambda r: (r.randrange(40), r.choice(["a", "bb", None]), r.getrandbits(62)),
    "mixed": lambda r: r.choice([r.randrange(500), r.randrange(500) / 2, str(r.randrange(500))]),
    "one key": lambda r: "the",
}


def check_sort(keys):
    ordering, ranks = sort(key_column(keys)), list(map(rank, keys))
    rows = sorted(range(len(keys)), key=ranks.__getitem__)
    assert ordering.rows.tolist() == rows
    expected = [at == 0 or ranks[row] != ranks[rows[at - 1]] for at, row in enumerate(rows)]
    assert ordering.firsts.tolist() == expected


@settings(max_examples=500)
@given(key_lists())
def test_the_sort_is_pythons_stable_sort(keys):
    check_sort(keys)


@pytest.mark.parametrize("kind", KINDS)
def test_enough_keys_to_need_several_passes(kind):
    generator = random.Random(1)
    check_sort([KINDS[kind](generator) for _ in range(40_000)])


@pytest.mark.parametrize("odd_row", [0, 1, 16_383, 16_384, 16_385, 19_999])
@pytest.mark.parametrize("odd_tail", ["a" * 28, "m" * 27 + "z", "m" * 27, "m" * 28 + "\0"])
def test_one_odd_key_among_copies_of_long_keys_finds_its_place(odd_row, odd_tail):
    heads = [f"{row // 50:03}-start" for row in range(20_000)]
    keys = [head + "m" * 28 for head in heads]
    keys[odd_row] = heads[odd_row] + odd_tail
    check_sort(keys)


@settings(max_examples=200)
@given(key_lists())
def test_keys_find_their_place_among_sorted_bounds(keys):
    bounds = sorted(keys[::3], key=rank)
    places = search(key_column(bounds), key_column(keys))
    assert places.tolist() == [bisect_right(bounds, rank(key), key=rank) for key in keys]


def filled(sorter, keys, batch=100):
    for start in range(0, len(keys), batch):
        some = keys[start : start + batch]
        sorter.add(Batch(key_column(some), to_column(range(start, start + len(some)))))
    return sorter


def groups_of(keys, order=None):
    rows = sorted(range(len(keys)), key=lambda row: (rank(keys[row]), order(row) if order else 0))
    return [(key, list(group)) for key, group in groupby(rows, lambda row: rank(keys[row]))]


def read(groups, take=list):
    chunks = key_values(groups, lambda _: None)
    return [
        (rank(k), take(v)) for keys, values in chunks for k, v in zip(keys, values, strict=True)
    ]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fan_in", [3, 32])
def test_runs_on_disk_merge_into_the_same_groups(kind, fan_in, monkeypatch):
    monkeypatch.setattr(merging, "FAN_IN", fan_in)
    generator = random.Random(2)
    keys = [KINDS[kind](generator) for _ in range(8000)]
    with filled(Sorter(100_000), keys) as sorter:
        assert read(sorter.groups()) == groups_of(keys)
        assert sorter.spilled_records >= len(keys)


def run_of(keys, first=0):
    """Sorted batches, some of them empty, whose values are the keys' positions."""
    rows = sorted(range(len(keys)), key=lambda row: rank(keys[row]))
    for start in range(0, len(rows), 90):
        some = rows[start : start + 90]
        batch = Batch(key_column([keys[r] for r in some]), to_column([first + r for r in some]))
        yield from (batch.slice(0, 0), batch)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("weight", [1000, 40_000])
def test_sorted_runs_and_loose_batches_merge_into_the_same_groups(kind, weight):
    generator = random.Random(3)
    keys = [KINDS[kind](generator) for _ in range(6000)]
    with Sorter(100_000) as sorter:
        for start in range(0, 6000, 500):
            some = keys[start : start + 500]
            if generator.random() < 0.7:
                sorter.add_run(run_of(some, start), 500, weight)
            else:
                sorter.add(Batch(key_column(some), to_column(range(start, start + 500))))
        assert read(sorter.groups()) == groups_of(keys)
        assert sorter.records == 6000


@pytest.mark.parametrize(("runs", "spills"), [(10, False), (11, True)])
def test_runs_go_to_disk_only_when_they_are_too_many_to_merge(runs, spills):
    with Sorter(100_000) as sorter:
        for run in range(runs):
            sorter.add_run(run_of(range(200), 200 * run), 200, weight=10_000)
        assert read(sorter.groups()) == groups_of([*range(200)] * runs)
        assert bool(sorter.spilled_records) == spills


@pytest.mark.parametrize("runs", [40, 300])
@pytest.mark.parametrize("heavy", [{0}, {20}, {39}, {299}, {0, 39, 299}])
def test_a_run_too_heavy_for_the_memory_costs_the_rest_few_rewrites(runs, heavy):
    with Sorter(1_000_000) as sorter:
        for run in range(runs):
            weight = 2_000_000 if run in heavy else 1000
            sorter.add_run(run_of(range(20), 20 * run), 20, weight)
        assert read(sorter.groups()) == groups_of([*range(20)] * runs)
        assert sorter.spilled_records <= 3 * sorter.records


def test_values_are_sorted_across_runs_and_ties_keep_their_order():
    keys = ["hot" if n % 5 else f"cold {n % 35}" for n in range(8000)]

    def sort_keys(values):
        return key_column([-(value % 7) for value in values.to_pylist()])

    with filled(Sorter(100_000, sort_keys), keys) as sorter:
        assert read(sorter.groups()) == groups_of(keys, lambda row: -(row % 7))


def test_values_left_unread_do_not_reach_the_next_key():
    keys = [n % 3 for n in range(5000)]
    with filled(Sorter(100_000), keys) as sorter:
        assert read(sorter.groups(), take=next) == [(rank(n), n) for n in range(3)]


def test_whole_groups_are_never_cut():
    keys = [n % 4 if n % 2 else n for n in range(5000)]
    with filled(Sorter(100_000), keys) as sorter:
        batches = [batch.keys.to_pylist() for batch in whole_groups(sorter.groups())]
    assert [key for batch in batches for key in batch] == sorted(keys)
    assert len(batches) > 3
    assert sum(len(set(batch)) for batch in batches) == len(set(keys))


@pytest.mark.parametrize("kind", ["words", "random bytes", "urls"])
@pytest.mark.parametrize("count", [2, 40, 3000])
def test_many_keys_find_their_ranges_by_the_table(kind, count):
    rng = random.Random(count)
    keys = [KINDS[kind](rng) for _ in range(70_000)]
    bounds = sorted(keys[:count])
    places = search(key_column(bounds), key_column(keys))
    assert places.tolist() == [bisect_right(bounds, key) for key in keys]


def test_one_huge_key_among_many_ties_is_not_copied_over_and_over():
    huge = "https://example.org/" + "x" * 2**20
    keys = key_column([huge, *(f"https://example.org/page/{n % 500}" for n in range(20_000)), "a"])
    usual = pa.default_memory_pool()
    pa.set_memory_pool(HUGE_KEYS_POOL)
    try:
        sort(keys)
    finally:
        pa.set_memory_pool(usual)
    assert HUGE_KEYS_POOL.max_memory() < 4 * keys.nbytes
