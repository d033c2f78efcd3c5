"""The process in which one engine lives: it starts the engine, and measures what it is told to."""

import json
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.harness import engines
from benchmarks.harness.cache import Data
from benchmarks.harness.memory import PeakMemory
from benchmarks.harness.rows import Probe, Row, rows_of


def race(row: Row, contender: str, data: Data, scratch: Path, repeat: int) -> dict[str, Any]:
    run, source = row.runs[contender], row.source(data)
    outputs = _fresh_outputs(scratch)
    if row.warm_up:
        run(row.warm_up_source(data), next(outputs))
    _read_into_cache(source)
    seconds, traffic, peak = [], [], 0
    for _ in range(repeat):
        output = next(outputs)
        sent = row.traffic.count() if row.traffic else 0
        with PeakMemory() as memory:
            began = time.perf_counter()
            own = run(source, output)
            seconds.append(own if isinstance(own, float) else time.perf_counter() - began)
        if row.traffic:
            traffic.append(row.traffic.count() - sent)
        peak = max(peak, memory.bytes)
    answer = None if contender in row.unchecked else row.answer(output)
    return {"seconds": seconds, "traffic": traffic, "memory": peak, "answer": answer}


def _fresh_outputs(scratch: Path) -> Iterator[Path]:
    """Paths to write to. Asking for one deletes the last, so that its write-back slows nobody."""
    while True:
        folder = tempfile.mkdtemp(dir=scratch)
        yield Path(folder, "output")
        shutil.rmtree(folder)


def _read_into_cache(source: Path) -> None:
    """Spare whoever runs first from being the only one to wait for the disk."""
    for path in filter(Path.is_file, source.rglob("*")):
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass


def main(orders: dict[str, Any]) -> None:
    data = Data(Path(orders["data"]), orders["scale"])
    with open(orders["pipe"], "w", buffering=1) as pipe, engines.started(orders["engine"]):
        for suite, name, contender in orders["entries"]:
            row = next(row for row in rows_of(suite) if row.name == name)
            result: dict[str, Any]
            try:
                with tempfile.TemporaryDirectory(dir=orders["scratch"]) as scratch:
                    if isinstance(row, Probe):
                        result = {"figures": list(map(asdict, row.measure(data, Path(scratch))))}
                    else:
                        result = race(row, contender, data, Path(scratch), orders["repeat"])
            except Exception as error:
                traceback.print_exc()
                result = {"error": traceback.format_exception_only(error)[0].splitlines()[0]}
            print(json.dumps(result), file=pipe)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
