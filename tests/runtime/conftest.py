import pytest
from gates import Gate
from tallies import write_numbers

from rayreduce import session


@pytest.fixture(scope="module")
def two_slots():
    session.disconnect()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAYREDUCE_SLOTS", "2")
        session.connect()
    yield
    session.disconnect()


@pytest.fixture
def numbers(tmp_path):
    return write_numbers(tmp_path / "numbers")


@pytest.fixture
def output(tmp_path):
    return tmp_path / "output"


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path / "gate")
    yield gate
    gate.open()
