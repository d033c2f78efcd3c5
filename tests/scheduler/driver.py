"""A scheduler under a manual clock, and a few words with which to tell it a story.

Attempts go by short names: "m2" is the latest attempt at map 2, "r0.1" the second attempt at
reduce 0, and "plan", "commit" and "abort" are what they say. "other:m0" belongs to another job.
"""

import heapq
import re
from collections import Counter

from rayreduce.scheduler import commands, events
from rayreduce.scheduler.core import Scheduler
from rayreduce.scheduler.status import Kind
from rayreduce.spec.work import (
    Cause,
    Failure,
    MapPlan,
    StagePlan,
    StageSettings,
    Submission,
    TaskReport,
)

from .referee import check_idle, check_stage


def short(attempt):
    job = "" if attempt.job == "job" else f"{attempt.job}:"
    numbered = attempt.kind in (Kind.MAP, Kind.REDUCE)
    return job + (f"{attempt.kind[0]}{attempt.task}" if numbered else attempt.kind)


def splits(*hosts, size=100):
    """One map for each text, on the nodes that its letters name."""
    return [MapPlan(b"", size, tuple(on), f"in/{n}.txt") for n, on in enumerate(hosts)]


class Driver:
    def __init__(self, **cores):
        self.scheduler, self.now = Scheduler(), 0.0
        self.log = []  # every command
        self.launches = {}
        self.live = {}  # launched, and neither ended nor killed
        self.held = set()
        self.submissions, self.reducers = {}, {}
        self.obeys_kills = self.starts_attempts = True
        for node, count in cores.items():
            self.join(node, count)

    def send(self, event):
        if isinstance(event, events.AttemptEnded):
            self.live.pop(event.attempt, None)
        if isinstance(event, events.AttemptSucceeded) and event.attempt.kind is Kind.MAP:
            self.held.add(event.attempt)
        answer, replies = self.scheduler.handle(event, self.now), []
        self.log += answer
        for command in answer:
            if isinstance(command, commands.Launch):
                self.launches[command.attempt] = self.live[command.attempt] = command
                replies += [events.AttemptStarted(command.attempt, "slot")] * self.starts_attempts
            elif isinstance(command, commands.Kill):
                del self.live[command.attempt]
                replies += [events.AttemptStopped(command.attempt)] * self.obeys_kills
            elif isinstance(command, commands.Release):
                self.held -= set(command.sources)
        for job in self.scheduler._active:
            check_stage(job.stage)
        for reply in replies:
            self.send(reply)
        return answer

    # The story

    def join(self, node, cores, rack="", slots=0, **resources):
        self.send(events.NodeJoined(node, cores, rack, slots, resources))

    def leave(self, node):
        self.live = {id: launch for id, launch in self.live.items() if launch.node != node}
        self.send(events.NodeLeft(node))

    def submit(self, job="job", stages=1, runtime_env=None, **settings):
        each = tuple(StageSettings(f"step{n}", **settings) for n in range(stages))
        self.submissions[job] = Submission(job, job, ("/in",), "/out", each, b"", runtime_env)
        self.send(events.JobSubmitted(self.submissions[job]))

    def plan(self, maps, reducers, job="job"):
        maps = splits(*[""] * maps) if isinstance(maps, int) else maps
        self.reducers[job] = reducers
        plan = self.id("plan" if job == "job" else f"{job}:plan")
        self.send(events.AttemptSucceeded(plan, StagePlan(tuple(maps), reducers)))

    def start(self, maps, reducers, job="job", **settings):
        self.submit(job, **settings)
        self.plan(maps, reducers, job)
        return self

    def finish(self, *names, **report):
        """Each attempt counts one record. Its output file, if any, bears its name."""
        for attempt in [self.id(name) for name in names]:
            self.succeed(attempt, **report)

    def succeed(self, attempt, **report):
        usual = {"counters": {"user": {attempt.kind.value: 1}}}
        if attempt.kind is Kind.REDUCE or not self.reducers.get(attempt.job):
            usual["files"] = (f"{short(attempt)}.{attempt.number}",)
        works = attempt.kind in (Kind.MAP, Kind.REDUCE)
        self.send(events.AttemptSucceeded(attempt, TaskReport(**usual | report) if works else None))

    def fail(self, name, message="boom", cause=Cause.ERROR, **more):
        self.send(events.AttemptFailed(self.id(name), Failure(cause, message), **more))

    def crash(self, name):
        self.send(events.SlotDied(self.id(name), "Signal 11."))

    def cannot_fetch(self, name, *sources, corrupt=False):
        self.send(events.FetchFailed(self.id(name), tuple(map(self.id, sources)), corrupt))

    def progress(self, name, fraction=0.0):
        self.send(events.AttemptProgressed(self.id(name), fraction))

    def cancel(self):
        self.send(events.CancelRequested("job"))

    def wait(self, seconds):
        until = self.now + seconds
        while self.now < until:
            self.now += 0.5
            self.send(events.Tick())

    def output(self, name):
        report = TaskReport({"user": {"map": 1}})
        return events.HeldOutput(self.id(name), self.node(name), report)

    def restart(self, outputs=(), **cores):
        """A new tracker, with nothing but what this one journalled and what the nodes hold."""
        new = Driver(**cores)
        new.now, new.submissions, new.reducers = self.now, self.submissions, self.reducers
        new.held = {output.attempt for output in outputs}
        checkpoint = self.sent("SaveCheckpoint")[-1].checkpoint
        new.send(events.JobSubmitted(self.submissions["job"], checkpoint, tuple(outputs)))
        return new

    def drain(self):
        """Let everything succeed, and check that nothing is left."""
        while self.live:
            self.succeed(next(iter(self.live)))
        status = self.status
        assert status.state != "running"
        assert not self.held
        check_idle(self.scheduler)
        return status

    def play(self, seconds_for):
        """Let everything succeed in its own time, and give the seconds that it took."""
        began, ends, timed = self.now, [], set()
        while self.live or self.scheduler.demand():
            for attempt in sorted(self.live.keys() - timed):
                heapq.heappush(ends, (self.now + seconds_for(attempt), attempt))
                timed.add(attempt)
            if ends and ends[0][0] <= self.now + 0.25:
                self.now, attempt = heapq.heappop(ends)
                if attempt in self.live:
                    self.succeed(attempt)
            else:
                self.now += 0.25
            self.send(events.Tick())
        return self.now - began

    # What there is to see

    def id(self, name):
        task, number = re.fullmatch(r"([^.]+)(?:\.(\d+))?", name).groups()
        found = [attempt for attempt in self.launches if short(attempt) == task]
        return [one for one in found if number is None or one.number == int(number)][-1]

    def launch(self, name):
        return self.launches[self.id(name)]

    def node(self, name):
        return self.launch(name).node

    def record(self, name):
        attempt = self.id(name)
        return next(one for one in self.scheduler.attempts(attempt.job) if one.id == attempt)

    def sent(self, kind):
        return [command for command in self.log if type(command).__name__ == kind]

    @property
    def running(self):
        """Short names, with the attempt's number from the second on."""
        return sorted(short(id) + (f".{id.number}" if id.number else "") for id in self.live)

    @property
    def cores_by_job(self):
        return Counter(attempt.job for attempt in self.live)

    @property
    def status(self):
        return self.scheduler.status("job")

    def counter(self, name):
        return self.status.counters["job"][name]
