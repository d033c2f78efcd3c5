"""Kills and freezes the processes of a real cluster while jobs run, and checks every result.

python tests/chaos.py --rounds 100
python tests/chaos.py --rounds 20 --job random --fault kill-node --no-rollback   # must fail
"""

import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import click
import ray
from clusters import Cluster, actors, in_tasktrackers, in_tracker, wait_until
from sabotage import damage_any, merge_eagerly

import rayreduce as rr
from rayreduce import session
from rayreduce.runtime.driver.tracker import Tracker
from rayreduce.scheduler.policy import Policy

MAPS, REDUCERS, LINES = 9, 18, 9000
TARGETS = ("slot", "node", "store", "tracker", "tasktracker", "merge")
FAULTS = (*(f"{how}-{target}" for how in ("kill", "stop") for target in TARGETS), "damage-segment")
FAULTS += ("cancel-job",)  # which is then resumed
SIGNALS = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP}
POLICY = Policy(
    node_wait=0.2, rack_wait=0, straggler_age=1, give_way_wait=1, kill_wait=2, tracker_wait=6
)


class Unhurried:
    """Makes each attempt last long enough to be hit, at no cost in CPU."""

    def __init__(self, function):
        self.function = function

    def setup(self):
        time.sleep(0.08)

    def __call__(self, key, value):
        rr.counter("chaos", self.function.__name__).add()
        return self.function(key, value)


def by_line(_, line):
    yield line, None


def each(key, values):
    return ((key, value) for value in values)


def words(_, line):
    return ((word, 1) for word in line.split()[:-1])


def total(word, counts):
    yield word, sum(counts)


def at_random(_, line):
    yield os.urandom(2), line


def lines_only(_, lines):
    for line in lines:
        rr.counter("lines", "reduced").add()
        yield line, None


JOBS = {
    "sort": (by_line, each, {"partitioner": rr.RangePartitioner()}),
    "wordcount": (words, total, {"combiner": total}),
    "random": (at_random, lines_only, {}),
}


class Chaos:
    def __init__(self, cluster, seed, rollback=True):
        self.cluster, self.seed, self.rollback = cluster, seed, rollback
        self.seen = Counter()
        """In how many rounds an attempt ended each way."""
        Tracker.of(session.current()).start(POLICY)
        rng, self.source = random.Random(seed), cluster.folder / "input"
        self.source.mkdir()
        for part in range(MAPS):
            with open(self.source / f"{part}.txt", "w") as file:
                for line in range(LINES // MAPS):
                    print(
                        *(f"w{rng.randrange(5000):04}" for _ in range(6)),
                        f"{part}-{line:04}",
                        file=file,
                    )
        rr.fs.put(self.source, "rrfs:///input")
        self.expected = {name: self.undisturbed(name) for name in JOBS}

    def job(self, name):
        mapper, reducer, settings = JOBS[name]
        size = (self.source / "0.txt").stat().st_size
        roles = Unhurried(mapper), Unhurried(reducer)
        # Up to three faults in a round may all hit one task.
        return rr.Job(*roles, reducers=REDUCERS, split_size=size, max_attempts=6, **settings)

    def undisturbed(self, name):
        output = self.cluster.folder / f"expected-{name}"
        return self.answer(name, self.job(name).run(self.source, output, runner="inline"))

    def answer(self, name, result):
        records, counters = list(result.records()), result.counters
        if name == "random":
            return sorted(records), counters["chaos"]["at_random"], counters["lines"]
        return records, counters["chaos"]

    def round(self, number, jobs=tuple(JOBS), faults=FAULTS):
        """Say whether the result was right, and what happened."""
        rng = random.Random(f"{self.seed}-{number}")
        name = jobs[number % len(jobs)]
        on_blocks = rng.random() < 0.5
        source = "rrfs:///input" if on_blocks else self.source
        output = f"rrfs:///output-{number}" if on_blocks else self.cluster.folder / "output"
        if not self.rollback:
            _disable_rollback()
        # A rollback needs reduces that have read what is then lost.
        earliest = MAPS + 1 if name == "random" and rng.random() < 0.7 else 0
        count = rng.choice([1, 1, 2, 3])
        moments = sorted(rng.randrange(earliest, MAPS + REDUCERS - 3) for _ in range(count))
        plan = [(moment, rng.choice(faults)) for moment in moments]
        # A resume has something to keep only once reduces have finished.
        plan = sorted((max(at, (MAPS + 3) * (fault == "cancel-job")), fault) for at, fault in plan)
        in_merge = next((fault for _, fault in plan if fault.endswith("merge")), None)
        handle = self.job(name).submit(source, output)
        if in_merge or rng.random() < 0.6:
            victim = rng.choice(["slot", "tasktracker"]) if in_merge == "kill-merge" else "slot"
            self.merge_eagerly(in_merge and (SIGNALS[in_merge.split("-")[0]], victim))
        struck, thaws = [], []
        for moment, fault in plan:
            wait_until(lambda h=handle, m=moment: h.done() or _tasks_done(h.status()) >= m, 120)
            time.sleep(rng.uniform(0, 0.1))
            if fault.endswith("node") and any("node" in earlier for earlier in struck):
                continue  # with two of three nodes gone, the block store rightly refuses writes
            struck.append(f"{fault}@{moment}")
            if fault == "cancel-job":
                handle = self.resumed(handle, self.job(name), source, output)
            thaws += self.strike(fault, rng)
        try:
            right = self.answer(name, handle.result(timeout=120)) == self.expected[name]
            ended = dict(Counter(str(attempt.ending) for attempt in handle.attempts()))
            if kept := handle.status().stages[0].kept_parts:
                ended["kept"] = kept
            self.seen.update(ended.keys())
        except (rr.RayReduceError, TimeoutError) as error:
            right, ended = False, repr(error)
            handle.cancel()
        for thaw in thaws:
            thaw.cancel()
            thaw.function()
        self.heal()
        with suppress(OSError, rr.RayReduceError):
            rr.fs.rm(output, recursive=True) if on_blocks else shutil.rmtree(output)
        return right, f"{name} on {'rrfs' if on_blocks else 'files'}, {struck}: {ended}"

    def resumed(self, handle, job, source, output):
        with suppress(rr.RayReduceError):  # a frozen JobTracker gets the request when it thaws
            handle.cancel()
        wait_until(handle.done, 120)
        if handle.status().state == "succeeded":
            return handle
        return job.submit(source, output, resume=True)

    def merge_eagerly(self, fault):
        """One TaskTracker meets the fault, if there is any, in its next merge."""
        node = self.cluster.nodes[1].node_id
        with suppress(ray.exceptions.RayError, ValueError):
            in_tasktrackers(lambda tasktracker: merge_eagerly(tasktracker, node, fault))

    def strike(self, fault, rng):
        """Return the timers that will thaw what it froze."""
        how, target = fault.split("-")
        if target in ("merge", "job"):  # these are struck elsewhere
            return []
        if target == "segment":
            with suppress(ray.exceptions.RayError, ValueError):
                in_tasktrackers(damage_any)
            return []
        if target == "node":
            node = rng.choice(self.cluster.nodes[1:])
            pids = [self.cluster.raylet_pid(node)]
        else:
            kinds = {
                "slot": ["MapSlot", "ReduceSlot"],
                "store": ["BlockStore"],
                "tasktracker": ["TaskTracker"],
            }
            pids = sorted(actor["Pid"] for actor in actors(*kinds.get(target, ["JobTracker"])))
        if not pids:
            return []
        pid = rng.choice(pids)
        _signal(pid, SIGNALS[how])
        if how == "kill":
            return []
        # A job does not wait for the longest: it gives the node up, or overtakes the slot.
        seconds = rng.choice([0.3, 1.5, 15 if target in ("node", "slot", "tasktracker") else 3])
        thaw = threading.Timer(seconds, lambda: _signal(pid, signal.SIGCONT))
        thaw.start()
        return [thaw]

    def heal(self):
        """Bring lost nodes back with their disks."""
        alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
        for node in self.cluster.nodes[1:]:
            raylet = node.all_processes["raylet"][0].process
            if raylet.poll() is not None or node.node_id not in alive:
                self.cluster.kill(node)
                self.cluster.wait_until_dead(node)
                self.cluster.add_node(home=node.home)
        names = {node.node_id for node in self.cluster.nodes}
        wait_until(lambda: {node.id for node in rr.Client().nodes()} == names)


def _tasks_done(status):
    return status.stages[0].maps.done + status.stages[0].reduces.done


def _signal(pid, number):
    with suppress(ProcessLookupError):
        os.kill(pid, number)


def _disable_rollback():
    """Every rerun now seems to give the same output."""

    def ignore_checksums(tracker):
        scheduler = tracker._scheduler

        def handle(event, now):
            if hasattr(getattr(event, "result", None), "checksum"):
                event = replace(event, result=replace(event.result, checksum=0))
            return type(scheduler).handle(scheduler, event, now)

        scheduler.handle = handle

    in_tracker(ignore_checksums)


@click.command(help=__doc__)
@click.option("--rounds", default=10)
@click.option("--seed", default=0)
@click.option("--first", default=0, help="The number of the first round.")
@click.option("--job", "jobs", type=click.Choice(list(JOBS)), multiple=True, default=list(JOBS))
@click.option("--fault", "faults", type=click.Choice(FAULTS), multiple=True, default=FAULTS)
@click.option("--rollback/--no-rollback", default=True)
def main(rounds, seed, first, jobs, faults, rollback):
    wrong = 0
    with tempfile.TemporaryDirectory() as folder, Cluster(folder) as cluster:
        chaos = Chaos(cluster, seed, rollback)
        for number in range(first, first + rounds):
            began = time.monotonic()
            right, story = chaos.round(number, jobs, faults)
            wrong += not right
            seconds = time.monotonic() - began
            print(
                f"{number:3} {'ok' if right else 'WRONG':5} {seconds:4.1f} s  {story}", flush=True
            )
    print(f"{rounds - wrong} of {rounds} rounds were right.")
    print("Rounds in which an attempt ended so:", dict(chaos.seen))
    sys.exit(wrong > 0)


if __name__ == "__main__":
    main()
