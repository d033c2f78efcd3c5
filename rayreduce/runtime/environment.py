"""On a local run, a task finds what it would find in the driver, though its slot is older."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class DriverEnvironment:
    folder: str | None
    environ: dict[str, str | None]
    """How the driver's variables differ from those that slots start with. None unsets."""
    path: tuple[str, ...]

    @staticmethod
    def here(inherited: Mapping[str, str], runtime_env: Mapping[str, Any]) -> "DriverEnvironment":
        """What the job's `runtime_env` sets is left to it."""
        environ = dict(os.environ)
        changed = {name for name, _ in environ.items() ^ inherited.items()}
        changed -= runtime_env.get("env_vars", {}).keys()
        return DriverEnvironment(
            None if "working_dir" in runtime_env else os.getcwd(),
            {name: environ.get(name) for name in changed},
            tuple(os.path.abspath(entry) for entry in sys.path),
        )

    @contextmanager
    def entered(self) -> Iterator[None]:
        environ, path = {name: os.environ.get(name) for name in self.environ}, sys.path[:]
        with suppress(FileNotFoundError):  # the job's own paths are absolute
            os.chdir(self.folder or os.curdir)
        _set_variables(self.environ)
        sys.path += [entry for entry in self.path if entry not in path]
        try:
            yield
        finally:
            _set_variables(environ)
            sys.path[:] = [entry for entry in sys.path if entry in path or entry not in self.path]


def _set_variables(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
