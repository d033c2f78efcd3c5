"""The headline jobs: word count in both styles, sessions, a grouped mean and a sort."""

from functools import partial

from benchmarks.harness import CORES, Goal, Row, datasets, hadoop, lines_in_order, numbers_by_key
from benchmarks.jobs import job

FLOOR = "floor:mapper alone"
BATCH_GOALS = [Goal(3, "spark:sql", "ray-data"), Goal(1 / 1.25, "duckdb")]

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
            "hadoop": partial(hadoop.run, "sessions"),
            "spark:sql+udf": job("spark_sql.sessions"),
            "spark:rdd": job("spark_rdd.sessions"),
            "dask": job("dask_bag.sessions"),
            FLOOR: job("floor.sessions"),
        },
        [Goal(3, "hadoop", "spark:sql+udf", "spark:rdd", "dask")],
        unchecked=[FLOOR],
    ),
    Row(
        "wordcount-batch",
        "Word count, batches",
        datasets.words,
        {
            "rayreduce": job("ours.wordcount_batch"),
            "spark:sql": job("spark_sql.wordcount"),
            "ray-data": job("ray_data.wordcount"),
            "duckdb": job("duck.wordcount"),
            "polars": job("polars_lazy.wordcount"),
        },
        BATCH_GOALS,
    ),
    Row(
        "mean",
        "Grouped mean of Parquet, batches",
        datasets.readings,
        {
            "rayreduce": job("ours.mean"),
            "spark:sql": job("spark_sql.mean"),
            "ray-data": job("ray_data.mean"),
            "duckdb": job("duck.mean"),
            "polars": job("polars_lazy.mean"),
        },
        BATCH_GOALS,
        numbers_by_key,
    ),
    Row(
        "sort",
        "Total-order sort",
        datasets.records,
        {
            "rayreduce": job("ours.sort"),
            "hadoop": partial(hadoop.run, "sort"),
            "spark:sql": job("spark_sql.sort"),
            "ray-data": job("ray_data.sort"),
            "duckdb": job("duck.sort"),
            "polars": job("polars_lazy.sort"),
        },
        [Goal(5, "hadoop", "spark:sql", "ray-data"), Goal(1.5, "duckdb", "polars")],
        lines_in_order,
    ),
]
