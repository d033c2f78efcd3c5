"""The headline jobs: word counts, sessions, JSON lines, gzipped logs, a grouped mean and a sort."""

from functools import partial

from benchmarks.harness import CORES, Goal, Row, datasets, hadoop, lines_in_order, numbers_by_key
from benchmarks.harness.web_logs import gzipped_logs
from benchmarks.jobs import job

FLOOR = "floor:mapper alone"
BATCH_PEERS = "daft", "spark:sql", "ray-data"
NEAR_DUCKDB = Goal(1 / 1.25, "duckdb")

ROWS = [
    Row(
        "wordcount",
        "Word count, record functions",
        datasets.words,
        {
            "rayreduce": job("ours.wordcount"),
            "hadoop": partial(hadoop.run, "wordcount"),
            "spark:rdd": job("spark_rdd.wordcount"),
            "dask": job("dask_bag.wordcount"),
            "dask:frequencies": job("dask_bag.frequencies"),
            "one-core": job("ours.wordcount"),
            FLOOR: job("floor.wordcount"),
        },
        [Goal(3, "hadoop", "spark:rdd", "dask"), Goal(0.9 * CORES, "one-core")],
        unchecked=[FLOOR],
    ),
    Row(
        "sessions",
        "Sessions per user, record functions",
        datasets.events,
        {
            "rayreduce": job("ours.sessions"),
            "rayreduce:batch": job("ours.sessions_batch"),
            "daft": job("daft_frames.sessions"),
            "hadoop": partial(hadoop.run, "sessions"),
            "spark:sql+udf": job("spark_sql.sessions"),
            "spark:rdd": job("spark_rdd.sessions"),
            "dask": job("dask_bag.sessions"),
            FLOOR: job("floor.sessions"),
        },
        [Goal(2, "daft", "hadoop", "spark:sql+udf", "spark:rdd", "dask")],
        unchecked=[FLOOR],
    ),
    Row(
        "json-lines",
        "JSON lines to dict values, grouped",
        datasets.purchases,
        {
            "rayreduce": job("ours.json_lines"),
            "rayreduce:batch": job("ours.json_lines_batch"),
            "daft": job("daft_frames.json_lines"),
            "spark:rdd": job("spark_rdd.json_lines"),
        },
        [Goal(4, "daft", "spark:rdd")],
    ),
    Row(
        "gzip-logs",
        "One gzip file of logs, a regex mapper",
        gzipped_logs,
        {
            "rayreduce": job("ours.gzip_logs"),
            "rayreduce:batch": job("ours.gzip_logs_batch"),
            "daft": job("daft_frames.gzip_logs"),
            "spark:rdd": job("spark_rdd.gzip_logs"),
        },
        [Goal(2.5, "daft", "spark:rdd")],
    ),
    Row(
        "wordcount-batch",
        "Word count, batches",
        datasets.words,
        {
            "rayreduce": job("ours.wordcount_batch"),
            "daft": job("daft_frames.wordcount"),
            "spark:sql": job("spark_sql.wordcount"),
            "ray-data": job("ray_data.wordcount"),
            "duckdb": job("duck.wordcount"),
            "polars": job("polars_lazy.wordcount"),
        },
        [Goal(2, *BATCH_PEERS), NEAR_DUCKDB],
    ),
    Row(
        "mean",
        "Grouped mean of Parquet, batches",
        datasets.readings,
        {
            "rayreduce": job("ours.mean"),
            "daft": job("daft_frames.mean"),
            "spark:sql": job("spark_sql.mean"),
            "ray-data": job("ray_data.mean"),
            "duckdb": job("duck.mean"),
            "polars": job("polars_lazy.mean"),
        },
        [Goal(3, *BATCH_PEERS), NEAR_DUCKDB],
        numbers_by_key,
    ),
    Row(
        "sort",
        "Total-order sort",
        datasets.records,
        {
            "rayreduce": job("ours.sort"),
            "daft": job("daft_frames.sort"),
            "hadoop": partial(hadoop.run, "sort"),
            "spark:sql": job("spark_sql.sort"),
            "ray-data": job("ray_data.sort"),
            "duckdb": job("duck.sort"),
            "polars": job("polars_lazy.sort"),
        },
        [Goal(3, "daft", "hadoop", "spark:sql", "ray-data"), Goal(1.5, "duckdb", "polars")],
        lines_in_order,
    ),
]
