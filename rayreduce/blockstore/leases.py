"""The files that are being written, and where their blocks were sent. There is no I/O here."""

import secrets
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Lease:
    owner: Any
    since: float
    replication: int = 0
    placed: dict[str, list[str]] = field(default_factory=dict)
    """The stores that each block was sent to. It may not have reached them yet."""
    shares: Counter[str] = field(default_factory=Counter)
    """How many of the file's blocks each store was given."""


class Leases:
    def __init__(self) -> None:
        self.by_file: dict[str, Lease] = {}
        self._files_on: defaultdict[str, set[str]] = defaultdict(set)

    def open(self, owner: Any, now: float) -> str:
        self.by_file[file := secrets.token_hex(16)] = Lease(owner, now)
        return file

    def record(self, file: str, block: str, replication: int, stores: list[str]) -> None:
        lease = self.by_file[file]
        lease.replication, lease.placed[block] = replication, stores
        for store in stores:
            self._files_on[store].add(file)

    def end(self, file: str) -> Lease | None:
        if lease := self.by_file.pop(file, None):
            for store in lease.shares:
                self._files_on[store].discard(file)
        return lease

    def files_on(self, store: str) -> Collection[str]:
        return self._files_on.get(store, ())

    def blocks_only_on(self, store: str, staying: set[str]) -> Iterator[str]:
        """The blocks of open files that were sent to `store`, and to none of `staying`."""
        for file in self.files_on(store):
            for block, stores in self.by_file[file].placed.items():
                if store in stores and staying.isdisjoint(stores):
                    yield block
