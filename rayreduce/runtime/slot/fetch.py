"""A reduce's side of the shuffle: segments out of the object store, a window at a time."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, ObjectLostError

from rayreduce.runtime.shuffle import Stored, in_runs
from rayreduce.runtime.slot.heartbeat import Pulse
from rayreduce.scheduler.status import AttemptId
from rayreduce.sizes import MiB
from rayreduce.spec.work import Delivery

# Spilled objects come back four times as fast in batches, and a window is pinned while it is read.
_WINDOW_BYTES = 16 * MiB
_WINDOW_SEGMENTS = 512
_PATIENCE = 1.0  # seconds before a reduce asks whether its window is worth waiting for


class Fetcher:
    def __init__(self, segments: Sequence[Stored], pulse: Pulse, tracker: Any) -> None:
        self.lost: tuple[AttemptId, ...] = ()
        """The maps whose output was missing. It stands even if user code caught the error."""
        self._segments, self._pulse, self._tracker = segments, pulse, tracker

    def __iter__(self) -> Iterator[Delivery]:
        runs = in_runs(self._segments)
        firsts = self._read(_windows([run[0] for run in runs]))
        return map(Delivery, firsts, (self._read([each] for each in run[1:]) for run in runs))

    def _read(self, windows: Iterable[Sequence[Stored]]) -> Iterator[Any]:
        for window, ahead in pairwise(chain(windows, [[]])):
            with self._pulse.waiting():
                buffers = self._get(window)
                if ahead:  # the pull goes on after the call returns
                    ray.wait([segment.place for segment in ahead], timeout=0, fetch_local=True)
            self._pulse.ctx.tick()
            buffers.reverse()
            while buffers:
                yield buffers.pop()

    def _get(self, window: Sequence[Stored]) -> list[Any]:
        patience = _PATIENCE
        while True:
            try:
                return ray.get([segment.place for segment in window], timeout=patience)
            except ObjectLostError:
                self.lost = _sources([each for each in window if _is_lost(each)] or window)
                raise
            except GetTimeoutError:
                # If a node dies in the middle of a transfer, Ray may wait ten minutes for it.
                self.lost = ray.get(self._tracker.written_off.remote(_sources(window)))
                if self.lost:
                    raise
                self._pulse.ctx.tick()
                patience *= 1.5  # each timeout starts an unfinished transfer over


def _sources(segments: Sequence[Stored]) -> tuple[AttemptId, ...]:
    return tuple(dict.fromkeys(segment.source for segment in segments))


def _windows(segments: Sequence[Stored]) -> Iterator[Sequence[Stored]]:
    start = size = 0
    for stop, segment in enumerate(segments, 1):
        size += segment.size
        if size >= _WINDOW_BYTES or stop - start == _WINDOW_SEGMENTS or stop == len(segments):
            yield segments[start:stop]
            start, size = stop, 0


def _is_lost(segment: Stored) -> bool:
    try:
        ray.get(segment.place, timeout=0)
    except ObjectLostError:
        return True
    except GetTimeoutError:
        pass
    return False
