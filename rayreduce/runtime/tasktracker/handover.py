"""Takes map output over from a node that is draining, by making copies that this process owns."""

import asyncio
import traceback
from collections.abc import Callable, Sequence

import ray

from rayreduce.runtime.actors import ask
from rayreduce.runtime.clock import now
from rayreduce.runtime.messages import Report, TakeOver
from rayreduce.runtime.slot.fetch import windows
from rayreduce.runtime.tasktracker.outputs import StageOutput
from rayreduce.runtime.tasktracker.peers import Peers
from rayreduce.scheduler.events import OutputMoved
from rayreduce.scheduler.status import AttemptId
from rayreduce.shuffle.index import Merge
from rayreduce.shuffle.segment import Segment

_REPORT_SECONDS = 0.5  # what has been reported is safe, whenever the other node goes
_WINDOW_SECONDS = 120


async def take_over(
    order: TakeOver, output: StageOutput, peers: Peers, node: str, report: Callable[[Report], None]
) -> None:
    """Whatever it cannot copy stays where it is, to be made again if that node goes too soon."""
    copies: dict[Merge, Merge] = {}
    moved: list[AttemptId] = []
    due = now() + _REPORT_SECONDS
    try:
        origin = await peers.find(order.origin)
        for held in await ask(origin, "export", order.sources) if origin else ():
            for merge in held.merges:
                if merge not in copies:
                    copies[merge] = output.index.copy_of(merge, await _copied(merge.outputs))
            segments, merges = await _copied(held.segments), [copies[one] for one in held.merges]
            output.add(held.attempt, held.report, segments, merges)
            moved.append(held.attempt)
            if now() > due:
                report(OutputMoved(tuple(moved), node))
                moved, due = [], now() + _REPORT_SECONDS
    except Exception:
        traceback.print_exc()
    if moved:
        report(OutputMoved(tuple(moved), node))


async def _copied(segments: Sequence[Segment]) -> list[Segment]:
    return [each for some in windows(segments) for each in await asyncio.to_thread(_copy, some)]


def _copy(window: Sequence[Segment]) -> list[Segment]:
    found = ray.get([segment.data for segment in window], timeout=_WINDOW_SECONDS)
    return [each._replace(data=ray.put(data)) for each, data in zip(window, found, strict=True)]
