"""A TaskTracker that takes over map output from a draining node, while copies fail."""

import asyncio
from types import SimpleNamespace

import pytest
import ray

from rayreduce.runtime.messages import TakeOver
from rayreduce.runtime.tasktracker import handover
from rayreduce.runtime.tasktracker.outputs import HeldMap, Merging, StageOutput
from rayreduce.scheduler.status import AttemptId, Kind

MAPS = tuple(AttemptId("job", 0, Kind.MAP, task, 0) for task in range(3))


def take_over(monkeypatch, exports, bad_copies):
    """The tasks in each report. Each of `exports` is an error, or the tasks that the node has."""

    async def export(_origin, _method, sources):
        if isinstance(answer := exports.pop(0), Exception):
            raise answer
        return [HeldMap(one, None, [one.task], ()) for one in sources if one.task in answer]

    async def copied(segments):
        if segments[0] in bad_copies:
            bad_copies.remove(segments[0])
            raise ray.exceptions.GetTimeoutError
        return []

    monkeypatch.setattr(handover, "ask", export)
    monkeypatch.setattr(handover, "_copied", copied)
    monkeypatch.setattr(handover, "_FIRST_PAUSE", 0)
    monkeypatch.setattr(handover, "_REPORT_SECONDS", 1000)
    peers, reports = SimpleNamespace(find=lambda name: asyncio.sleep(0, name)), []
    output = StageOutput(Merging(None, 1), None)
    asyncio.run(handover.take_over(TakeOver(MAPS, "origin"), output, peers, "node", reports.append))
    assert not exports
    assert len(output.maps) == sum(len(report.sources) for report in reports)
    return [[source.task for source in report.sources] for report in reports]


def test_what_fails_is_tried_again_and_holds_up_nothing_else(monkeypatch):
    exports = [ray.exceptions.ActorUnavailableError("cut", None), *[{0, 1, 2}] * 3]
    assert take_over(monkeypatch, exports, [1, 1]) == [[0, 2], [1]]


@pytest.mark.parametrize("last", [set(), ray.exceptions.ActorDiedError()])
def test_it_ends_when_the_rest_is_released_or_the_node_has_gone(monkeypatch, last):
    assert take_over(monkeypatch, [{0, 1, 2}, last], [0]) == [[1, 2]]
