"""The real scheduler in a make-believe cluster where everything goes wrong, by seed.

    python -m tests.scheduler.simulator FIRST_SEED COUNT

Tasks fail, hang and straggle. Slots, nodes and both kinds of tracker die or freeze, in mid-merge
too, and nodes given up for dead go on working. Nodes drain, and hand their output over. Segments
vanish and are damaged. Messages are late, out of order and repeated. Some mappers send their
records somewhere else on every attempt.
`referee.Referee` judges each command, and each job's output.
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
from .tasktrackers import ModelTaskTracker, Unreadable

POLICY = Policy(node_wait=1, patience=9, kill_wait=3, give_way_wait=3, straggler_age=2)
TASK_TIMEOUT = 8  # longer than any honest attempt's silence, delays included
NEEDS = {}, {"CPU": 2}, {"CPU": 0.5}, {"CPU": 1, "GPU": 1}, {"CPU": 0.25, "GPU": 0.5}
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
        self.tasktrackers = {}  # by node, while it answers
        self.made_on = {}  # each map attempt's node
        self.looked_in = {}  # where each reduce was told that its inputs are
        self.trouble = rng.choice((0.02, 0.08, 0.2))
        self.names = (f"node{number}" for number in itertools.count())
        for _ in range(rng.randint(1, 4)):
            self.add_node()
        self.jobs = {name: self.make_job(name) for name in "abc"[: rng.choice((1, 1, 1, 2, 3))]}
        self.referee.jobs = self.jobs
        for job in self.jobs.values():
            self.after(rng.random() * 3, self.submit, job)
        rarer = (self.add_node, self.resize_node, self.find_unfit, self.restart, self.restart)
        mishaps = (self.lose_node, self.lose_tasktracker, self.lose_output, self.damage) * 2 + rarer
        mishaps += (self.drain_node,) * 2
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
        if rng.random() < 0.3:
            needs = {f"{kind}_resources": rng.choice(NEEDS) for kind in ("map", "reduce")}
            settings = replace(settings, samples=rng.random() < 0.5, **needs)
        return ModelJob(Submission(name, name, (), "", (settings,) * len(stages), b""), stages)

    def run(self):
        self.tick()
        while self.agenda:
            self.now, _, action, arguments = heapq.heappop(self.agenda)
            assert self.now < DEADLINE, "a job hangs"
            action(*arguments)
        assert all(launch.node in self.zombies for launch in self.running.values())
        assert all(tasktracker.is_empty() for tasktracker in self.tasktrackers.values())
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
            elif isinstance(command, commands.Release):
                self.release(command.sources)
            elif isinstance(command, commands.Finish):
                self.release([one for one in self.made_on if one.job == command.status.id])
        self.referee.check_books(self.scheduler)

    def restart(self):
        """Running attempts stop. The journal is left, and the output of nodes that answer."""
        self.tracker += 1
        self.scheduler = Scheduler(POLICY)
        self.running.clear()
        self.referee.restarted()
        for node in self.nodes:
            if node not in self.tasktrackers or self.unlucky():
                self.tasktrackers[node] = ModelTaskTracker()
            self.after(0, self.announce, node)
        for job in self.jobs.values():
            if job.submitted and not job.status:
                self.after(0, self.recover, job, self.tracker)

    def recover(self, job, tracker):
        name, tasktrackers = job.submission.id, self.tasktrackers.items()
        held = tuple(output for node, one in tasktrackers for output in one.held(name, node))
        self.deliver(events.JobSubmitted(job.submission, job.journal, held), tracker)

    # Nodes

    def add_node(self):
        name = next(self.names)
        cores, rack, gpus = self.rng.randint(1, 3), self.rng.choice("xy"), self.rng.randint(1, 2)
        self.nodes[name] = events.NodeJoined(name, cores, rack, 3, {"GPU": gpus})
        self.tasktrackers[name] = ModelTaskTracker()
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

    def lose_node(self, node=None):
        node = node or self.rng.choice(list(self.nodes))
        if not self.nodes.pop(node, None):
            return
        if self.rng.random() < 0.4:
            self.zombies.add(node)
        else:
            self.running = {id: one for id, one in self.running.items() if one.node != node}
        self.tasktrackers.pop(node, None)
        self.send(events.NodeLeft(node), delay=self.rng.random() * 2)
        if not any(one.cores for one in self.nodes.values()) or self.rng.random() < 0.3:
            self.add_node()

    # TaskTrackers

    def lose_tasktracker(self):
        """It dies, which is noticed at once, or freezes."""
        node = self.rng.choice(list(self.nodes))
        if self.tasktrackers.pop(node, None):
            self.referee.seen["TaskTrackers lost"] += 1
            self.running = {id: one for id, one in self.running.items() if one.node != node}
            self.after(self.rng.choice((0.1, 4)), self.replace_tasktracker, node)

    def replace_tasktracker(self, node):
        if node in self.nodes and node not in self.tasktrackers:
            self.deliver(events.NodeLeft(node))
            self.tasktrackers.setdefault(node, ModelTaskTracker())
            self.announce(node)

    def holders(self):
        return [(name, one) for one in self.tasktrackers.values() for name in one.reports]

    def lose_output(self):
        if held := [each for each in self.holders() if each[0] in self.referee.held]:
            source, tasktracker = self.rng.choice(held)
            tasktracker.release(source)

    def drain_node(self):
        node = self.rng.choice(list(self.nodes))
        self.add_node()
        self.nodes[node] = replace(self.nodes[node], cores=0)
        self.deliver(self.nodes[node])
        self.deliver(events.NodeDraining(node))
        for _ in range(3):
            self.after(self.rng.random() * 2, self.hand_over, node)
        self.after(self.rng.random() * 4, self.lose_node, node)

    def hand_over(self, node):
        """Some of one stage's output. As the JobTracker does, it keeps the copy that counts."""
        origin, target = self.tasktrackers.get(node), self.rng.choice(list(self.nodes))
        held = [one for one in origin.reports if one in self.referee.held] if origin else []
        if held and target != node and target in self.tasktrackers and target in self.referee.nodes:
            sources = [one for one in held if one[:2] == held[0][:2]][: self.rng.randint(1, 4)]
            self.tasktrackers[target].take_over(origin, sources)
            self.release(sources)
            self.made_on.update(dict.fromkeys(sources, target))
            self.referee.seen["maps handed over"] += len(sources)
            self.deliver(events.OutputMoved(tuple(sources), target))

    def damage(self):
        if held := self.holders():
            source, tasktracker = self.rng.choice(held)
            tasktracker.damage(source)

    def release(self, sources):
        for source in sources:
            if tasktracker := self.tasktrackers.get(self.made_on.get(source)):
                tasktracker.release(source)

    def keep(self, launch, draw, report):
        attempt = launch.attempt
        if tasktracker := self.tasktrackers.get(launch.node):
            self.made_on[attempt] = launch.node
            tasktracker.add(attempt, draw, report)
            for merge in tasktracker.indexes[attempt[:2]].begin_merges(3, is_last=False):
                self.after(self.rng.random(), self.end_merge, tasktracker, attempt[:2], merge)

    def end_merge(self, tasktracker, stage, merge):
        lives = tasktracker in self.tasktrackers.values() and not self.unlucky()
        is_done = lives and tasktracker.end_merge(stage, merge)
        self.referee.seen["merges done" if is_done else "merges cut short"] += 1

    # Slots

    def launch(self, launch):
        attempt, rng = launch.attempt, self.rng
        if launch.node not in self.tasktrackers and launch.node not in self.zombies:
            return
        self.running[attempt] = launch
        self.looked_in[attempt] = {source: self.made_on.get(source) for source in launch.inputs}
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
        """Each map's draw, or else why not."""
        draws, by_node = {}, {}
        for source in launch.inputs:
            by_node.setdefault(self.looked_in[launch.attempt][source], []).append(source)
        try:
            for node, sources in by_node.items():
                if node not in self.tasktrackers:
                    return Unreadable(sources[:1])
                draws |= self.tasktrackers[node].read(sources)
        except Unreadable as error:
            return error
        return [draws[source] for source in launch.inputs]

    def finish(self, launch, read):
        attempt = launch.attempt
        if self.running.get(attempt) is not launch:
            return
        del self.running[attempt]
        read = read or self.fetch(launch)
        if isinstance(read, Unreadable):
            self.referee.seen["damaged segments read"] += read.corrupt
            self.send(
                events.FetchFailed(attempt, tuple(read.sources), read.corrupt, self.unlucky())
            )
            return
        succeeds = not self.unlucky()
        result = self.work(launch, read, succeeds)  # written, whatever comes next
        self.send(events.AttemptSucceeded(attempt, result) if succeeds else self.mishap(attempt))

    def work(self, launch, draws, succeeds):
        attempt = launch.attempt
        job = self.jobs[attempt.job]
        stage = job.stages[attempt.stage]
        match attempt.kind:
            case Kind.PLAN:
                return stage.plan
            case Kind.MAP:
                draw = 0 if stage.deterministic else self.rng.randrange(4)
                report = stage.map(attempt.task, draw)
                if succeeds and not job.status:
                    self.keep(launch, draw, report)
                return report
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
