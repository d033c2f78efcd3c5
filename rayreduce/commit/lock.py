"""Lets one process at a time change an output.

A process opens a lock area of its own, and holds the lock if a listing then shows no other. The
store only has to list what was written before the listing. A process that waits too long discards
the holder's area. That is safe even if the holder is alive, because it makes every change through
that area.
"""

import random
import secrets
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

from rayreduce.commit.areas import CLAIM, Area, Tick, area_of
from rayreduce.commit.record import OURS, TEMPORARY
from rayreduce.errors import RayReduceError
from rayreduce.fs.stores import Entry, store_of
from rayreduce.fs.uris import join

LOCK = ".lock-"

# Seconds to wait for the holder. A process that loses the lock doubles its wait, so that two slow
# processes do not keep taking the lock from each other.
_PATIENCE, _REMOTE_PATIENCE = 1.0, 5.0
_TRIES = 20  # how often to open an area that the listing then fails to show

_Result = TypeVar("_Result")
_chance = random.SystemRandom()  # does not disturb the user's seeded generator


def cannot_write(output: str, why: object) -> RayReduceError:
    return RayReduceError(
        f"Cannot write the output {output}: {why}. A commit must be able to write, list and delete "
        "files there, and either to rename them or to upload them in parts."
    )


def _locks(names: Iterable[str]) -> list[str]:
    return [name for name in names if LOCK in name and OURS.fullmatch(name)]


class Lock:
    def __init__(self, output: str, job: str, tick: Tick) -> None:
        self._output, self._job, self._tick = output, job, tick
        self._store, self._temporary = store_of(output), join(output, TEMPORARY)
        self._patience = _PATIENCE if self._store.threads == 1 else _REMOTE_PATIENCE
        self._is_latest = True
        """Whether this is still presumed to be the job's latest attempt, which revokes others."""

    def run(self, work: Callable[[Area, dict[str, Entry]], _Result]) -> _Result:
        """Call `work(lock area, listing of _temporary)` under the lock.

        Retry if the lock is lost.
        """
        while True:
            lock, temporary = self._acquire()
            try:
                return work(lock, temporary)
            except (RayReduceError, OSError):
                if lock.is_open():
                    raise
                self._patience *= 2
            finally:
                lock.discard()
                self._store.delete_if_empty(self._temporary)

    def revoke_earlier(self) -> dict[str, Entry]:
        """Revoke the locks of this job's earlier attempts, and return a listing of _temporary."""
        temporary = self._listing()
        return self._listing() if self._revoke_ours(temporary) else temporary

    def _revoke_ours(self, names: Iterable[str]) -> bool:
        ours = [name for name in _locks(names) if name.startswith(self._job)]
        for name in ours:
            area_of(self._output, name).discard()
        return bool(ours)

    def _listing(self) -> dict[str, Entry]:
        return dict(self._store.listing(self._temporary, False))

    def _acquire(self) -> tuple[Area, dict[str, Entry]]:
        unseen = 0
        while True:
            lock = self._open()
            temporary = self._listing()
            if _locks(temporary) == [lock.name]:
                return lock, temporary
            lock.discard()
            unseen = 0 if lock.name in temporary else unseen + 1
            if unseen >= _TRIES:
                raise cannot_write(self._output, "what is written there does not appear")
            if self._is_latest:
                self._revoke_ours(temporary)
                self._is_latest = False
            self._wait_for_others()

    def _wait_for_others(self) -> None:
        since: dict[str, float] = {}
        while True:
            self._tick()
            time.sleep(self._patience * _chance.uniform(0, 0.05))
            if not (others := _locks(self._listing())):
                return
            now = time.monotonic()
            for name in others:
                if now - since.setdefault(name, now) >= self._patience:
                    area_of(self._output, name).discard()

    def _open(self) -> Area:
        lock = area_of(self._output, f"{self._job}{LOCK}{secrets.token_hex(4)}")
        # Another process cleaned up; `_acquire` will notice and retry.
        with suppress(FileNotFoundError):
            self._store.make_folder(lock.folder, parents=True)
            self._store.write(join(lock.folder, CLAIM), b"")
        return lock
