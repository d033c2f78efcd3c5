"""Spark's DataFrames, which run in the JVM but for the UDF."""

from pathlib import Path

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from benchmarks.jobs.logic import count_sessions


def save(table: DataFrame, output: Path) -> None:
    table.select(sql.concat_ws("\t", *table.columns)).write.text(str(output))


def wordcount(source: Path, output: Path) -> None:
    lines = SparkSession.active().read.text(str(source))
    words = lines.select(sql.explode(sql.split("value", " ")).alias("word"))
    save(words.groupBy("word").count(), output)


def sessions(source: Path, output: Path) -> None:
    schema = "user string, time long, page string"
    events = SparkSession.active().read.csv(str(source), schema, sep="\t")
    count = sql.udf(count_sessions, "long")(sql.collect_list("time"))
    save(events.groupBy("user").agg(count.alias("sessions")), output)


def mean(source: Path, output: Path) -> None:
    readings = SparkSession.active().read.parquet(str(source))
    save(readings.groupBy("sensor").agg(sql.avg("reading").alias("mean")), output)


def sort(source: Path, output: Path) -> None:
    SparkSession.active().read.text(str(source)).sort("value").write.text(str(output))


def by_client(source: Path, output: Path) -> None:
    client = sql.substring_index("value", " ", 1)  # not a column, which would be shuffled too
    lines = SparkSession.active().read.text(str(source))
    lines.repartition(client).sortWithinPartitions(client).write.text(str(output))
