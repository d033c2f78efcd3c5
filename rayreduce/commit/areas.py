"""Where files wait, hidden, until a commit gives them their final names.

An area is a folder under OUTPUT/_temporary. Once it is discarded, nothing in it can be published
and no further change can be made through it. This fences off a process that was presumed dead but
was only slow.
"""

import os
import secrets
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import BinaryIO, NamedTuple

from rayreduce.commit.record import TEMPORARY
from rayreduce.errors import RayReduceError
from rayreduce.fs.stores import Entry, store_of
from rayreduce.fs.stores.base import FileChanged
from rayreduce.fs.uris import address_of, join, name_of

CLAIM = "claim"
"""The file that marks an area as open. An area that was deleted and recreated lacks it."""

PARTS = "attempt-"
"""The prefix of the name of a draft that holds parts."""

_HIDDEN = "~"  # added to the name of a file that is kept for a resume

Tick = Callable[[], None]


class Staged(NamedTuple):
    name: str
    """Where the file will be, relative to the output."""
    size: int
    source: str
    """Where it was written, relative to its area."""
    upload: str = ""
    """On S3, the open upload that holds it."""
    area: str = ""
    """The area of an earlier run, if a resume has taken the file over from it."""


class AreaGone(RayReduceError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what} has gone, and the job's work with it: it was deleted, or another job has "
            "committed to the same output or partition, or has resumed this one. Let one job at "
            "a time write there."
        )
        self.what = what

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return AreaGone, (self.what,)


def area_of(output: str, name: str) -> "Area":
    if output.startswith("s3://"):
        from rayreduce.commit.uploads import UploadArea

        return UploadArea(output, name)
    return Area(output, name)


class Area:
    """An area on a store that can move files. For S3, see `UploadArea`."""

    def __init__(self, output: str, name: str) -> None:
        self.output, self.name, self.store = output, name, store_of(output)
        self.folder = join(output, TEMPORARY, name)

    def location_of(self, file: Staged) -> str:
        return join(self.output, TEMPORARY, file.area or self.name, file.source)

    def find(self, files: Iterable[Staged]) -> dict[str, Entry]:
        """List every file in the areas that hold `files`, by its path relative to its area."""
        folders = {join(self.output, TEMPORARY, file.area or self.name) for file in files}
        return {name: entry for each in folders for name, entry in self.store.files(each).items()}

    def read(self, name: str) -> bytes | None:
        """The content of a small file in the area, or None if it is missing."""
        with suppress(FileNotFoundError, FileChanged):
            if file := self.store.file(join(self.folder, name)):
                return self.store.read(file)
        return None

    def note(self, name: str, data: bytes) -> None:
        """Write a small file into the area, atomically."""
        self.write(join(TEMPORARY, self.name, name), data)

    def is_open(self) -> bool:
        return self.store.file(join(self.folder, CLAIM)) is not None

    def check(self) -> None:
        if not self.is_open():
            raise AreaGone(self.folder)

    def close(self) -> None:
        self.store.delete(join(self.folder, CLAIM))

    def discard(self, placed: Collection[Staged] = ()) -> None:
        """Close the area and delete it. The `placed` files are published and need no clean-up."""
        self.close()
        self.store.delete_tree(self.folder)

    def keep_only(self, files: Collection[Staged]) -> None:
        """Delete the drafts that hold none of these files."""
        wanted = {file.source.partition("/")[0] for file in files}
        drafts = (e for name, e in self.store.listing(self.folder, False) if name not in wanted)
        list(self.store.each(self.store.delete_tree, [e.location for e in drafts if e.is_folder]))

    def hide(self, files: Iterable[Staged], tick: Tick) -> None:
        """Rename kept files so that `**/*.parquet` misses them. Not all readers skip _temporary."""
        self._rename(files, "", _HIDDEN, tick)

    def reveal(self, files: Iterable[Staged], tick: Tick) -> None:
        self._rename(files, _HIDDEN, "", tick)

    def _rename(self, files: Iterable[Staged], old: str, new: str, tick: Tick) -> None:
        def rename(location: str) -> None:
            with suppress(FileNotFoundError, FileExistsError):
                self.store.move(location + old, location + new)

        if self.store.has_folders:  # on an object store, a rename would copy the data
            for _ in self.store.each(rename, map(self.location_of, files)):
                tick()

    def try_out(self) -> None:
        """Test the store operations that a commit needs beyond those of `write` and `discard`."""

    def draft(self, name: str, prefix: str | None, *, is_read_back: bool = False) -> "Draft":
        """A new draft, whose files will be published under `prefix`, or never if that is None."""
        return Draft(self, join(self.folder, name), prefix or "")

    def write(self, name: str, data: bytes) -> None:
        """Write a small file into the output atomically.

        Raises `AreaGone` if the area is closed.
        """
        source = f"file-{secrets.token_hex(8)}"
        with self._explained():
            self.store.write(join(self.folder, source), data)
        self.check()
        try:
            is_placed = self._move_out(file := Staged(name, len(data), source))
        except FileExistsError:
            self.remove([Entry(join(self.output, name), 0)], lambda: None)
            is_placed = self._move_out(file)
        if not is_placed:
            raise AreaGone(self.folder)

    def remove(self, files: Sequence[Entry], tick: Tick) -> None:
        """Remove files from the output. Raises `AreaGone` if the area is closed."""

        def remove(file: Entry) -> None:
            if not self.store.has_folders:
                self.check()
                self.store.delete_unchanged(file)
                return
            try:
                self.store.move(file.location, join(self.folder, secrets.token_hex(8)))
            except FileNotFoundError:
                if self.store.file(file.location):
                    self.check()
                    raise

        for _ in self.store.each(remove, files):
            tick()
        self.check()

    def verify(self, files: Sequence[Staged], tick: Tick) -> None:
        """Raise an error unless every file exists and has the size that its task wrote."""
        for file, size in zip(files, self.sizes(files, tick), strict=True):
            if size is None:
                raise AreaGone(self.location_of(file))
            if size != file.size:
                raise RayReduceError(
                    f"{self.location_of(file)} has {size:,} bytes, but its task wrote "
                    f"{file.size:,}. Something else has changed it, or a task left it open."
                )

    def sizes(self, files: Sequence[Staged], tick: Tick) -> list[int | None]:
        """The current size of each file, or None for one that is missing."""
        found = self.find(files)
        return [found[file.source].size if file.source in found else None for file in files]

    def restage(self, file: Staged, now: Entry) -> Staged:
        """Stage a file again after its content has changed."""
        return file._replace(size=now.size)

    def place(self, files: Sequence[Staged], tick: Tick) -> None:
        """Move each file to its final name, skipping any that is no longer in the area.

        Use `has_placed` afterwards to check that each one arrived.
        """
        for _ in self.store.each(self._place, files):
            tick()

    def _place(self, file: Staged) -> bool:
        with suppress(FileExistsError):  # a process that took over the commit moved it first
            return self._move_out(file)
        return False

    def _move_out(self, file: Staged) -> bool:
        source, target = self.location_of(file), join(self.output, file.name)
        for _ in range(10):
            try:
                self.store.move(source, target)
                return True
            except FileNotFoundError:
                if not self.store.file(source):
                    return False
                self.store.make_folder(target.rpartition("/")[0], parents=True)
        raise OSError(f"Cannot move {source} to {target}.")

    def has_placed(self, file: Staged, found: Entry, old_version: str | None) -> bool:
        """Whether the entry `found` at a file's final name is that file, and not an old one."""
        return found.size == file.size and found.version != old_version

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            self.check()
            raise


_drafts: dict[str, "Draft"] = {}


def draft_at(location: str) -> "Draft | None":
    """The draft that this process is writing at a location, if there is one."""
    return next((d for f, d in list(_drafts.items()) if location.startswith(f"{f}/")), None)


class Draft:
    """A folder that one attempt fills. Formats know it only by its location."""

    def __init__(self, area: Area, folder: str, prefix: str) -> None:
        self.area, self.folder, self._prefix = area, folder.removesuffix("/"), prefix
        self._made: set[str] = set()

    def __enter__(self) -> "Draft":
        self._make_folder(self.folder)
        _drafts[self.folder] = self
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        _drafts.pop(self.folder, None)
        # Whatever the error says, a discarded area is its likely cause.
        if isinstance(error, OSError | FileChanged):
            self.area.check()

    def _make_folder(self, folder: str) -> None:
        """Make a folder and its parents, but never the area: a stale attempt would recreate it."""
        if folder != self.area.folder and folder not in self._made:
            self._make_folder(folder.rpartition("/")[0])
            try:
                self.area.store.make_folder(folder, parents=False)
            except FileNotFoundError:
                raise AreaGone(self.area.folder) from None
            self._made.add(folder)

    def create(self, location: str) -> BinaryIO:
        self._make_folder(location.rpartition("/")[0])
        return self.area.store.create(location)

    def move(self, source: str, target: str) -> None:
        try:
            self.area.store.move(source, target)
        except FileExistsError:
            self.area.store.delete(target)
            self.area.store.move(source, target)

    def files(self) -> list[Staged]:
        found = [entry for _, entry in sorted(self.area.store.listing(self.folder, True))]
        for link in (entry for entry in found if entry.is_link):
            _replace_by_copy(link)
        self.area.check()
        return [self._staged(entry.location, entry.size) for entry in found if not entry.is_folder]

    def _staged(self, location: str, size: int, upload: str = "") -> Staged:
        address_of(location)  # refuses a name that is not text
        name = self._prefix + location.removeprefix(f"{self.folder}/")
        return Staged(name, size, location.removeprefix(f"{self.area.folder}/"), upload)


def _replace_by_copy(link: Entry) -> None:
    """Replace a link with a copy of its target, since an output must not contain links."""
    if link.is_folder or link.is_dead_link:
        raise RayReduceError(
            f"The side file {name_of(link.location)} is a link to a folder, or to nothing. "
            "Write the files themselves."
        )
    target = os.path.realpath(link.location)
    os.remove(link.location)
    shutil.copyfile(target, link.location)
