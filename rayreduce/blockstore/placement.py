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
HANDOVERS_PER_STORE = 8  # more would only share its bandwidth, and miss the drain's deadline
_ROUND = 10_000  # blocks looked at in one round of planning, during which clients wait
_LOOKAHEAD = 200  # blocks put off for a busy store before the round ends


@dataclass(eq=False)
class Store:
    id: str
    rack: str = ""
    free: int = 0
    used: int = 0
    blocks: set[str] = field(default_factory=set)
    to_delete: set[str] = field(default_factory=set)
    """The blocks that it is to delete. They are not copied to it again until it has."""
    transfers: int = 0
    last_placed: int = 0
    """The sequence number of the last placement that chose it, for round robin."""
    is_new: bool = True
    """Whether blocks should still be rebalanced onto it."""
    is_failing: bool = False
    """Whether a transfer to or from it has failed since its last heartbeat."""
    is_storage: bool = True
    is_draining: bool = False
    is_decommissioned: bool = False
    is_asleep: bool = False
    """Whether its process has been stopped because it is empty."""
    is_wanted: bool = False
    """Whether it is asleep and must be started again."""
    sending: int = 0
    """How many transfers it is the source of."""
    sole: dict[str, None] = field(default_factory=dict)
    """While it drains: the blocks that no staying store has, as an ordered set. They go first."""

    @property
    def is_leaving(self) -> bool:
        return self.is_draining or self.is_decommissioned

    @property
    def takes_blocks(self) -> bool:
        return self.is_storage and not self.is_leaving

    def has_room(self, size: int) -> bool:
        return self.free > 2 * size


class Transfer(NamedTuple):
    """Verify a block at `source`, copy it to `target` if any, and then delete it from `drop`."""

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
        self.is_expecting = False
        """Whether a store that would take blocks is about to join."""
        self.most_replicas = 0
        self._files = files
        self._open: dict[str, tuple[int, int]] = {}
        """The size and replication of uncommitted blocks that are being handed over."""
        self._good: dict[str, list[Store]] = {}
        self._bad: dict[str, list[Store]] = {}
        self._unchecked: dict[str, None] = {}
        self._stuck: set[str] = set()
        """Blocks that need another replica, which no store can take for now."""
        self._moving: set[str] = set()
        self._moves: list[Transfer] = []
        self._placements = itertools.count(1)

    def good(self, block: str) -> list[Store]:
        return self._good.get(block, [])

    def bad(self, block: str) -> list[Store]:
        """The stores with a damaged replica.

        Most of such a replica is still readable, so it is kept until there are enough good ones.
        """
        return self._bad.get(block, [])

    def damaged_on(self, store: Store) -> int:
        return sum(store in stores for stores in self._bad.values())

    def has_unrepairable_block(self, store: Store) -> bool:
        """Whether it has a damaged replica of a block that has no good one."""
        return any(store in stores and not self.good(block) for block, stores in self._bad.items())

    def takers(self) -> list[Store]:
        return [store for store in self.stores.values() if store.takes_blocks]

    def size(self, block: str) -> int:
        found = self._describe(block)
        assert found
        return found[0]

    def has_sole_replicas(self, store: Store) -> bool:
        """Whether a store has blocks that no staying one has, and that there may be room for."""
        if not store.is_draining:  # or the NameNode has not heard of the drain yet
            return any(self._is_sole(block, store) for block in store.blocks)
        moving = (block for block in self._moving if block in store.blocks)
        return bool(store.sole) or any(self._is_sole(block, store) for block in moving)

    def lacks_room(self, store: Store) -> bool:
        """Whether a leaving store has blocks, and every one waits for room elsewhere."""
        if self.is_expecting or not store.blocks or not store.blocks <= self._stuck:
            return False
        takers = self.takers()
        return not any(
            block not in taker.blocks and taker.has_room(self.size(block))
            for block in store.blocks
            for taker in takers
        )

    def join(self, store: Store, inventory: Iterable[str]) -> None:
        if store.takes_blocks:
            self._recheck_all_for(store)
        self.stores[store.id] = store
        for block in inventory:
            self.add(block, store)
        self.reconsider()

    def review(self, store: Store) -> None:
        """Check a store's blocks again, after it has begun or stopped leaving."""
        if store.takes_blocks:
            store.is_new = True
            self._recheck_all_for(store)
        for block in store.blocks:
            self._recheck(block)
        self.reconsider()

    def leave(self, store: Store) -> None:
        del self.stores[store.id]
        self._moves.clear()
        for block in list(store.blocks):
            self._remove(block, store)
        for block in list(self._bad):
            _discard(self._bad, block, store)
        if store.takes_blocks:  # fewer replicas will now do
            self.reconsider()

    def reconsider(self) -> None:
        """Check again the blocks that no store could take."""
        for block in self._stuck:
            self._recheck(block)
        self._stuck.clear()

    def add(self, block: str, store: Store) -> None:
        if block not in store.blocks and (found := self._describe(block)):
            store.blocks.add(block)
            size, replication = found
            store.used += size
            self.most_replicas = max(self.most_replicas, replication)
            self._good.setdefault(block, []).append(store)
            _discard(self._bad, block, store)
            self._recheck(block)

    def add_open(self, block: str, size: int, replication: int, store: Store) -> None:
        """Track a replica of a block whose file is still being written."""
        self._open.setdefault(block, (size, replication))
        self.add(block, store)

    def commit(self, block: str, stores: Iterable[Store]) -> None:
        self._open.pop(block, None)
        for store in stores:
            self.add(block, store)

    def abandon(self, blocks: Iterable[str]) -> None:
        for block in blocks:
            if found := self._open.pop(block, None):
                self._free(block, found[0])

    def mark_damaged(self, block: str, store: Store) -> None:
        if block in store.blocks:
            self._remove(block, store)
            self._bad.setdefault(block, []).append(store)

    def forget(self, entry: Entry) -> None:
        """Free the blocks of a file that has left the catalog."""
        for index in entry.blocks:
            self._free(block_name(entry.file, index), entry.block_length(index))

    def collect_orphans(
        self, store: Store, inventory: Iterable[str], leased: Collection[str]
    ) -> None:
        store.to_delete.update(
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

        For a write, `shares` counts the file's blocks on each store. Ties then go to the store with
        the fewest, and then round robin, so that any input is spread evenly. Without `shares`, ties
        go to the emptiest store.
        """
        racks = Counter(store.rack for store in have)
        left = [store for store in candidates if store not in have]

        def cost(s: Store) -> tuple[int, ...]:
            turn = () if shares is None else (shares[s.id], s.last_placed)
            fitness = not s.has_room(size), not s.takes_blocks
            return *fitness, s is not near, racks[s.rack], *turn, s.used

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
        """The transfers to start now: draining stores' sole replicas, repairs, then rebalancing."""
        draining = [store for store in self.stores.values() if store.is_draining]
        transfers = [transfer for store in draining for transfer in self._plan_handover(store)]
        if any(map(self.has_sole_replicas, draining)):
            return transfers
        postponed: list[str] = []
        takers = self.takers()
        racks = len({store.rack for store in takers})
        for _ in range(_ROUND):
            if not self._unchecked or len(postponed) >= _LOOKAHEAD:
                break
            block, _ = self._unchecked.popitem()
            if block not in self._moving and (transfer := self._plan_repair(block, takers, racks)):
                if _can_start(transfer):
                    transfers.append(self._start(transfer))
                else:
                    postponed.append(block)
        self._unchecked |= dict.fromkeys(postponed)
        return transfers if self._unchecked else transfers + self._balance()

    def finish(self, transfer: Transfer, succeeded: bool) -> None:
        block, _, source, target, drop = transfer
        transfer.worker.transfers -= 1
        source.sending -= 1
        self._moving.remove(block)
        self._recheck(block)
        if not succeeded or self.stores.get(transfer.worker.id) is not transfer.worker:
            return
        if not self._describe(block):
            transfer.worker.to_delete.add(block)
            return
        if target:
            self.add(block, target)
        kept = transfer.worker
        if drop and block in drop.blocks and block in kept.blocks and not kept.is_leaving:
            self._remove(block, drop)
            if not drop.is_draining:  # a draining node may come back, so it keeps its replica
                drop.to_delete.add(block)

    def _plan_handover(self, source: Store) -> Iterator[Transfer]:
        """Copy each block that would be lost with `source`, to a compute node if need be."""
        for _ in range(_ROUND):
            if not source.sole or source.sending >= HANDOVERS_PER_STORE:
                return
            block, _ = source.sole.popitem()
            if block not in source.blocks or block in self._moving:
                continue
            if not self._is_sole(block, source):
                continue
            size = self.size(block)
            able = [s for s in self.stores.values() if not s.is_leaving and _fits(s, block, size)]
            able = [store for store in able if store.is_storage] or able
            ready = [s for s in able if not s.is_asleep and s.transfers < TRANSFERS_PER_STORE]
            if ready:
                yield self._start(Transfer(block, size, source, *self.choose(1, size, ready)))
            elif able:
                for store in self.choose(1, size, [s for s in able if s.is_asleep]):
                    store.is_wanted = True
                source.sole[block] = None
                return
            else:
                self._stuck.add(block)

    def _plan_repair(self, block: str, takers: list[Store], racks: int) -> Transfer | None:
        """The next transfer that brings a block closer to the right replicas and racks, if any."""
        self._stuck.discard(block)
        if not (good := self.good(block)) or not (found := self._describe(block)):
            return None
        size, replication = found
        staying = [store for store in good if not store.is_leaving]
        leaving = next((store for store in good if store.is_leaving), None)
        per_rack = Counter(store.rack for store in staying)
        if len(staying) > replication:
            drop = max(staying, key=lambda s: (not s.is_storage, per_rack[s.rack], s.used))
            return Transfer(block, size, next(s for s in staying if s is not drop), drop=drop)
        possible = len(takers) + sum(not store.is_storage for store in staying)
        wanted = replication if self.is_expecting else min(replication, possible)
        if staying and len(staying) >= wanted:
            for store in self._bad.pop(block, []):
                store.to_delete.add(block)
            if leaving:
                source = min(staying, key=lambda store: (store.is_failing, store.transfers))
                return Transfer(block, size, source, drop=leaving)
            if len(per_rack) >= min(replication, racks):
                return None
        able = [
            store
            for store in takers
            if _fits(store, block, size)
            and (len(staying) < replication or store.rack not in per_rack)
        ]
        target = next(iter(self.choose(1, size, able, staying)), None)
        if target is None or target.is_asleep:
            if target:
                target.is_wanted = True
            self._stuck.add(block)
            return None
        source = min(good, key=lambda s: (s.is_failing, s.is_draining, s.rack != target.rack))
        return Transfer(
            block, size, source, target, leaving if len(staying) + 1 >= wanted else None
        )

    def _balance(self) -> list[Transfer]:
        if not self._moves and not self._moving:
            new = (store for store in self.takers() if store.is_new and not store.is_failing)
            for store in new:
                self._moves = list(self._plan_moves_to(store))
                if self._moves:
                    break
                store.is_new = False
        started = []
        while self._moves and self._moves[-1].worker.transfers < TRANSFERS_PER_STORE:
            if self._can_move(move := self._moves.pop()):
                started.append(self._start(move))
        return started

    def _plan_moves_to(self, target: Store) -> Iterator[Transfer]:
        """Moves to `target` from the fullest stores, each of which makes the two more even."""
        takers = self.takers()
        mean = sum(store.used for store in takers) / len(takers)
        filled, taken = target.used, set()
        for source in sorted(takers, key=lambda store: -store.used):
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
            and target.takes_blocks
            and not target.is_asleep
            and _fits(target, block, size)
            and (target.rack not in racks or source.rack in racks)
        )

    def _is_sole(self, block: str, holder: Store) -> bool:
        return all(store is holder or store.is_leaving for store in self.good(block))

    def _recheck_all_for(self, store: Store) -> None:
        """Check every block again, if the new `store` allows more replicas or another rack."""
        others = [each for each in self.takers() if each is not store]
        if len(others) < self.most_replicas or all(store.rack != each.rack for each in others):
            self._unchecked |= dict.fromkeys(self._good)

    def _recheck(self, block: str) -> None:
        self._unchecked[block] = None
        for store in self.good(block):
            if store.is_draining and self._is_sole(block, store):
                store.sole[block] = None

    def _free(self, block: str, size: int) -> None:
        self._stuck.discard(block)
        for store in self._bad.pop(block, []):
            store.to_delete.add(block)
        for store in self._good.pop(block, []):
            store.blocks.remove(block)
            store.used -= size
            store.to_delete.add(block)

    def _start(self, transfer: Transfer) -> Transfer:
        transfer.worker.transfers += 1
        transfer.source.sending += 1
        self._moving.add(transfer.block)
        return transfer

    def _remove(self, block: str, store: Store) -> None:
        store.blocks.remove(block)
        store.used -= self.size(block)
        _discard(self._good, block, store)
        self._recheck(block)

    def _describe(self, name: str) -> tuple[int, int] | None:
        """The size and replication of a block, unless it is an orphan."""
        file, _, index = name.partition("-")
        if (entry := self._files.get(file)) and index.isdigit() and int(index) in entry.blocks:
            return entry.block_length(int(index)), entry.replication
        return self._open.get(name)


def _fits(store: Store, block: str, size: int) -> bool:
    is_involved = block in store.blocks or block in store.to_delete
    return store.has_room(size) and not store.is_failing and not is_involved


def _can_start(transfer: Transfer) -> bool:
    if transfer.source.is_leaving and transfer.source.sending >= HANDOVERS_PER_STORE:
        return False
    return transfer.worker.transfers < TRANSFERS_PER_STORE


def _discard(holders: dict[str, list[Store]], block: str, store: Store) -> None:
    if store in holders.get(block, ()):
        holders[block].remove(store)
        if not holders[block]:
            del holders[block]
