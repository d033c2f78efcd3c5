"""A map with a built-in reducer folds its buffer as it fills, and spills only if it must."""

from collections import defaultdict
from statistics import fmean

import pyarrow as pa
import pytest
from helpers import write_lines

import rayreduce as rr

LINES, ROWS = 100, 200
MODELS = {rr.Sum(): sum, rr.Count(): len, rr.Mean(): fmean, rr.Min(): min, rr.Max(): max}


def pairs_of(line, keys):
    return [(f"key {n * 7 % keys}", n % 120) for n in range(line * ROWS, (line + 1) * ROWS)]


def run(tmp_path, reducer, keys, kind):
    @rr.batch
    def mapper(lines):
        for line in lines["value"].to_pylist():
            names, numbers = zip(*pairs_of(int(line), keys), strict=True)
            yield pa.record_batch({"key": names, "value": pa.array(numbers).cast(kind)})

    source = write_lines(tmp_path / "in", map(str, range(LINES)))
    job = rr.Job(mapper, reducer, output_format=rr.RecordOutput(), task_memory="256KiB")
    result = job.run(source, tmp_path / "out", runner="inline")
    groups = defaultdict(list)
    for line in range(LINES):
        for key, number in pairs_of(line, keys):
            groups[key].append(bool(number) if kind == "bool" else number)
    assert dict(result.records()) == {key: MODELS[reducer](each) for key, each in groups.items()}
    assert result.counters["task"]["combine_input_records"] == LINES * ROWS
    return result.counters["task"]


@pytest.mark.parametrize("kind", ["int8", "float32", "bool"])
@pytest.mark.parametrize("reducer", MODELS, ids=repr)
def test_keys_that_fit_are_sent_once_however_often_the_buffer_fills(tmp_path, reducer, kind):
    counters = run(tmp_path, reducer, 300, kind)
    assert counters["combine_output_records"] == counters["reduce_input_records"] == 300


def test_keys_that_outgrow_the_buffer_are_spilled(tmp_path):
    counters = run(tmp_path, rr.Sum(), 5000, "int64")
    assert counters["combine_output_records"] == counters["reduce_input_records"] > 5000
