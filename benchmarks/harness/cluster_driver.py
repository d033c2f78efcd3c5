"""The driver on a cluster's first host. It runs a job for each line of its input.

It prints `done` when every host has joined, and `done` or `failed` after each job.
"""

import json
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from benchmarks.harness.cluster import ADDRESSES, HEAD, HEAP_MB, RAY_PORT, SPARK_PORT
from benchmarks.jobs import daft_conf, job

_JOIN_SECONDS = 120


def _join_ray() -> None:
    import ray

    ray.init(f"{HEAD}:{RAY_PORT}", log_to_driver=False, logging_level="error")
    _wait_for_hosts(lambda: sum(node["Alive"] for node in ray.nodes()))


def _join_daft() -> None:
    _join_ray()
    daft_conf.run_on_ray(tempfile.gettempdir(), compression="zstd")


def _join_spark() -> None:
    from pyspark.sql import SparkSession

    settings = {
        "spark.master": f"spark://{HEAD}:{SPARK_PORT}",
        "spark.app.name": "benchmark",
        "spark.driver.host": HEAD,
        "spark.executor.memory": f"{HEAP_MB}m",
        "spark.executor.extraJavaOptions": "-XX:+UseParallelGC",
        "spark.sql.shuffle.partitions": 4 * len(ADDRESSES),
        "spark.sql.catalogImplementation": "in-memory",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.log.level": "ERROR",
    }
    spark = SparkSession.builder.config(map=settings).getOrCreate()
    # An executor has one core, and this is the number of cores that have joined, or 2 if fewer.
    _wait_for_hosts(spark.sparkContext._jsc.sc().defaultParallelism)


def _wait_for_hosts(joined: Callable[[], int]) -> None:
    deadline = time.monotonic() + _JOIN_SECONDS
    while joined() < len(ADDRESSES):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Not every host joined within {_JOIN_SECONDS} s.")
        time.sleep(0.1)


def main(engine: str) -> None:
    with open(os.dup(sys.stdout.fileno()), "w", buffering=1) as replies:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what an engine prints is not a reply
        {"rayreduce": _join_ray, "daft": _join_daft, "spark": _join_spark}[engine]()
        print("done", file=replies)
        for line in sys.stdin:
            name, source, output = json.loads(line)
            try:
                job(name)(Path(source), Path(output))
            except Exception:
                traceback.print_exc()
                print("failed", file=replies)
            else:
                print("done", file=replies)


if __name__ == "__main__":
    main(sys.argv[1])
