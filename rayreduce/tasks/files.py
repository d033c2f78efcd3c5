"""A job's `files`, as one attempt sees them. All attempts on the node share their content."""

import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from importlib.machinery import EXTENSION_SUFFIXES
from types import ModuleType

from rayreduce.errors import RayReduceError
from rayreduce.spec import layout
from rayreduce.spec.broadcast import running_load


class JobFiles(Mapping[str, str]):
    """The local path of each of the job's files, by name.

    For a folder, the attempt gets its own copy made of hard links, so what it adds there stays
    private. A broadcast's `load` gets its own copy too, which lasts as long as the loaded value.
    """

    def __init__(self, unpacked: str, stage: int, names: Collection[str]) -> None:
        self._unpacked, self._names = unpacked, names
        self._shared = os.path.join(unpacked, layout.FILES, str(stage))
        self._given: set[str] = set()
        self._at_end = ExitStack()
        self._copies: dict[ExitStack, str] = {}
        """Each copy's path, by the stack that will remove it. A copy has all the files."""
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __getitem__(self, name: str) -> str:
        if name not in self._names:
            raise KeyError(f"{name!r} is not among the job's files: {list(self._names)}")
        with self._lock:
            self._given.add(name)
            if load := running_load.get():
                return os.path.join(self._copy(load, None), name)
            if os.path.isdir(shared := os.path.join(self._shared, name)):
                return os.path.join(self._copy(self._at_end, self._unpacked), name)
        return shared

    def check(self) -> None:
        """Fail if a file that this attempt was given has changed."""
        for name in self._names if self._copies else self._given:
            for path in _files_in(os.path.join(self._shared, name)):
                if not layout.is_unchanged(path, self._unpacked):
                    raise RayReduceError(
                        f"A task changed {os.path.relpath(path, self._shared)}, one of the job's "
                        "files. They are read-only, since tasks share them. To change one, copy "
                        "it to a temporary folder first."
                    )

    def close(self) -> None:
        self._at_end.close()

    def _copy(self, owner: ExitStack, parent: str | None) -> str:
        if owner not in self._copies:
            folder = tempfile.mkdtemp(prefix="rayreduce-files-", dir=parent)
            owner.callback(remove, folder)
            shutil.copytree(self._shared, os.path.join(folder, "files"), copy_function=_link)
            self._copies[owner] = os.path.join(folder, "files")
        return self._copies[owner]


def remove(folder: str) -> None:
    """Remove a copy, and forget the modules imported from it so that they are imported afresh."""
    inside = os.path.join(folder, "")
    places = {name: _place_of(module) for name, module in sys.modules.copy().items()}
    imported = {name: place for name, place in places.items() if place.startswith(inside)}
    compiled = {  # such a package cannot be imported twice
        name.partition(".")[0]
        for name, place in imported.items()
        if place.endswith(tuple(EXTENSION_SUFFIXES))
    }
    for name in imported:
        if name.partition(".")[0] not in compiled:
            sys.modules.pop(name, None)
    for entry in [entry for entry in sys.path if str(entry).startswith(inside)]:
        sys.path.remove(entry)
    layout.remove(folder)


def _place_of(module: object) -> str:
    if not issubclass(type(module), ModuleType):
        return ""
    # This way does not make a lazy module load.
    namespace = object.__getattribute__(module, "__dict__")
    return str(namespace.get("__file__") or "")


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # another file system, or one without links
        shutil.copy2(source, target)


def _files_in(path: str) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    return [os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names]
