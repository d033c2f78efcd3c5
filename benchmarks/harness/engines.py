"""Starting each engine: on every core, on loopback alone and with no web page.

Those whose names end in `-hosts` are started by `cluster.py`. Any other name is a plain process,
in which nothing is started.
"""

import logging
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from multiprocessing import get_context
from pathlib import Path

import psutil

from benchmarks.harness import cluster, hadoop
from benchmarks.jobs import daft_conf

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
    os.environ["RAYREDUCE_SLOTS"] = "1"
    return _rayreduce()


@contextmanager
def _rayreduce_on_three_nodes() -> Iterator[None]:
    """They have a slot each, and share this machine's cores."""
    from tests.clusters import Cluster

    with tempfile.TemporaryDirectory() as folder, Cluster(folder, nodes=3), _rayreduce():
        yield


def _spark() -> AbstractContextManager[object]:
    from pyspark.sql import SparkSession

    from benchmarks.jobs.spark_conf import closed_conf

    settings = {
        "spark.driver.memory": f"{HEAP_MB}m",
        "spark.driver.extraJavaOptions": "-XX:+UseParallelGC",
        "spark.python.worker.memory": "2g",
        "spark.sql.shuffle.partitions": 4 * CORES,
        "spark.sql.catalogImplementation": "in-memory",
        # Or each run of a large sort leaves a copy of the data on disk, until a garbage collection.
        "spark.sql.classic.shuffleDependency.fileCleanup.enabled": "true",
    }
    return SparkSession.builder.config(conf=closed_conf()).config(map=settings).getOrCreate()


@contextmanager
def _dask() -> Iterator[None]:
    """The process pool that bags use by default. `distributed` is slower at moving their dicts."""
    import dask

    pool = ProcessPoolExecutor(CORES, get_context("spawn"))
    with pool, dask.config.set(scheduler="processes", pool=pool, chunksize=1):
        yield


@contextmanager
def _ray_data() -> Iterator[None]:
    from rayreduce import session

    session.connect(None)
    from ray.data import DataContext

    settings = DataContext.get_current()
    settings.enable_progress_bars = False
    settings.default_hash_shuffle_parallelism = 4 * CORES  # its default of 200 costs seconds
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    yield


@contextmanager
def _daft() -> Iterator[None]:
    from rayreduce import session

    os.environ |= daft_conf.ENVIRON
    session.connect(None)
    with tempfile.TemporaryDirectory() as folder:
        daft_conf.run_on_ray(folder, compression="none")
        yield


_STARTS: dict[str, Callable[[], AbstractContextManager[object]]] = {
    "rayreduce": _rayreduce,
    "one-core": _rayreduce_on_one_core,
    "three-nodes": _rayreduce_on_three_nodes,
    "rayreduce-hosts": lambda: cluster.started("rayreduce"),
    "spark-hosts": lambda: cluster.started("spark"),
    "daft-hosts": lambda: cluster.started("daft"),
    "hadoop": lambda: hadoop.started(CORES, HEAP_MB),
    "spark": _spark,
    "dask": _dask,
    "ray-data": _ray_data,
    "daft": _daft,
}

_MODULES = {
    "hadoop": "pyspark",
    "spark": "pyspark",
    "spark-cold": "pyspark",
    "spark-hosts": "pyspark",
    "dask": "dask",
    "ray-data": "pandas",
    "daft": "daft",
    "daft-hosts": "daft",
    "datatrove": "datatrove",
    "duckdb": "duckdb",
    "polars": "polars",
}


def started(engine: str) -> AbstractContextManager[object]:
    return _STARTS.get(engine, nullcontext)()


def missing(engine: str, python: str = sys.executable) -> str | None:
    """What `engine` needs, and this machine or that interpreter lacks."""
    module = _MODULES.get(engine)
    if module and not _has_module(python, module):
        return f"the Python package {module}"
    if module == "pyspark" and not shutil.which("javac"):
        return "a JDK, 17 or later"
    if engine == "one-core" and not hasattr(os, "sched_setaffinity"):
        return "Linux"
    if engine.endswith("-hosts"):
        return cluster.missing()
    return None


def _has_module(python: str, module: str) -> bool:
    check = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({module!r}))"
    return subprocess.run([python, "-c", check], check=False).returncode == 0
