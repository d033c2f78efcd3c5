"""What a JobTracker writes down so that the next one can finish its jobs.

A running job is a file of msgpack entries: its request, then checkpoints, of which the last whole
one counts. A finished job is a file with its status. Nothing is synced, because the journal
lives on the head and must outlast the tracker's process, not the cluster.

Opening the journal renames its folder. That is the fence: a tracker that has been replaced finds
its folder gone at its next write, which comes before any commit.
"""

import os
import secrets
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgpack

from rayreduce.errors import RayReduceError
from rayreduce.runtime.request import JobRequest
from rayreduce.scheduler.plain import from_plain, to_plain
from rayreduce.scheduler.status import Checkpoint, JobStatus

VERSION = 2


class Fenced(Exception):
    """Another tracker has taken the journal over."""


class Unfinished(NamedTuple):
    request: JobRequest
    checkpoint: Checkpoint
    restarts: int


class Journal:
    def __init__(self, root: Path) -> None:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder = root / secrets.token_hex(8)
        if earlier := next(root.iterdir(), None):
            earlier.rename(self._folder)
        else:
            self._folder.mkdir()

    def read(self) -> Iterator[Unfinished | JobStatus]:
        """Yield the jobs, oldest first, and add one to each unfinished job's count of restarts."""
        paths = [*self._folder.glob("*.done"), *self._folder.glob("*.job")]
        for path in sorted(paths, key=os.path.getmtime):
            entry = _merged(path)
            if "status" in entry:
                yield from_plain(JobStatus, entry["status"])
            elif "checkpoint" in entry and not _merged(path.with_suffix(".done")).get("status"):
                restarts = entry.get("restarts", 0) + 1
                path.with_suffix(".new").write_bytes(_pack(entry | {"restarts": restarts}))
                path.with_suffix(".new").replace(path)  # without any torn entry at its end
                request, checkpoint = from_plain(JobRequest, entry["request"]), entry["checkpoint"]
                yield Unfinished(request, from_plain(Checkpoint, checkpoint), restarts)
            else:
                path.unlink()

    def begin(self, request: JobRequest) -> None:
        self._write(
            f"{request.submission.id}.job", "wb", version=VERSION, request=to_plain(request)
        )

    def save(self, checkpoint: Checkpoint) -> None:
        self._write(f"{checkpoint.job}.job", "ab", checkpoint=to_plain(checkpoint))

    def finish(self, status: JobStatus) -> None:
        self._write(f"{status.id}.done", "wb", version=VERSION, status=to_plain(status))
        self._remove(f"{status.id}.job")

    def forget(self, job: str) -> None:
        self._remove(f"{job}.job")
        self._remove(f"{job}.done")

    def _write(self, name: str, mode: str, **entry: Any) -> None:
        try:
            with open(self._folder / name, mode) as file:
                file.write(_pack(entry))
        except OSError:
            # On a full disk the job goes on, and only a restart would lose it. A stale checkpoint
            # would be worse.
            self._remove(name)
        if not self._folder.is_dir():
            raise Fenced

    def _remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.remove(self._folder / name)


def _pack(entry: dict[str, Any]) -> bytes:
    packed: bytes = msgpack.packb(entry, default=_pack_big_int, unicode_errors="surrogatepass")
    return packed


def _pack_big_int(counter: int) -> Any:
    return msgpack.ExtType(0, hex(counter).encode())


def _merged(path: Path) -> dict[str, Any]:
    """A file's entries, merged so that later ones win. Empty if the first is missing or torn."""
    merged: dict[str, Any] = {}
    with suppress(FileNotFoundError), open(path, "rb") as file:
        for entry in msgpack.Unpacker(
            file,
            max_buffer_size=0,
            ext_hook=lambda _, digits: int(digits, 16),
            unicode_errors="surrogatepass",
        ):
            merged |= entry
    if merged.get("version", VERSION) > VERSION:
        raise RayReduceError(
            f"{path} was written by a newer rayreduce. Install the same version on every node."
        )
    if "order" in merged:
        merged["request"] = _from_version_1(merged.pop("order"))
    return merged if "version" in merged else {}


def _from_version_1(request: dict[str, Any]) -> dict[str, Any]:
    """Convert a request of version 1, which had other names for two fields."""
    paths = request["paths"] and request["paths"] | {"samples": request["paths"]["witnesses"]}
    return request | {"environment": request["workplace"], "paths": paths}
