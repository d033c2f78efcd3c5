"""Spark reads each table in a folder, notes the rows that it saw, and writes them as its own."""

import json
import os
import sys
import time
from pathlib import Path

from pyspark.sql import SparkSession

os.environ |= {"TZ": "UTC", "SPARK_LOCAL_IP": "127.0.0.1", "LC_ALL": "C.UTF-8"}
time.tzset()
tables = sorted(Path(sys.argv[1]).iterdir())
settings = {
    "spark.ui.enabled": "false",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1",
}
# The other columns' types are left for Spark to infer.
TYPES = {"flag": "boolean", "time": "timestamp", "instant": "timestamp"}

with SparkSession.builder.master("local[1]").config(map=settings).getOrCreate() as spark:
    for table in tables:
        options = {"format": table.suffix[1:], "header": True}
        schema = f"n long, k {TYPES[table.stem]}" if table.stem in TYPES else None
        frame = spark.read.load(str(table), schema=schema, **options)
        seen = [row.asDict() for row in frame.collect()]
        Path(f"{table}.seen").write_text(json.dumps(seen, default=str))
        frame.write.save(f"{table}.theirs", partitionBy="k", **options)
