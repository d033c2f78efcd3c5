"""Partitioned tables in both directions against DuckDB, pandas, Polars and Spark."""

import json
import subprocess
import sys
from datetime import UTC, date, datetime
from pathlib import Path

import pyarrow as pa
import pytest

import rayreduce as rr

from .helpers import table, write
from .test_partitions import INPUTS, ODD, by_number

TEXTS = [each.replace("\0", "") for each in ODD]
COLUMNS = {
    "text": [*TEXTS, None],
    "number": [-1, 2024, None],
    "day": [date(2024, 3, 1), None],
    "empty": ["", "a", None],
    "real": [1.0, 0.25, 1e-7, None],
    "flag": [True, False, None],
    "time": [datetime(2024, 3, 1, 10, 30), datetime(2024, 3, 1, 0, 0, 0, 500), None],
    "instant": [datetime(2024, 3, 1, 10, 30, tzinfo=UTC), None],
}


def source(name):
    return pa.table({"n": range(len(COLUMNS[name])), "k": COLUMNS[name]})


def ours(folder, name, output=rr.ParquetOutput):
    write(output(partition_by=["k"]), folder, table(**source(name).to_pydict()))
    return folder


def keys(rows):
    return [row["k"] for row in sorted(rows, key=lambda row: int(row["n"]))]


@pytest.mark.long
@pytest.mark.parametrize("name", COLUMNS)
class TestLibraries:
    def test_duckdb(self, tmp_path, name):
        import duckdb

        uninferred = {
            "real": "DOUBLE",
            "flag": "BOOL",
            "time": "TIMESTAMP",
            "instant": "TIMESTAMPTZ",
        }
        types = f", hive_types={{k: {uninferred[name]}}}" if name in uninferred else ""
        outputs = {"parquet": rr.ParquetOutput, "csv": rr.CsvOutput, "json": rr.JsonLinesOutput}
        with duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False}) as db:
            db.register("source", source(name))
            for format, output in outputs.items():
                folder = ours(tmp_path / format, name, output)
                found = db.sql(f"FROM read_{format}('{folder}/*/*'{types})").to_arrow_table()
                assert keys(found.to_pylist()) == COLUMNS[name]
                db.sql(f"COPY source TO '{folder}.theirs' (FORMAT {format}, PARTITION_BY (k))")
                given = {} if format == "parquet" else {"schema": source(name).schema}
                assert keys(by_number(INPUTS[output](**given), f"{folder}.theirs")) == COLUMNS[name]

    def test_polars(self, tmp_path, name):
        import polars as pl

        assert keys(pl.read_parquet(ours(tmp_path / "ours", name)).to_dicts()) == COLUMNS[name]
        pl.from_arrow(source(name)).write_parquet(tmp_path / "theirs", partition_by=["k"])
        assert keys(by_number(rr.ParquetInput(), tmp_path / "theirs")) == COLUMNS[name]

    def test_pandas(self, tmp_path, name):
        import pandas as pd
        import pyarrow.dataset as ds

        # Its default makes categories, and then fails on a null partition, even one of its own.
        types = ds.partitioning(source(name).select(["k"]).schema, flavor="hive")
        frame = pd.read_parquet(
            ours(tmp_path / "a", name), partitioning=types, dtype_backend="pyarrow"
        )
        assert keys(pa.table(frame).to_pylist()) == COLUMNS[name]
        frame.to_parquet(tmp_path / "theirs", partition_cols=["k"])
        assert keys(by_number(rr.ParquetInput(), tmp_path / "theirs")) == COLUMNS[name]


@pytest.mark.long
def test_a_job_s_output_is_read_as_the_manual_says(tmp_path):
    import duckdb
    import pandas as pd
    import polars as pl

    def mapper(key, row):
        yield key, row

    job = rr.Job(mapper=mapper, output_format=rr.ParquetOutput(partition_by=["k"]), reducers=0)
    job.run(source("text").drop_null(), out := tmp_path / "out", runner="inline")
    assert keys(pd.read_parquet(out).to_dict("records")) == TEXTS
    assert keys(pl.read_parquet(out / "k=*/*", hive_partitioning=True).to_dicts()) == TEXTS
    assert keys(duckdb.sql(f"FROM '{out}/k=*/*.parquet'").to_arrow_table().to_pylist()) == TEXTS


SPARK_FORMATS = {
    "parquet": rr.ParquetOutput,
    "orc": rr.OrcOutput,
    "csv": rr.CsvOutput,
    "json": rr.JsonLinesOutput,
}
SPARK_TABLES = [("parquet", name) for name in COLUMNS if name != "empty"]
SPARK_TABLES += [(format, "text") for format in ("orc", "csv", "json")]


@pytest.fixture(scope="module")
def exchanged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spark")
    for format, name in SPARK_TABLES:
        ours(folder / f"{name}.{format}", name, SPARK_FORMATS[format])
    script = Path(__file__).with_name("spark_partitions.py")
    subprocess.run([sys.executable, script, folder], check=True, cwd=folder)
    return folder


@pytest.mark.system
@pytest.mark.parametrize("format, name", SPARK_TABLES)
def test_spark(exchanged, format, name):
    # Spark's times are in its session's zone, here UTC, and its folders do not name that.
    expected = [e.replace(tzinfo=None) if isinstance(e, datetime) else e for e in COLUMNS[name]]
    seen = json.loads((exchanged / f"{name}.{format}.seen").read_text())
    assert keys(seen) == json.loads(json.dumps(expected, default=str))
    theirs = exchanged / f"{name}.{format}.theirs"
    assert keys(by_number(INPUTS[SPARK_FORMATS[format]](), theirs)) == expected
