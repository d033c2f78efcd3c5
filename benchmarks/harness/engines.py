"""Starting each engine: on every core, on loopback alone and with no web page.

Any other name is a plain process, in which nothing is started.
"""

import importlib.util
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import psutil

from benchmarks.harness import hadoop

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

# Enough that no peer spills at the usual sizes.
HEAP_MB = min(2048 * max(2, CORES), psutil.virtual_memory().total >> 21)


@contextmanager
def _rayreduce() -> Iterator[None]:
    import rayreduce as rr

    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "input")).write_text("start the slots\n" * 4 * CORES)
        job = rr.Job(split_size=16, reducers=2 * CORES)
        job.run(source, Path(folder, "output"), runner="ray")
    yield


def _rayreduce_on_one_core() -> AbstractContextManager[None]:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    return _rayreduce()


def _spark() -> AbstractContextManager[object]:
    from pyspark.sql import SparkSession

    os.environ |= {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
    settings = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.ui.enabled": False,
        "spark.ui.showConsoleProgress": False,
        "spark.log.level": "ERROR",
        "spark.driver.memory": f"{HEAP_MB}m",
        "spark.driver.extraJavaOptions": "-XX:+UseParallelGC",
        "spark.python.worker.memory": "2g",
        "spark.sql.shuffle.partitions": 4 * CORES,
        "spark.sql.catalogImplementation": "in-memory",
        "spark.hadoop.fs.file.impl": "org.apache.hadoop.fs.RawLocalFileSystem",  # no checksums
    }
    return SparkSession.builder.master(f"local[{CORES}]").config(map=settings).getOrCreate()


@contextmanager
def _dask() -> Iterator[None]:
    from distributed import Client, LocalCluster

    cluster = LocalCluster(
        n_workers=CORES,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        silence_logs=logging.ERROR,
    )
    with cluster, Client(cluster):
        yield


@contextmanager
def _ray_data() -> Iterator[None]:
    from rayreduce import session

    session.connect(None)
    from ray.data import DataContext

    settings = DataContext.get_current()
    settings.enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    yield


_STARTS: dict[str, Callable[[], AbstractContextManager[object]]] = {
    "rayreduce": _rayreduce,
    "one-core": _rayreduce_on_one_core,
    "hadoop": lambda: hadoop.started(CORES, HEAP_MB),
    "spark": _spark,
    "dask": _dask,
    "ray-data": _ray_data,
}

_MODULES = {
    "hadoop": "pyspark",
    "spark": "pyspark",
    "spark-cold": "pyspark",
    "dask": "distributed",
    "ray-data": "pandas",
    "duckdb": "duckdb",
    "polars": "polars",
}


def started(engine: str) -> AbstractContextManager[object]:
    return _STARTS.get(engine, nullcontext)()


def missing(engine: str) -> str | None:
    """What `engine` needs and this machine lacks."""
    module = _MODULES.get(engine)
    if module and not importlib.util.find_spec(module):
        return f"the Python package {module}"
    if module == "pyspark" and not shutil.which("javac"):
        return "a JDK, 17 or later"
    if engine == "one-core" and not hasattr(os, "sched_setaffinity"):
        return "Linux"
    return None
