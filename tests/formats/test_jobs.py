"""The formats inside whole jobs, and the manual's samples."""

import re
from datetime import date
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import rayreduce as rr

from .helpers import write

ROWS = [{"name": f"n{n % 7},\n", "size": n} for n in range(200)]


@pytest.mark.parametrize("output", [rr.JsonLinesOutput(), rr.ParquetOutput()], ids=["json", "pq"])
def test_tables_pass_through_batch_mappers_and_a_total_order(tmp_path, runner, output):
    @rr.batch
    def double(rows):
        value = pc.make_struct(
            rows["name"], pc.multiply(rows["size"], 2), field_names=rows.schema.names
        )
        return pa.record_batch({"key": pa.nulls(len(rows)), "value": value})

    write(rr.CsvOutput(), tmp_path / "in", [(None, row) for row in ROWS])
    copy = rr.Job(
        input_format=rr.CsvInput({"size": int}),
        mapper=double,
        reducers=0,
        output_format=output,
        split_size=900,
    )
    doubled = copy.run(tmp_path / "in", tmp_path / "doubled", runner=runner)
    assert doubled.to_arrow()["size"].to_pylist() == list(range(0, 400, 2))

    order = rr.Job(
        mapper=lambda _, row: [(-row["size"], row["name"])],
        partitioner=rr.RangePartitioner(),
        reducers=3,
        output_format=rr.SequenceFileOutput(compression="snappy"),
    )
    result = order.run(doubled, tmp_path / "ordered", runner=runner)
    assert list(result.records()) == [(-2 * row["size"], row["name"]) for row in reversed(ROWS)]


def test_a_bad_row_is_named_or_skipped(file, tmp_path):
    source = file("a,b\n1,2\n3\n4,5\n")
    with pytest.raises(rr.JobFailed, match=r"input, offset 8: The row '3' has 1 fields"):
        rr.Job(input_format=rr.CsvInput()).run(source, tmp_path / "out")
    result = rr.Job(input_format=rr.CsvInput(), max_bad_records=1).run(source, tmp_path / "out")
    assert len(list(result.records())) == 2


def test_the_manuals_samples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs/formats.md").read_text()
    names = {}
    for sample in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(sample, names)

    assert Path("out/part-00000").read_text() == "FR\t4.5\nNO\t2.0\n"
    by_year = rr.Job(
        input_format=rr.ParquetInput(),
        mapper=lambda _, row: [(None, row | {"day": date(2024, 1, 2)})],
        output_format=names["by_year"],
    )
    assert by_year.run("revenue", "years").to_arrow()["revenue"].to_pylist() == [4.5, 2.0]
    assert Path("years/year=2024/part-00000.parquet").exists()
    packed = rr.Job(output_format=names["MsgpackOutput"]()).run("out", "packed")
    assert list(packed.records()) == [(0, [0, "FR\t4.5"]), (1, [7, "NO\t2.0"])]


@pytest.mark.parametrize(
    ("output", "schema"),
    [
        (rr.ParquetOutput(schema={"a": int, "b": str}), {"a": pa.int64(), "b": pa.string()}),
        (rr.CsvOutput(["a"], directory=max), {"a": pa.string()}),
        (rr.JsonLinesOutput(["a"]), {"a": pa.null()}),
        (rr.TextOutput(), {"key": pa.large_string(), "value": pa.large_string()}),
        (rr.ParquetOutput(), {"key": pa.null(), "value": pa.null()}),
    ],
)
def test_an_output_without_rows_keeps_its_columns(file, tmp_path, output, schema):
    job = rr.Job(mapper=lambda *_: None, output_format=output)
    table = job.run(file("a\n"), tmp_path / "out").to_arrow()
    assert (len(table), table.schema) == (0, pa.schema(schema))
