"""The real scheduler in a make-believe cluster where everything goes wrong, by seed.

    python -m tests.scheduler.simulator FIRST_SEED COUNT

Tasks fail, hang and straggle. Slots, nodes and the tracker die, and nodes given up for dead go on
working. Messages are late, out of order and repeated. Some mappers send their records somewhere
else on every attempt. `referee.Referee` judges each command, and each job's output.
"""

import heapq
import itertools
import random
import sys
import time
from collections import Counter
from dataclasses import replace

from rayreduce.scheduler import commands, events
from rayreduce.scheduler.core import Scheduler
from rayreduce.scheduler.policy import Policy
from rayreduce.scheduler.status import Kind
from rayreduce.spec.work import Cause, Failure, MapPlan, StagePlan, StageSettings, Submission

from .referee import ModelJob, ModelStage, Referee

POLICY = Policy(node_wait=1, patience=9, kill_wait=3, give_way_wait=3, straggler_age=2)
TASK_TIMEOUT = 8  # longer than any honest attempt's silence, delays included
TROUBLE_ENDS = 25
DEADLINE = 1000


class Simulation:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.now = 0.0
        self.agenda, self.order = [], itertools.count()
        self.tracker = 0  # messages to an earlier one are lost
        self.scheduler, self.referee = Scheduler(POLICY), Referee(POLICY)
        self.nodes = {}  # those alive, as they announce themselves
        self.zombies = set()  # given up for dead, but working
        self.running = {}
        self.segments = {}  # a map attempt's node and the draw that it made
        self.trouble = rng.choice((0.02, 0.08, 0.2))
        self.names = (f"node{number}" for number in itertools.count())
        for _ in range(rng.randint(1, 4)):
            self.add_node()
        self.jobs = {name: self.make_job(name) for name in "abc"[: rng.choice((1, 1, 1, 2, 3))]}
        self.referee.jobs = self.jobs
        for job in self.jobs.values():
            self.after(rng.random() * 3, self.submit, job)
        rarer = (self.add_node, self.resize_node, self.find_unfit, self.restart)
        mishaps = (self.lose_node, self.lose_output) * 4 + rarer
        for _ in range(rng.randint(0, 8)):
            self.after(rng.random() ** 2 * TROUBLE_ENDS, rng.choice(mishaps))
        if rng.random() < 0.15:
            self.after(rng.random() * 15, self.deliver, events.CancelRequested("a"))

    def make_job(self, name):
        rng, stages = self.rng, []
        for _ in range(rng.choice((1, 1, 1, 2))):
            hosts = [rng.sample([*self.nodes, "gone"], rng.randint(0, 2)) for _ in range(6)]
            maps = tuple(MapPlan(b"", rng.randint(1, 99), tuple(on)) for on in hosts)
            plan = StagePlan(maps[: rng.randint(0, 6)], rng.randint(0, 4))
            stages.append(ModelStage(plan, deterministic=rng.random() < 0.4))
        settings = StageSettings(
            name, rng.choice((1, 2, 4, 4, 4)), TASK_TIMEOUT, speculative=rng.random() < 0.8
        )
        return ModelJob(Submission(name, name, (), "", (settings,) * len(stages), b""), stages)

    def run(self):
        self.tick()
        while self.agenda:
            self.now, _, action, arguments = heapq.heappop(self.agenda)
            assert self.now < DEADLINE, "a job hangs"
            action(*arguments)
        assert all(launch.node in self.zombies for launch in self.running.values())
        self.referee.check_nothing_is_left(self.scheduler)
        return self.referee.seen

    def after(self, delay, action, *arguments):
        heapq.heappush(self.agenda, (self.now + delay, next(self.order), action, arguments))

    def unlucky(self, scale=1.0):
        return self.now < TROUBLE_ENDS and self.rng.random() < self.trouble * scale

    # The tracker

    def tick(self):
        self.deliver(events.Tick())
        if self.referee.holding or not all(job.status for job in self.jobs.values()):
            self.after(1, self.tick)

    def submit(self, job):
        job.submitted = True
        self.deliver(events.JobSubmitted(job.submission))

    def send(self, event, delay=0.0):
        for _ in range(1 + self.unlucky(0.3)):
            late = self.rng.random() * (2 if self.unlucky() else 0.05)
            self.after(delay + late, self.deliver, event, self.tracker)

    def deliver(self, event, tracker=None):
        if tracker not in (None, self.tracker):
            return
        self.referee.before(event, self.now)
        for command in self.scheduler.handle(event, self.now):
            if self.unlucky(0.02):  # the tracker dies between two commands
                self.restart()
                return
            self.referee.judge(command, self.scheduler)
            if isinstance(command, commands.Launch):
                self.launch(command)
            elif isinstance(command, commands.Kill):
                self.kill(command.attempt)
        self.referee.check_books(self.scheduler)

    def restart(self):
        """The slots and the map output die with the tracker. Only the journal is left."""
        self.tracker += 1
        self.scheduler = Scheduler(POLICY)
        self.running.clear()
        self.segments.clear()
        self.referee.restarted()
        for node in self.nodes:
            self.after(0, self.announce, node)
        for job in self.jobs.values():
            if job.submitted and not job.status:
                self.after(0, self.deliver, job.recovery(), self.tracker)

    # Nodes

    def add_node(self):
        name = next(self.names)
        self.nodes[name] = events.NodeJoined(name, self.rng.randint(1, 3), self.rng.choice("xy"))
        self.after(0, self.announce, name)

    def announce(self, node):
        if node in self.nodes:
            self.deliver(self.nodes[node])

    def resize_node(self):
        node = self.rng.choice(list(self.nodes))
        self.deliver(replace(self.nodes[node], cores=self.rng.randint(0, 4)))
        self.after(5, self.announce, node)

    def find_unfit(self):
        if untried := [node for node in self.nodes if node not in self.jobs["a"].planned_on]:
            self.deliver(events.NodeUnfit("a", self.rng.choice(untried), "It is hopeless."))

    def lose_node(self):
        node = self.rng.choice(list(self.nodes))
        del self.nodes[node]
        if self.rng.random() < 0.4:
            self.zombies.add(node)
        else:
            self.running = {id: one for id, one in self.running.items() if one.node != node}
        self.segments = {id: made for id, made in self.segments.items() if made[0] != node}
        self.send(events.NodeLeft(node), delay=self.rng.random() * 2)
        if not self.nodes or self.rng.random() < 0.3:
            self.add_node()

    def lose_output(self):
        if held := [source for source in self.segments if source in self.referee.held]:
            source = self.rng.choice(held)
            del self.segments[source]
            if self.rng.random() < 0.3:
                self.send(events.OutputLost((source,)))

    # Slots

    def launch(self, launch):
        attempt, rng = launch.attempt, self.rng
        if launch.node not in self.nodes and launch.node not in self.zombies:
            return
        self.running[attempt] = launch
        if attempt.kind is Kind.COMMIT and rng.random() < 0.5:
            self.jobs[attempt.job].reach_commit_point(attempt.stage, launch.files)
        if self.unlucky(0.2):  # it hangs, before or after it starts
            self.referee.at_fault.add(attempt)
            if rng.random() < 0.5:
                self.send(events.AttemptStarted(attempt))
            return
        self.send(events.AttemptStarted(attempt, "slot"))
        seconds = 0.1 + rng.random()
        if self.unlucky():  # a straggler
            seconds = 9
            for part in (0.3, 0.6):
                self.send(events.AttemptProgressed(attempt, part / 2), delay=part * seconds)
        # A reduce may read everything at once, and so outlive the loss of what it read.
        read = self.fetch(launch) if rng.random() < 0.6 else None
        self.after(seconds, self.finish, launch, read)

    def kill(self, attempt):
        if attempt not in self.running:
            return
        if attempt.kind in (Kind.MAP, Kind.REDUCE) and self.unlucky(2):
            self.after(6, self.stop, self.running[attempt])  # too late: it may well finish first
        else:
            self.stop(self.running[attempt])

    def stop(self, launch):
        if self.running.get(launch.attempt) is launch:
            del self.running[launch.attempt]
            self.send(events.AttemptStopped(launch.attempt))

    def fetch(self, launch):
        return [self.segments.get(source) for source in launch.inputs]

    def finish(self, launch, read):
        attempt = launch.attempt
        if self.running.get(attempt) is not launch:
            return
        del self.running[attempt]
        read = read or self.fetch(launch)
        if missing := [id for id, made in zip(launch.inputs, read, strict=True) if not made]:
            noticed = tuple(missing[: self.rng.randint(1, 3)])
            self.send(events.FetchFailed(attempt, noticed, corrupt=self.unlucky()))
            return
        result = self.work(launch, [draw for _, draw in read])  # written, whatever comes next
        self.send(
            self.mishap(attempt) if self.unlucky() else events.AttemptSucceeded(attempt, result)
        )

    def work(self, launch, draws):
        attempt = launch.attempt
        job = self.jobs[attempt.job]
        stage = job.stages[attempt.stage]
        match attempt.kind:
            case Kind.PLAN:
                return stage.plan
            case Kind.MAP:
                draw = 0 if stage.deterministic else self.rng.randrange(4)
                if launch.node in self.nodes:
                    self.segments[attempt] = launch.node, draw
                return stage.map(attempt.task, draw)
            case Kind.REDUCE:
                return stage.reduce(attempt.task, draws)
            case Kind.COMMIT:
                return job.commit(attempt.stage, launch.files)
        return job.abort()

    def mishap(self, attempt):
        chance = self.rng.random()
        if chance < 0.2:
            return events.AttemptStopped(attempt, "its node was preempted")
        self.referee.at_fault.add(attempt)
        if chance < 0.4:
            return events.SlotDied(attempt)
        causes = (Cause.ERROR, Cause.MEMORY, Cause.DISK_FULL, Cause.HOPELESS)
        (cause,) = self.rng.choices(causes, (10, 4, 3, 1))
        return events.AttemptFailed(attempt, Failure(cause, cause.value))


def simulate(seeds):
    """Run each seed, and count what happened in all of them."""
    seen = Counter()
    for seed in seeds:
        try:
            seen += Simulation(seed).run()
        except Exception as error:
            error.add_note(f"In the simulation with seed {seed}.")
            raise
    return seen


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for what, times in sorted(simulate(range(first, first + count)).items()):
        print(f"{times:>12,}  {what}")
    print(f"{count:,} seeds passed, at {time.process_time() / count * 1000:.1f} ms each")
