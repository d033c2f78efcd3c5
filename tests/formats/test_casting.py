import json

from helpers import write_lines

import rayreduce as rr

from .helpers import values

ROWS = [
    {"a": [None, None], "s": {"x": [None, None, None], "y": None}},
    {"a": [None, None, None], "s": {"x": [None, None], "y": 1}},
]


def test_json_batches_keep_every_item_of_a_list_of_nulls(tmp_path):
    source = write_lines(tmp_path / "in", map(json.dumps, ROWS))
    assert values(rr.JsonLinesInput(), str(source), 1000, batches=True) == ROWS


def test_parquet_parts_that_widen_keep_them_too(tmp_path):
    source = write_lines(tmp_path / "in", map(json.dumps, ROWS))
    formats = {"input_format": rr.JsonLinesInput(), "output_format": rr.ParquetOutput()}
    job = rr.Job(lambda _, row: [(None, row)], reducers=0, split_size=20, **formats)
    assert job.run(source, tmp_path / "out", runner="inline").to_arrow().to_pylist() == ROWS
