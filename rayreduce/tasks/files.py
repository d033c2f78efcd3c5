"""A job's `files`, as one attempt sees them. All attempts on the node share their content."""

import os
import shutil
import tempfile
import threading
from collections.abc import Collection, Iterator, Mapping

from rayreduce.errors import RayReduceError
from rayreduce.spec import layout


class JobFiles(Mapping[str, str]):
    """A folder is the attempt's own, made of hard links, so what it adds there stays private."""

    def __init__(self, unpacked: str, stage: int, names: Collection[str]) -> None:
        self._unpacked, self._names = unpacked, names
        self._shared = os.path.join(unpacked, layout.FILES, str(stage))
        self._given: dict[str, str] = {}
        self._private: str | None = None
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __getitem__(self, name: str) -> str:
        if name not in self._names:
            raise KeyError(f"{name!r} is not among the job's files: {list(self._names)}")
        with self._lock:
            if name not in self._given:
                self._given[name] = self._path_of(name)
        return self._given[name]

    def check(self) -> None:
        """Fail if a file that this attempt was given has changed. Its mode does not stop root."""
        for name in self._given:
            for path in _files_in(os.path.join(self._shared, name)):
                if not layout.is_unchanged(path, self._unpacked):
                    raise RayReduceError(
                        f"A task changed {os.path.relpath(path, self._shared)}, one of the job's "
                        "files. They are read-only, since tasks share them. To change one, copy "
                        "it to a temporary folder first."
                    )

    def close(self) -> None:
        if self._private:
            shutil.rmtree(self._private, ignore_errors=True)

    def _path_of(self, name: str) -> str:
        if not os.path.isdir(shared := os.path.join(self._shared, name)):
            return shared
        self._private = self._private or tempfile.mkdtemp(dir=self._unpacked)
        return shutil.copytree(shared, os.path.join(self._private, name), copy_function=os.link)


def _files_in(path: str) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    return [os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names]
