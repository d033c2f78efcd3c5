"""Finds the files that a path, a folder or a glob names."""

import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

from rayreduce.errors import RayReduceError
from rayreduce.fs.stores import Entry as Entry
from rayreduce.fs.stores import store_of
from rayreduce.fs.stores.base import BlockLocation
from rayreduce.fs.uris import join, name_of, path_of

_HIDDEN = ("_", ".")
_WILDCARD = re.compile(r"[*?\[]")
_SPECIAL_NAME = re.compile(r"[^/*?\[{]*[*?\[{][^/]*")
_ALTERNATIVES = re.compile(r"\{([^{}]*,[^{}]*)\}")


def is_hidden(path: str, is_folder: bool = False, hidden: tuple[str, ...] = _HIDDEN) -> bool:
    """Whether any component of a relative path is hidden. A partition such as `_day=1` is not."""
    if not is_folder and "/" not in path:
        return path.startswith(hidden)
    *folders, last = (f"{path}/" if is_folder else path).split("/")
    return last.startswith(hidden) or any(
        name.startswith(hidden) and not (name.startswith("_") and "=" in name) for name in folders
    )


def stat(location: str) -> Entry | None:
    return store_of(location).stat(location)


def block_locations(files: Sequence[str]) -> list[Sequence[BlockLocation]]:
    """The block locations of each file. All the files must be in one store."""
    return store_of(files[0]).block_locations(files) if files else []


def children(folder: str, *, recursive: bool = False, strict: bool = False) -> dict[str, Entry]:
    """A folder's entries, hidden ones included, by sorted relative path. Empty if it is missing.

    A broken link is left out. With `strict` it is an error, unless it is hidden.
    """
    found = sorted(store_of(folder).listing(folder, recursive))
    if strict:
        refuse_dead_links(e for name, e in found if e.is_dead_link and not is_hidden(name))
    return {name: entry for name, entry in found if not entry.is_dead_link}


def refuse_dead_links(entries: Iterable[Entry]) -> None:
    for entry in entries:
        if entry.is_dead_link:
            raise RayReduceError(f"The link {entry.location} leads nowhere. Fix it or delete it.")


def glob(pattern: str, hidden: tuple[str, ...] = _HIDDEN, *, strict: bool = False) -> list[Entry]:
    return Glob(hidden, strict=strict).match(pattern)


def would_match(pattern: str, location: str) -> bool:
    """Whether a pattern would name a file, or a folder above it, if that file were there."""
    if choice := _ALTERNATIVES.search(pattern):
        before, after = pattern[: choice.start()], pattern[choice.end() :]
        return any(would_match(before + each + after, location) for each in choice[1].split(","))
    return _leads_to(pattern.rstrip("/").split("/"), location.split("/"))


def _leads_to(parts: list[str], names: list[str]) -> bool:
    if not parts or not names:
        return not parts
    if parts[0] == "**":
        return _leads_to(parts[1:], names) or _leads_to(parts, names[1:])
    is_match = names[0] == parts[0] or fnmatchcase(names[0], parts[0])
    return is_match and _leads_to(parts[1:], names[1:])


class Glob:
    """Matches `*`, `**`, `?`, `[a-z]` and `{a,b}`. A name that exists is taken literally.

    A wildcard at the start of a name does not match the `hidden` prefixes. With `strict`, it is an
    error to match a broken link, or to find nothing for one of `{a,b}`, unless the braces come
    after a wildcard and so only narrow it.
    """

    def __init__(self, hidden: tuple[str, ...] = _HIDDEN, *, strict: bool = False) -> None:
        self._hidden, self._strict = hidden, strict
        self.listed: dict[str, list[tuple[str, Entry]]] = {}
        """The listing of each folder searched, by its location without the trailing slash."""

    def match(self, pattern: str) -> list[Entry]:
        return sorted(set(self._match(pattern, len(pattern) - len(path_of(pattern)))))

    def _match(self, pattern: str, start: int) -> list[Entry]:
        """Match `pattern`, taking its first `start` characters literally."""
        store = store_of(pattern)
        if entry := store.stat(pattern):
            return [entry]
        while (special := _SPECIAL_NAME.search(pattern, start)) and special.end() < len(pattern):
            if not store.can_list or not store.stat(pattern[: special.end() + 1]):
                break
            start = special.end()
        wildcard = _WILDCARD.search(pattern, start)
        if choice := _ALTERNATIVES.search(pattern, start):
            is_list = not wildcard or wildcard.start() > choice.start()
            before, after = pattern[: choice.start()], pattern[choice.end() :]
            found: list[Entry] = []
            for each in (before + member + after for member in choice[1].split(",")):
                found += (matches := self._match(each, start))
                if self._strict and is_list and not matches:
                    raise RayReduceError(
                        f"The input {each} matches nothing. Check its path, or take it out of "
                        f"{choice[0]}."
                    )
            return found
        cut = pattern.rfind("/", 0, wildcard.start()) + 1 if wildcard else 0
        if not cut or not (root := store.stat(pattern[:cut])):
            return []
        return self._descend(root, pattern[cut:].rstrip("/").split("/"))

    def _descend(self, root: Entry, parts: list[str]) -> list[Entry]:
        found = [root]
        for part in filter(None, parts):
            if part == "**":
                level = found
                while level := list(self._matching(level, "*")):
                    found = found + level
            else:
                found = list(self._matching(found, part))
        return found

    def _matching(self, entries: list[Entry], part: str) -> Iterator[Entry]:
        folders = list(dict.fromkeys(e.location.removesuffix("/") for e in entries if e.is_folder))
        if new := [folder for folder in folders if folder not in self.listed]:
            store = store_of(join(new[0], ""))
            listings = store.each(lambda folder: list(store.listing(f"{folder}/", False)), new)
            self.listed.update(zip(new, listings, strict=True))
        for folder in folders:
            for path, entry in self.listed[folder]:
                name = name_of(path)
                if (name == part or fnmatchcase(name, part)) and (
                    part.startswith(self._hidden)
                    or not is_hidden(name, entry.is_folder, self._hidden)
                ):
                    if self._strict:
                        refuse_dead_links([entry])
                    if not entry.is_dead_link:
                        yield entry
