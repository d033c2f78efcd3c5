import pytest


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty block store of this machine's."""
    monkeypatch.setenv("RAYREDUCE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"
