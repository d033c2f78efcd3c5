"""The same jobs for every engine, one engine a file. Each reads one path and writes another."""

import pkgutil
from collections.abc import Callable
from pathlib import Path


def job(name: str) -> Callable[[Path, Path], object]:
    """The job `module.function`, imported when it first runs, as the peers are optional."""

    def run(source: Path, output: Path) -> object:
        return pkgutil.resolve_name(f"{__name__}.{name}")(source, output)

    return run
