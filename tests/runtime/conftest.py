import pytest
from gates import Gate
from helpers import local_ray
from tallies import write_numbers


@pytest.fixture(scope="module")
def two_slots():
    with local_ray(slots=2):
        yield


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
