"""Jobs with one planted cause each, run by the real scheduler on a virtual clock."""

import heapq
import pickle
from dataclasses import dataclass, field, replace

import pytest
from helpers import total, words
from scheduler.driver import Driver, short

import rayreduce as rr
from rayreduce.history.diagnosis import diagnose, time_account
from rayreduce.scheduler import events
from rayreduce.scheduler.plain import from_plain, to_plain
from rayreduce.scheduler.status import JobStatus, Kind
from rayreduce.sizes import MiB
from rayreduce.spec.work import Cause, Failure, HeavyKey, MapPlan, StagePlan, TaskReport

SETTINGS = rr.Job(words, total, sort_values=True).settings()
RECORDS, SIZE = 1_000_000, 64 * MiB
USUAL = {
    Kind.PLAN: {"other": 0.1},
    Kind.MAP: {"read": 0.2, "mapper": 0.6, "spill": 0.15, "shuffle": 0.05},
    Kind.REDUCE: {"shuffle": 0.2, "sort": 0.3, "reducer": 0.3, "write": 0.2},
    Kind.COMMIT: {"other": 0.1},
}


@dataclass
class Story:
    """A healthy job, but for what is planted. Tasks go by the driver's names, or by their kind."""

    nodes: dict = field(default_factory=lambda: {"a": 2, "b": 2})
    maps: int = 8
    reducers: int = 4
    phases: dict = field(default_factory=dict)
    times_as_large: dict = field(default_factory=dict)
    labels: dict = field(default_factory=dict)
    hot: dict = field(default_factory=dict)
    """The share of a reduce's records that its heaviest key has."""
    fails_after: dict = field(default_factory=dict)
    slow_nodes: dict = field(default_factory=dict)
    happens: dict = field(default_factory=dict)
    """By the time at which it does."""
    start: float = 0.01
    hosts: tuple = ()
    settings: dict = field(default_factory=dict)

    def run(self, until=1000):
        d = self.driver = Driver(**self.nodes)
        d.starts_attempts = False
        due, seen, happens = [], set(), dict(self.happens)
        happens.pop(0, lambda _: None)(d)
        d.submit(**{"speculative": False} | self.settings)
        while (status := d.status).state == "running" and d.now < until:
            for attempt in sorted(a for a in d.live.keys() - seen if a.job == "job"):
                seen.add(attempt)
                seconds, ending = self._ending(attempt, d.live[attempt].node)
                started = events.AttemptStarted(attempt)
                heapq.heappush(due, (d.now + self.start, attempt, 0, started))
                heapq.heappush(due, (d.now + self.start + seconds, attempt, 1, ending))
            d.now = min(due[0][0] if due else until, d.now // 1 + 1)
            if due and due[0][0] == d.now and (event := heapq.heappop(due)[-1]).attempt in d.live:
                d.send(event)
            happens.pop(d.now, lambda _: None)(d)
            d.send(events.Tick())
        return replace(status, settings=(SETTINGS,), end_time=status.end_time or d.now)

    def _ending(self, attempt, node):
        name, kind = short(attempt), attempt.kind
        if name in self.fails_after and not attempt.number:
            failure = Failure(Cause.ERROR, "boom")
            return self.fails_after[name], events.AttemptFailed(attempt, failure)
        large = self.times_as_large.get(name, 1)
        seconds = {p: s * large * self.slow_nodes.get(node, 1) for p, s in USUAL[kind].items()}
        for planted in (kind, name, f"{name}.{attempt.number}"):
            seconds |= self.phases.get(planted, {})
        records = RECORDS * large
        counts = {f"{kind}_input_records": records, f"{kind}_output_records": records}
        if kind is Kind.MAP:
            counts |= {"shuffle_bytes": SIZE * large}
        key = HeavyKey("'the'", int(records * self.hot.get(name, 0.01)))
        report = TaskReport({"task": counts}, seconds=seconds, heavy_keys=(key,))
        result = {Kind.PLAN: self._plan(), Kind.COMMIT: None}.get(kind, report)
        return sum(seconds.values()), events.AttemptSucceeded(attempt, result)

    def _plan(self):
        maps = (
            MapPlan(
                b"",
                SIZE * self.times_as_large.get(f"m{n}", 1),
                self.hosts,
                self.labels.get(n, f"in/{n}.txt"),
            )
            for n in range(self.maps)
        )
        return StagePlan(tuple(maps), self.reducers)


def neighbour(d):
    d.start(maps=4, reducers=0, job="other")


def neighbour_ends(d):
    d.finish(*(f"other:m{n}" for n in range(4)))
    d.finish("other:commit")


# Each with its cause, some words of its finding, and the story once it is mended.
PLANTED = {
    "straggler": (
        Story(phases={"m5": {"mapper": 20}}),
        "one long task",
        "Map 5 (in/5.txt) took 20.4 s on node a, against 1.0 s",
        Story(),
    ),
    "straggler on one core": (
        Story(nodes={"inline": 1}, phases={"m5": {"mapper": 20}}),
        "one long task",
        "Map 5 (in/5.txt) took 20.4 s, against",
        Story(nodes={"inline": 1}),
    ),
    "straggler that a copy overtakes": (
        Story(phases={"m7.0": {"read": 99}}, settings={"speculative": True}),
        "one long task",
        "A copy of it finished first",
        Story(),
    ),
    "large gzip file": (
        Story(nodes={"a": 2}, times_as_large={"m0": 41}, labels={0: "in/big.gz"}),
        "one long task",
        "(in/big.gz) took 41.0 s on node a, against 1.0 s for the others. It has 41 times their "
        "input. A compressed file",
        Story(nodes={"a": 2}, maps=48),
    ),
    "only one file": (
        Story(maps=1, times_as_large={"m0": 40}, labels={0: "in/big.gz"}),
        "idle cores",
        "one map read in/big.gz",
        Story(maps=40),
    ),
    "only one reducer": (
        Story(reducers=1, times_as_large={"r0": 40}),
        "idle cores",
        "with 1 reduce for 4 slots. Raise reducers.",
        Story(reducers=40),
    ),
    "hot key": (
        Story(times_as_large={"r2": 27}, hot={"r2": 26 / 27}),
        "skew",
        "One key, 'the', holds 96% of partition 2, and 87% of all records.",
        Story(),
    ),
    "hot key with one reducer": (
        Story(reducers=1, times_as_large={"r0": 20}, hot={"r0": 0.95}),
        "skew",
        "One key, 'the', holds 95% of all records.",
        Story(reducers=1),
    ),
    "uneven partitioner": (
        Story(times_as_large={"r2": 37}),
        "skew",
        "Partition 2 of 4 has 92% of all records.",
        Story(reducers=40),
    ),
    "slow node": (
        Story(maps=64, reducers=0, slow_nodes={"b": 8}),
        "a slow node",
        "maps on node b took 8.0 s each, against 1.0 s elsewhere.",
        Story(maps=64, reducers=0),
    ),
    "retry": (
        Story(fails_after={"m1": 20}),
        "retries",
        "1 attempt failed and was retried.",
        Story(),
    ),
    "lost node": (
        Story(
            maps=40,
            happens={10: lambda d: (d.leave("b"), d.join("c", 2))},
        ),
        "retries",
        "was lost and done again",
        Story(maps=40),
    ),
    "another job": (
        Story(happens={0: neighbour, 20: neighbour_ends}),
        "waiting for slots",
        "Other work held the cores",
        Story(),
    ),
    "slow start": (Story(start=15), "starting slots", "runtime_env", None),
    "slow plan": (Story(phases={"plan": {"other": 20}}), "planning", "Planning took 20.0", Story()),
    "slow commit": (Story(phases={"commit": {"other": 20}}), "the commit", "took 20.0 s", Story()),
    "slow mapper": (Story(phases={"map": {"mapper": 20}}), "your code", "in your mapper", Story()),
    "slow reducer": (Story(phases={"reduce": {"reducer": 20}}), "your code", "reducer", Story()),
    "slow input": (Story(phases={"map": {"read": 20}}), "reading", "reading the input", Story()),
    "slow output": (Story(phases={"reduce": {"write": 20}}), "writing", "the output", Story()),
    "slow shuffle": (Story(phases={"reduce": {"shuffle": 20}}), "the shuffle", "network", Story()),
}


def elapsed(status):
    return status.end_time - status.start_time


@pytest.mark.parametrize(("story", "cause", "said", "mended"), PLANTED.values(), ids=PLANTED)
def test_the_first_finding_names_the_cause_and_what_its_mend_saves(story, cause, said, mended):
    status = story.run()
    first = diagnose(status)[0]
    assert first.cause == cause
    assert said in f"{first.fact} {first.advice}"
    account = time_account(status)
    assert sum(account.values()) == pytest.approx(elapsed(status))
    assert "other" not in account
    assert account[cause] >= first.seconds - 1e-9
    if mended:
        assert first.seconds == pytest.approx(elapsed(status) - elapsed(mended.run()), rel=0.25)


@pytest.mark.parametrize(
    "story",
    [
        Story(),
        Story(maps=101, reducers=20),
        Story(nodes={"inline": 1}),
        Story(maps=1, reducers=1),
        Story(maps=0, reducers=0),
        Story(start=2),
        Story(maps=40, phases={"m3": {"mapper": 2}}),
        Story(maps=20, reducers=0, settings={"map_resources": {"CPU": 2}}),
    ],
)
def test_a_healthy_job_has_no_finding(story):
    assert diagnose(story.run()) == []


def test_the_larger_of_two_causes_leads():
    story = Story(phases={"m5": {"mapper": 20}, "commit": {"other": 30}})
    assert [finding.cause for finding in diagnose(story.run())] == ["the commit", "one long task"]


def test_a_running_job_is_told_what_it_waits_for():
    (finding,) = diagnose(Story(phases={"m5": {"mapper": 99}}).run(until=20))
    assert finding.fact.startswith("Map 5 (in/5.txt) had run for")
    assert "partial, since the job is still running" in finding.advice


def test_a_stored_status_gives_the_same_findings():
    status = PLANTED["slow node"][0].run()
    assert diagnose(from_plain(JobStatus, to_plain(status))) == diagnose(status) != []


def test_a_status_without_times_is_judged_by_its_phases():
    status = replace(PLANTED["slow mapper"][0].run(), times=())
    assert diagnose(status)[0].fact == "98% of map time is in your mapper."
    assert sum(time_account(status).values()) == pytest.approx(elapsed(status))


def test_a_finding_is_still_a_pair():
    (finding,) = diagnose(PLANTED["retry"][0].run())
    assert dict([finding]) == {finding.fact: finding.advice}
    assert pickle.loads(pickle.dumps(finding)).seconds == finding._asdict()["seconds"] > 0
