"""The settings that every Spark here starts with."""

import os
import sys

from pyspark import SparkConf


def closed_conf() -> SparkConf:
    """Every core, on loopback alone, quietly and with no web page."""
    os.environ |= {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
    settings = {
        "spark.master": "local[*]",
        "spark.app.name": "benchmark",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.log.level": "ERROR",
    }
    return SparkConf().setAll(list(settings.items()))
