import pytest

from rayreduce.scheduler.stage import Stage
from rayreduce.scheduler.status import Ending

from .simulator import simulate


def test_every_record_counts_once_whatever_goes_wrong():
    seen = simulate(range(1500))
    assert all(seen[f"attempts {ending}"] for ending in Ending)
    assert seen["jobs succeeded"] > seen["jobs failed"] > seen["jobs cancelled"] > 0
    assert seen["tracker restarts"] > 0
    assert seen["speculative attempts"] > 0
    assert seen["maps kept through a restart"] and seen["TaskTrackers lost"]
    assert seen["merges done"] and seen["merges cut short"] and seen["damaged segments read"]


def test_a_seed_always_tells_the_same_story():
    assert simulate(range(30)) == simulate(range(30))


def test_without_the_rollback_the_simulator_finds_records_lost_or_doubled(monkeypatch):
    monkeypatch.setattr(Stage, "contradicts", lambda *_: False)
    with pytest.raises(AssertionError, match="not exactly once"):
        simulate(range(1500))
