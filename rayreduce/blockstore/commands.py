"""The calls of `rr.fs` and `rayreduce fs`.

A path in the store is `rrfs:///a/b` or just `/a/b`. A source may be a glob, or a list. As with
`cp` and `mv`, a source goes inside the target if that is a folder, ends with a slash, or has
several sources to take; otherwise the target is its new name.
"""

import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import IO, NamedTuple, cast

from rayreduce.blockstore import handover, notes
from rayreduce.blockstore.catalog import normalize, parent
from rayreduce.blockstore.connection import connection
from rayreduce.blockstore.copying import PIECE, Create, Progress, copy_files, read
from rayreduce.blockstore.namenode import Departure
from rayreduce.blockstore.service import Health
from rayreduce.blockstore.staging import stage_locally
from rayreduce.blockstore.writer import (
    BLOCK_SIZE,
    REPLICATION,
    block_size_for,
    checked,
    write_together,
)
from rayreduce.errors import RayReduceError
from rayreduce.fs.listing import Entry, children, glob, stat
from rayreduce.fs.stores import store_of
from rayreduce.fs.uris import absolute, is_local, join

Name = str | os.PathLike[str]
Names = Name | Iterable[Name]


class Listed(NamedTuple):
    location: str
    size: int
    is_folder: bool


@contextmanager
def _friendly_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, RayReduceError | BrokenPipeError):
            raise
        where = f": {error.filename}" if error.filename else ""
        raise RayReduceError(f"{error.strerror or error}{where}") from error


@_friendly_errors()
def put(
    source: Names | IO[bytes],
    target: Name,
    *,
    replication: int = REPLICATION,
    block_size: int | str | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> None:
    """Copy local files and folders, those at any URI, or an open binary file into the store.

    All of it appears at once, so a put that fails or is killed changes nothing.
    """
    _, size = checked(replication, BLOCK_SIZE if block_size is None else block_size)
    write = partial(write_together, connection(), replace=overwrite, replication=replication)
    if hasattr(source, "read"):
        path = normalize(_stream_target(target, overwrite))
        with write([path], [], block_size=size) as create, create(path) as file:
            shutil.copyfileobj(cast(IO[bytes], source), file, PIECE)
        return

    def stage(files: Mapping[str, Entry], folders: list[str]) -> AbstractContextManager[Create]:
        total = sum(entry.size for entry in files.values())
        fitting = block_size_for(total) if block_size is None else size
        return write(list(files), folders, block_size=fitting)

    _copy(_expand(source, absolute), target, _rrfs_location, stage, overwrite, progress)


@_friendly_errors()
def get(
    source: Names, target: Name, *, overwrite: bool = False, progress: Progress | None = None
) -> None:
    """Copy files and folders from the store to this machine. None appears until all are whole."""
    if not is_local(absolute(target)):
        raise RayReduceError(f"get copies to this machine, so give it a path, not {target}.")
    _copy(_expand(source, _rrfs_location), target, absolute, stage_locally, overwrite, progress)


@_friendly_errors()
def ls(path: Names = "/", *, recursive: bool = False) -> list[Listed]:
    """Files, and what folders hold: each with its `location`, `size` and `is_folder`."""
    found: list[Entry] = []
    for entry in _expand(path, _rrfs_location):
        if entry.is_folder:
            found += children(entry.location, recursive=recursive).values()
        else:
            found.append(entry)
    return [Listed(entry.location, entry.size, entry.is_folder) for entry in found]


def cat(path: Names) -> bytes:
    """The files' content, one after the other."""
    return b"".join(pieces(path))


def pieces(path: Names) -> Iterator[memoryview]:
    """What `cat` returns, a little at a time."""
    with _friendly_errors():
        entries = _expand(path, _rrfs_location)
        if folder := next((entry.location for entry in entries if entry.is_folder), None):
            raise RayReduceError(
                f"{folder} is a folder. To read its files, name {join(folder, '*')}"
            )
        for entry in entries:
            yield from read(entry, 4 * PIECE)


@_friendly_errors()
def rm(path: Names, *, recursive: bool = False, missing_ok: bool = False) -> None:
    """Delete files, and with `recursive` folders too."""
    entries = _expand(path, _rrfs_location, missing_ok)
    for entry in entries:
        if normalize(entry.location) == "/":
            raise RayReduceError("The root cannot be deleted. To empty it, name 'rrfs:///{*,.*}'")
        if entry.is_folder and not recursive:
            raise RayReduceError(
                f"{entry.location} is a folder. To delete it all, use -r (recursive=True)."
            )
    for entry in sorted(entries, reverse=True):  # a match inside another goes first
        connection().service.delete(normalize(entry.location), entry.is_folder)


@_friendly_errors()
def mv(source: Names, target: Name, *, overwrite: bool = False) -> None:
    """Rename files and folders, each at once. No data is copied."""
    pairs = _pairs(_expand(source, _rrfs_location), target, _rrfs_location)
    _refuse_existing([location for _, location in pairs], overwrite)
    service = connection().service
    for entry, location in pairs:
        if not location.startswith(join(entry.location, "")):
            service.make_folder(parent(normalize(location)), True)
        service.move(normalize(entry.location), normalize(location), overwrite)


def du(path: Names = "/") -> int:
    """The bytes in the files under `path`, counting each once however many replicas it has."""
    return sum(entry.size for entry in set(ls(path, recursive=True)))


@_friendly_errors()
def matches(path: Names) -> list[Entry]:
    """The entries in the store that these names and globs match."""
    return _expand(path, _rrfs_location)


@_friendly_errors()
def fsck(path: Name = "/", *, accept_loss: bool = False) -> Health:
    """Verify every replica under `path`, start repairs, and collect orphaned blocks.

    `accept_loss` first gives up on copies of the catalog that are out of reach, and with them on
    whatever only they recorded.
    """
    service = connection().service
    if accept_loss:
        service.accept_loss()
    return service.check(normalize(_rrfs_location(path)))


@_friendly_errors()
def decommission(node: str, *, progress: Callable[[Departure], None] | None = None) -> Departure:
    """Move all blocks off a node, named by address or id. Returns once it is safe to remove."""
    return handover.decommission(node, progress)


@_friendly_errors()
def recommission(node: str) -> None:
    """Undo `decommission`."""
    handover.recommission(node)


def _rrfs_location(name: Name) -> str:
    text = os.fspath(name)
    if not text or not (is_local(text) or text[:7].lower() == "rrfs://"):
        raise RayReduceError(f"{text!r} is not in the block store. Write rrfs:///path.")
    return f"rrfs://{normalize(text)}"


def _expand(names: Names, locate: Callable[[Name], str], missing_ok: bool = False) -> list[Entry]:
    found: list[Entry] = []
    is_strict = locate is absolute  # for `put`, a missing source must be an error, not skipped
    for name in [names] if isinstance(names, str | os.PathLike) else names:
        # As in a shell, and unlike in a job's input, `*` takes `_SUCCESS` and `__init__.py` too.
        matched = glob(locate(name), hidden=(".",), strict=is_strict)
        if not matched and not missing_ok:
            raise RayReduceError(f"{locate(name)} matches nothing. Check its path or pattern.")
        found += (entry._replace(location=locate(entry.location)) for entry in matched)
    return list(dict.fromkeys(found))


def _pairs(
    sources: list[Entry], target: Name, locate: Callable[[Name], str]
) -> list[tuple[Entry, str]]:
    """Each source, with the location that it is copied or moved to."""
    location = locate(target)
    if len(sources) == 1 and not _is_folder(target, location):
        return [(sources[0], location)]
    pairs = [(e, locate(join(location, e.location.rpartition("/")[2]))) for e in sources]
    for clash, count in Counter(location for _, location in pairs).most_common(1):
        if count > 1:
            raise RayReduceError(f"{count} sources would all become {clash}. Take them one by one.")
    return pairs


def _stream_target(target: Name, overwrite: bool) -> str:
    location = _rrfs_location(target)
    if _is_folder(target, location):
        raise RayReduceError(f"A stream has no name. Give it one, as in {join(location, 'NAME')}")
    _refuse_existing([location], overwrite)
    return location


def _is_folder(target: Name, location: str) -> bool:
    return os.fspath(target).endswith("/") or bool((entry := stat(location)) and entry.is_folder)


def _refuse_existing(locations: Sequence[str], overwrite: bool) -> None:
    """Raise if any of the locations exists, unless `overwrite`. All must be in one file system."""
    if locations and not overwrite:
        found = store_of(locations[0]).stat_all(locations)
        for location, entry in zip(locations, found, strict=True):
            if entry:
                raise RayReduceError(
                    f"{location} exists already. To replace it, use -f (overwrite=True)."
                )


def _copy(
    sources: list[Entry],
    target: Name,
    locate: Callable[[Name], str],
    stage: Callable[[Mapping[str, Entry], list[str]], AbstractContextManager[Create]],
    overwrite: bool,
    progress: Progress | None,
) -> None:
    """Copy `sources` to `target`.

    `stage` takes the target files and folders. It returns a context manager that makes them all
    appear on exit.
    """
    pairs = _pairs(sources, target, locate)
    is_one_folder = len(sources) == 1 and sources[0].is_folder
    if is_one_folder and _is_left_by_killed_copy(sources[0], target, locate(target)):
        pairs = [(sources[0], locate(target))]
    files, folders = _contents(pairs, overwrite)
    with stage(files, folders) as create:
        copy_files(files, create, progress)
        if is_one_folder:
            notes.note_commit(sources[0].location, pairs[0][1])
    if is_one_folder:
        notes.forget_commit(sources[0].location, pairs[0][1])


def _is_left_by_killed_copy(source: Entry, target: Name, location: str) -> bool:
    """Whether the same command created the target folder, and was killed before it exited."""
    return (
        notes.is_commit_noted(source.location, location)
        and not os.fspath(target).endswith("/")
        and _is_folder(target, location)
        and not children(location).keys().isdisjoint(children(source.location))
    )


def _contents(
    pairs: list[tuple[Entry, str]], overwrite: bool
) -> tuple[dict[str, Entry], list[str]]:
    """Expand folders. Returns each file's source by target path, and the folders, parents first."""
    _refuse_existing([target for source, target in pairs if not source.is_folder], overwrite)
    everything = list(pairs)
    for source, target in pairs:
        if source.is_folder:
            inside = children(source.location, recursive=True, strict=True)
            taken = [name for name in children(target, recursive=True) if name in inside]
            _refuse_existing([join(target, n) for n in taken if not inside[n].is_folder], overwrite)
            everything += ((entry, join(target, name)) for name, entry in inside.items())
    paths = {each if is_local(each) else normalize(each): source for source, each in everything}
    files = {path: source for path, source in paths.items() if not source.is_folder}
    return files, [path for path in paths if path not in files]
