"""A command's private folders: where it runs, keeps temporary files and leaves side files."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from rayreduce.context import context
from rayreduce.errors import RayReduceError
from rayreduce.formats.streams import copy_files
from rayreduce.fs.stores import store_of


@dataclass(frozen=True)
class Layout:
    """How the job's files appear in the working folder. By default each is a link of its name."""

    archives: set[str] = field(default_factory=set)
    """The names of the files that are unpacked."""
    paths: dict[str, str] = field(default_factory=dict)
    """The relative path of each file that does not appear under its own name."""


class Workspace:
    def __init__(self, root: str) -> None:
        self.root = root
        self.folder, self.scratch, self.output = (
            os.path.join(root, name) for name in ("work", "tmp", "output")
        )

    def keep_side_files(self) -> None:
        """Hand what the command left in `output` to the attempt, to be committed with it."""
        if not (found := store_of(self.output).files(self.output)):
            return
        if (folder := context().output_folder) is None:
            raise RayReduceError(
                f"A command wrote the side file {min(found)} in a task that has no output. "
                "Write it from the reducer."
            )
        copy_files(self.output, folder)


@contextmanager
def workspace(layout: Layout) -> Iterator[Workspace]:
    with tempfile.TemporaryDirectory(prefix="rayreduce-", ignore_cleanup_errors=True) as root:
        space = Workspace(root)
        for folder in (space.folder, space.scratch, space.output):
            os.mkdir(folder)
        for name, path in context().files.items():
            link = Path(space.folder, layout.paths.get(name, name))
            link.parent.mkdir(parents=True, exist_ok=True)
            if os.path.isfile(path):  # the job's own copy, which a shell may be asked to run
                os.chmod(path, 0o555)
            link.symlink_to(_unpacked(name, path) if name in layout.archives else path)
        yield space


def _unpacked(name: str, archive: str) -> str:
    """Unpack `archive` into a folder beside it, unless another task has, and return the folder."""
    import tarfile
    import zipfile

    folder = f"{archive}.unpacked"
    if os.path.isdir(folder):
        return folder
    with tempfile.TemporaryDirectory(dir=os.path.dirname(archive)) as parent:
        os.mkdir(partial := os.path.join(parent, "partial"))
        try:
            if tarfile.is_tarfile(archive):
                with tarfile.open(archive) as tar:
                    tar.extractall(partial, filter="tar")  # a virtualenv has absolute links
            else:
                with zipfile.ZipFile(archive) as zipped:
                    for member in zipped.infolist():
                        path = zipped.extract(member, partial)
                        if member.external_attr >> 16 & 0o100:
                            os.chmod(path, 0o755)
        except (tarfile.TarError, zipfile.BadZipFile, EOFError) as error:
            raise RayReduceError(
                f"Cannot unpack the archive {name}: {error}. Give a sound zip, jar or tar file."
            ) from None
        with suppress(OSError):  # another task was first
            os.rename(partial, folder)
    return folder
