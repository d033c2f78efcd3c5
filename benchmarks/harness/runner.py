"""Runs rows engine by engine, so that only one is alive at a time and each starts only once."""

import json
import os
import platform
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

import benchmarks
from benchmarks.harness import engines
from benchmarks.harness.cache import Data
from benchmarks.harness.rows import Probe, Row, engine_of

Entry = tuple[str, str, str]
"""A suite, a row and a contender."""

Result = dict[str, Any]
"""`seconds`, `traffic`, `memory` and `answer`; or a probe's `figures`; or an `error`."""


def machine() -> str:
    memory = psutil.virtual_memory().total / 1e9
    return (
        f"{engines.CORES} {platform.machine()} cores, {memory:.0f} GB, {platform.system()}, "
        f"Python {platform.python_version()}"
    )


def run(
    rows: Sequence[tuple[str, Row | Probe]], data: Data, repeat: int, only: Collection[str]
) -> Iterator[tuple[Entry, Result]]:
    by_engine: dict[str, list[Entry]] = defaultdict(list)
    for suite, row in rows:
        if isinstance(row, Probe):
            if not only or "rayreduce" in only:
                by_engine[row.engine or f"probe {row.name}"].append((suite, row.name, "rayreduce"))
            continue
        for contender in row.runs:
            named = contender in only or engine_of(contender) in only
            if named or not (only or contender in row.optional):
                by_engine[engine_of(contender)].append((suite, row.name, contender))
                row.source(data)
                if row.warm_up:
                    row.warm_up_source(data)
    for engine, entries in by_engine.items():
        if missing := engines.missing(engine):
            print(f"Leaving out {engine}, which needs {missing}.", file=sys.stderr)
        else:
            yield from _in_own_process(engine, entries, data, repeat)


def _in_own_process(
    engine: str, entries: Sequence[Entry], data: Data, repeat: int
) -> Iterator[tuple[Entry, Result]]:
    data.folder.mkdir(parents=True, exist_ok=True)
    reading, writing = os.pipe()
    with tempfile.TemporaryDirectory(dir=data.folder) as scratch, open(reading) as results:
        orders = {
            "engine": engine,
            "entries": entries,
            "data": str(data.folder),
            "scale": data.scale,
            "repeat": repeat,
            "scratch": scratch,
            "pipe": writing,
        }
        checkout = str(Path(benchmarks.__file__).parent.parent)
        with subprocess.Popen(
            [sys.executable, "-m", "benchmarks.harness.worker", json.dumps(orders)],
            env=os.environ | {"PYTHONPATH": checkout, "RAYREDUCE_HOME": f"{scratch}/home"},
            stdout=sys.stderr,
            pass_fds=[writing],
        ):
            os.close(writing)
            for entry in entries:
                line = results.readline()
                yield entry, json.loads(line) if line else {"error": "Its process ended early."}
