"""Gives tasks on a local Ray the driver's current folder, variables, `sys.path` and umask."""

import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

_OF_THE_SLOT = re.compile(
    r"\w+_VISIBLE_(DEVICES|CORES|CHIPS|MODULES)|ONEAPI_DEVICE_SELECTOR|ZE_AFFINITY_MASK"
    r"|RBLN_DEVICES|OMP_NUM_THREADS"
)
"""The variables that say which of the node's accelerators and cores a slot may use."""


@dataclass(frozen=True)
class DriverEnvironment:
    folder: str | None
    environ: dict[str, str | None]
    """How the driver's variables differ from those that slots start with. None unsets."""
    path: tuple[str, ...]
    path_is_first: bool = False
    """Whether `path` goes before the slot's own. It does unless a `runtime_env` adds to that."""
    umask: int | None = None

    @staticmethod
    def here(inherited: Mapping[str, str], runtime_env: Mapping[str, Any]) -> "DriverEnvironment":
        """Capture this process's environment, except for what the job's `runtime_env` sets."""
        environ = dict(os.environ)
        changed = {name for name, _ in environ.items() ^ inherited.items()}
        changed -= (variables := runtime_env.get("env_vars", {})).keys()
        return DriverEnvironment(
            None if "working_dir" in runtime_env else os.getcwd(),
            {name: environ.get(name) for name in changed},
            tuple(os.path.abspath(entry) for entry in sys.path),
            runtime_env.keys() <= {"env_vars"} and "PYTHONPATH" not in variables,
            umask(),
        )

    def enter(self) -> None:
        """Apply it in a slot. The slot restores its own settings after the job."""
        with suppress(FileNotFoundError):  # the job's own paths are absolute
            os.chdir(self.folder or os.curdir)
        set_variables({k: v for k, v in self.environ.items() if not _OF_THE_SLOT.fullmatch(k)})
        both = [*self.path, *sys.path] if self.path_is_first else [*sys.path, *self.path]
        sys.path[:] = dict.fromkeys(both)
        if self.umask is not None:
            os.umask(self.umask)


def umask() -> int:
    with suppress(OSError, IndexError), open("/proc/self/status", "rb") as status:
        return int(status.read().split(b"Umask:")[1].split(maxsplit=1)[0], 8)
    mask = os.umask(0o077)  # elsewhere, the only way to read it is to set it
    os.umask(mask)
    return mask


def set_variables(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
