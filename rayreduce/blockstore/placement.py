"""Which store holds which block, where a new one goes, and what to copy or delete next.

None of this is logged: stores say what they hold when they join. There is no I/O here.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from rayreduce.blockstore.blocks import block_name
from rayreduce.blockstore.catalog import Entry

TRANSFERS_PER_STORE = 4  # keeps a disk busy, and leaves jobs most of it
_ROUND = 10_000  # blocks looked at in one round of planning, during which clients wait
_LOOKAHEAD = 200  # blocks put off for a busy store before the round ends


@dataclass(eq=False)
class Store:
    id: str
    rack: str = ""
    free: int = 0
    used: int = 0
    blocks: set[str] = field(default_factory=set)
    doomed: set[str] = field(default_factory=set)
    """What it is to delete. Nothing is copied over these until it has."""
    transfers: int = 0
    last_placed: int = 0
    """When a writer was last sent to it, by a count of placements."""
    is_new: bool = True
    """It has yet to take its share."""
    is_failing: bool = False
    """A copy to it failed a moment ago."""

    def has_room(self, size: int) -> bool:
        return self.free > 2 * size


class Transfer(NamedTuple):
    """Verify a block at `source` and copy it to `target`, if any. Only then may `drop` lose it."""

    block: str
    size: int
    source: Store
    target: Store | None = None
    drop: Store | None = None

    @property
    def worker(self) -> Store:
        return self.target or self.source


class BlockMap:
    def __init__(self, files: Mapping[str, Entry]) -> None:
        self.stores: dict[str, Store] = {}
        self._files = files
        self._good: dict[str, list[Store]] = {}
        self._bad: dict[str, list[Store]] = {}
        self._unchecked: dict[str, None] = {}
        self._stuck: set[str] = set()
        """Blocks that want a replica which no store can take for now."""
        self._moving: set[str] = set()
        self._moves: list[Transfer] = []
        self._most_replicas = 0
        self._placements = itertools.count(1)

    def good(self, block: str) -> list[Store]:
        return self._good.get(block, [])

    def bad(self, block: str) -> list[Store]:
        """Damaged replicas. They stay until there are enough good ones: most of each is sound."""
        return self._bad.get(block, [])

    def size(self, block: str) -> int:
        file, _, index = block.partition("-")
        return self._files[file].block_length(int(index))

    def join(self, store: Store, inventory: Iterable[str]) -> None:
        is_new_rack = all(store.rack != other.rack for other in self.stores.values())
        if is_new_rack or len(self.stores) < self._most_replicas:
            self._unchecked |= dict.fromkeys(self._good)
        self.stores[store.id] = store
        for block in inventory:
            if self._describe(block):
                self.add(block, store)
        self.reconsider()

    def leave(self, store: Store) -> None:
        del self.stores[store.id]
        self._moves.clear()
        for block in list(store.blocks):
            self._remove(block, store)
        for block in list(self._bad):
            _discard(self._bad, block, store)

    def reconsider(self) -> None:
        self._unchecked |= dict.fromkeys(self._stuck)
        self._stuck.clear()

    def add(self, block: str, store: Store) -> None:
        if block not in store.blocks and (found := self._describe(block)):
            store.blocks.add(block)
            size, replication = found
            store.used += size
            self._most_replicas = max(self._most_replicas, replication)
            self._good.setdefault(block, []).append(store)
            _discard(self._bad, block, store)
            self._unchecked[block] = None

    def spoil(self, block: str, store: Store) -> None:
        if block in store.blocks:
            self._remove(block, store)
            self._bad.setdefault(block, []).append(store)

    def forget(self, entry: Entry) -> None:
        """Free the blocks of a file that has left the catalog."""
        for index in entry.blocks:
            block = block_name(entry.file, index)
            self._stuck.discard(block)
            for store in self._bad.pop(block, []):
                store.doomed.add(block)
            for store in self._good.pop(block, []):
                store.blocks.remove(block)
                store.used -= entry.block_length(index)
                store.doomed.add(block)

    def doom_orphans(self, store: Store, inventory: Iterable[str], leased: Collection[str]) -> None:
        store.doomed.update(
            name
            for name in inventory
            if name.partition("-")[0] not in leased and not self._describe(name)
        )

    def choose(
        self,
        count: int,
        size: int,
        candidates: Iterable[Store],
        have: Collection[Store] = (),
        near: Store | None = None,
        shares: Counter[str] | None = None,
    ) -> list[Store]:
        """Up to `count` stores to add to `have`: `near` first, then each on the least used rack.

        A writer gives the `shares` of its file's blocks that stores have had. Its ties go to the
        least of those and then by turns, so that any input is spread evenly. Others' go to the
        emptiest store.
        """
        racks = Counter(store.rack for store in have)
        left = [store for store in candidates if store not in have]

        def cost(s: Store) -> tuple[int, ...]:
            turn = () if shares is None else (shares[s.id], s.last_placed)
            return not s.has_room(size), s is not near, racks[s.rack], *turn, s.used

        chosen: list[Store] = []
        while left and len(chosen) < count:
            chosen.append(best := min(left, key=cost))
            left.remove(best)
            racks[best.rack] += 1
            if shares is not None:
                shares[best.id] += 1
                best.last_placed = next(self._placements)
        return chosen

    def plan(self) -> list[Transfer]:
        """Transfers to start now: repairs first, then new stores' shares."""
        transfers: list[Transfer] = []
        postponed: list[str] = []
        racks = len({store.rack for store in self.stores.values()})
        for _ in range(_ROUND):
            if not self._unchecked or len(postponed) >= _LOOKAHEAD:
                break
            block, _ = self._unchecked.popitem()
            if block not in self._moving and (transfer := self._mend(block, racks)):
                if transfer.worker.transfers < TRANSFERS_PER_STORE:
                    transfers.append(self._start(transfer))
                else:
                    postponed.append(block)
        self._unchecked |= dict.fromkeys(postponed)
        return transfers if self._unchecked else transfers + self._balance()

    def finish(self, transfer: Transfer, succeeded: bool) -> None:
        block, _, source, target, drop = transfer
        transfer.worker.transfers -= 1
        self._moving.remove(block)
        self._unchecked[block] = None
        if not succeeded or self.stores.get(transfer.worker.id) is not transfer.worker:
            return
        if not self._describe(block):
            transfer.worker.doomed.add(block)
            return
        if target:
            self.add(block, target)
        if drop and block in drop.blocks and block in (target or source).blocks:
            self._remove(block, drop)
            drop.doomed.add(block)

    def _mend(self, block: str, racks: int) -> Transfer | None:
        if not (good := self.good(block)) or not (found := self._describe(block)):
            return None
        size, replication = found
        crowd = Counter(store.rack for store in good)
        if len(good) > replication:
            drop = max(good, key=lambda store: (crowd[store.rack], store.used))
            return Transfer(block, size, next(s for s in good if s is not drop), drop=drop)
        if len(good) == min(replication, len(self.stores)):
            for store in self._bad.pop(block, []):
                store.doomed.add(block)
            if len(crowd) == min(replication, racks):
                return None
        able = [
            store
            for store in self.stores.values()
            if self._can_take(store, block, size)
            and (len(good) < replication or store.rack not in crowd)
        ]
        if not (targets := self.choose(1, size, able, good)):
            self._stuck.add(block)
            return None
        source = min(good, key=lambda store: (store.is_failing, store.rack != targets[0].rack))
        return Transfer(block, size, source, targets[0])

    def _balance(self) -> list[Transfer]:
        if not self._moves and not self._moving:
            new = (store for store in self.stores.values() if store.is_new and not store.is_failing)
            for store in new:
                self._moves = list(self._share(store))
                if self._moves:
                    break
                store.is_new = False
        started = []
        while self._moves and self._moves[-1].worker.transfers < TRANSFERS_PER_STORE:
            if self._can_move(move := self._moves.pop()):
                started.append(self._start(move))
        return started

    def _share(self, target: Store) -> Iterator[Transfer]:
        """Moves from the fullest stores, each of which brings the two closer to even."""
        mean = sum(store.used for store in self.stores.values()) / len(self.stores)
        filled, taken = target.used, set()
        for source in sorted(self.stores.values(), key=lambda store: -store.used):
            left = source.used
            for block in source.blocks:
                if filled >= mean or left <= mean:
                    break
                move = Transfer(block, size := self.size(block), source, target, source)
                if left - size >= filled + size and block not in taken and self._can_move(move):
                    left, filled = left - size, filled + size
                    taken.add(block)
                    yield move

    def _can_move(self, move: Transfer) -> bool:
        block, size, source, target, _ = move
        racks = {store.rack for store in self.good(block) if store is not source}
        return (
            target is not None
            and block in source.blocks
            and block not in self._moving
            and self._can_take(target, block, size)
            and (target.rack not in racks or source.rack in racks)
        )

    def _can_take(self, store: Store, block: str, size: int) -> bool:
        is_involved = block in store.blocks or block in store.doomed
        return store.has_room(size) and not store.is_failing and not is_involved

    def _start(self, transfer: Transfer) -> Transfer:
        transfer.worker.transfers += 1
        self._moving.add(transfer.block)
        return transfer

    def _remove(self, block: str, store: Store) -> None:
        store.blocks.remove(block)
        store.used -= self.size(block)
        _discard(self._good, block, store)
        self._unchecked[block] = None

    def _describe(self, name: str) -> tuple[int, int] | None:
        """The size and replication of a block, if `name` is one of a file in the catalog."""
        file, _, index = name.partition("-")
        if (entry := self._files.get(file)) and index.isdigit() and int(index) in entry.blocks:
            return entry.block_length(int(index)), entry.replication
        return None


def _discard(holders: dict[str, list[Store]], block: str, store: Store) -> None:
    if store in holders.get(block, ()):
        holders[block].remove(store)
        if not holders[block]:
            del holders[block]
