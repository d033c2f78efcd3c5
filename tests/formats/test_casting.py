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
