from itertools import count

import pytest


@pytest.fixture
def file(tmp_path):
    """Saves some bytes or text, and gives the path."""

    def save(content, name="input"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.fixture
def folder(tmp_path):
    """Gives a new output folder each time, for the examples of a property."""
    numbers = count()
    return lambda: tmp_path / f"output-{next(numbers)}"
