"""Fetches segments from the object store, a window at a time."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Any, NoReturn, TypeVar

import ray
from ray.exceptions import GetTimeoutError, ObjectLostError, RayError, RaySystemError

from rayreduce.runtime.actors import ask
from rayreduce.runtime.messages import Peer
from rayreduce.runtime.slot.heartbeat import ProgressReporter
from rayreduce.scheduler.events import FetchFailed
from rayreduce.scheduler.status import AttemptId
from rayreduce.shuffle.segment import DamagedSegment, Segment
from rayreduce.sizes import MiB

T = TypeVar("T")

# Spilled objects come back four times as fast in batches, and a window is pinned while it is read.
_WINDOW_BYTES = 16 * MiB
_WINDOW_SEGMENTS = 512
_PATIENCE = 1.0  # seconds before a reduce asks whether its window's owners still live
_GIVE_UP = 600  # seconds after which a node that lives, but sends nothing, counts as lost
_LONG_WAIT = 30
_ANSWER_SECONDS = 5


class InputLost(Exception):
    pass


class Fetcher:
    """The `Inputs` of a reduce or a merge, given the segments of its own node."""

    def __init__(
        self,
        progress: ProgressReporter,
        segments: Sequence[Segment],
        tasktracker: Any,
        peers: Sequence[Peer] = (),
        reducers: int = 0,
    ) -> None:
        self.failure: FetchFailed | None = None
        """The fetch failure, if any. It is reported even if the user's code caught the error."""
        self._attempt, self._reducers = progress.attempt, reducers
        self._own, self._tasktracker, self._peers = segments, tasktracker, peers
        self._progress = progress
        self._holders: dict[Any, Peer] = {}  # by object, if it is another node's

    def segments(self) -> Sequence[Segment]:
        question = self._attempt, self._reducers
        calls = [
            ask(peer.actor, "segments", peer.holder.version, *question) for peer in self._peers
        ]
        found, deadline = list(self._own), time.monotonic() + _GIVE_UP
        for peer, call in zip(self._peers, calls, strict=True):
            try:
                with self._progress.waiting():
                    while not ray.wait([call], timeout=0.25)[0] and time.monotonic() < deadline:
                        self._say_what_is_awaited([peer], deadline)
                    segments, missing = ray.get(call, timeout=0)
            except RayError:
                self._fail([peer.holder.sample], unreachable=True)
            if missing:
                self._fail(missing)
            found += segments
            self._holders.update((segment.data, peer) for segment in segments)
        return found

    def fetch(self, segments: Sequence[Segment], read: Callable[[Any], T]) -> Iterator[T]:
        for window, ahead in pairwise(chain(windows(segments), [[]])):
            with self._progress.waiting():
                fetched = self._get(window)
                if ahead:  # the pull goes on after the call returns
                    ray.wait([segment.data for segment in ahead], timeout=0, fetch_local=True)
            fetched.reverse()
            for segment in window:
                try:
                    yield read(fetched.pop())
                except DamagedSegment:
                    self._fail(self._sources([segment]), corrupt=True)

    def _get(self, window: Sequence[Segment]) -> list[Any]:
        patience, deadline = _PATIENCE, time.monotonic() + _GIVE_UP
        while True:
            try:
                return ray.get([segment.data for segment in window], timeout=patience)
            except (ObjectLostError, RaySystemError) as error:  # the latter if it does not unpickle
                unreadable = [segment for segment in window if _is_unreadable(segment)]
                corrupt = isinstance(error, RaySystemError)
                self._fail(self._sources(unreadable or window), corrupt=corrupt)
            except GetTimeoutError:
                # If a node dies in the middle of a transfer, Ray may wait ten minutes for it.
                peers = {self._holders[s.data] for s in window if s.data in self._holders}
                if dead := [peer.holder.sample for peer in peers if _is_dead(peer)]:
                    self._fail(dead, unreachable=True)
                if time.monotonic() > deadline:
                    late = [segment for segment in window if not _has_arrived(segment)]
                    self._fail(self._sources(late), unreachable=True)
                self._say_what_is_awaited(peers, deadline)
                patience *= 1.5  # each timeout starts an unfinished transfer over

    def _say_what_is_awaited(self, peers: Iterable[Peer], deadline: float) -> None:
        self._progress.ctx.check()
        if (waited := _GIVE_UP + time.monotonic() - deadline) > _LONG_WAIT:
            names = ", ".join(sorted(peer.holder.name for peer in peers)) or "its own node"
            self._progress.ctx.set_status(
                f"It has waited {waited:.0f} s for map output from {names}."
            )

    def _sources(self, segments: Sequence[Segment]) -> list[AttemptId]:
        """Ask the holders of these segments which maps have records in them."""
        positions: dict[Peer | None, list[int]] = {}
        for segment in segments:
            positions.setdefault(self._holders.get(segment.data), []).append(segment.position)
        sources = []
        for peer, some in positions.items():
            call = ask(peer.actor if peer else self._tasktracker, "sources_in", self._attempt, some)
            try:
                sources += ray.get(call, timeout=_ANSWER_SECONDS)
            except RayError:
                sources += [peer.holder.sample] if peer else []
        return sources

    def _fail(self, sources: Sequence[AttemptId], **how: bool) -> NoReturn:
        self.failure = FetchFailed(self._attempt, tuple(sources), **how)
        raise InputLost


def windows(segments: Sequence[Segment]) -> Iterator[Sequence[Segment]]:
    start = size = 0
    for stop, segment in enumerate(segments, 1):
        size += segment.size
        if size >= _WINDOW_BYTES or stop - start == _WINDOW_SEGMENTS or stop == len(segments):
            yield segments[start:stop]
            start, size = stop, 0


def _is_unreadable(segment: Segment) -> bool:
    try:
        ray.get(segment.data, timeout=0)
    except RayError as error:
        return not isinstance(error, GetTimeoutError)
    return False


def _has_arrived(segment: Segment) -> bool:
    return bool(ray.wait([segment.data], timeout=0, fetch_local=True)[0])


def _is_dead(peer: Peer) -> bool:
    try:
        ray.get(peer.actor.__ray_ready__.remote(), timeout=_PATIENCE)
    except RayError as error:
        return not isinstance(error, GetTimeoutError)
    return False
