"""A short chaos run. `python tests/chaos.py` makes a long one."""

import pytest
from chaos import FAULTS, Chaos
from clusters import Cluster

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def chaos(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("chaos")) as cluster:
        yield Chaos(cluster, seed=1)


@pytest.mark.parametrize("fault", FAULTS)
def test_results_are_those_of_an_undisturbed_run(chaos, fault):
    right, story = chaos.round(FAULTS.index(fault), faults=[fault])
    assert right, story


def test_the_check_fails_without_the_rollback(chaos):
    chaos.rollback = False
    rounds = (chaos.round(number, ["random"], ["kill-tasktracker"]) for number in range(100, 120))
    assert any(not right and "succeeded" in story for right, story in rounds)
