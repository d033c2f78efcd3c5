"""Keys and values at their stated limits of nesting pass through every step of a job."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import write_lines

import rayreduce as rr
from rayreduce.formats.files import MAX_NESTING as JSON_NESTING
from rayreduce.formats.rows import MAX_DEPTH as CELL_NESTING
from rayreduce.records.keys import MAX_NESTING as KEY_NESTING


def nest(depth, wrap=lambda inner: (inner,), core=1):
    for _ in range(depth):
        core = wrap(core)
    return core


def through_a_job(source, folder, **options):
    """Through spills, the shuffle, a reduce's merge and a record file, and then again."""
    common = {"output_format": rr.RecordOutput(), "reducers": 1, "task_memory": "16KiB"}
    first = rr.Job(**common, **options).run(source, folder / "first", runner="inline")
    second = rr.Job(**common, input_format=rr.RecordInput())
    records = list(second.run(folder / "first", folder / "second", runner="inline").records())
    assert records == list(first.records())
    return records


class Listed(rr.FileInputFormat):
    def __init__(self, pairs):
        super().__init__()
        self.pairs = pairs

    def read(self, file, split):
        return iter(self.pairs)


@pytest.fixture
def source(tmp_path):
    return write_lines(tmp_path / "in", ["one"])


@pytest.mark.parametrize("depths", [[KEY_NESTING] * 3, [0, 1, *range(25, 35), 63, KEY_NESTING]])
@pytest.mark.parametrize("origin", ["mapper", "reader"])
def test_the_deepest_keys(depths, origin, source, tmp_path):
    pairs = [(nest(depth), nest(depth + 40)) for depth in depths]
    options = {"mapper": {"mapper": lambda *_: pairs}, "reader": {"input_format": Listed(pairs)}}
    assert through_a_job(source, tmp_path, **options[origin]) == pairs


def test_keys_of_every_depth_in_one_batch_meet_their_equals():
    keys = [nest(depth) for depth in range(KEY_NESTING + 1)]
    job = rr.Job(lambda _, some: [(key, 1) for key in some * 3], rr.Sum(), reducers=3)
    found = job.apply([(0, keys), *((0, [key]) for key in keys[::8])])
    assert dict(found) == {key: 3 if n % 8 else 6 for n, key in enumerate(keys)}


@pytest.mark.parametrize("depth", [KEY_NESTING, KEY_NESTING + 1])
def test_a_batch_has_the_same_limit_on_keys(depth):
    keys = nest(depth, lambda inner: pa.StructArray.from_arrays([inner], ["a"]), pa.array([1]))
    job = rr.Job(rr.batch(lambda _: pa.record_batch({"key": keys, "value": [2]})), rr.Sum())
    if depth > KEY_NESTING:
        with pytest.raises(rr.JobFailed, match="more than 64 tuples deep"):
            job.apply([(0, 0)])
    else:
        assert job.apply([(0, 0)]) == [(nest(depth), 2)]


@pytest.mark.parametrize("wrap", [lambda inner: [inner], lambda inner: {"a": inner}])
def test_the_deepest_json_line(wrap, tmp_path):
    row = {"cell": nest(JSON_NESTING - 1, wrap)}
    source = write_lines(tmp_path / "in", [json.dumps(row)] * 3)
    assert through_a_job(source, tmp_path, input_format=rr.JsonLinesInput()) == [(None, row)] * 3


@pytest.mark.parametrize(
    "wrap",
    [lambda inner: [inner], lambda inner: {"a": inner}, lambda inner: {7: inner}],
    ids=["lists", "structs", "maps"],
)
def test_the_deepest_parquet_cell(wrap, source, tmp_path):
    rows = [(None, {"cell": nest(CELL_NESTING, wrap)})] * 3
    job = rr.Job(lambda *_: rows, output_format=rr.ParquetOutput(), reducers=0)
    job.run(source, tmp_path / "table", runner="inline")
    stored = [(None, row) for row in pq.read_table(tmp_path / "table").to_pylist()]
    assert through_a_job(tmp_path / "table", tmp_path, input_format=rr.ParquetInput()) == stored


@pytest.mark.parametrize("depth", [60, 63, 64, 100])
def test_a_batch_may_give_values_deeper_than_arrow_stores(depth, source, tmp_path):
    values = pa.array([nest(depth, lambda inner: [inner])] * 3)
    mapper = rr.batch(lambda _: pa.record_batch({"key": [1, 2, 3], "value": values}))
    expected = list(zip([1, 2, 3], values.to_pylist(), strict=True))
    assert through_a_job(source, tmp_path, mapper=mapper) == expected
