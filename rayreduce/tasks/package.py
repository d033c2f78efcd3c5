"""A run's program, code and files as one string of bytes, which only a task opens."""

import io
import json
import os
import pickle
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

from rayreduce.context import TaskContext, in_task
from rayreduce.errors import RayReduceError
from rayreduce.formats.streams import open_raw
from rayreduce.fs.listing import Entry, children, stat
from rayreduce.fs.uris import is_local
from rayreduce.sizes import GiB, KiB, format_size
from rayreduce.spec import broadcast, layout, references
from rayreduce.spec.program import Program
from rayreduce.spec.snapshot import Snapshot
from rayreduce.tasks.code import freeing, loads
from rayreduce.tasks.code.pickling import Copy
from rayreduce.tasks.code.travel import Code, capture, restored
from rayreduce.tasks.files import JobFiles
from rayreduce.tasks.resume.fingerprints import Fingerprint, fingerprint

MAX_FILES_BYTES = 2 * GiB
_SMALL_BYTES = 256 * KiB


class Packed(NamedTuple):
    package: bytes
    references: dict[str, Any]
    """What the code refers to and the package lacks, by name."""


def pack(program: Program, *, detached: bool = False, resumable: bool = False) -> Packed:
    """Build a job's package. A detached job outlives its driver, so its broadcasts go in too."""
    freeing.before_job()
    by_stage = [dict(_expand(job.files)) for job in program.jobs]
    files = {
        f"{layout.FILES}{stage}/{name}": entry
        for stage, its_files in enumerate(by_stage)
        for name, entry in its_files.items()
    }
    variables = [name for job in program.jobs for name in _variables(job.runtime_env)]
    with references.collected() as referents:
        code = capture(program, referents, variables)
    snapshots = _snapshots(referents) if detached else {}
    size = sum(entry.size for entry in files.values()) + sum(map(len, snapshots.values()))
    if size > MAX_FILES_BYTES:
        what = "files and, as it is detached, its broadcasts" if snapshots else "files"
        raise RayReduceError(
            f"The job's {what} hold {format_size(size)}, and the limit is "
            f"{format_size(MAX_FILES_BYTES)}. Open such data from a shared path, or join it."
        )
    with zipfile.ZipFile(package := io.BytesIO(), "w") as archive:
        with archive.open(layout.CODE, "w", force_zip64=True) as member:
            member.writelines(code.parts())
        archive.writestr(layout.BARE, pickle.dumps(Program(program.id, (), (), program.output)))
        if resumable:
            stages = [
                fingerprint(program, stage, its_files, code.sources, referents.values())
                for stage, its_files in enumerate(by_stage)
            ]
            archive.writestr(layout.FINGERPRINTS, json.dumps(stages))
        if names := broadcast.held():
            archive.writestr(layout.HELD, " ".join(names))
        for name, entry in files.items():
            _add_file(archive, name, entry)
        for name, data in snapshots.items():
            archive.writestr(layout.SNAPSHOTS + name, memoryview(data))
    return Packed(package.getvalue(), {} if detached else referents)


def _variables(runtime_env: Any) -> list[str]:
    variables = (runtime_env or {}).get("env_vars")
    return list(variables) if isinstance(variables, Mapping) else []


def _snapshots(referents: dict[str, Any]) -> dict[str, Any]:
    if any(map(references.is_object_ref, referents.values())):
        raise RayReduceError(
            "A detached job cannot use an ObjectRef, which ends with the process that made it. "
            "Share the value with rr.broadcast."
        )
    return {name: each.data for name, each in referents.items() if isinstance(each, Snapshot)}


def _expand(files: Any) -> Iterator[tuple[str, Entry]]:
    for name, location in files.items():
        if not (entry := stat(location)):
            raise RayReduceError(f"{location}, one of the job's files, does not exist.")
        yield name, entry
        inside = children(location, recursive=True) if entry.is_folder else {}
        yield from ((f"{name}/{path}", child) for path, child in inside.items())


def _add_file(archive: zipfile.ZipFile, name: str, entry: Entry) -> None:
    if entry.is_folder:
        archive.mkdir(name)
        return
    member = zipfile.ZipInfo(name)
    executable = is_local(entry.location) and os.access(entry.location, os.X_OK)
    member.external_attr = (0o755 if executable else 0o644) << 16
    with open_raw(entry) as source, archive.open(member, "w", force_zip64=True) as target:
        shutil.copyfileobj(source, target)


def bare_program(package: bytes) -> Program:
    """A program with only the job's id and output, which loads even if the job's code does not."""
    program: Program = pickle.loads(layout.read(package, layout.BARE))
    return program


def fingerprints_of(package: bytes) -> tuple[Fingerprint, ...]:
    """The stages' fingerprints. Empty if the job cannot be resumed."""
    stored = bytes(layout.read(package, layout.FINGERPRINTS))
    return tuple(Fingerprint(*each) for each in json.loads(stored or b"[]"))


def classes_of(package: bytes) -> tuple[type, ...]:
    """The user's classes that travelled with a job."""
    copy, pickled = Copy(), _code(package).pickled
    with copy.loans:
        copy.load(pickled)
    freeing.note_copy(len(pickled))
    return tuple(copy.classes)


def _code(package: bytes) -> Code:
    return Code.read(layout.read(package, layout.CODE))


def _contents(package: bytes) -> tuple[Code, list[str]]:
    """The code, and the broadcasts that the driver holds."""
    return _code(package), bytes(layout.read(package, layout.HELD)).decode().split()


# Cached, because reading a zip file is a noticeable part of a tiny attempt.
_contents_of_small = lru_cache(1)(_contents)
_folder_of_small = lru_cache(1)(layout.folder_of)


@contextmanager
def opened(package: bytes, stage: int, context: TaskContext) -> Iterator[Program]:
    """Set up one attempt, with a fresh copy of the program, its modules and its files."""
    folder = _folder_of_small(package) if len(package) < _SMALL_BYTES else layout.folder_of(package)
    is_small = len(package) < _SMALL_BYTES and not folder
    code, held = _contents_of_small(package) if is_small else _contents(package)
    if not in_task():  # a job that a task runs knows nothing of the driver's broadcasts
        loads.forget_others(broadcast.held().union(held))
        broadcast.unload_others(held)
    context.snapshots, context.has_loads = code.snapshots, code.has_loads
    with context.active(), restored(code) as program:
        job = program.jobs[stage]
        with closing(JobFiles(folder or "", stage, job.files)) as files:
            context.files, context.memory = files, job.memory
            context.tick()
            yield program
            files.check()
