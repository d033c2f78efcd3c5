"""Which files a path, a folder or a glob names."""

import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from stat import S_ISDIR, S_ISREG
from typing import NamedTuple

from pyarrow.fs import FileSelector, FileType

from rayreduce.errors import RayReduceError
from rayreduce.fs.uris import is_local, join, resolve

_HIDDEN = ("_", ".")
_WILDCARD = re.compile(r"[*?\[]")
_ALTERNATIVES = re.compile(r"\{([^{}]*,[^{}]*)\}")


class Entry(NamedTuple):
    location: str
    size: int
    is_folder: bool = False


def is_hidden(name: str) -> bool:
    return name.startswith(_HIDDEN)


def stat(location: str) -> Entry | None:
    filesystem, path = resolve(location)
    info = filesystem.get_file_info(path)
    if info.type == FileType.NotFound:
        return None
    if info.type == FileType.Unknown:
        raise RayReduceError(f"{location} is not a regular file. Save its content to one first.")
    return Entry(location, info.size or 0, info.type == FileType.Directory)


def children(folder: str, *, recursive: bool = False, strict: bool = False) -> dict[str, Entry]:
    """What a folder holds, hidden names too, by sorted relative path. Nothing if it is missing.

    Links are followed, but not back up to a folder that holds them. With `strict`, a visible
    one that leads nowhere is an error, where otherwise it is left out.
    """
    if is_local(folder):
        return dict(sorted(_local_children(folder, recursive, strict)))
    filesystem, path = resolve(folder)
    found = {}
    for info in filesystem.get_file_info(FileSelector(path, True, recursive)):
        if info.type in (FileType.File, FileType.Directory):
            name = info.path.removeprefix(path).strip("/")
            found[name] = Entry(join(folder, name), info.size or 0, not info.is_file)
    return dict(sorted(found.items()))


def _local_children(folder: str, recursive: bool, strict: bool) -> Iterator[tuple[str, Entry]]:
    pending = [""]
    while pending:
        prefix = pending.pop()
        try:
            items = list(os.scandir(join(folder, prefix)))
        except FileNotFoundError:
            continue
        for item in items:
            name = prefix + item.name
            try:
                status = item.stat()
            except OSError as error:
                if not item.is_symlink() and not isinstance(error, FileNotFoundError):
                    raise
                if strict and item.is_symlink() and not _is_under_hidden(name):
                    raise RayReduceError(
                        f"The link {item.path} leads nowhere. Mend it or delete it."
                    ) from None
                continue
            if S_ISREG(status.st_mode):
                yield name, Entry(item.path, status.st_size)
            elif S_ISDIR(status.st_mode) and not (item.is_symlink() and _is_loop(Path(item.path))):
                yield name, Entry(item.path, 0, is_folder=True)
                if recursive:
                    pending.append(f"{name}/")


def _is_loop(link: Path) -> bool:
    return any(map(link.samefile, link.parents))


def _is_under_hidden(path: str) -> bool:
    return any(map(is_hidden, path.split("/")))


def glob(pattern: str, hidden: tuple[str, ...] = _HIDDEN) -> list[Entry]:
    """What `*`, `**`, `?`, `[a-z]` and `{a,b}` match. A name that exists is taken as it is.

    A wildcard at the start of a name does not match the `hidden` prefixes.
    """
    if entry := stat(pattern):
        return [entry]
    if choice := _ALTERNATIVES.search(pattern):
        before, after = pattern[: choice.start()], pattern[choice.end() :]
        patterns = [before + each + after for each in choice[1].split(",")]
        return sorted({entry for each in patterns for entry in glob(each, hidden)})
    if not (wildcard := _WILDCARD.search(pattern)):
        return []
    cut = pattern.rfind("/", 0, wildcard.start()) + 1
    root, parts = stat(pattern[:cut]), pattern[cut:].rstrip("/").split("/")
    return sorted(set(_match(root, parts, hidden))) if root else []


def _match(entry: Entry, parts: list[str], hidden: tuple[str, ...]) -> Iterator[Entry]:
    if not parts:
        yield entry
    elif entry.is_folder:
        part, *rest = parts
        if part == "**":
            yield from _match(entry, rest, hidden)
        for name, child in children(entry.location).items():
            if (name == part or fnmatchcase(name, part)) and (
                part.startswith(hidden) or not name.startswith(hidden)
            ):
                yield from _match(child, parts if part == "**" else rest, hidden)


def list_files(source: str) -> list[Entry]:
    """The files of a job's input, in sorted order. Folders are read recursively."""
    matches = glob(source)
    if not matches:
        raise RayReduceError(f"The input {source} matches nothing. Check its path or pattern.")
    files = {entry for entry in matches if not entry.is_folder}
    for folder in (entry.location for entry in matches if entry.is_folder):
        files.update(
            entry
            for name, entry in children(folder, recursive=True, strict=True).items()
            if not entry.is_folder and not _is_under_hidden(name)
        )
    return sorted(files)
