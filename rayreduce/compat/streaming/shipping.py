"""The files that go with a Streaming job."""

import os
import shutil
from urllib.parse import quote

from rayreduce.compat.workspace import Layout
from rayreduce.errors import RayReduceError
from rayreduce.fs.listing import glob
from rayreduce.sizes import MiB

_LARGEST_SCRIPT = 64 * MiB  # a larger file that a command names is more likely its data


class Shipment:
    def __init__(self) -> None:
        self.files: dict[str, str] = {}
        """Locations, by the name that the job knows them under."""
        self.layout = Layout()

    def add(self, location: str, alias: str = "", unpack: bool = False) -> None:
        """Ship what `location`, which may be a glob, names."""
        if not (matches := glob(location)):
            raise RayReduceError(f"Cannot ship {location}: there is no such file.")
        for match in matches:
            name = alias or match.location.rstrip("/").rpartition("/")[2]
            self.ship(name, match.location, unpack=unpack)

    def ship(self, path: str, location: str, *, unpack: bool = False) -> None:
        """Make the file or folder at `location` appear at `path` in the working folder."""
        path = os.path.normpath(path)
        if not _is_inside(path):
            raise RayReduceError(f"{location} cannot be shipped as {path}. Give it a plain name.")
        name = quote(path, safe="") if "/" in path else path
        if self.files.setdefault(name, location) != location:
            raise RayReduceError(
                f"Both {self.files[name]} and {location} would be shipped as {path}. "
                "Rename one, as in PATH#NAME."
            )
        self.layout.paths[name] = path
        if unpack:
            self.layout.archives.add(name)

    def adopt(self, arguments: list[str]) -> list[str]:
        """Ship the local files that a command names, and return the command for the tasks.

        Under Hadoop's local runner a command sees the current folder, so it may rely on such files.
        """
        names = {location: self.layout.paths[name] for name, location in self.files.items()}
        if arguments and not self.holds(arguments[0]):
            arguments = [names.get(os.path.abspath(arguments[0]), arguments[0]), *arguments[1:]]
        for word in dict.fromkeys([*arguments, *" ".join(arguments).split()]):
            is_local = _is_inside(os.path.normpath(word)) and os.path.isfile(word)
            is_local &= "/" in word or not shutil.which(word)  # a stray file must not hide `sort`
            if is_local and not self.holds(word) and os.path.getsize(word) <= _LARGEST_SCRIPT:
                self.ship(word, os.path.abspath(word))
        return arguments

    def holds(self, path: str) -> bool:
        """Whether `path` is, or lies in, something that is shipped."""
        path = os.path.normpath(path)
        return any(f"{path}/".startswith(f"{shipped}/") for shipped in self.layout.paths.values())


def _is_inside(path: str) -> bool:
    return path.partition("/")[0] not in ("", ".", "..")
