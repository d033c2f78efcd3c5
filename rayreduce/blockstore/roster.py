"""The NameNode's background work: stores join and leave, blocks are repaired and collected.

`tick` starts calls to stores and handles those that have finished. It blocks only on log writes.

A running store keeps its node busy to Ray. So an empty one is put to sleep: another store takes
over its copy of the catalog, and it is stopped until there are blocks for it.
"""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from rayreduce.blockstore import log
from rayreduce.blockstore.blocks import BadReplica
from rayreduce.blockstore.catalog import Catalog, Changes
from rayreduce.blockstore.disk import Survey
from rayreduce.blockstore.leases import Leases
from rayreduce.blockstore.members import SILENCE, MemberStore, ReplicatedLog, StoreNode
from rayreduce.blockstore.placement import BlockMap, Store, Transfer
from rayreduce.blockstore.recovery import CatalogReport, unsafe_reason
from rayreduce.blockstore.service import Site
from rayreduce.sizes import MiB

_HEARTBEAT = 1.0
AWAKE = 20.0
"""Seconds for which empty stores stay up after a write, since waking one takes about a second."""
_GIVE_UP = 2 * SILENCE  # after which a store that has not joined is no longer counted on
_SWEEP = 600.0  # between searches for orphans that no failed write or deletion pointed to
_RECONSIDER = 30.0  # between retries of the blocks that no store could take
_SLOW_CALL = 120.0  # for a survey, an inventory or a transfer
_DELETIONS = 1000  # the most in one heartbeat, since log writes queue behind it
_SCAN_SPEED, _SCAN_PAUSE = 4 * MiB, 24 * 3600.0  # bytes a second; seconds between rounds
_FOREVER = float("inf")


class _Call(NamedTuple):
    future: Future[Any]
    deadline: float
    then: Callable[[Any, BaseException | None], None]


@dataclass
class _Candidate:
    """A live node whose store has not joined yet."""

    since: float
    is_returning: bool
    is_storage: bool
    ask_at: float = 0
    problem: str | None = None
    arrival: tuple[MemberStore, CatalogReport, list[str]] | None = None


class Roster:
    def __init__(self, leases: Leases, now: Callable[[], float], wake: Callable[[], None]) -> None:
        self.catalog = Catalog()
        self.blocks = BlockMap(self.catalog.files)
        self.members: dict[str, MemberStore] = {}
        """The stores that have joined, by node."""
        self.sleepers: dict[str, Store] = {}
        """The stores that are asleep, by node.

        One that is waking stays here until it has joined.
        """
        self.nodes: Mapping[str, StoreNode] = {}
        self.unsafe_reason: str | None = "The block store has not started yet."
        """Why the catalog cannot be served, or None if it can."""
        self.has_begun = False
        self._log = ReplicatedLog(self.catalog, self.blocks, now)
        self._leases, self._now, self._wake = leases, now, wake
        self._stopping: set[str] = set()
        self._written_at = -AWAKE
        self._candidates: dict[str, _Candidate] = {}
        self._calls: list[_Call] = []
        self._is_trusted = False
        self._reconsider_at = 0.0

    def edit(self, changes: Changes) -> None:
        for entry in self._log.append(changes, self.members.values()):
            self.blocks.forget(entry)
        self._is_trusted = True
        self._settle()
        self._wake()

    def is_expecting(self, seconds: float, returning: bool, compute: bool = True) -> bool:
        """Whether a store began to join in the last `seconds`, and may still succeed.

        Rejoining stores count only if `returning`, and those of compute nodes only if `compute`.
        """
        return any(
            self._now() < each.since + seconds and not each.problem and not each.arrival
            for each in self._candidates.values()
            if (returning or not each.is_returning) and (compute or each.is_storage)
        )

    def want_stores(self) -> list[Store]:
        """Keep awake the stores that take blocks. Returns those that must first be woken."""
        self._written_at = self._now()
        asleep = [store for store in self.sleepers.values() if store.takes_blocks]
        for store in asleep:
            self.want(store)
        return asleep

    def want(self, sleeper: Store) -> None:
        if not sleeper.is_wanted:
            sleeper.is_wanted = True
            self._wake()

    def is_emptied(self, member: MemberStore) -> bool:
        """Whether a store can be stopped.

        Pending deletions and damage do not hold a draining one.
        """
        store = member.store
        if store.blocks or store.transfers or store.sending or self._leases.files_on(store.id):
            return False
        return store.is_draining or not (store.to_delete or self.blocks.damaged_on(store))

    def problems(self, only: str | None = None) -> list[str]:
        return [
            f"Node {node[:8]} serves no blocks. "
            + (
                each.arrival[1].describe_problem()
                if each.arrival
                else each.problem or "It is starting."
            )
            for node, each in self._candidates.items()
            if only in (None, node)
        ]

    def accept_loss(self) -> None:
        self._admit(lambda _: True)
        self.edit([])
        self.unsafe_reason = None

    def sweep(self, member: MemberStore) -> Future[Any]:
        """List a store's blocks, and delete those that belong to no file."""

        def collect(inventory: list[str], error: BaseException | None) -> None:
            if not error and self.catalog.clock:
                self.blocks.collect_orphans(member.store, inventory, self._leases.by_file)

        member.due["sweep"] = self._now() + _SWEEP
        return self._expect(member.link.call("inventory"), _SLOW_CALL, collect)

    def tick(self, nodes: Mapping[str, StoreNode]) -> None:
        calls, self._calls = self._calls, []
        for call in calls:
            if call.future.done():
                error = call.future.exception()
                call.then(None if error else call.future.result(), error)
            elif self._now() > call.deadline:
                call.then(None, TimeoutError())
            else:
                self._calls.append(call)
        self.nodes = nodes
        self._follow_nodes(nodes)
        self.has_begun = True
        if not self._is_trusted:
            self._check_catalog()
        if self.unsafe_reason is None:
            self._admit(lambda report: not report.is_ahead_of(self.catalog))
            for name, member in self.members.items():
                member.is_spare = self._is_spare(nodes[name], member)
            self._settle()
            self._stop_spares()
            self._maintain()

    def _follow_nodes(self, nodes: Mapping[str, StoreNode]) -> None:
        """Bring the members, candidates and sleepers in line with the live `nodes`."""
        for name, member in list(self.members.items()):
            if member.is_gone or name not in nodes or nodes[name].link is not member.link:
                member.is_gone = True
                self.blocks.leave(self.members.pop(name).store)
                self._candidates[name] = _Candidate(self._now(), True, member.store.is_storage)
            elif nodes[name].is_draining and not member.store.is_draining:
                member.store.is_draining = True
                self.blocks.review(member.store)
        self._candidates = {name: each for name, each in self._candidates.items() if name in nodes}
        for name in list(self.sleepers):
            if name not in nodes or nodes[name].is_draining or self._has_failed_to_wake(name):
                self.blocks.leave(self.sleepers.pop(name))
        leaving = [member.store for member in self.members.values() if member.store.is_leaving]
        if len(leaving) == len(self.members) or any(store.blocks for store in leaving):
            self.want_stores()  # to take over the catalog, or blocks
        for name in nodes.keys() - self.members.keys() - self._stopping:
            if name not in self.sleepers or self.sleepers[name].is_wanted:
                self._invite(name, nodes[name])

    def _has_failed_to_wake(self, name: str) -> bool:
        if candidate := self._candidates.get(name):
            return bool(candidate.problem) or self._now() > candidate.since + _GIVE_UP
        return False

    def _invite(self, name: str, node: StoreNode) -> None:
        new = _Candidate(self._now(), False, node.is_storage)
        candidate = self._candidates.setdefault(name, new)
        if node.is_draining and not node.link.is_running:  # Ray starts nothing there
            candidate.problem = "Ray is draining it."
        elif self._now() >= candidate.ask_at:
            candidate.ask_at = _FOREVER
            surveyed = partial(self._surveyed, name, node, candidate)
            self._expect(node.link.call("survey"), _SLOW_CALL, surveyed)

    def _surveyed(
        self,
        name: str,
        node: StoreNode,
        candidate: _Candidate,
        survey: Survey,
        error: BaseException | None,
    ) -> None:
        try:
            if error:
                raise error
            read = log.replay(survey.log)
        except Exception as failure:
            is_transient = isinstance(failure, ConnectionError | TimeoutError | BlockingIOError)
            if not is_transient or self._now() > candidate.since + SILENCE:
                candidate.problem = str(failure)
            candidate.ask_at = self._now() + _HEARTBEAT / 2
            waited = self._now() - candidate.since
            if waited > _GIVE_UP and not (node.is_storage or candidate.is_returning):
                node.link.stop()  # it may lack rayreduce, and must still be able to scale down
                candidate.ask_at += 10 * waited
            return
        for entry in self.catalog.merge(read.catalog, self._log.term):
            self.blocks.forget(entry)
        store = Store(survey.store, node.rack, survey.free, is_storage=node.is_storage)
        store.is_decommissioned = survey.is_decommissioned
        member = MemberStore(
            store,
            Site(survey.store, name, survey.folder, node.link.name),
            node.link,
            read.size,
            read.catalog.clock if read.size else None,
            survey.mark,
        )
        candidate.arrival = member, CatalogReport.of(survey, read), survey.blocks

    def _check_catalog(self) -> None:
        """Decide whether the catalog can be served.

        An empty catalog is served but not yet trusted, since a later node may bring the real one.
        """
        reports = [each.arrival[1] for each in self._candidates.values() if each.arrival]
        if reports or self.members:
            self.unsafe_reason = unsafe_reason(self.catalog, reports)
            self._is_trusted = self.unsafe_reason is None and bool(self.catalog.clock)
        else:
            self.unsafe_reason = " ".join(["The block store has no node.", *self.problems()])

    def _admit(self, is_fit: Callable[[CatalogReport], bool]) -> None:
        for name, candidate in list(self._candidates.items()):
            if candidate.arrival and is_fit(candidate.arrival[1]):
                member, _, inventory = candidate.arrival
                member.store.is_draining = self.nodes[name].is_draining
                if sleeper := self.sleepers.pop(name, None):
                    self.blocks.leave(sleeper)
                # A copied folder, or its previous node is not yet known to be dead.
                if member.store.id in self.blocks.stores:
                    candidate.arrival, candidate.ask_at = None, self._now() + _HEARTBEAT
                    candidate.problem = f"{member.site.folder} is a copy of another node's store."
                    continue
                del self._candidates[name]
                self.members[name] = member
                self.blocks.join(member.store, inventory)
                self.blocks.collect_orphans(member.store, inventory, self._leases.by_file)
                member.due["sweep"] = member.due["scan"] = self._now() + _SWEEP
                is_needed = sleeper or member.store.takes_blocks
                member.due["sleep"] = self._now() + (AWAKE if is_needed else 0)

    def _is_spare(self, node: StoreNode, member: MemberStore) -> bool:
        store = member.store
        if store.takes_blocks and (store.is_new or self._now() < self._written_at + AWAKE):
            return False
        is_due = store.is_draining or self._now() >= member.due["sleep"]
        return is_due and not node.is_head and self.is_emptied(member)

    def _stop_spares(self) -> None:
        def stop(name: str, member: MemberStore, *_: object) -> None:
            member.link.stop()
            self._stopping.remove(name)

        keepers = [m for m in self.members.values() if m.store.id in self.catalog.keepers]
        if self.catalog.clock and not self._log.is_durable(keepers):
            return
        for name, member in list(self.members.items()):
            if not member.is_spare or member.store.id in self.catalog.keepers:
                continue
            del self.members[name]
            if member.store.is_draining:  # its disk is left as it is, for its node may come back
                self.blocks.leave(member.store)
                member.link.stop()
            else:
                member.store.is_asleep, member.store.is_failing = True, False
                self.sleepers[name] = member.store
                self._stopping.add(name)
                self._expect(member.link.call("discard_log"), SILENCE, partial(stop, name, member))

    def _settle(self) -> None:
        with suppress(OSError):  # reads go on, and the next edit says what is wrong
            self._log.settle(self.members.values())

    def _maintain(self) -> None:
        is_expecting = self.is_expecting(_GIVE_UP, returning=True, compute=False)
        if self._now() >= self._reconsider_at or (self.blocks.is_expecting and not is_expecting):
            self._reconsider_at = self._now() + _RECONSIDER
            self.blocks.reconsider()
        if any(member.store.is_draining for member in self.members.values()):
            self._reconsider_soon()
        self.blocks.is_expecting = is_expecting
        is_durable = self._log.is_durable(self.members.values())
        for member in self.members.values():
            beat = member.due.get("heartbeat", 0)
            if beat <= self._now() or (member.store.to_delete and is_durable and beat < _FOREVER):
                self._heartbeat(member, is_durable)
            if member.due["sweep"] <= self._now():
                self.sweep(member)
            if member.due["scan"] <= self._now():
                self._scan(member)
            if member.store.is_draining and member.due.get("open", 0) <= self._now():
                self._find_open_blocks(member)
        if transfers := self.blocks.plan():
            links = {member.store: member.link for member in self.members.values()}
            for transfer in transfers:
                block, size, source, target, _ = transfer
                if target:
                    call = links[target].call("receive", block, size, links[source].export(block))
                else:
                    call = links[source].call("verify", [(block, size)])
                self._expect(call, _SLOW_CALL, partial(self._transferred, transfer))

    def _heartbeat(self, member: MemberStore, is_durable: bool) -> None:
        """Send a store its deletions and the new mark, but only if the catalog is durable."""
        to_delete = list(islice(member.store.to_delete, _DELETIONS if is_durable else 0))
        is_mark_stale = is_durable and member.mark != self.catalog.clock
        mark = dict(self.catalog.clock) if is_mark_stale else None

        def answered(free: int, error: BaseException | None) -> None:
            if error:
                member.is_gone = True
                return
            member.mark = mark or member.mark
            member.store.free, member.store.is_failing = free, False
            member.store.to_delete.difference_update(to_delete)
            member.due["heartbeat"] = self._now() + _HEARTBEAT

        member.due["heartbeat"] = _FOREVER
        self._expect(member.link.call("heartbeat", mark, to_delete), SILENCE, answered)

    def _find_open_blocks(self, member: MemberStore) -> None:
        """Find a draining store's blocks of open files, since a put may outlast the node."""

        def measured(sizes: dict[str, int] | None, error: BaseException | None) -> None:
            member.due["open"] = self._now() + _HEARTBEAT / 2
            for block, size in (sizes or {}).items():
                lease = self._leases.by_file.get(block.partition("-")[0])
                if lease and self.blocks.stores.get(member.store.id) is member.store:
                    self.blocks.add_open(block, size, lease.replication, member.store)

        staying = {store.id for store in self.blocks.stores.values() if not store.is_leaving}
        sole = self._leases.blocks_only_on(member.store.id, staying)
        member.due["open"] = self._now() + _HEARTBEAT / 2
        if unknown := [block for block in sole if not self.blocks.good(block)]:
            member.due["open"] = _FOREVER
            self._expect(member.link.call("sizes", unknown), SILENCE, measured)

    def _scan(self, member: MemberStore) -> None:
        """Verify the store's next block, so that corruption is repaired even in unread files."""

        def verified(bad: list[str] | None, error: BaseException | None) -> None:
            for block in bad or ():
                self.blocks.mark_damaged(block, member.store)

        member.unscanned = member.unscanned or list(member.store.blocks)
        pause = 0.0
        if member.unscanned and (block := member.unscanned.pop()) in member.store.blocks:
            size = self.blocks.size(block)
            self._expect(member.link.call("verify", [(block, size)]), _SLOW_CALL, verified)
            pause = max(size / _SCAN_SPEED, _HEARTBEAT / 2)
        member.due["scan"] = self._now() + (pause if member.unscanned else _SCAN_PAUSE)

    def _transferred(
        self, transfer: Transfer, bad: list[str] | None, error: BaseException | None
    ) -> None:
        if bad or isinstance(error, BadReplica):
            self.blocks.mark_damaged(transfer.block, transfer.source)
        elif error:
            transfer.worker.is_failing = transfer.source.is_failing = True
            self._reconsider_soon()
        self.blocks.finish(transfer, succeeded=not bad and not error)

    def _reconsider_soon(self) -> None:
        self._reconsider_at = min(self._reconsider_at, self._now() + 2 * _HEARTBEAT)

    def _expect(
        self, future: Future[Any], seconds: float, then: Callable[[Any, BaseException | None], None]
    ) -> Future[Any]:
        """Have `tick` call `then(result, error)` once `future` is done, or after `seconds`."""
        self._calls.append(_Call(future, self._now() + seconds, then))
        future.add_done_callback(lambda _: self._wake())
        return future
