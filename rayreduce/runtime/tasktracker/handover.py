"""Takes map output over from a node that is draining, by making copies that this process owns."""

import asyncio
import sys
import traceback
from collections.abc import Callable, Sequence

import ray

from rayreduce.runtime.actors import ask
from rayreduce.runtime.clock import now
from rayreduce.runtime.messages import Report, TakeOver
from rayreduce.runtime.slot.fetch import windows
from rayreduce.runtime.tasktracker.outputs import HeldMap, StageOutput
from rayreduce.runtime.tasktracker.peers import Peers
from rayreduce.scheduler.events import OutputMoved
from rayreduce.scheduler.status import AttemptId
from rayreduce.shuffle.index import Merge
from rayreduce.shuffle.segment import Segment

_REPORT_SECONDS = 0.5  # what has been reported is safe, whenever the other node goes
_WINDOW_SECONDS = 120
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 4.0  # seconds between tries; a notice may last only 30


async def take_over(
    order: TakeOver, output: StageOutput, peers: Peers, node: str, report: Callable[[Report], None]
) -> None:
    """Copy map output from a draining node, retrying for as long as that node has any.

    The maps that could not be copied will run again.
    """
    left, pause = dict.fromkeys(order.sources), _FIRST_PAUSE

    def moved(sources: Sequence[AttemptId]) -> None:
        report(OutputMoved(tuple(sources), node))
        for source in sources:
            del left[source]

    while left:
        try:
            origin = await peers.find(order.origin)
            if not (origin and (maps := await ask(origin, "export", tuple(left)))):
                return
            await _take(maps, output, moved)
        except ray.exceptions.ActorDiedError:
            return
        except Exception:
            traceback.print_exc()
        if left:
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)


async def _take(
    maps: Sequence[HeldMap], output: StageOutput, moved: Callable[[Sequence[AttemptId]], None]
) -> None:
    """Copy each map's output. If one map fails, the others are still copied."""
    copies: dict[Merge, Merge] = {}
    done: list[AttemptId] = []
    due = now() + _REPORT_SECONDS
    for held in maps:
        try:
            for merge in held.merges:
                if merge not in copies:
                    copies[merge] = output.index.copy_of(merge, await _copied(merge.outputs))
            segments, merges = await _copied(held.segments), [copies[one] for one in held.merges]
        except Exception as error:
            print(f"The output of {held.attempt} was not copied: {error!r}", file=sys.stderr)
        else:
            output.add(held.attempt, held.report, segments, merges)
            done.append(held.attempt)
        if done and now() > due:
            moved(done)
            done, due = [], now() + _REPORT_SECONDS
    if done:
        moved(done)


async def _copied(segments: Sequence[Segment]) -> list[Segment]:
    return [each for some in windows(segments) for each in await asyncio.to_thread(_copy, some)]


def _copy(window: Sequence[Segment]) -> list[Segment]:
    found = ray.get([segment.data for segment in window], timeout=_WINDOW_SECONDS)
    return [each._replace(data=ray.put(data)) for each, data in zip(window, found, strict=True)]
