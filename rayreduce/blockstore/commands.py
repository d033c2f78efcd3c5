"""The calls of `rr.fs` and `rayreduce fs`.

A path in the store is `rrfs:///a/b` or just `/a/b`. A source may be a glob, or a list. As with
`cp` and `mv`, a source goes inside the target if that is a folder, ends with a slash, or has
several sources to take; otherwise the target is its new name.
"""

import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from threading import Event, Lock, Semaphore
from typing import IO, Any, cast

from pyarrow.fs import FileType

from rayreduce.blockstore.catalog import normalize, parent
from rayreduce.blockstore.connection import connection
from rayreduce.blockstore.service import Health
from rayreduce.blockstore.writer import BLOCK_SIZE, REPLICATION, FileWriter, block_size_for, checked
from rayreduce.errors import RayReduceError
from rayreduce.fs.listing import Entry, children, glob, stat
from rayreduce.fs.uris import absolute, is_local, join, resolve
from rayreduce.sizes import MiB

Name = str | os.PathLike[str]
Names = Name | Iterable[Name]
Progress = Callable[[int, int], None]
"""Called with the bytes copied so far and the bytes in all."""

_PIECE = 1 * MiB  # stays in the cache between being read, checksummed and written
_LARGE = 16 * MiB  # only two such files go at a time, as each may hold two blocks in memory
_BATCH = 256  # small files that share one record in the log, and so one sync
_THREADS = 8  # a small file's time goes in waiting for syncs, which disks do together


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, RayReduceError | BrokenPipeError):
            raise
        where = f": {error.filename}" if error.filename else ""
        raise RayReduceError(f"{error.strerror or error}{where}") from error


@_explained()
def put(
    source: Names | IO[bytes],
    target: Name,
    *,
    replication: int = REPLICATION,
    block_size: int | str | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> None:
    """Copy local files and folders, those at any URI, or an open binary file into the store."""
    checked(replication, BLOCK_SIZE if block_size is None else block_size)
    store = connection()

    sealed: list[FileWriter] = []
    lock = Lock()

    def commit(at_least: int) -> None:
        with lock:
            batch = [sealed.pop() for _ in range(len(sealed) if len(sealed) >= at_least else 0)]
        if batch:
            FileWriter.commit(batch)

    @contextmanager
    def create(location: str, total: int | None) -> Iterator[FileWriter]:
        fitting = BLOCK_SIZE if total is None else block_size_for(total)
        file = FileWriter(
            store,
            normalize(location),
            replication=replication,
            block_size=fitting if block_size is None else block_size,
            replace=overwrite,
        )
        try:
            yield file
        except BaseException:
            file.abort()
            raise
        file.seal()
        sealed.append(file)
        commit(1 if file.tell() > _PIECE else _BATCH)

    try:
        if hasattr(source, "read"):
            with create(_stream_target(target, overwrite), None) as file:
                shutil.copyfileobj(cast(IO[bytes], source), file, _PIECE)
        else:
            _copy(_pairs(_expand(source, absolute), target, _stored), create, overwrite, progress)
    finally:
        commit(1)


@_explained()
def get(
    source: Names, target: Name, *, overwrite: bool = False, progress: Progress | None = None
) -> None:
    """Copy files and folders from the store to this machine. Each file appears whole."""
    if not is_local(absolute(target)):
        raise RayReduceError(f"get copies to this machine, so give it a path, not {target}.")
    _copy(_pairs(_expand(source, _stored), target, absolute), _local_file, overwrite, progress)


@_explained()
def ls(path: Names = "/", *, recursive: bool = False) -> list[Entry]:
    """Files, and what folders hold: each with its `location`, `size` and `is_folder`."""
    found: list[Entry] = []
    for entry in _expand(path, _stored):
        if entry.is_folder:
            found += children(entry.location, recursive=recursive).values()
        else:
            found.append(entry)
    return found


def cat(path: Names) -> bytes:
    """The files' content, one after the other."""
    return b"".join(pieces(path))


def pieces(path: Names) -> Iterator[memoryview]:
    """What `cat` returns, a little at a time."""
    with _explained():
        entries = _expand(path, _stored)
        if folder := next((entry.location for entry in entries if entry.is_folder), None):
            raise RayReduceError(
                f"{folder} is a folder. To read its files, name {join(folder, '*')}"
            )
        for entry in entries:
            yield from _read(entry.location, 4 * _PIECE)


@_explained()
def rm(path: Names, *, recursive: bool = False, missing_ok: bool = False) -> None:
    """Delete files, and with `recursive` folders too."""
    entries = _expand(path, _stored, missing_ok)
    for entry in entries:
        if normalize(entry.location) == "/":
            raise RayReduceError("The root cannot be deleted. To empty it, name 'rrfs:///{*,.*}'")
        if entry.is_folder and not recursive:
            raise RayReduceError(
                f"{entry.location} is a folder. To delete it all, use -r (recursive=True)."
            )
    for entry in sorted(entries, reverse=True):  # a match inside another goes first
        connection().service.delete(normalize(entry.location), entry.is_folder)


@_explained()
def mv(source: Names, target: Name, *, overwrite: bool = False) -> None:
    """Rename files and folders, each at once. No data is copied."""
    pairs = _pairs(_expand(source, _stored), target, _stored)
    _refuse_existing([location for _, location in pairs], overwrite)
    service = connection().service
    for entry, location in pairs:
        if not location.startswith(join(entry.location, "")):
            service.make_folder(parent(normalize(location)), True)
        service.move(normalize(entry.location), normalize(location), overwrite)


def du(path: Names = "/") -> int:
    """The bytes in the files under `path`, counting each once however many replicas it has."""
    return sum(entry.size for entry in set(ls(path, recursive=True)))


@_explained()
def matches(path: Names) -> list[Entry]:
    """What names and globs stand for in the store."""
    return _expand(path, _stored)


@_explained()
def fsck(path: Name = "/", *, accept_loss: bool = False) -> Health:
    """Verify every replica under `path`, start repairs, and collect orphaned blocks.

    `accept_loss` first gives up on copies of the catalog that are out of reach, and with them on
    whatever only they recorded.
    """
    service = connection().service
    if accept_loss:
        service.accept_loss()
    return service.check(normalize(_stored(path)))


def _stored(name: Name) -> str:
    text = os.fspath(name)
    if not text or not (is_local(text) or text[:7].lower() == "rrfs://"):
        raise RayReduceError(f"{text!r} is not in the block store. Write rrfs:///path.")
    return f"rrfs://{normalize(text)}"


def _expand(names: Names, locate: Callable[[Name], str], missing_ok: bool = False) -> list[Entry]:
    found: list[Entry] = []
    for name in [names] if isinstance(names, str | os.PathLike) else names:
        # As in a shell, and unlike in a job's input, `*` takes `_SUCCESS` and `__init__.py` too.
        if not (matched := glob(locate(name), hidden=(".",))) and not missing_ok:
            raise RayReduceError(f"{locate(name)} matches nothing. Check its path or pattern.")
        found += (entry._replace(location=locate(entry.location)) for entry in matched)
    return list(dict.fromkeys(found))


def _pairs(
    sources: list[Entry], target: Name, locate: Callable[[Name], str]
) -> list[tuple[Entry, str]]:
    """Where each source goes."""
    location = locate(target)
    if len(sources) == 1 and not _is_folder(target, location):
        return [(sources[0], location)]
    pairs = [(e, locate(join(location, e.location.rpartition("/")[2]))) for e in sources]
    for clash, count in Counter(location for _, location in pairs).most_common(1):
        if count > 1:
            raise RayReduceError(f"{count} sources would all become {clash}. Take them one by one.")
    return pairs


def _stream_target(target: Name, overwrite: bool) -> str:
    location = _stored(target)
    if _is_folder(target, location):
        raise RayReduceError(f"A stream has no name. Give it one, as in {join(location, 'NAME')}")
    _refuse_existing([location], overwrite)
    return location


def _is_folder(target: Name, location: str) -> bool:
    return os.fspath(target).endswith("/") or bool((entry := stat(location)) and entry.is_folder)


def _refuse_existing(locations: Sequence[str], overwrite: bool) -> None:
    """The locations are all in one file system."""
    if locations and not overwrite:
        found = resolve(locations[0])[0].get_file_info([resolve(each)[1] for each in locations])
        for location, info in zip(locations, found, strict=True):
            if info.type != FileType.NotFound:
                raise RayReduceError(
                    f"{location} exists already. To replace it, use -f (overwrite=True)."
                )


def _copy(
    pairs: list[tuple[Entry, str]],
    create: Callable[[str, int], Any],
    overwrite: bool,
    progress: Progress | None,
) -> None:
    """`create` gets a target and the bytes in all. Nothing is written unless every name is free."""
    _refuse_existing([target for source, target in pairs if not source.is_folder], overwrite)
    everything = list(pairs)
    for source, target in pairs:
        if source.is_folder:
            inside = children(source.location, recursive=True, strict=True)
            taken = [name for name in children(target, recursive=True) if name in inside]
            _refuse_existing([join(target, n) for n in taken if not inside[n].is_folder], overwrite)
            everything += ((entry, join(target, name)) for name, entry in inside.items())
    targets = [(resolve(target), source) for source, target in everything]  # checks the names
    for (filesystem, path), source in targets:
        if source.is_folder:
            filesystem.create_dir(path)
    files = [(source, target) for source, target in everything if not source.is_folder]
    total, copied, lock, stopped = sum(source.size for source, _ in files), 0, Lock(), Event()

    large = Semaphore(2)

    def copy_some(pending: Iterator[tuple[Entry, str]]) -> None:
        nonlocal copied
        try:
            for source, target in pending:
                with (
                    large if source.size > _LARGE else nullcontext(),
                    create(target, total) as file,
                ):
                    for piece in _read(source.location, min(_PIECE, source.size + 1)):
                        if stopped.is_set():
                            raise _Stopped
                        file.write(piece)
                        with lock:
                            copied += len(piece)
                            if progress:
                                progress(copied, total)
                if stopped.is_set():
                    return
        except _Stopped:
            pass
        except BaseException:
            stopped.set()
            raise

    # A job's output must not look complete before it is.
    markers = [pair for pair in files if pair[1].endswith("/_SUCCESS")]
    others = [pair for pair in files if not pair[1].endswith("/_SUCCESS")]
    with ThreadPoolExecutor(_THREADS) as threads:
        work = partial(copy_some, iter(others))
        try:
            for worker in [threads.submit(work) for _ in files[:_THREADS]]:
                worker.result()
            copy_some(iter(markers))
        finally:
            stopped.set()


class _Stopped(Exception):
    """Another file has failed, or the user has pressed Ctrl-C."""


def _read(location: str, piece_size: int) -> Iterator[memoryview]:
    filesystem, path = resolve(location)
    with filesystem.open_input_stream(path, compression=None) as file:
        while piece := file.read_buffer(max(piece_size, 4096)):
            yield memoryview(piece)


@contextmanager
def _local_file(path: str, total: int) -> Iterator[IO[bytes]]:
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".rayreduce-{os.urandom(8).hex()}")
    try:
        with temporary.open("xb") as file:
            yield file
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
