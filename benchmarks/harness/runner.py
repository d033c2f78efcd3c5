"""Runs the rows' contenders in processes of their own, so that one engine is alive at a time."""

import json
import os
import platform
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Options:
    repeat: int
    only: Collection[str]
    """The engines or contenders to run. If it is empty, all that are not optional."""
    pythons: Mapping[str, str]
    """The interpreters of the engines that do not run under this one."""
    share_engines: bool
    """Whether an engine starts once for all its jobs, and not once for each."""

    def python_of(self, engine: str) -> str:
        return self.pythons.get(engine, sys.executable)


def run(
    rows: Sequence[tuple[str, Row | Probe]], data: Data, options: Options
) -> Iterator[tuple[Entry, Result]]:
    jobs = list(_prepare(rows, data, options.only))
    by_engine: dict[str, list[Entry]] = defaultdict(list)
    for engine, entry in jobs:
        by_engine[engine].append(entry)
    for engine in list(by_engine):
        if missing := engines.missing(engine, options.python_of(engine)):
            print(f"Leaving out {engine}, which needs {missing}.", file=sys.stderr)
            del by_engine[engine]
    if options.share_engines:
        processes = list(by_engine.items())
    else:
        processes = [(engine, [entry]) for engine, entry in jobs if engine in by_engine]
    for engine, entries in processes:
        yield from _in_own_process(engine, entries, data, options)


def _prepare(
    rows: Sequence[tuple[str, Row | Probe]], data: Data, only: Collection[str]
) -> Iterator[tuple[str, Entry]]:
    """What is to be run, row by row, and on which engine. Its data is generated on the way."""
    for suite, row in rows:
        if isinstance(row, Probe):
            if not only or "rayreduce" in only:
                yield row.engine or f"probe {row.name}", (suite, row.name, "rayreduce")
            continue
        for contender in row.runs:
            named = contender in only or engine_of(contender) in only
            if named or not (only or contender in row.optional):
                row.source(data)
                if row.warm_up:
                    row.warm_up_source(data)
                yield engine_of(contender), (suite, row.name, contender)


def _in_own_process(
    engine: str, entries: Sequence[Entry], data: Data, options: Options
) -> Iterator[tuple[Entry, Result]]:
    data.folder.mkdir(parents=True, exist_ok=True)
    reading, writing = os.pipe()
    with tempfile.TemporaryDirectory(dir=data.folder) as scratch, open(reading) as results:
        orders = {
            "engine": engine,
            "entries": entries,
            "data": str(data.folder),
            "scale": data.scale,
            "repeat": options.repeat,
            "scratch": scratch,
            "pipe": writing,
        }
        checkout = str(Path(benchmarks.__file__).parent.parent)
        with subprocess.Popen(
            [options.python_of(engine), "-m", "benchmarks.harness.worker", json.dumps(orders)],
            env=os.environ | {"PYTHONPATH": checkout, "RAYREDUCE_HOME": f"{scratch}/home"},
            stdout=sys.stderr,
            pass_fds=[writing],
        ):
            os.close(writing)
            for entry in entries:
                line = results.readline()
                yield entry, json.loads(line) if line else {"error": "Its process ended early."}
