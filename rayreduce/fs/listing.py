"""Which files a path, a folder or a glob names."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from pyarrow.fs import FileSelector, FileType

from rayreduce.errors import RayReduceError
from rayreduce.fs.uris import join, resolve

_WILDCARD = re.compile(r"[*?\[]")
_ALTERNATIVES = re.compile(r"\{([^{}]*,[^{}]*)\}")


class Entry(NamedTuple):
    location: str
    size: int
    is_folder: bool = False


def is_hidden(name: str) -> bool:
    return name.startswith(("_", "."))


def stat(location: str) -> Entry | None:
    filesystem, path = resolve(location)
    info = filesystem.get_file_info(path)
    if info.type == FileType.NotFound:
        return None
    if info.type == FileType.Unknown:
        raise RayReduceError(f"{location} is not a regular file. Save its content to one first.")
    return Entry(location, info.size or 0, info.type == FileType.Directory)


def children(folder: str, *, recursive: bool = False) -> dict[str, Entry]:
    """What a folder holds, hidden names too, by sorted relative path. Nothing if it is missing."""
    filesystem, path = resolve(folder)
    found = {}
    for info in filesystem.get_file_info(FileSelector(path, True, recursive)):
        if info.type in (FileType.File, FileType.Directory):
            name = info.path.removeprefix(path).strip("/")
            found[name] = Entry(join(folder, name), info.size or 0, not info.is_file)
    return dict(sorted(found.items()))


def glob(pattern: str) -> list[Entry]:
    """What `*`, `**`, `?`, `[a-z]` and `{a,b}` match. A name that exists is taken as it is."""
    if entry := stat(pattern):
        return [entry]
    if choice := _ALTERNATIVES.search(pattern):
        before, after = pattern[: choice.start()], pattern[choice.end() :]
        return sorted({e for each in choice[1].split(",") for e in glob(before + each + after)})
    if not (wildcard := _WILDCARD.search(pattern)):
        return []
    cut = pattern.rfind("/", 0, wildcard.start()) + 1
    root = stat(pattern[:cut])
    return sorted(set(_match(root, pattern[cut:].rstrip("/").split("/")))) if root else []


def _match(entry: Entry, parts: list[str]) -> Iterator[Entry]:
    if not parts:
        yield entry
    elif entry.is_folder:
        part, *rest = parts
        if part == "**":
            yield from _match(entry, rest)
        for name, child in children(entry.location).items():
            if fnmatchcase(name, part) and (is_hidden(part) or not is_hidden(name)):
                yield from _match(child, parts if part == "**" else rest)


def list_files(source: str) -> list[Entry]:
    """The files of a job's input, in sorted order. Folders are read recursively."""
    matches = glob(source)
    if not matches:
        raise RayReduceError(f"The input {source} matches nothing. Check its path or pattern.")
    files = {entry for entry in matches if not entry.is_folder}
    for folder in (entry.location for entry in matches if entry.is_folder):
        files.update(
            entry
            for name, entry in children(folder, recursive=True).items()
            if not entry.is_folder and not any(map(is_hidden, name.split("/")))
        )
    return sorted(files)
