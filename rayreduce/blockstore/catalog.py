"""The tree of files and folders. It decides what an edit means, and does no I/O.

Each edit is a log record, numbered by `(term, sequence)`, where a term identifies one writer of the
log. Every entry carries the number of the record that wrote it, and the catalog's clock is a
version vector: the last sequence seen of each term.

So any two copies can be merged. An entry that only one holds is new if the other's clock has not
reached it, and was deleted if it has. No tombstones are needed, and a stale copy cannot bring a
deleted file back.
"""

import errno
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from rayreduce.errors import RayReduceError, brief

MAX_PATH = 4096

Clock = Mapping[str, int]


class Entry(NamedTuple):
    file: str = ""
    """The id that names a file's blocks. A folder has none."""
    size: int = 0
    block_size: int = 1
    replication: int = 0
    modified: int = 0
    """Nanoseconds since the epoch."""
    term: str = ""
    sequence: int = 0

    @property
    def is_folder(self) -> bool:
        return not self.file

    @property
    def blocks(self) -> range:
        return range(-(-self.size // self.block_size))

    def block_length(self, index: int) -> int:
        return min(self.block_size, self.size - index * self.block_size)


Changes = list[tuple[str, Entry | None]]
"""Paths to set or, with None, to remove. A folder is set before, and removed after, its content."""


class Record(NamedTuple):
    """One edit in the log."""

    term: str
    sequence: int
    changes: Changes
    keepers: tuple[str, ...]


def normalize(path: str) -> str:
    """`/a/b`, from that, `rrfs:///a/b`, `a//b/` or `/a/./b`."""
    bare = path[5:] if path[:6].lower() == "rrfs:/" else path
    names = [name for name in bare.split("/") if name not in ("", ".")]
    clean = "/" + "/".join(names)
    if ".." in names or "\0" in clean:
        raise RayReduceError(f"An rrfs path cannot hold '..' or NUL, as {brief(path)} does.")
    try:
        length = len(clean.encode())
    except UnicodeEncodeError:
        raise RayReduceError(f"The name {brief(path)} is not UTF-8. Rename it.") from None
    if length > MAX_PATH:
        raise RayReduceError(f"An rrfs path has at most {MAX_PATH} bytes. Shorten {brief(path)}.")
    return clean


def parent(path: str) -> str:
    return path.rpartition("/")[0] or "/"


def covers(clock: Clock, other: Clock) -> bool:
    """Whether `clock` has seen every record that `other` has."""
    return all(clock.get(term, 0) >= sequence for term, sequence in other.items())


def _os_error(code: int, path: str) -> OSError:
    """The error that a local disk would raise."""
    return OSError(code, os.strerror(code), f"rrfs://{path}")


class Catalog:
    """Paths must be normalized. The `plan_` methods only return changes, for `apply` once
    logged."""

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {"/": Entry()}
        self.files: dict[str, Entry] = {}
        """The entries of files, by file id."""
        self.clock: dict[str, int] = {}
        self.keepers: tuple[str, ...] = ()
        """The ids of the stores that keep a copy of the log."""
        self._children: dict[str, set[str]] = {}

    def file(self, path: str) -> Entry:
        if (entry := self._existing(path)).is_folder:
            raise _os_error(errno.EISDIR, path)
        return entry

    def children(self, path: str) -> list[tuple[str, Entry]]:
        self._require_folder(path)
        return [(child, self.entries[child]) for child in sorted(self._children.get(path, ()))]

    def is_empty_folder(self, path: str) -> bool:
        entry = self.entries.get(path)
        return entry is not None and entry.is_folder and not self._children.get(path)

    def walk(self, path: str) -> Iterator[tuple[str, Entry]]:
        """`path` and everything under it, each folder before its content."""
        self._existing(path)
        pending = [path]
        while pending:
            yield (each := pending.pop()), self.entries[each]
            pending += sorted(self._children.get(each, ()), reverse=True)

    def plan_folder(self, path: str, parents: bool) -> Changes:
        missing: list[str] = []
        while path not in self.entries and (parents or not missing):
            missing.append(path)
            path = parent(path)
        self._require_folder(path)
        return [(each, Entry(modified=time.time_ns())) for each in reversed(missing)]

    def plan_file(self, path: str, entry: Entry, replace: bool) -> Changes:
        self._require_folder(parent(path))
        if old := self.entries.get(path):
            if old.is_folder:
                raise _os_error(errno.EISDIR, path)
            if not replace:
                raise _os_error(errno.EEXIST, path)
        return [(path, entry)]

    def plan_together(
        self, files: Iterable[tuple[str, Entry]], folders: Iterable[str], replace: bool
    ) -> Changes:
        """Make whichever of `folders` and their parents are missing, and then the files."""
        made = dict(change for folder in folders for change in self.plan_folder(folder, True))
        changes = list(made.items())
        for path, entry in files:
            if path in made:
                raise _os_error(errno.EISDIR, path)
            is_in_new_folder = parent(path) in made
            changes += [(path, entry)] if is_in_new_folder else self.plan_file(path, entry, replace)
        return changes

    def plan_delete(self, path: str, folder: bool, keep_folder: bool = False) -> Changes:
        if not folder:
            self.file(path)
        elif path == "/" and not keep_folder:
            raise _os_error(errno.EPERM, path)
        else:
            self._require_folder(path)
        deleted = list(self.walk(path))[1 if keep_folder else 0 :]
        return [(each, None) for each, _ in reversed(deleted)]

    def plan_move(self, source: str, target: str, replace: bool) -> Changes:
        entry = self._existing(source)
        if source == target:
            return []
        if not entry.is_folder:
            return [(source, None), *self.plan_file(target, entry, replace)]
        if target.startswith(source.rstrip("/") + "/"):
            raise RayReduceError(f"Cannot move rrfs://{source} into itself. Name another target.")
        self._require_folder(parent(target))
        if target in self.entries and (self.children(target) or not replace):
            raise _os_error(errno.ENOTEMPTY if replace else errno.EEXIST, target)
        moved = [(normalize(target + each[len(source) :]), e) for each, e in self.walk(source)]
        return [*self.plan_delete(source, folder=True), *moved]

    def record(self, term: str, changes: Changes, keepers: tuple[str, ...]) -> Record:
        """The next record of `term`. One term must never have two writers at a time."""
        sequence = self.clock.get(term, 0) + 1
        stamped = [(path, e and e._replace(term=term, sequence=sequence)) for path, e in changes]
        return Record(term, sequence, stamped, keepers)

    def apply(self, record: Record) -> list[Entry]:
        """Apply a record. Returns the files that it removed, whose blocks can be deleted."""
        self.clock[record.term] = record.sequence
        self.keepers = record.keepers
        return self.change(record.changes)

    def change(self, changes: Changes) -> list[Entry]:
        replaced = []
        for path, entry in changes:
            if (old := self.entries.pop(path, None)) and self.files.pop(old.file, None):
                replaced.append(old)
            if entry is None:
                self._children[parent(path)].discard(path)
                self._children.pop(path, None)
                continue
            self.entries[path] = entry
            self._children.setdefault(parent(path), set()).add(path)
            if entry.file:
                self.files[entry.file] = entry
        return [old for old in replaced if old.file not in self.files]

    def merge(self, other: "Catalog", term: str) -> list[Entry]:
        """Merge in the edits that only `other` has. Returns the files that this removed.

        Where both wrote to one path, the folder or the later file keeps the name and the other file
        gets `.conflict-<id>` after it. Such repairs are stamped as a record of `term`.
        """
        if covers(self.clock, other.clock):
            return []
        kept = [*self._survivors(other), *(e for e in other._survivors(self) if self._is_new(e[1]))]
        # Newest first, and the same order on every node.
        kept.sort(key=lambda found: (-found[1].modified, found))
        if covers(other.clock, self.clock):
            self.keepers = other.keepers
        for each, sequence in other.clock.items():
            self.clock[each] = max(sequence, self.clock.get(each, 0))
        repaired = Entry(term=term, sequence=self.clock.get(term, 0) + 1)

        tree = {"/": Entry()} | {path: entry for path, entry in kept if entry.is_folder}
        for path, _ in kept:
            while (path := parent(path)) not in tree:
                tree[path] = repaired
        placed = set()
        for path, entry in kept:
            if entry.file and entry.file not in placed:
                placed.add(entry.file)
                if path in tree:
                    path = f"{path}.conflict-{entry.file}"
                    entry = entry._replace(term=term, sequence=repaired.sequence)
                tree[path] = entry
        if any(self._is_new(entry) for entry in tree.values()):
            self.clock[term] = repaired.sequence

        del tree["/"]
        return self.change([*self.plan_delete("/", True, True), *sorted(tree.items())])

    def _survivors(self, other: "Catalog") -> list[tuple[str, Entry]]:
        """The entries that `other` has not deleted."""
        return [
            (path, entry)
            for path, entry in self.entries.items()
            if other.entries.get(path) == entry or other._is_new(entry)
        ]

    def _is_new(self, entry: Entry) -> bool:
        return entry.sequence > self.clock.get(entry.term, 0)

    def _existing(self, path: str) -> Entry:
        if (entry := self.entries.get(path)) is None:
            raise _os_error(errno.ENOENT, path)
        return entry

    def _require_folder(self, path: str) -> None:
        if not self._existing(path).is_folder:
            raise _os_error(errno.ENOTDIR, path)
