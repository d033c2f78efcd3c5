"""Which nodes one job still has a use for: where its attempts run, and where its map output is."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from itertools import chain

from rayreduce.runtime.clock import now
from rayreduce.runtime.jobtracker.link import Link
from rayreduce.scheduler.status import AttemptId, Kind


class Footprint:
    def __init__(self) -> None:
        self.running: dict[AttemptId, Link] = {}
        self.outputs: dict[AttemptId, Link] = {}
        """Where each map's output is. Change it only through `keep` and `release`."""
        self.moving: dict[AttemptId, Link] = {}
        """The destination of each output that is being copied off a draining node."""
        self._counts: Counter[Link] = Counter()  # of outputs
        self._readers: dict[Link, set[AttemptId]] = {}
        self._last_used: dict[Link, float] = {}

    def keep(self, source: AttemptId, link: Link) -> None:
        self.outputs[source] = link
        self._counts[link] += 1

    def release(self, sources: Iterable[AttemptId]) -> dict[Link, list[AttemptId]]:
        """Forget these outputs. Returns them, grouped by the link that held them."""
        by_link = self.by_link(source for source in sources if source in self.outputs)
        for source in chain.from_iterable(by_link.values()):
            self._counts[self.outputs.pop(source)] -= 1
            self.moving.pop(source, None)
        return by_link

    def by_link(self, sources: Iterable[AttemptId]) -> dict[Link, list[AttemptId]]:
        by_link = defaultdict(list)
        for source in sources:
            by_link[self.outputs[source]].append(source)
        return by_link

    def left_on(self, origin: Link, is_staying: Callable[[Link], bool]) -> list[AttemptId]:
        """The outputs on `origin` that no staying node is copying yet."""
        held = self.outputs.items() if self._counts[origin] else ()
        there = (source for source, link in held if link is origin)
        return [one for one in there if not (one in self.moving and is_staying(self.moving[one]))]

    def emptiest(self, nodes: Iterable[str]) -> str:
        held = Counter(link.node for link in chain(self.outputs.values(), self.moving.values()))
        return min(nodes, key=held.__getitem__)

    def note_readers(self, sources: Iterable[AttemptId]) -> None:
        """Before these outputs move, record that running reduces may still read the old copies."""
        reduces = {name for name in self.running if name.kind is Kind.REDUCE}
        self._readers |= {self.outputs[source]: reduces for source in sources}

    def unused(self, links: Iterable[Link]) -> dict[Link, float]:
        """The links that hold nothing of the job's, with the seconds for which each has not."""
        self.running = {name: link for name, link in self.running.items() if not link.is_closed}
        readers, running = self._readers.items(), self.running.keys()
        self._readers = {link: names for link, names in readers if not running.isdisjoint(names)}
        holders = [link for link, outputs in self._counts.items() if outputs > 0]
        used = {*self.running.values(), *self.moving.values(), *self._readers, *holders}
        before, time = self._last_used, now()
        self._last_used = {link: before.get(link, time) for link in links if link not in used}
        return {link: time - since for link, since in self._last_used.items()}
