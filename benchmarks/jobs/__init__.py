"""The same jobs for every engine, one engine a file. Each reads one path and writes another."""

import pkgutil
from pathlib import Path

from benchmarks.harness.rows import Run


def job(name: str) -> Run:
    """The job `module.function`, imported when it first runs, as the peers are optional."""

    def run(source: Path, output: Path) -> object:
        return pkgutil.resolve_name(f"{__name__}.{name}")(source, output)

    return run
