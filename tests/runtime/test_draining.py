"""What the JobTracker tells the nodes as a job leaves them, or its map output does."""

import asyncio
from dataclasses import replace

from rayreduce.runtime.jobtracker.link import Link
from rayreduce.runtime.jobtracker.nodes import SurveyedNode
from rayreduce.runtime.jobtracker.tasktrackers import TaskTrackers
from rayreduce.runtime.jobtracker.tracked import TrackedJob
from rayreduce.runtime.messages import JobSetup
from rayreduce.runtime.request import JobRequest
from rayreduce.runtime.sharing import SharedPaths
from rayreduce.scheduler.core import Scheduler
from rayreduce.scheduler.status import AttemptId, Kind
from rayreduce.spec.work import Submission

SOURCE = AttemptId("job", 0, Kind.MAP, 0, 0)


class Unconnected(TaskTrackers):
    """Its links keep what they are sent."""

    def __init__(self, names):
        self.nodes = {name: SurveyedNode(name, "", 1, 1, 0) for name in names}
        self.links = {name: Link(name, name, asyncio.Future(), self) for name in names}

    def drain(self, name):
        self.nodes[name] = replace(self.nodes[name], is_draining=True)

    def told(self, name):
        return [type(each).__name__ for each in self.links[name]._outbox]


def moving_from_a_to_b(test):
    async def run():
        nodes = Unconnected("abc")
        request = JobRequest(Submission("job", "job", (), "", (), b""))
        job = TrackedJob(request, Scheduler(), nodes)
        job.setup = JobSetup("job", b"", b"", "", {}, None, SharedPaths((), None), False, 1)
        job.footprint.keep(SOURCE, job.open_on("a"))
        nodes.drain("a")
        job.hand_over(nodes.links["a"])
        assert nodes.told("b") == ["OpenJob", "TakeOver"]
        test(job, nodes)

    return lambda: asyncio.run(run())


@moving_from_a_to_b
def test_a_node_hears_nothing_of_a_job_that_is_closed_there(job, nodes):
    job.release([SOURCE])
    nodes.drain("b")
    job.leave_unused_nodes()
    assert job.moved(nodes.links["b"], [SOURCE]) == ()
    assert nodes.told("b")[-1] == "CloseJob"


@moving_from_a_to_b
def test_output_goes_elsewhere_when_its_new_node_drains_too(job, nodes):
    job.hand_over(nodes.links["a"])
    assert nodes.told("c") == []
    nodes.drain("b")
    job.hand_over(nodes.links["a"])
    assert nodes.told("c") == ["OpenJob", "TakeOver"]
    assert job.moved(nodes.links["b"], [SOURCE]) == ()
    assert job.moved(nodes.links["c"], [SOURCE]) == (SOURCE,)
    assert nodes.told("a")[-1] == nodes.told("b")[-1] == "Release"


@moving_from_a_to_b
def test_a_node_that_a_job_comes_back_to_does_not_look_at_its_paths_again(job, nodes):
    link = job.open_on("c")
    job.unshared["c"] = None
    job._close_on(link)
    job.open_on("c")
    first, _, second = link._outbox
    assert first.setup.paths and not second.setup.paths
