"""A cluster's catalog service. It reaches stores through links, and knows nothing of Ray."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

from rayreduce.blockstore.blocks import block_name
from rayreduce.blockstore.catalog import Catalog, Changes
from rayreduce.blockstore.leases import Leases
from rayreduce.blockstore.members import SILENCE, STORAGE_LABEL, MemberStore, StoreNode
from rayreduce.blockstore.placement import Store
from rayreduce.blockstore.roster import Roster
from rayreduce.blockstore.service import Scrub, Service, Site, Upload, broken_write
from rayreduce.errors import RayReduceError
from rayreduce.sizes import MiB

PATIENCE = 30.0
"""Seconds that a call waits for nodes that are starting, as they are just after `ray up`."""
_SCRUB_BATCH = 256 * MiB
_SCRUB_SECONDS = 60.0


class Departure(NamedTuple):
    """How far a decommissioned node is from being safe to remove."""

    is_over: bool
    takers: int
    """The nodes that take blocks, and so the most replicas that a new block gets."""
    blocks: int = 0
    open_files: int = 0
    obstacle: str | None = None


class NameNode(Service):
    """Thread-safe. A background thread must call `tick` regularly, and whenever `woken` is set."""

    def __init__(
        self, now: Callable[[], float] = time.monotonic, patience: float = PATIENCE
    ) -> None:
        self.woken = threading.Event()
        self._now, self._patience = now, patience
        self._changed = threading.Condition()
        self._leases = Leases()
        self._roster = Roster(self._leases, now, self.woken.set)
        self._blocks = self._roster.blocks

    def tick(self, nodes: Mapping[str, StoreNode]) -> None:
        with self._changed:
            self._roster.tick(nodes)
            self._changed.notify_all()

    def writers(self, older_than: float) -> list[tuple[Any, list[str]]]:
        """Each owner of files that have been open for `older_than` seconds, with those files.

        The caller must `abandon` the files of an owner that is dead.
        """
        with self._changed:
            began = self._now() - older_than
            by_owner: dict[int, tuple[Any, list[str]]] = {}
            for file, lease in self._leases.by_file.items():
                if lease.since <= began:
                    by_owner.setdefault(id(lease.owner), (lease.owner, []))[1].append(file)
            return list(by_owner.values())

    def begin(
        self, paths: Sequence[str], folders: Sequence[str], replace: bool, owner: Any
    ) -> list[str]:
        with self._changed:
            self._wait(lambda: not self._roster.is_expecting(self._patience, False, compute=False))
            return super().begin(paths, folders, replace, owner)

    def place_block(
        self,
        block: str,
        size: int,
        replication: int,
        near: str | None,
        have: Collection[str],
        avoid: Collection[str],
    ) -> list[Site]:
        members, file = self._roster.members, block.partition("-")[0]

        def takers() -> dict[Store, Site]:
            return {
                m.store: m.site for m in members.values() if m.store.takes_blocks and not m.is_gone
            }

        with self._locked_catalog():
            if waking := self._roster.want_stores():
                self._wait(lambda: not any(self._blocks.stores.get(s.id) is s for s in waking))
            self._wait_for_stores(True, unless=lambda: bool(takers()))
            # Fail now, or a long put would find out only at its commit.
            if file not in self._leases.by_file:
                raise broken_write()
            if not (sites := takers()) and not have:
                raise ConnectionError(" ".join(["No node takes blocks.", *self._warnings()]))
            chosen = self._blocks.choose(
                replication - len(have),
                size,
                [store for store in sites if store.id not in avoid],
                self._stores(have),
                members[near].store if near in members else None,
                self._leases.by_file[file].shares,
            )
            self._leases.record(file, block, replication, [*have, *(store.id for store in chosen)])
            return [sites[store] for store in chosen]

    def abandon(self, files: Collection[str]) -> None:
        with self._changed:
            for file in files:
                if lease := self._leases.end(file):
                    self._blocks.abandon(lease.placed)
                    for store in self._stores(lease.shares):
                        store.to_delete.add(file)
            self.woken.set()

    def has_sole_replicas(self, node: str) -> bool:
        with self._changed:
            member = self._roster.members.get(node)
            return member is not None and self._blocks.has_sole_replicas(member.store)

    def set_decommissioned(self, node: str, is_decommissioned: bool) -> None:
        """The flag is saved on the store's disk, so it outlasts this NameNode and cluster."""
        roster = self._roster
        with self._locked_catalog():
            self._wait_for_stores(returning=True)
            if sleeper := roster.sleepers.get(node):
                if sleeper.is_decommissioned == is_decommissioned:
                    return
                roster.want(sleeper)
                self._wait(lambda: roster.sleepers.get(node) is not sleeper)
            if (member := roster.members.get(node)) is None:
                raise RayReduceError(self._no_answer_message(node))
            if is_decommissioned and self._blocks.takers() == [member.store]:
                raise RayReduceError(
                    f"Node {node[:8]} is the only one that takes blocks, so it cannot be emptied. "
                    f"Add a node with the Ray label {STORAGE_LABEL}=true."
                )
            member.link.call("set_decommissioned", is_decommissioned).result(SILENCE)
            member.store.is_decommissioned, member.due["sleep"] = is_decommissioned, 0
            self._blocks.review(member.store)
            self.woken.set()

    def departure(self, node: str) -> Departure:
        roster = self._roster
        with self._locked_catalog() as catalog:
            self._wait_for_stores(True, unless=lambda: node in roster.members | roster.sleepers)
            member = roster.members.get(node)
            if (store := member.store if member else roster.sleepers.get(node)) is None:
                raise RayReduceError(self._no_answer_message(node))
            if not store.is_decommissioned:
                raise RayReduceError(f"Node {node[:8]} has been recommissioned meanwhile.")
            takers, obstacle = len(self._blocks.takers()), None
            if member is None or (roster.is_emptied(member) and store.id not in catalog.keepers):
                return Departure(True, takers)
            if self._blocks.lacks_room(store):
                obstacle = (
                    f"No other node has room for {len(store.blocks):,} of its blocks. Delete "
                    "files, or add a node."
                )
            elif not store.blocks and self._blocks.has_unrepairable_block(store):
                obstacle = (
                    "It has damaged blocks with no good replica. `rayreduce fs fsck` lists them: "
                    "delete their files, or start the nodes that held them."
                )
            open_files = len(self._leases.files_on(store.id))
            return Departure(False, takers, len(store.blocks), open_files, obstacle)

    def report_bad(self, block: str, store: str) -> None:
        with self._changed:
            for found in self._stores([store]):
                self._blocks.mark_damaged(block, found)
            self.woken.set()

    def accept_loss(self) -> None:
        with self._changed:
            self._wait(lambda: self._roster.has_begun)
            self._wait_for_stores(returning=True)
            self._roster.accept_loss()

    @contextmanager
    def _locked_catalog(self) -> Iterator[Catalog]:
        roster = self._roster

        def is_open() -> bool:
            if roster.unsafe_reason or all(member.is_gone for member in roster.members.values()):
                return False
            return bool(roster.catalog.clock) or not roster.is_expecting(self._patience, False)

        with self._changed:
            if not self._wait(is_open):
                if roster.unsafe_reason:
                    raise RayReduceError(roster.unsafe_reason)
                raise ConnectionError(" ".join(["No block store answers.", *roster.problems()]))
            yield roster.catalog

    def _wait(self, condition: Callable[[], bool]) -> bool:
        """Wait for `condition`. This releases the lock, so the catalog may change meanwhile."""
        return self._changed.wait_for(condition, self._patience)

    def _wait_for_stores(self, returning: bool, unless: Callable[[], bool] = lambda: False) -> None:
        """Wait for stores that are joining, including rejoining ones if `returning`."""
        self._wait(lambda: unless() or not self._roster.is_expecting(self._patience, returning))

    def _no_answer_message(self, node: str) -> str:
        problems = self._roster.problems(node) or ["It has left the cluster."]
        return " ".join([f"The store on node {node[:8]} does not answer.", *problems])

    def _warnings(self) -> list[str]:
        roster = self._roster
        stores = roster.sleepers | {node: each.store for node, each in roster.members.items()}
        warnings = roster.problems() + [n.warning for n in roster.nodes.values() if n.warning]
        for node, store in stores.items():
            if store.is_draining:
                warnings.append(f"Ray is draining node {node[:8]}.")
            elif store.is_decommissioned:
                undo = f"`rayreduce fs recommission {node[:8]}` undoes that"
                warnings.append(f"Node {node[:8]} is decommissioned; {undo}.")
        compute = sum(not store.is_storage for store in stores.values())
        if compute and len(self._blocks.takers()) < max(1, self._blocks.most_replicas):
            warnings.append(
                f"Too few nodes take blocks, and compute nodes take none. Give the Ray label "
                f"{STORAGE_LABEL}=true to nodes that last."
            )
        return warnings

    def _edit(self, changes: Changes) -> None:
        if changes:
            self._roster.edit(changes)

    def _sites(self, file: str, blocks: range) -> list[list[Site]]:
        names = [block_name(file, index) for index in blocks]
        self._wait_for_stores(True, unless=lambda: all(map(self._blocks.good, names)))
        sites = {member.store: member.site for member in self._roster.members.values()}
        return [
            [sites[store] for store in self._blocks.good(name) or self._blocks.bad(name)]
            for name in names
        ]

    def _lease(self, owner: Any) -> str:
        if not self._roster.catalog.clock:  # blocks with no catalog would look like a lost one
            self._roster.edit([])
        return self._leases.open(owner, self._now())

    def _first_broken(self, uploads: Sequence[Upload]) -> Upload | None:
        def is_broken(upload: Upload) -> bool:
            file = upload.entry.file
            return file not in self._leases.by_file or not all(
                self._stores(stores) or self._blocks.good(block_name(file, index))
                for index, stores in enumerate(upload.holders)
            )

        self._wait_for_stores(True, unless=lambda: not any(map(is_broken, uploads)))
        return next(filter(is_broken, uploads), None)

    def _committed(self, upload: Upload) -> None:
        self._leases.end(file := upload.entry.file)
        for index, stores in enumerate(upload.holders):
            self._blocks.commit(block_name(file, index), self._stores(stores))

    def _stores(self, ids: Collection[str]) -> list[Store]:
        return [self._blocks.stores[each] for each in ids if each in self._blocks.stores]

    def _scrub(self, sizes: Mapping[str, int]) -> Scrub:
        """Verify every replica of these blocks, even damaged ones, which may have been restored."""
        with self._changed:
            self._wait_for_stores(returning=True)
            members = list(self._roster.members.values())
            sweeps = [self._roster.sweep(member) for member in members]
            held: dict[Store, dict[str, int]] = {member.store: {} for member in members}
            for block, size in sizes.items():
                for store in self._blocks.good(block) + self._blocks.bad(block):
                    held[store][block] = size
        with ThreadPoolExecutor(64) as threads:
            results = list(threads.map(_verify, members, held.values()))
        futures.wait(sweeps, SILENCE)
        with self._locked_catalog() as catalog:
            bad: Counter[str] = Counter()
            for member, damaged in zip(members, results, strict=True):
                if damaged is None:
                    member.is_gone = True
                    continue
                store = member.store
                for block in held[store]:
                    if block in damaged:
                        self._blocks.mark_damaged(block, store)
                        if store in self._blocks.bad(block):
                            bad[block] += 1
                    elif store in self._blocks.bad(block):
                        self._blocks.add(block, store)
            self.woken.set()
            present = {m.store for m in self._roster.members.values() if not m.is_gone}
            replicas = {
                block: (len(present.intersection(self._blocks.good(block))), bad[block])
                for block in sizes
                if block.partition("-")[0] in catalog.files
            }
            up = [*present, *self._roster.sleepers.values()]
            takers = sum(store.takes_blocks for store in up)
            stores = sum(store.takes_blocks or bool(store.blocks) for store in up)
            return Scrub(replicas, stores, takers, tuple(self._warnings()))


def _verify(member: MemberStore, blocks: Mapping[str, int]) -> set[str] | None:
    """The damaged ones among a store's blocks, or None if it does not answer."""
    sizes, bad = list(blocks.items()), set()
    try:
        while sizes:
            batch, total = [], 0
            while sizes and total < _SCRUB_BATCH:
                batch.append(sizes.pop())
                total += max(batch[-1][1], MiB // 4)  # a small block costs a seek all the same
            bad.update(member.link.call("verify", batch).result(_SCRUB_SECONDS))
    except OSError:
        return None
    return bad
