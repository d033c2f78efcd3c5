"""The NameNode's view of the cluster's stores, and the catalog's replicated log.

The stores that hold a copy of the log, three at most, are its *keepers*.
"""

import secrets
from collections.abc import Callable, Collection, Mapping
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from rayreduce.blockstore import log
from rayreduce.blockstore.catalog import Catalog, Changes, Clock, Entry
from rayreduce.blockstore.placement import BlockMap, Store
from rayreduce.blockstore.service import Site
from rayreduce.errors import NO_SPACE

STORAGE_LABEL = "rayreduce/storage"
KEEPERS = 3
SILENCE = 15.0
"""Seconds without an answer after which a store is skipped, even if its node is alive."""
_LONGEST_WAIT = 60.0  # how long to wait for a store when no other has answered
_BACKOFF = 30.0  # how long a store is avoided as a keeper after a failed log write


class StoreLink(Protocol):
    """Calls the methods of one store's `Disk`.

    Raises ConnectionError if the store is unreachable.
    """

    @property
    def name(self) -> str: ...

    def call(self, method: str, *args: Any) -> Future[Any]: ...

    def export(self, block: str) -> Any:
        """A reference to a block's file, to pass as an argument to another store's call."""

    @property
    def is_running(self) -> bool:
        """Whether the store's process is running. The first call starts it."""

    def stop(self) -> None:
        """End the store's process, so that its node is idle to Ray."""


class StoreNode(NamedTuple):
    rack: str
    link: StoreLink
    is_storage: bool = True
    """If not, it is a compute node: it serves the blocks that it has, and takes no more."""
    is_head: bool = False
    is_draining: bool = False
    warning: str | None = None


@dataclass(eq=False)
class MemberStore:
    """A store that has joined the NameNode."""

    store: Store
    site: Site
    link: StoreLink
    log_size: int
    log_clock: Clock | None
    """The clock of the catalog in its log, or None if it has no log."""
    mark: Clock
    is_gone: bool = False
    backoff_until: float = 0
    is_spare: bool = False
    """Whether it is empty, and will be stopped as soon as it is not a keeper."""
    due: dict[str, float] = field(default_factory=dict)
    """When each periodic job, such as "heartbeat" or "sweep", is next due for it."""
    unscanned: list[str] = field(default_factory=list)


class ReplicatedLog:
    """An edit is committed once every keeper has synced it or has been dropped as a keeper."""

    def __init__(self, catalog: Catalog, blocks: BlockMap, now: Callable[[], float]) -> None:
        self.term = secrets.token_hex(8)
        self._catalog, self._blocks, self._now = catalog, blocks, now
        self._changes = 0

    def is_durable(self, members: Collection[MemberStore]) -> bool:
        return any(member.log_clock == self._catalog.clock for member in members)

    def append(self, changes: Changes, members: Collection[MemberStore]) -> list[Entry]:
        """Log an edit and apply it. Returns the files that it removed."""
        catalog = self._catalog
        keepers = self._bring_up_to_date(self._choose(members))
        record = catalog.record(self.term, changes, _ids(keepers))
        frame, clock = log.frame(record), {**catalog.clock, self.term: record.sequence}
        try:
            written = self._await(
                {
                    each: each.link.call("append_log", each.log_size, frame, clock)
                    for each in keepers
                }
            )
        except OSError:
            self.term = secrets.token_hex(8)  # a keeper may yet write the record: never reuse it
            raise
        for keeper in written:
            keeper.log_size += len(frame)
            keeper.log_clock = keeper.mark = clock
        self._changes += len(changes) or 1
        return catalog.apply(record)

    def settle(self, members: Collection[MemberStore]) -> None:
        """Replace the keepers that have left or failed, and bring the others up to date."""
        for _ in range(KEEPERS):
            chosen = self._choose(members)
            is_up_to_date = all(keeper.log_clock == self._catalog.clock for keeper in chosen)
            if not self._catalog.clock or (is_up_to_date and _ids(chosen) == self._catalog.keepers):
                return
            self.append([], members)

    def _choose(self, members: Collection[MemberStore]) -> list[MemberStore]:
        """The keepers for the next record: the current ones that are still usable, plus new
        ones."""
        present = [member for member in members if not member.is_gone]
        available = [member for member in present if member.backoff_until <= self._now()]
        staying = [member for member in available if not member.store.is_leaving]
        lasting = [member for member in staying if not member.is_spare]
        able = {member.store: member for member in lasting or staying or available or present}
        kept = [store for store in able if store.id in self._catalog.keepers]
        return [able[s] for s in kept + self._blocks.choose(KEEPERS - len(kept), 0, able, kept)]

    def _bring_up_to_date(self, keepers: list[MemberStore]) -> list[MemberStore]:
        """Send a snapshot to the keepers that need one. Returns those that are now up to date."""
        clock = dict(self._catalog.clock)
        up_to_date = [keeper for keeper in keepers if keeper.log_clock == clock]
        behind = [keeper for keeper in keepers if keeper not in up_to_date]
        if log.is_bloated(self._changes, self._catalog):
            behind, self._changes = keepers, len(self._catalog.entries)
        if behind:
            content = log.snapshot(self._catalog)
            calls = {keeper: keeper.link.call("install_log", content, clock) for keeper in behind}
            try:
                for keeper in self._await(calls):
                    keeper.log_size, keeper.log_clock = len(content), clock
            except OSError:
                if not up_to_date:
                    raise
        return [keeper for keeper in keepers if keeper.log_clock == clock and not keeper.is_gone]

    def _await(self, calls: Mapping[MemberStore, Future[Any]]) -> list[MemberStore]:
        """Wait for the calls, and return the stores whose call succeeded. Raises if none did."""
        done, pending = futures.wait(calls.values(), SILENCE)
        if pending and all(call.exception() for call in done):
            futures.wait(pending, _LONGEST_WAIT, futures.FIRST_COMPLETED)
        succeeded = []
        failure: OSError = ConnectionError("No node could log the change to the block store.")
        for member, call in calls.items():
            error = call.exception() if call.done() else TimeoutError()
            if error is None:
                succeeded.append(member)
                continue
            member.backoff_until = self._now() + _BACKOFF
            if isinstance(error, OSError) and error.errno in NO_SPACE:
                failure = error
            else:
                member.is_gone = True  # its log is in an unknown state until it joins again
        if not succeeded:
            raise failure
        return succeeded


def _ids(members: Collection[MemberStore]) -> tuple[str, ...]:
    return tuple(sorted(member.store.id for member in members))
