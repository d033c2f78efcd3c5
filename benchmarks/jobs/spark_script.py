"""A whole PySpark program for a tiny input: one partition, and no SQL session to start."""

import sys
from operator import add
from pathlib import Path

from pyspark import SparkContext

from benchmarks.jobs.logic import as_line, words
from benchmarks.jobs.spark_conf import closed_conf


def wordcount(source: Path, output: Path) -> None:
    lines = SparkContext.getOrCreate().textFile(str(source), 1)
    lines.flatMap(words).reduceByKey(add).map(as_line).saveAsTextFile(str(output))


if __name__ == "__main__":
    with SparkContext(conf=closed_conf()):
        wordcount(*map(Path, sys.argv[1:]))
