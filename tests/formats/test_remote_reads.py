"""An object store is asked for many things at once, and for no more than is needed."""

import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import values, write_lines
from servers import transcoding_gcs

import rayreduce as rr
from rayreduce.fs.stores.s3 import S3Store

pytestmark = pytest.mark.long


def require_together(s3, count, after=0):
    """Hold some GETs until that many are in flight. If they come in turn, each is refused."""
    barrier, seen = threading.Barrier(count), []

    def before(verb, key):
        if verb == "GET" and key.startswith("in"):
            seen.append(key)
            if after < len(seen) <= after + count:
                try:
                    barrier.wait(20)
                except threading.BrokenBarrierError:
                    return 400
        return None

    s3.rules.before = before
    return seen


def test_small_objects_are_fetched_together_with_one_request_each(s3):
    for number in range(60):
        s3.put(f"in/{number:02}", b"%d\n" % number)
    seen = require_together(s3, 30)
    assert values(f"{s3.root}/in", split_size="1MiB") == list(map(str, range(60)))
    assert len(seen) == 60
    assert not [key for verb, key in s3.rules.requests if verb == "HEAD" and key[-1].isdigit()]


def test_many_tiny_objects_get_many_maps(s3, tmp_path):
    for number in range(100):
        s3.put(f"in/{number}", b"x")
    result = rr.Job().run(f"{s3.root}/in", tmp_path / "out", runner="inline")
    assert result.counters["job"]["maps"] == 4


def test_the_sampler_visits_its_places_together(s3, tmp_path):
    s3.put("in", b"".join(b"%07d\n" % (n * 7919 % 100_000) for n in range(100_000)))
    require_together(s3, 16, after=2)
    job = rr.Job(
        lambda _, line: [(line, None)],
        partitioner=rr.RangePartitioner(),
        reducers=4,
        max_attempts=1,
    )
    result = job.run(f"{s3.root}/in", tmp_path / "out", runner="inline")
    assert [int(key) for key, _ in result.records()] == list(range(100_000))
    assert min(result.stages[0].partition_records) > 15_000


@pytest.mark.parametrize("memory", ["16MiB", "512MiB"], ids=["in rounds", "whole row groups"])
@pytest.mark.parametrize("columns", [None, ["c3", "c4", "c70"]])
def test_parquet_is_fetched_about_once_in_few_requests(s3, tmp_path, monkeypatch, memory, columns):
    chance = np.random.default_rng(1)
    table = pa.table({f"c{n}": chance.integers(1 << 50, size=20_000) for n in range(100)})
    pq.write_table(table, data := pa.BufferOutputStream(), 10_000, use_dictionary=False)
    s3.put("in", data := data.getvalue().to_pybytes())
    sizes, fetch = [], S3Store._fetch
    monkeypatch.setattr(
        S3Store, "_fetch", lambda *each: sizes.append(each[3] - each[2]) or fetch(*each)
    )

    @rr.batch
    def last_bits(rows):
        return pa.record_batch({"key": pa.nulls(len(rows)), "value": rows["c70"]})

    job = rr.Job(
        last_bits,
        rr.Sum(),
        input_format=rr.ParquetInput(columns),
        task_memory=memory,
        split_size="1GiB",
    )
    result = job.run(f"{s3.root}/in", tmp_path / "out", runner="inline")
    assert list(result.records()) == [(str(sum(table["c70"].to_pylist())), "")]
    assert sum(sizes) < len(data) * (0.06 if columns else 1.1)
    assert len(sizes) <= (80 if memory == "16MiB" and not columns else 8)


def test_a_named_part_is_checked_without_a_look_at_the_others(s3, tmp_path):
    source = write_lines(tmp_path / "in", map(str, range(50)))
    rr.Job(reducers=5).run(source, f"{s3.root}/out", runner="inline")
    s3.rules.requests.clear()
    rr.TextInput().find(f"{s3.root}/out/part-00003")
    assert len(s3.rules.requests) == len(set(s3.rules.requests))


@pytest.mark.parametrize("count", [10, 100_000])
def test_an_object_that_gcs_decompresses_is_read_whole(count):
    lines = [f"line {number}" for number in range(count)]
    with transcoding_gcs("".join(f"{line}\n" for line in lines)) as location:
        assert values(location, split_size=10_000) == lines
