"""`directory=`: one part in each of the subfolders that the records choose."""

import os
import re
from collections.abc import Callable
from contextlib import closing
from datetime import date
from numbers import Number
from typing import Any
from uuid import UUID

import numpy as np

from rayreduce.errors import RayReduceError, brief
from rayreduce.formats.ipc import as_rows
from rayreduce.formats.protocols import RecordWriter
from rayreduce.formats.spool import Spool, check_length, check_unused
from rayreduce.fs.uris import join
from rayreduce.guard import guarded
from rayreduce.records.batch import Batch

Directory = Callable[[Any, Any], Any]

# What would hide a folder from the next job, pass for a part, or be unsafe to show or to store.
_UNSAFE = re.compile(r"^[_.]|^p(?=art-)|[\x00-\x1f\x7f-\x9f\\\ud800-\udfff]")


def subfolder(name: str) -> str:
    """The relative path for a name that `directory=` gave: not hidden, and inside the output."""
    steps = [step for step in name.split("/") if step not in ("", ".")]
    if name.startswith("/") or ".." in steps:
        raise RayReduceError(
            f"directory= returned {brief(name)}, which leads outside the output folder. "
            'Return a relative name; urllib.parse.quote(name, safe="") escapes its slashes.'
        )
    path = "/".join(_UNSAFE.sub(_percent_encoded, step) for step in steps)
    check_length(path, f"directory= returned {brief(name)}")
    return path


def _percent_encoded(match: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in match[0].encode("utf-8", "surrogatepass"))


@guarded
def _as_text(name: Any) -> str:
    if name is None:
        return ""
    if isinstance(name, str | bytes | os.PathLike):
        return os.fsdecode(name)
    if isinstance(name, Number | date | UUID):
        return str(name)
    if isinstance(name, tuple):
        return "/".join(str(step) if step in (None, "") else _as_text(step) for step in name)
    raise RayReduceError(f"directory= must return a folder's name, not {brief(name)}.")


class DirectoryWriter:
    """Spools the records, then writes each folder's part in turn, so only one file is open."""

    def __init__(
        self, choose: Directory, open: Callable[[str], RecordWriter], folder: str, name: str
    ) -> None:
        self._choose, self._open, self._folder, self._name = guarded(choose), open, folder, name
        self._paths: dict[str, int] = {}
        self._numbers: dict[str, int] = {}
        self._spool = Spool()

    def write(self, batch: Batch) -> None:
        columns = as_rows(batch)  # before the function can change a value
        names = [self._choose(key, value) for key, value in batch]
        if set(map(type, names)) != {str}:
            names = list(map(_as_text, names))
        for name in dict.fromkeys(names):
            if name not in self._numbers:
                self._numbers[name] = self._paths.setdefault(subfolder(name), len(self._paths))
        self._spool.add(columns, np.fromiter(map(self._numbers.get, names), np.int64))

    def close(self) -> None:
        with closing(self._spool):
            for path, number in self._paths.items():
                location = join(self._folder, *filter(None, (path, self._name)))
                check_unused(location, path, "directory=")
                with closing(self._open(location)) as writer:
                    for rows in self._spool.rows_for(number):
                        writer.write(Batch(*rows.columns))
